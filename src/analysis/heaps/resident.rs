//! Which parts of a heap take up memory.

use crate::target::{self, Page, PageMap};
use anyhow::Result;
use procfs::process::MemoryMap;
use rangemap::RangeSet;
use std::ops::Range;

/// The stretches of anonymous memory that count towards RSS, in order.
pub struct Resident(Vec<Range<u64>>);

impl Resident {
    /// Looks only at `memory`, which is in whole pages.
    pub fn of(page_map: &PageMap, memory: &RangeSet<u64>, mappings: &[MemoryMap]) -> Result<Self> {
        let mut runs = Vec::new();
        for mapping in mappings.iter().filter(|mapping| target::field(mapping, "Rss") > 0) {
            runs.extend(in_mapping(page_map, memory, mapping)?);
        }
        Ok(Self(runs))
    }

    pub fn bytes(&self) -> u64 {
        length(&self.0)
    }

    pub fn bytes_in(&self, range: &Range<u64>) -> u64 {
        let first = self.0.partition_point(|run| run.end <= range.start);
        let runs = self.0[first..].iter().take_while(|run| run.start < range.end);
        runs.map(|run| run.end.min(range.end).saturating_sub(run.start.max(range.start))).sum()
    }
}

fn length(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

/// A page that has only been read is present too, as the kernel's page of zeros, which is nobody's. The page map shows
/// it just as it does a page that is shared since a fork, so it can be left out only in a mapping that shares nothing.
fn in_mapping(page_map: &PageMap, memory: &RangeSet<u64>, mapping: &MemoryMap) -> Result<Vec<Range<u64>>> {
    let whole = target::range_of(mapping);
    let parts: Vec<_> = memory.overlapping(&whole).map(|it| it.start.max(whole.start)..it.end.min(whole.end)).collect();
    let runs = |is_wanted: fn(Page) -> bool| -> Result<Vec<Range<u64>>> {
        let of_each: Result<Vec<_>> = parts.iter().map(|part| page_map.runs(part.clone(), is_wanted)).collect();
        Ok(of_each?.concat())
    };
    if target::field(mapping, "Shared_Clean") + target::field(mapping, "Shared_Dirty") == 0 {
        let own = runs(Page::is_exclusive)?;
        let elsewhere = whole.end - whole.start - length(&parts);
        // If they are too few, the process has forked since its mappings were read.
        if length(&own) + elsewhere >= target::field(mapping, "Anonymous") {
            return Ok(own);
        }
    }
    runs(Page::is_present)
}
