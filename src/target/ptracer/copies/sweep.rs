//! Searches a process for copies of our breakpoints, once the probes are out and before it is let
//! go. A copy that it has not run yet would kill it later, when nobody is there to repair it.

use super::hooks::{self, Sign, Signs};
use super::{repairs, saved, search};
use crate::arch::BREAKPOINT;
use crate::image;
use crate::target::ptracer::{Breakpoint, Edit};
use crate::target::{self, Mapping, Memory};
use anyhow::{Context, Result};
use rangemap::RangeSet;

/// A breakpoint and what follows it, of which even the shortest trampoline has this much.
const PATTERN_BYTES: usize = 2 * BREAKPOINT.len() + BREAKPOINT.len() % 2;

pub struct Sweep {
    pub pid: i32,
    pub breakpoints: Vec<Breakpoint>,
    pub signs: Signs,
    /// Memory that is searched only where it is executable.
    pub spared: RangeSet<u64>,
}

/// Calls a function at each read.
struct Watched<F>(Memory, F);

impl<F: Fn()> image::Memory for Watched<F> {
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        self.1();
        self.0.read_some(address, bytes)
    }
}

impl Sweep {
    /// The process's memory and mappings. A hook may be removed at any moment, so each look is also
    /// one for its signs.
    fn look(&mut self) -> Result<(Memory, Vec<Mapping>)> {
        let tid = target::live_thread(self.pid, 0).context("it has exited")?;
        let (mappings, memory) = (target::mappings(tid)?, Memory::of(tid)?);
        self.signs.look(&self.breakpoints, &memory, &mappings);
        Ok((memory, mappings))
    }

    /// Whether the kernel has yet to take one of the probes out.
    pub fn has_probes(&mut self) -> bool {
        let Ok((memory, mappings)) = self.look() else {
            return false;
        };
        let is_probe = |breakpoint: &Breakpoint| {
            mappings.iter().any(|it| breakpoint.is_in(it))
                && memory.has(breakpoint.address, &BREAKPOINT)
        };
        self.breakpoints.iter().any(is_probe)
    }

    /// `edit` has to return once it has made the changes.
    pub fn run(mut self, edit: impl Fn(Vec<Edit>), note_progress: impl Fn()) -> Result<()> {
        let memory = Watched(self.look()?.0, note_progress);
        let mut put_back = Vec::new();
        let mut has_copies = false;
        for address in self.find_candidates(&memory)? {
            let edits = repairs(&memory, address, &self.breakpoints);
            has_copies |= edits.is_some();
            match edits {
                Some(edits) if edits.len() == 1 => put_back.extend(edits),
                // The next detour has to see which room this one has taken.
                Some(edits) => edit(edits),
                None => {}
            }
        }
        edit(put_back);
        self.look()?;
        // These come last, since a trampoline begins with the same bytes and needs another repair.
        edit(self.repairs_of_saved(&memory, has_copies)?);
        Ok(())
    }

    fn repairs_of_saved(&self, memory: &dyn image::Memory, has_copies: bool) -> Result<Vec<Edit>> {
        let openings = |least: Option<Sign>| {
            let suspects = (self.breakpoints.iter()).filter(move |it| self.signs.of(it) >= least);
            suspects.filter_map(|it| hooks::opening(it, &self.breakpoints))
        };
        // A trampoline is the only sign of a hook that is ready, and has not been set yet.
        let suspects: Vec<_> = openings((!has_copies).then_some(Sign::Writable)).collect();
        let patterns = saved::patterns(&suspects);
        let places = search::in_copies(self.pid, memory, &patterns, &RangeSet::new())?;
        let mut edits = saved::repairs(memory, &places, &suspects);
        // The library may have written them back already, after the kernel had forgotten the probe.
        edits.extend(openings(Some(Sign::Hooked)).filter_map(|it| it.repair(memory, it.entry)));
        Ok(edits)
    }

    fn find_candidates(&self, memory: &dyn image::Memory) -> Result<Vec<u64>> {
        let pattern = |it: &Breakpoint| {
            [&BREAKPOINT[..], &it.after[BREAKPOINT.len()..PATTERN_BYTES]].concat()
        };
        let mut patterns: Vec<_> = self.breakpoints.iter().map(pattern).collect();
        // Code is padded with breakpoints, so that pattern would be found everywhere.
        patterns.retain(|it| it.chunks(BREAKPOINT.len()).any(|unit| unit != BREAKPOINT));
        patterns.sort_unstable();
        patterns.dedup();
        search::in_copies(self.pid, memory, &patterns, &self.spared)
    }
}
