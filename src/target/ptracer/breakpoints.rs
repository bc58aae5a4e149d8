//! Takes our breakpoints out of a copy of the code.
//!
//! Some programs copy their text to huge pages, and map the copy in its place. The kernel knows a
//! probe by its file, so it takes a breakpoint in the copy for the program's own, and sends the
//! thread a SIGTRAP.

use super::{Breakpoint, Reason, copies, patching};
use crate::arch::{self, BREAKPOINT, Registers};
use crate::image;
use crate::target::{Mapping, Memory, mappings_of_stopped};
use nix::unistd::Pid;

impl Breakpoint {
    pub(super) fn is_same_probe(&self, other: &Self) -> bool {
        (self.inode, self.offset) == (other.inode, other.offset)
    }

    /// Whether that is its own file's mapping.
    pub fn is_in(&self, mapping: &Mapping) -> bool {
        mapping.inode == self.inode && mapping.range.contains(&self.address)
    }

    /// Where something other than a probe has changed the code that leads up to it from its
    /// function's entry, or the code in its place.
    pub fn first_change(&self, memory: &dyn image::Memory) -> Option<u64> {
        let back = self.before.len().min(self.entry_distance.into());
        let start = self.address - back as u64;
        let original = [&self.before[self.before.len() - back..], self.original()].concat();
        let now = memory.read_up_to(start, original.len());
        let units = |bytes| <[u8]>::chunks(bytes, BREAKPOINT.len());
        let mut pairs = std::iter::zip(units(&now), units(&original));
        let index = pairs.position(|(now, original)| now != original && now != BREAKPOINT)?;
        Some(start + (index * BREAKPOINT.len()) as u64)
    }

    /// Takes it out of its own file's mapping. Returns whether that has the original code now.
    pub(super) fn erase(&self, memory: &Memory, mappings: &[Mapping]) -> bool {
        if !mappings.iter().any(|it| self.is_in(it)) {
            return false;
        }
        if memory.has(self.address, &BREAKPOINT) {
            return memory.write(self.address, self.original()).is_ok();
        }
        memory.has(self.address, self.original())
    }
}

/// The breakpoints, at the addresses at which the thread has their files' code now.
pub fn where_mapped(tid: i32, breakpoints: &[Breakpoint]) -> Vec<Breakpoint> {
    if breakpoints.is_empty() {
        return Vec::new();
    }
    let mut found = Vec::new();
    let mappings = mappings_of_stopped(tid).unwrap_or_default();
    for mapping in mappings.iter().filter(|mapping| mapping.allows(b'x')) {
        for breakpoint in breakpoints.iter().filter(|it| it.inode == mapping.inode) {
            let from_start = breakpoint.offset.wrapping_sub(mapping.offset);
            if from_start < mapping.range.end - mapping.range.start {
                found.push(Breakpoint {
                    address: mapping.range.start + from_start,
                    ..*breakpoint
                });
            }
        }
    }
    found
}

/// Puts back the original code wherever one of the breakpoints is no longer in its file's mapping.
/// Returns the addresses at which there now is no copied breakpoint.
pub fn repair(tid: i32, breakpoints: &[Breakpoint]) -> Vec<u64> {
    if breakpoints.is_empty() {
        return Vec::new();
    }
    let (Ok(mappings), Ok(memory)) = (mappings_of_stopped(tid), Memory::writable(tid)) else {
        return Vec::new();
    };
    let mut repaired = Vec::new();
    for breakpoint @ &Breakpoint { address, inode, .. } in breakpoints {
        let original = breakpoint.original();
        let is_other = |it: &&Mapping| it.range.contains(&address) && it.inode != inode;
        let Some(mapping) = mappings.iter().find(is_other).filter(|it| it.allows(b'x')) else {
            continue;
        };
        // Another library may have been loaded at that address since.
        let is_copy = copies::has_surroundings(&memory, breakpoint);
        if !is_copy && !mapping.may_be_copied_code() {
            continue;
        }
        // This fails for a shared mapping. For any other it has to come first, since on arm64 it
        // also renews the process's cached instructions.
        if memory.has(address, &BREAKPOINT) {
            let _ = memory.write(address, original);
        }
        if is_copy && mapping.inode != 0 {
            let _ = copies::in_file::repair(tid, mapping, breakpoint);
        }
        if memory.has(address, original) {
            repaired.push(address);
        }
    }
    repaired
}

/// For a thread that is about to take a SIGTRAP. If a copied breakpoint is the cause, sets the
/// thread to run what was there, and says which kind of copy it is: the signal must not be
/// delivered. `repaired` has the addresses of the copies elsewhere that have been repaired, since
/// other threads may have run into one just before that.
pub fn undo_trap(tid: i32, breakpoints: &[Breakpoint], repaired: &mut Vec<u64>) -> Option<Reason> {
    let thread = Pid::from_raw(tid);
    let is_from_breakpoint = nix::sys::ptrace::getsiginfo(thread)
        .is_ok_and(|info| arch::BREAKPOINT_CODES.contains(&info.si_code));
    if !is_from_breakpoint || breakpoints.is_empty() {
        return None;
    }
    let registers = Registers::of(thread)?;
    let address = registers.breakpoint_address();
    let reason = match breakpoints.iter().find(|it| it.address == address) {
        Some(_) if repair(tid, breakpoints).contains(&address) => Some(Reason::CodeMoved),
        Some(own) => repair_in_place(tid, own).then_some(Reason::CodeCopied),
        None => repair_elsewhere(tid, address, breakpoints, repaired).then_some(Reason::CodeCopied),
    }?;
    registers.set_ip(thread, address);
    Some(reason)
}

/// A library that removes its hook writes back the bytes that it had saved, with the breakpoint of a
/// probe that has gone since.
fn repair_in_place(tid: i32, breakpoint: &Breakpoint) -> bool {
    match (mappings_of_stopped(tid), Memory::writable(tid)) {
        (Ok(mappings), Ok(memory)) => breakpoint.erase(&memory, &mappings),
        _ => false,
    }
}

fn repair_elsewhere(
    tid: i32,
    address: u64,
    breakpoints: &[Breakpoint],
    repaired: &mut Vec<u64>,
) -> bool {
    let Ok(memory) = Memory::of(tid) else {
        return false;
    };
    if !memory.has(address, &BREAKPOINT) {
        return repaired.contains(&address);
    }
    let is_repaired = copies::repairs(&memory, address, breakpoints)
        .is_some_and(|edits| patching::edit(&[tid], &edits).is_ok());
    if is_repaired {
        repaired.push(address);
    }
    is_repaired
}
