//! Notes which language runtimes a process has and how it was started, and tells BPF where a Python keeps its frames.

use super::bpf::Program;
use crate::log::Log;
use crate::model::{Process, Python, Runtime};
use crate::objects::{Engine, Object};
use crate::target::{Mapping, proc_path};
use crate::text::from_bytes;

/// How a process was started.
struct Launch {
    arguments: Vec<String>,
    environment: Vec<String>,
}

impl Launch {
    fn of(tid: i32) -> Self {
        let [arguments, environment] = ["cmdline", "environ"].map(|file| {
            let bytes = std::fs::read(proc_path(tid, file)).unwrap_or_default();
            bytes.split(|&byte| byte == 0).map(from_bytes).collect()
        });
        Self { arguments, environment }
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.environment.iter().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    /// Whether it is among the arguments, or in one of the variables that the runtime reads options from.
    fn has_option(&self, option: &str, variables: &[&str]) -> bool {
        let values = variables.iter().filter_map(|name| self.variable(name));
        self.arguments.iter().map(String::as_str).chain(values).any(|text| text.replace('_', "-").contains(option))
    }

    fn uses_python_pools(&self) -> bool {
        // After one of these letters comes its value.
        let flags =
            self.arguments.iter().skip(1).map_while(|it| it.strip_prefix('-')?.split(['c', 'm', 'W', 'X']).next());
        let ignores_environment = flags.collect::<String>().contains(['E', 'I']);
        ignores_environment || !self.variable("PYTHONMALLOC").is_some_and(|name| name.starts_with("malloc"))
    }
}

/// `mapping` is one of the object's code, and `is_program` whether that is the process's executable.
pub fn note(
    process: &Process,
    tid: i32,
    object: &Object,
    mapping: &Mapping,
    is_program: bool,
    program: &Program,
    log: &Log,
) {
    let Some(engine) = &object.engine else { return };
    let launch = Launch::of(tid);
    let mut view = process.space.view();
    match engine {
        Engine::Node => {
            let names_interpreted = launch.has_option("--interpreted-frames-native-stack", &["NODE_OPTIONS"]);
            view.runtime = Some(Runtime::Node { names_interpreted });
        }
        Engine::Java => {
            let variables = ["JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS"];
            let keeps_frame_pointers = launch.has_option("+PreserveFramePointer", &variables);
            view.runtime = Some(Runtime::Java { keeps_frame_pointers });
        }
        // An extension can bring in a libpython, but the program's own symbols come first, so that is never used.
        Engine::Python(_) if view.python.is_some_and(|python| python.is_program) => return,
        Engine::Python(Err(reason)) => {
            let path = from_bytes(&object.path);
            return log.warn(format!("the Python in {path} has only native frames, because {reason}"));
        }
        Engine::Python(Ok(layout)) => {
            let Some(bias) = object.bias_of(mapping.range.start, mapping.offset) else { return };
            if let Err(error) = program.add_python(process.space.id, layout, bias) {
                return log.warn(format!("process {} has no Python frames: {error:#}", process.pid));
            }
            if !is_program && view.python.is_some_and(|python| python.minor != layout.minor) {
                let (pid, path) = (process.pid, from_bytes(&object.path));
                log.warn(format!("process {pid} has more than one Python, and only that in {path} has Python frames"));
            }
            view.python = Some(Python { minor: layout.minor, uses_pools: launch.uses_python_pools(), is_program });
        }
    }
    process.space.set_view(view);
}
