//! Leads a program's copy of a function's first instructions past a breakpoint that is in it.

use super::instruction::{BYTES, branch, decode, direct_target};

/// Whether the first instruction does the same at any address.
pub fn runs_anywhere(code: &[u8]) -> bool {
    decode(code, 0)
        .is_some_and(|at| direct_target(&at).is_none() && at.relative_address().is_none())
}

/// Code for `place` that branches as the first instruction of `code` did at `original`, and
/// otherwise goes on after the breakpoint at `copy`. None for any other kind of instruction.
pub fn detour(code: &[u8], original: u64, _resume: u64, copy: u64, place: u64) -> Option<Vec<u8>> {
    let at = decode(code, original)?;
    let target = direct_target(&at)?;
    let distance_bits = match at.word >> 24 {
        0x14..=0x17 => return any_jump(place, target),
        // b.cond, cbz and cbnz
        0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => 19,
        // tbz and tbnz
        0x36 | 0x37 | 0xb6 | 0xb7 => 14,
        _ => return None,
    };
    let distance_field = ((1 << distance_bits) - 1) << 5;
    let over_the_next = (at.word & !distance_field) | 2 << 5;
    let words = [
        over_the_next,
        branch(place + BYTES, copy + BYTES)?,
        branch(place + 2 * BYTES, target)?,
    ];
    Some(words.into_iter().flat_map(u32::to_le_bytes).collect())
}

/// None if it is out of reach.
pub fn any_jump(from: u64, to: u64) -> Option<Vec<u8>> {
    Some(branch(from, to)?.to_le_bytes().into())
}
