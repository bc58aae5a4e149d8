//! Finds the system calls by which a file could move code without importing anything.

use super::elf::Image;
use crate::arch;

const PIECE: u64 = 1 << 20;
/// A call's number is loaded at most this far before the call.
const REACH: usize = 48;
/// Those that make a copy executable, or put it in place.
const CALLS: [i64; 3] = [
    libc::SYS_mprotect,
    libc::SYS_pkey_mprotect,
    libc::SYS_mremap,
];

pub fn has_own_calls(image: &Image) -> bool {
    image.code.iter().any(|range| {
        let mut starts = range.clone().step_by(PIECE as usize);
        starts.any(|start| {
            let length = (range.end - start).min(PIECE + REACH as u64);
            is_among(&image.bytes(start, length))
        })
    })
}

fn is_among(code: &[u8]) -> bool {
    let loads = CALLS.map(arch::loads_of_call_number);
    let is_load = |from: usize| {
        loads
            .iter()
            .flatten()
            .any(|it| code[from..].starts_with(it))
    };
    let calls = code.windows(arch::CALL_BYTES.len()).enumerate();
    calls
        .filter(|(_, bytes)| *bytes == arch::CALL_BYTES)
        .any(|(at, _)| (at.saturating_sub(REACH)..at).any(is_load))
}
