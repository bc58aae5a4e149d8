//! The pages that a forked process has copied. A write to a page that it shares with its parent
//! gives it a page of its own, so the machine has one less free, and yet the process's RSS stays as
//! it was.

use super::NOTABLE_GROWTH;
use crate::image::{Page, PageMap, ProcessImage};
use anyhow::{Context, Result};
use rangemap::RangeSet;
use std::ops::Range;

#[derive(Default)]
pub struct Inherited {
    /// What it shared at first. Empty if that was too little to matter.
    shared: Vec<Range<u64>>,
    first_faults: u64,
    last_faults: u64,
    pub copied_bytes: u64,
}

fn length(runs: &[Range<u64>]) -> u64 {
    runs.iter().map(|run| run.end - run.start).sum()
}

impl Inherited {
    /// `pages` are those that it has.
    pub fn of(process: &dyn ProcessImage, pages: &RangeSet<u64>) -> Result<Self> {
        let first_faults = process.minor_faults().context("it has exited")?;
        let page_map = PageMap::of(process)?;
        let mut shared = Vec::new();
        for run in pages.iter() {
            shared.extend(page_map.anonymous_runs(run.clone(), |page| !page.is_exclusive())?);
        }
        if length(&shared) < NOTABLE_GROWTH as u64 {
            return Ok(Self::default());
        }
        Ok(Self {
            shared,
            first_faults,
            last_faults: first_faults,
            copied_bytes: 0,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.shared.is_empty()
    }

    /// Brings `copied_bytes` up to date. It stays as it was if the process has gone.
    pub fn recount(&mut self, process: &dyn ProcessImage) {
        if let Some(faults) = process
            .minor_faults()
            .filter(|&faults| faults > self.last_faults)
            && let Ok(private) = self.private_bytes(process)
            && process.is_intact()
        {
            self.last_faults = faults;
            // A page is private too once the others have copied it, or have exited. Only a fault
            // makes a copy here.
            self.copied_bytes = private.min((faults - self.first_faults) * procfs::page_size());
        }
    }

    fn private_bytes(&self, process: &dyn ProcessImage) -> Result<u64> {
        let page_map = PageMap::of(process)?;
        self.shared
            .iter()
            .map(|run| Ok(length(&page_map.runs(run.clone(), Page::is_exclusive)?)))
            .sum()
    }
}
