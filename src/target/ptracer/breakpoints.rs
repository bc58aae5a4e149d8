//! Takes our breakpoints out of a copy of the code.
//!
//! Some programs copy their text to huge pages, and map the copy in its place. The kernel knows a
//! probe by its file, so it takes a breakpoint in the copy for the program's own, and sends the
//! thread a SIGTRAP.

use super::{Breakpoint, Reason, copies, copy_in_file, patching};
use crate::arch::{self, Registers};
use crate::target::{Mapping, Memory, mappings_of_stopped};
use nix::unistd::Pid;

impl Breakpoint {
    pub(super) fn is_same_probe(&self, other: &Self) -> bool {
        (self.inode, self.offset) == (other.inode, other.offset)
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
        if memory.has(address, &arch::BREAKPOINT) {
            let _ = memory.write(address, original);
        }
        if is_copy && mapping.inode != 0 {
            let _ = copy_in_file::repair(tid, mapping, breakpoint);
        }
        if memory.has(address, original) {
            repaired.push(address);
        }
    }
    repaired
}

/// A child that is not followed has its parent's breakpoints, and nobody would repair a copy that
/// it made. They are of no use there, so they go before it runs. A child that shares its parent's
/// memory keeps them.
pub fn erase_from_child(parent: i32, child: i32, breakpoints: &[Breakpoint]) {
    const KCMP_VM: i32 = 1;
    // SAFETY: no pointers.
    let compare = || unsafe { libc::syscall(libc::SYS_kcmp, parent, child, KCMP_VM, 0, 0) };
    if breakpoints.is_empty() || compare() <= 0 {
        return;
    }
    let (Ok(mappings), Ok(memory)) = (mappings_of_stopped(child), Memory::writable(child)) else {
        return;
    };
    for breakpoint @ &Breakpoint { address, inode, .. } in breakpoints {
        let original = breakpoint.original();
        let is_in_its_file = mappings
            .iter()
            .any(|it| it.inode == inode && it.range.contains(&address));
        if is_in_its_file && memory.has(address, &arch::BREAKPOINT) {
            let _ = memory.write(address, original);
        }
    }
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
    let &Breakpoint { address, inode, .. } = breakpoint;
    let (Ok(mappings), Ok(memory)) = (mappings_of_stopped(tid), Memory::writable(tid)) else {
        return false;
    };
    let is_its_file = |it: &Mapping| it.inode == inode && it.range.contains(&address);
    if !mappings.iter().any(is_its_file) {
        return false;
    }
    if memory.has(address, &arch::BREAKPOINT) {
        let _ = memory.write(address, breakpoint.original());
    }
    memory.has(address, breakpoint.original())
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
    if !memory.has(address, &arch::BREAKPOINT) {
        return repaired.contains(&address);
    }
    let is_repaired = copies::repairs(&memory, address, breakpoints)
        .is_some_and(|edits| patching::edit(&[tid], &edits).is_ok());
    if is_repaired {
        repaired.push(address);
    }
    is_repaired
}
