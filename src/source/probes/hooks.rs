//! Notices which probed functions a library may have hooked.

use crate::arch::BREAKPOINT;
use crate::image::Memory;
use crate::source::saved::Opening;
use crate::source::stub;
use crate::target::ptracer::Breakpoint;
use crate::target::{self, Mapping};

/// The most that has been seen of a hook.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sign {
    None,
    Writable,
    Hooked,
}

/// A function that has a probe at its entry, or soon after it.
pub struct Function {
    pub entry: u64,
    pub sign: Sign,
    inode: u64,
    original: Vec<u8>,
    /// Up to the end of that probe's breakpoint.
    probed_bytes: usize,
}

impl Function {
    /// None if the probe is too far into the function for a hook to save it.
    pub fn of(breakpoint: &Breakpoint, entry_distance: usize) -> Option<Self> {
        let start = breakpoint.before.len().checked_sub(entry_distance)?;
        Some(Self {
            entry: breakpoint.address - entry_distance as u64,
            sign: Sign::None,
            inode: breakpoint.inode,
            original: [&breakpoint.before[start..], &breakpoint.after].concat(),
            probed_bytes: entry_distance + BREAKPOINT.len(),
        })
    }

    fn look_for_sign(&mut self, memory: &dyn Memory, mappings: &[Mapping]) {
        // Its library may have been unloaded.
        let is_its_own = |it: &&Mapping| it.inode == self.inode && it.range.contains(&self.entry);
        let Some(mapping) = mappings.iter().find(is_its_own) else {
            return;
        };
        let now = memory.read_up_to(self.entry, self.probed_bytes);
        let units = |bytes| <[u8]>::chunks(bytes, BREAKPOINT.len());
        let mut pairs = std::iter::zip(units(&now), units(&self.original));
        if pairs.any(|(now, original)| now != original && now != BREAKPOINT) {
            self.sign = Sign::Hooked;
        } else if mapping.allows(b'w') {
            self.sign = self.sign.max(Sign::Writable);
        }
    }

    pub fn opening(&self, breakpoints: &[Breakpoint]) -> Opening {
        let mut changed = self.original.clone();
        for breakpoint in breakpoints {
            let rest = changed.get_mut(breakpoint.address.wrapping_sub(self.entry) as usize..);
            if let Some(place) = rest.and_then(|rest| rest.first_chunk_mut()) {
                *place = BREAKPOINT;
            }
        }
        Opening {
            entry: self.entry,
            original: self.original.clone(),
            changed,
        }
    }
}

pub fn look_for_signs(pid: i32, functions: &mut [Function]) {
    let Some(tid) = target::live_thread(pid, 0).filter(|_| !functions.is_empty()) else {
        return;
    };
    // A stub's jumps would pass for hooks.
    if let (Ok(memory), Ok(mappings)) = (target::Memory::of(tid), target::mappings(tid))
        && !stub::is_patched(tid, &mappings)
    {
        for function in functions {
            function.look_for_sign(&memory, &mappings);
        }
    }
}
