//! Searches a process for copies of our breakpoints, once the probes are out and before it is let
//! go. A copy that it has not run yet would kill it later, when nobody is there to repair it.

use crate::arch::BREAKPOINT;
use crate::image::{BYTES_PER_READ, Memory as _, PageMap};
use crate::target::ptracer::{Breakpoint, Ptracer, repairs};
use crate::target::{self, Live, Mapping, Memory};
use aho_corasick::AhoCorasick;
use anyhow::{Context, Result};
use rangemap::RangeSet;
use std::ops::Range;

/// A breakpoint and what follows it, of which even the shortest trampoline has this much.
const PATTERN_BYTES: usize = 2 * BREAKPOINT.len() + BREAKPOINT.len() % 2;

pub struct Sweep {
    pub pid: i32,
    pub breakpoints: Vec<Breakpoint>,
    /// Memory that is searched only where it is executable.
    pub spared: RangeSet<u64>,
}

impl Sweep {
    pub fn run(&self, ptracer: &Ptracer) -> Result<()> {
        let tid = target::live_thread(self.pid, 0).context("it has exited")?;
        let memory = Memory::of(tid)?;
        let mut put_back = Vec::new();
        for address in self.find_candidates(tid, &memory)? {
            match repairs(&memory, address, &self.breakpoints) {
                Some(edits) if edits.len() == 1 => put_back.extend(edits),
                // The next detour has to see which room this one has taken.
                Some(edits) => drop(ptracer.edit(self.pid, edits)),
                None => {}
            }
        }
        if !put_back.is_empty() {
            ptracer.edit(self.pid, put_back)?;
        }
        Ok(())
    }

    fn find_candidates(&self, tid: i32, memory: &Memory) -> Result<Vec<u64>> {
        let pattern = |it: &Breakpoint| {
            [&BREAKPOINT[..], &it.after[BREAKPOINT.len()..PATTERN_BYTES]].concat()
        };
        let mut patterns: Vec<_> = self.breakpoints.iter().map(pattern).collect();
        // Code is padded with breakpoints, so that pattern would be found everywhere.
        patterns.retain(|it| it.chunks(BREAKPOINT.len()).any(|unit| unit != BREAKPOINT));
        patterns.sort_unstable();
        patterns.dedup();
        let searcher = AhoCorasick::new(patterns)?;

        let mut found = Vec::new();
        let mut buffer = vec![0; BYTES_PER_READ as usize + PATTERN_BYTES - 1];
        for run in self.written_runs(tid)? {
            for start in run.clone().step_by(BYTES_PER_READ as usize) {
                let wanted = buffer.len().min((run.end - start) as usize);
                let count = memory.read_some(start, &mut buffer[..wanted]);
                let hits = searcher.find_overlapping_iter(&buffer[..count]);
                found.extend(hits.map(|hit| start + hit.start() as u64));
            }
        }
        Ok(found)
    }

    /// The executable ones come first, in case time runs out.
    fn written_runs(&self, tid: i32) -> Result<Vec<Range<u64>>> {
        let process = Live::of_process(self.pid).context("it has exited")?;
        let page_map = PageMap::of(&process)?;
        let mut mappings = target::mappings(tid)?;
        mappings.retain(may_have_copy);
        mappings.sort_by_key(|mapping| !mapping.allows(b'x'));
        let mut runs = Vec::new();
        for mapping in mappings {
            let parts = if mapping.allows(b'x') {
                vec![mapping.range]
            } else {
                self.spared.gaps(&mapping.range).collect()
            };
            for part in parts {
                runs.extend(page_map.runs(part, |page| page.is_present() || page.is_swapped())?);
            }
        }
        Ok(runs)
    }
}

fn may_have_copy(mapping: &Mapping) -> bool {
    let is_kernels = mapping.path.starts_with(b"[v");
    let is_data = mapping.allows(b'r') && mapping.inode == 0;
    !is_kernels && (is_data || mapping.may_be_copied_code())
}
