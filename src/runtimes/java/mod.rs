//! HotSpot, whose frames are walked by frame pointer and named by its perf map.

use super::{Author, OptionWatcher, Runtime, Watcher, compiled_name, has_unnamed};
use crate::bpf::Program;
use crate::log::Log;
use crate::model::{Frame, RuntimeInUse};
use std::rc::Rc;
use std::sync::Arc;

const SHORTFALL: &str = "the JVM has Java frames that have no names or were skipped; start it with \
     -XX:+PreserveFramePointer, and run `jcmd PID Compiler.perfmap` before the report";

pub struct Java;

impl Runtime for Java {
    fn name(&self) -> &'static str {
        "java"
    }

    fn symbol(&self) -> &'static [u8] {
        b"JVM_GC"
    }

    fn watcher(&self, _program: &Rc<Program>, _log: &Log) -> Box<dyn Watcher> {
        let variables = &["JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS"];
        Box::new(OptionWatcher {
            name: self.name(),
            option: "+PreserveFramePointer",
            variables,
        })
    }

    /// The name of a method follows its return type, and has its parameters after it.
    fn author(&self, frame: &Frame) -> Option<Author> {
        let name = compiled_name(frame).filter(|name| name.contains('.') && name.ends_with(')'))?;
        let signature = name.split('(').next().unwrap_or(name);
        let is_library = [" java.", " javax.", " jdk.", " sun."]
            .iter()
            .any(|part| signature.contains(part));
        Some(if is_library {
            Author::Library
        } else {
            Author::Application
        })
    }

    fn shortfall(&self, started: &RuntimeInUse, frames: &[Arc<Frame>]) -> Option<&'static str> {
        // Without frame pointers, a walk can go from compiled code straight to some frame far
        // above.
        let is_compiled = frames.iter().any(|frame| frame.is_jit());
        (has_unnamed(frames) || (is_compiled && !started.shows_every_frame)).then_some(SHORTFALL)
    }
}
