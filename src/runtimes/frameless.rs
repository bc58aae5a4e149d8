//! What the runtimes share whose own frames are not read.

use super::{Loaded, Situation, Watcher};
use crate::model::{Frame, PartKind, RuntimeInUse};
use crate::text::{file_name, human_bytes};
use std::sync::Arc;

/// It only notes that a process has the runtime of this name, so that a report can say what it
/// lacks.
pub struct Frameless(pub &'static str);

impl Watcher for Frameless {
    fn attach(&mut self, _loaded: &Loaded<'_>) -> Option<RuntimeInUse> {
        Some(RuntimeInUse {
            name: self.0,
            shows_every_frame: false,
            has_pools: false,
        })
    }
}

/// Whether the stack goes through a file with that in its name.
pub fn goes_through(frames: &[Arc<Frame>], name: &str) -> bool {
    let mut modules = frames.iter().filter_map(|frame| frame.module.as_deref());
    modules.any(|module| file_name(module).contains(name))
}

/// None unless the runtime's heap is, or may be, the cause.
pub fn cause(situation: &Situation<'_>, language: &str) -> Option<String> {
    let size = human_bytes(situation.bytes);
    let what = match situation.kind {
        PartKind::RuntimeHeap => format!("{size} is {language}'s own heap."),
        PartKind::Anonymous => format!(
            "{size} is anonymous memory, which is {language}'s own or a library's mappings."
        ),
        _ => return None,
    };
    Some(format!("{what} {}", what_is_missing(language)))
}

pub fn what_is_missing(language: &str) -> String {
    format!("memtap does not read {language}'s objects, and a trace lacks its frames.")
}
