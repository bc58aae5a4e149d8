//! node, whose frames are walked by frame pointer and named by its perf map.

use super::{Author, OptionWatcher, Runtime, Watcher, compiled_name, has_unnamed};
use crate::bpf::Program;
use crate::log::Log;
use crate::model::{Frame, RuntimeInUse};
use std::rc::Rc;
use std::sync::Arc;

const SHORTFALL: &str = "node has JavaScript frames with no names; start it with \
                         --perf-basic-prof --interpreted-frames-native-stack";

pub struct Node;

impl Runtime for Node {
    fn name(&self) -> &'static str {
        "node"
    }

    fn symbol(&self) -> &'static [u8] {
        b"_ZN4node5StartEiPPc"
    }

    fn watcher(&self, _program: &Rc<Program>, _log: &Log) -> Box<dyn Watcher> {
        let option = "--interpreted-frames-native-stack";
        Box::new(OptionWatcher {
            name: self.name(),
            option,
            variables: &["NODE_OPTIONS"],
        })
    }

    /// The name of a JavaScript function is followed by its path.
    fn author(&self, frame: &Frame) -> Option<Author> {
        let name = compiled_name(frame).filter(|name| {
            [" /", " file:", " node:"]
                .iter()
                .any(|it| name.contains(it))
        })?;
        let is_library = [" node:", "/node_modules/"]
            .iter()
            .any(|part| name.contains(part));
        Some(if is_library {
            Author::Library
        } else {
            Author::Application
        })
    }

    fn shortfall(&self, started: &RuntimeInUse, frames: &[Arc<Frame>]) -> Option<&'static str> {
        // Every function that has not been compiled shares this one native frame.
        let is_shared = |frame: &Arc<Frame>| frame.name().ends_with("InterpreterEntryTrampoline");
        (has_unnamed(frames) || (!started.shows_every_frame && frames.iter().any(is_shared)))
            .then_some(SHORTFALL)
    }
}
