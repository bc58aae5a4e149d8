//! Searches a process for copies of our breakpoints, once the probes are out and before it is let
//! go. A copy that it has not run yet would kill it later, when nobody is there to repair it.

use super::hooks::{self, Function, Sign};
use crate::arch::BREAKPOINT;
use crate::source::{saved, search};
use crate::target::ptracer::{Breakpoint, Edit, Ptracer, repairs};
use crate::target::{self, Memory};
use anyhow::{Context, Result};
use rangemap::RangeSet;

/// A breakpoint and what follows it, of which even the shortest trampoline has this much.
const PATTERN_BYTES: usize = 2 * BREAKPOINT.len() + BREAKPOINT.len() % 2;

pub struct Sweep {
    pub pid: i32,
    pub breakpoints: Vec<Breakpoint>,
    pub functions: Vec<Function>,
    /// Memory that is searched only where it is executable.
    pub spared: RangeSet<u64>,
}

impl Sweep {
    pub fn run(mut self, ptracer: &Ptracer) -> Result<()> {
        let tid = target::live_thread(self.pid, 0).context("it has exited")?;
        let memory = Memory::of(tid)?;
        let mut put_back = Vec::new();
        let mut has_copies = false;
        for address in self.find_candidates(&memory)? {
            let edits = repairs(&memory, address, &self.breakpoints);
            has_copies |= edits.is_some();
            match edits {
                Some(edits) if edits.len() == 1 => put_back.extend(edits),
                // The next detour has to see which room this one has taken.
                Some(edits) => drop(ptracer.edit(self.pid, edits)),
                None => {}
            }
        }
        if !put_back.is_empty() {
            ptracer.edit(self.pid, put_back)?;
        }
        hooks::look_for_signs(self.pid, &mut self.functions);
        // These come last, since a trampoline begins with the same bytes and needs another repair.
        let in_saved = self.repairs_of_saved(&memory, has_copies)?;
        if !in_saved.is_empty() {
            ptracer.edit(self.pid, in_saved)?;
        }
        Ok(())
    }

    fn repairs_of_saved(&self, memory: &Memory, has_copies: bool) -> Result<Vec<Edit>> {
        let openings = |least: Sign| {
            let suspects = self.functions.iter().filter(move |it| it.sign >= least);
            suspects.map(|it| it.opening(&self.breakpoints))
        };
        // A trampoline is the only sign of a hook that is ready, and has not been set yet.
        let least = if has_copies {
            Sign::None
        } else {
            Sign::Writable
        };
        let mut edits = saved::repairs(self.pid, memory, &Vec::from_iter(openings(least)))?;
        // The library may have written them back already, after the kernel had forgotten the probe.
        edits.extend(openings(Sign::Hooked).filter_map(|it| it.repair(memory, it.entry)));
        Ok(edits)
    }

    fn find_candidates(&self, memory: &Memory) -> Result<Vec<u64>> {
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
