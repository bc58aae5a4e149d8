//! Which parts of a heap take up memory.

use crate::image::{self, Page, PageMap};
use anyhow::Result;
use procfs::process::MemoryMap;
use rangemap::RangeSet;
use std::ops::{AddAssign, Range};

/// Resident bytes.
#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub bytes: u64,
    /// The part that no other process has mapped.
    pub private: u64,
}

impl Amount {
    /// That many of its bytes, if it has them, and as large a part of those that are private.
    pub fn share(self, bytes: u64) -> Self {
        let bytes = bytes.min(self.bytes);
        Self {
            bytes,
            private: (u128::from(self.private) * u128::from(bytes) / u128::from(self.bytes.max(1)))
                as u64,
        }
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.private += other.private;
    }
}

/// The stretches of anonymous memory that count towards RSS, in order.
#[derive(Default)]
pub struct Resident {
    all: Vec<Range<u64>>,
    private: Vec<Range<u64>>,
}

impl Resident {
    /// Looks only at `memory`, which is in whole pages.
    pub fn of(page_map: &PageMap, memory: &RangeSet<u64>, mappings: &[MemoryMap]) -> Result<Self> {
        let mut resident = Self::default();
        for mapping in mappings
            .iter()
            .filter(|mapping| image::field(mapping, "Rss") > 0)
        {
            resident.add(page_map, memory, mapping)?;
        }
        Ok(resident)
    }

    /// Where the kernel's page of zeros cannot be told from one that is shared since a fork, it is
    /// still left out of a mapping that shares nothing.
    fn add(
        &mut self,
        page_map: &PageMap,
        memory: &RangeSet<u64>,
        mapping: &MemoryMap,
    ) -> Result<()> {
        let whole = image::range_of(mapping);
        let parts: Vec<_> = memory
            .overlapping(&whole)
            .map(|it| it.start.max(whole.start)..it.end.min(whole.end))
            .collect();
        let runs = |is_wanted: fn(Page) -> bool| -> Result<Vec<Range<u64>>> {
            let of_each: Result<Vec<_>> = parts
                .iter()
                .map(|part| page_map.anonymous_runs(part.clone(), is_wanted))
                .collect();
            Ok(of_each?.concat())
        };
        let private = runs(Page::is_exclusive)?;
        let elsewhere = whole.end - whole.start - length(&parts);
        // If the private pages are too few, the process has forked since its mappings were read.
        let shares_nothing =
            image::field(mapping, "Shared_Clean") + image::field(mapping, "Shared_Dirty") == 0
                && length(&private) + elsewhere >= image::field(mapping, "Anonymous");
        self.all.extend(if shares_nothing {
            private.clone()
        } else {
            runs(Page::is_present)?
        });
        self.private.extend(private);
        Ok(())
    }

    /// The two have no page in common.
    pub fn append(&mut self, other: Self) {
        for (runs, more) in [
            (&mut self.all, other.all),
            (&mut self.private, other.private),
        ] {
            runs.extend(more);
            runs.sort_by_key(|run| run.start);
        }
    }

    pub fn amount(&self) -> Amount {
        self.amount_in(&(0..u64::MAX))
    }

    pub fn amount_in(&self, range: &Range<u64>) -> Amount {
        let bytes = self.bytes_in(range);
        Amount {
            bytes,
            private: length_in(&self.private, range).min(bytes),
        }
    }

    /// Empty if the address is not resident.
    pub fn run_at(&self, address: u64) -> Range<u64> {
        let run = self
            .all
            .get(self.all.partition_point(|run| run.end <= address));
        run.filter(|run| run.start <= address)
            .cloned()
            .unwrap_or(0..0)
    }

    /// The resident parts of the range.
    pub fn runs_in(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        parts_in(&self.all, range)
    }

    pub fn bytes_in(&self, range: &Range<u64>) -> u64 {
        length_in(&self.all, range)
    }
}

fn length(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

fn parts_in(runs: &[Range<u64>], range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let first = runs.partition_point(|run| run.end <= range.start);
    let runs = runs[first..].iter().take_while(|run| run.start < range.end);
    runs.map(|run| run.start.max(range.start)..run.end.min(range.end))
}

fn length_in(runs: &[Range<u64>], range: &Range<u64>) -> u64 {
    let parts = parts_in(runs, range);
    parts.map(|part| part.end.saturating_sub(part.start)).sum()
}
