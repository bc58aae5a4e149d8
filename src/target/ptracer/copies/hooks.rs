//! Notices which probed functions a library may have hooked.

use super::saved::{Opening, overlay};
use crate::arch::{self, BREAKPOINT};
use crate::image::Memory;
use crate::target::Mapping;
use crate::target::ptracer::Breakpoint;
use foldhash::HashMap;

/// The most that has been seen of a hook.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sign {
    Writable,
    Hooked,
}

/// By the address of the function's breakpoint.
#[derive(Clone, Default)]
pub struct Signs(HashMap<u64, Sign>);

impl Signs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, breakpoint: &Breakpoint) -> Option<Sign> {
        self.0.get(&breakpoint.address).copied()
    }

    pub fn look(&mut self, breakpoints: &[Breakpoint], memory: &dyn Memory, mappings: &[Mapping]) {
        for breakpoint in breakpoints.iter().filter(|it| it.is_at_entry) {
            if let Some(sign) = sign_at(breakpoint, memory, mappings).max(self.of(breakpoint)) {
                self.0.insert(breakpoint.address, sign);
            }
        }
    }
}

fn sign_at(breakpoint: &Breakpoint, memory: &dyn Memory, mappings: &[Mapping]) -> Option<Sign> {
    // Its library may have been unloaded.
    let mapping = mappings.iter().find(|it| breakpoint.is_in(it))?;
    match breakpoint.first_change(memory) {
        Some(address) if !jumps_to_stub(address, memory, mappings) => Some(Sign::Hooked),
        _ => mapping.allows(b'w').then_some(Sign::Writable),
    }
}

/// Whether the instruction at the address is a jump into one of those mappings that are stubs.
pub fn jumps_to_stub(address: u64, memory: &dyn Memory, mappings: &[Mapping]) -> bool {
    const LONGEST_INSTRUCTION: usize = 16;
    let follow = |&at: &u64| arch::jump_target(&memory.read_up_to(at, LONGEST_INSTRUCTION), at);
    let is_in_stub = |at: u64| (mappings.iter()).any(|it| it.is_stub() && it.range.contains(&at));
    // The way may lead through a relay.
    std::iter::successors(follow(&address), follow)
        .take(2)
        .any(is_in_stub)
}

/// That of the function which begins at the breakpoint, or just before it. None if there is no such
/// function, or if a hook would not save that much of it.
pub fn opening(first: &Breakpoint, all: &[Breakpoint]) -> Option<Opening> {
    let distance = usize::from(first.entry_distance);
    let start = (first.before.len().checked_sub(distance)).filter(|_| first.is_at_entry)?;
    let entry = first.address - distance as u64;
    let original = [&first.before[start..], &first.after].concat();
    let mut changed = original.clone();
    for breakpoint in all {
        overlay(&mut changed, entry, breakpoint.address, &BREAKPOINT);
    }
    Some(Opening {
        entry,
        original,
        changed,
    })
}
