//! How a runtime takes part in `mem-leak --explain`. It reads an image, which may be a core file or
//! a process that is running, and changes nothing in it.

use crate::allocators::heap::{BlockList, Resident};
use crate::image::{self, PageMap, ProcessImage};
use crate::model::{Holder, PartKind, ProcessUsage, RuntimeTable, RuntimeUsage};
use crate::objects::elf::Image;
use crate::text::human_bytes;
use anyhow::Result;
use procfs::process::{MMPermissions, MemoryMap};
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
    /// The heaps that could be read.
    pub malloc: &'a [MallocHeap<'a>],
}

pub struct MallocHeap<'a> {
    /// Those in use, sorted.
    pub blocks: &'a BlockList,
    pub resident: &'a Resident,
    pub memory: &'a RangeSet<u64>,
}

impl Subject<'_> {
    pub fn is_of_malloc(&self, address: u64) -> bool {
        self.malloc
            .iter()
            .any(|heap| heap.memory.contains(&address))
    }

    pub fn warning_of_swap(&self, runtime: &str) -> Option<String> {
        let mappings = self.mappings.iter();
        let swap: u64 = mappings.map(|it| image::field(it, "Swap")).sum();
        (swap > 0).then(|| {
            format!(
                "{} is in swap and is not read, so some of {runtime}'s memory may be missed, or \
                 have no holder or the wrong one",
                human_bytes(swap)
            )
        })
    }

    /// Where a runtime that maps its heap in aligned pieces may have the header of one: the
    /// multiples of `alignment` in resident anonymous memory that is not `malloc`'s.
    pub fn aligned_outside_malloc(&self, page_map: &PageMap, alignment: u64) -> Result<Vec<u64>> {
        let is_candidate = |it: &&MemoryMap| {
            it.inode == 0
                && it
                    .perms
                    .contains(MMPermissions::READ | MMPermissions::WRITE)
                && image::field(it, "Anonymous") > 0
        };
        let of_malloc = self.malloc.iter().flat_map(|heap| heap.memory.iter());
        let of_malloc: RangeSet<u64> = of_malloc.cloned().collect();
        let mut addresses = Vec::new();
        for mapping in self.mappings.iter().filter(is_candidate) {
            for gap in of_malloc.gaps(&image::range_of(mapping)) {
                for run in page_map.runs(gap, |page| page.is_present())? {
                    let first = run.start.next_multiple_of(alignment);
                    addresses.extend((first..run.end).step_by(alignment as usize));
                }
            }
        }
        Ok(addresses)
    }
}

/// What a runtime has found. What it has filled in is kept even if it then fails.
#[derive(Default)]
pub struct Survey {
    pub version: Option<String>,
    /// Where they overlap, the first has the memory. `malloc`'s heap comes before them all.
    pub areas: Vec<Area>,
    pub tables: Vec<RuntimeTable>,
    /// Who holds its objects, and the blocks of `malloc` that those own.
    pub holders: Vec<Holder>,
    /// The addresses of those blocks, which then get no other holder.
    pub held_blocks: Vec<u64>,
    /// How much of its own heap the holders are to account for.
    pub heap_used_bytes: u64,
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
