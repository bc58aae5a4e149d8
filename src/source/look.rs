//! One look at a process's code, and what it finds.

use crate::model::Process;
use crate::objects::Object;
use crate::target::{Mapping, ProgramId};
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

pub struct Look<'a> {
    pub process: &'a Process,
    /// One of its live threads.
    pub tid: i32,
    /// Whether it waits for the tool, so that no call is missed meanwhile.
    pub held: bool,
    /// What it ran before its mappings were read.
    pub program: ProgramId,
}

impl Look<'_> {
    /// If so, whatever has failed may have failed for that.
    pub fn has_executed(&self) -> bool {
        ProgramId::of(self.process.pid) != self.program
    }
}

/// A process's mapping of a file's code.
pub struct Mapped<'a> {
    pub object: Arc<Object>,
    pub file: File,
    pub mapping: &'a Mapping,
    /// As against a library.
    pub is_program: bool,
}

/// Code that a process has copied to other memory, as for huge pages.
pub struct Moved {
    pub object: Arc<Object>,
    /// Of the code that was copied, in its file.
    pub offsets: Range<u64>,
    /// The address at which the file would begin.
    pub start: u64,
}

/// What a look has found that is new.
#[derive(Default)]
pub struct NewCode<'a> {
    pub mapped: Vec<Mapped<'a>>,
    pub moved: Vec<Moved>,
}
