//! Notes which language runtime a process has and how it was started, and tells BPF where a Python keeps its frames.

use super::bpf::Program;
use crate::log::Log;
use crate::model::{Process, Runtime, View};
use crate::objects::{Engine, Object};
use crate::target::{Mapping, proc_path};
use crate::text::from_bytes;

/// `mapping` is one of the object's code.
pub fn note(process: &Process, tid: i32, object: &Object, mapping: &Mapping, program: &Program, log: &Log) {
    let Some(engine) = &object.engine else { return };
    // Each of these runtimes also takes options from its environment.
    let words = ["cmdline", "environ"].map(|file| std::fs::read(proc_path(tid, file)).unwrap_or_default()).concat();
    let has = |option: &str| from_bytes(&words).replace('_', "-").contains(option);
    let runtime = match engine {
        Engine::Node => Runtime::Node { names_interpreted: has("--interpreted-frames-native-stack") },
        Engine::Java => Runtime::Java { keeps_frame_pointers: has("+PreserveFramePointer") },
        Engine::Python(Err(reason)) => {
            let path = from_bytes(&object.path);
            return log.warn(format!("the Python in {path} has only native frames, because {reason}"));
        }
        Engine::Python(Ok(layout)) => {
            let Some(bias) = object.bias_of(mapping.range.start, mapping.offset) else { return };
            if let Err(error) = program.add_python(process.space.id, layout, bias) {
                return log.warn(format!("process {} has no Python frames: {error:#}", process.pid));
            }
            Runtime::Python { minor: layout.minor, uses_pools: !has("PYTHONMALLOC=malloc") }
        }
    };
    process.space.set_view(View { runtime: Some(runtime), ..process.space.view() });
}
