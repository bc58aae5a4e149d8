//! All of a process's heaps, as their allocators' readers list them.

use crate::allocators::heap::{BlockList, Census, Resident};
use crate::allocators::heap_readers;
use crate::image::{ProcessImage, Unreadable, WordReader};
use anyhow::{Context, Result};
use procfs::process::MemoryMap;
use rangemap::{RangeMap, RangeSet};
use std::sync::Arc;

pub struct Heaps {
    /// With their sizes, from just before the heaps were read.
    pub mappings: Vec<MemoryMap>,
    /// By allocator. An error is the reason why that heap is not split.
    pub censuses: Vec<(&'static str, Result<Census>)>,
    pub of_runtimes: RuntimeHeaps,
}

/// Where runtimes keep their objects, with the name that each heap has as a holder.
pub type RuntimeHeaps = RangeMap<u64, Arc<str>>;

/// The heaps that could be split, taken together.
#[derive(Default)]
pub struct Blocks {
    /// Sorted.
    pub list: BlockList,
    pub resident: Resident,
    /// All that is the allocators', and so is no root.
    pub memory: RangeSet<u64>,
    /// The part of that which could not be made sense of.
    pub unknown: RangeSet<u64>,
}

impl Heaps {
    /// Each heap lists at most that many blocks, and only counts any others.
    pub fn list(process: &dyn ProcessImage, most_blocks: usize) -> Result<Self> {
        let mappings = process
            .detailed_mappings()
            .context("cannot read its mappings")?;
        let reader = &mut WordReader::of(process)?;
        let mut censuses = Vec::new();
        for (allocator, heap_reader) in heap_readers() {
            let census = heap_reader.list(reader, &mappings, most_blocks).transpose();
            censuses.extend(census.map(|census| (allocator, census)));
        }
        Ok(Self {
            mappings,
            censuses,
            of_runtimes: RuntimeHeaps::new(),
        })
    }

    /// Whether a heap did not add up, as can happen if it changes while it is read.
    pub fn is_torn(&self) -> bool {
        let mut errors = self.censuses.iter().filter_map(|(_, it)| it.as_ref().err());
        errors.any(|error| !error.is::<Unreadable>())
    }

    pub fn split(&self) -> impl Iterator<Item = (&'static str, &Census)> {
        let censuses = self.censuses.iter();
        censuses.filter_map(|(allocator, census)| Some((*allocator, census.as_ref().ok()?)))
    }

    /// Makes each one's list ready for looking up.
    pub fn sort(&mut self) {
        let censuses = self.censuses.iter_mut();
        for census in censuses.filter_map(|(_, it)| it.as_mut().ok()) {
            census.list.sort();
        }
    }

    pub fn into_blocks(self) -> (Vec<MemoryMap>, Blocks) {
        let mut blocks = Blocks::default();
        for census in self.censuses.into_iter().filter_map(|(_, it)| it.ok()) {
            blocks.list.append(census.list);
            blocks.resident.append(census.resident);
            blocks.memory.extend(census.split.memory);
            blocks.memory.extend(census.structures);
            blocks.unknown.extend(census.unknown);
        }
        blocks.list.sort();
        (self.mappings, blocks)
    }
}
