//! How a runtime takes part in `mem-leak --explain`. It reads an image, which may be a core file or
//! a process that is running, and changes nothing in it.

use crate::image::ProcessImage;
use crate::model::{PartKind, ProcessUsage, RuntimeTable, RuntimeUsage};
use crate::objects::elf::Image;
use procfs::process::MemoryMap;
use rangemap::RangeSet;
use std::any::Any;

/// A process that has a runtime.
pub struct Subject<'a> {
    pub process: &'a dyn ProcessImage,
    /// In order, with their sizes and flags.
    pub mappings: &'a [MemoryMap],
    /// The file that has the runtime, and its name without the folder.
    pub image: &'a Image,
    pub file_name: &'a str,
    /// What to add to the file's own addresses.
    pub bias: u64,
    /// What `Runtime::read_build` made of the file.
    pub build: &'a dyn Any,
    /// If so, anything may change between two reads.
    pub is_running: bool,
    /// The most that the survey may allocate.
    pub memory: u64,
}

/// What a runtime has found. What it has filled in is kept even if it then fails.
#[derive(Default)]
pub struct Survey {
    pub version: Option<String>,
    /// Where they overlap, the first has the memory. `malloc`'s heap comes before them all.
    pub areas: Vec<Area>,
    pub tables: Vec<RuntimeTable>,
    /// Each becomes "process PID: " and the text.
    pub warnings: Vec<String>,
}

/// Memory of a runtime. What is resident of it becomes a part, together with any other area of
/// that kind and name.
pub struct Area {
    pub kind: PartKind,
    /// It begins with the runtime's name: "java", "java's metaspace".
    pub name: String,
    /// It is rounded outwards to whole pages, and need not all be mapped.
    pub memory: RangeSet<u64>,
    /// If the runtime knows how much of it is in use, the part is split into "NAME, in use" and
    /// "NAME, free". What is free is the rest of what is resident.
    pub used_bytes: Option<u64>,
}

impl Area {
    pub fn new(kind: PartKind, name: impl Into<String>, memory: RangeSet<u64>) -> Self {
        Self {
            kind,
            name: name.into(),
            memory,
            used_bytes: None,
        }
    }
}

/// What a runtime is asked to advise on: the largest kind of part of a process that has it.
pub struct Situation<'a> {
    pub usage: &'a ProcessUsage,
    /// Its own entry in that.
    pub runtime: &'a RuntimeUsage,
    pub kind: PartKind,
    /// Of all the parts of that kind.
    pub bytes: u64,
    /// None for a core.
    pub pid: Option<i32>,
    /// Whether that kind of memory was seen to rise.
    pub is_growing: bool,
}
