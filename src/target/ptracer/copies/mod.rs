//! Recognises one of our breakpoints in a copy that is at another address than its original.
//!
//! There are two kinds. A *long* copy has much of the code around the breakpoint. A *trampoline* has
//! only a function's first instructions and a jump back to the rest, and is what a library makes
//! before it overwrites those instructions with a jump to its hook. A program may have breakpoints
//! of its own, so nothing less counts.

mod hooks;
pub mod in_file;
pub mod saved;
pub mod search;
mod sweep;

pub use hooks::{Signs, jumps_to_stub};
pub use sweep::Sweep;

use super::{Breakpoint, Edit};
use crate::arch::{self, BREAKPOINT};
use crate::image::Memory;

/// How much of the code on either side of a breakpoint is kept.
pub const BEFORE: usize = 16;
pub const AFTER: usize = 32;
/// A long copy has at least this many of those bytes.
const LEAST_OF_LONG_COPY: usize = 28;
/// A trampoline ends within this many bytes of the breakpoint.
const LONGEST_TRAMPOLINE: usize = 48;
/// The room for one detour.
const SLOT: u64 = 64;
/// Instructions, and so breakpoints, begin at multiples of this.
const UNIT: usize = BREAKPOINT.len();

/// The changes that make the code at `address` do what its original did, in the order in which they
/// must be made. None unless it is a copy of one of the breakpoints, and can be repaired.
pub fn repairs(memory: &dyn Memory, address: u64, breakpoints: &[Breakpoint]) -> Option<Vec<Edit>> {
    let after = memory.read_up_to(address, LONGEST_TRAMPOLINE);
    if !after.starts_with(&BREAKPOINT) || breakpoints.iter().any(|it| it.address == address) {
        return None;
    }
    let before = memory.read_up_to(address.wrapping_sub(BEFORE as u64), BEFORE);
    let with_likeness = |it| (likeness(&before, &after, it), it);
    let mut candidates: Vec<_> = breakpoints.iter().map(with_likeness).collect();
    candidates.retain(|&(equal, _)| equal > 0);
    candidates.sort_by_key(|&(equal, _)| std::cmp::Reverse(equal));
    let put_back = |breakpoint: &Breakpoint| {
        vec![Edit {
            address,
            old: after[..after.len().min(2 * UNIT)].into(),
            new: breakpoint.original().into(),
            is_optional: true,
        }]
    };

    let &(most_equal, likest) = candidates.first()?;
    if most_equal >= LEAST_OF_LONG_COPY {
        return Some(put_back(likest));
    }
    let (breakpoint, way_back) = candidates
        .iter()
        .find_map(|&(_, it)| Some((it, way_back(&after, address, it.address)?)))?;
    detour(
        memory,
        address,
        &after[..way_back.end],
        breakpoint,
        way_back.target,
    )
    .or_else(|| arch::runs_anywhere(&breakpoint.after).then(|| put_back(breakpoint)))
}

/// Whether the code around the breakpoint's own address is, for the most part, what its file has.
pub fn has_surroundings(memory: &dyn Memory, breakpoint: &Breakpoint) -> bool {
    let before = memory.read_up_to(breakpoint.address.wrapping_sub(BEFORE as u64), BEFORE);
    let after = memory.read_up_to(breakpoint.address, AFTER);
    let whole = likeness(&breakpoint.before, &breakpoint.after, breakpoint);
    2 * likeness(&before, &after, breakpoint) > whole
}

/// Whether `address` is in a trampoline that has the code at `original` just as that is now.
pub fn is_verbatim_trampoline(memory: &dyn Memory, address: u64, original: u64) -> bool {
    let copy = memory.read_up_to(address, LONGEST_TRAMPOLINE);
    way_back(&copy, address, original).is_some_and(|way| {
        let code = memory.read_up_to(original, (way.target - original) as usize);
        address != original && !code.is_empty() && copy.starts_with(&code)
    })
}

/// How many of the bytes on either side of a breakpoint are those around this one.
fn likeness(before: &[u8], after: &[u8], breakpoint: &Breakpoint) -> usize {
    let forward = after.chunks(UNIT).zip(breakpoint.after.chunks(UNIT));
    let backward = before.rchunks(UNIT).zip(breakpoint.before.rchunks(UNIT));
    equal_bytes(forward.skip(1)) + equal_bytes(backward)
}

/// Up to the first difference. Another breakpoint in the copy is no difference, but no evidence
/// either, since code is padded with them.
fn equal_bytes<'a>(pairs: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> usize {
    pairs
        .filter(|(copy, _)| *copy != BREAKPOINT)
        .take_while(|(copy, original)| copy == original)
        .count()
        * UNIT
}

/// A trampoline's jump to the rest of its function.
struct WayBack {
    target: u64,
    /// The offset in the copy at which the jump, or its pointer, ends.
    end: usize,
}

fn way_back(copy: &[u8], address: u64, original: u64) -> Option<WayBack> {
    let rest = original + 1..=original + AFTER as u64;
    (UNIT..copy.len()).step_by(UNIT).find_map(|offset| {
        let bytes = &copy[offset..];
        let direct = arch::jump_target(bytes, address + offset as u64).map(|target| WayBack {
            target,
            end: copy.len().min(offset + arch::JUMP_BYTES),
        });
        let by_pointer = bytes.first_chunk().map(|&word| WayBack {
            target: u64::from_ne_bytes(word),
            end: offset + 8,
        });
        let mut ways = direct.into_iter().chain(by_pointer);
        ways.find(|way| rest.contains(&way.target))
    })
}

/// The copier could not see which instruction the breakpoint stood for, so it has not adjusted that
/// to its new address. The trampoline gets a jump to instructions that have been.
fn detour(
    memory: &dyn Memory,
    address: u64,
    trampoline: &[u8],
    breakpoint: &Breakpoint,
    resume: u64,
) -> Option<Vec<Edit>> {
    let blank = vec![0; SLOT as usize];
    let spare = breakpoint.spare();
    let place = (spare.start.next_multiple_of(SLOT)..spare.end.saturating_sub(SLOT - 1))
        .step_by(SLOT as usize)
        .find(|&place| memory.read_up_to(place, blank.len()) == blank)?;
    let code = arch::detour(
        &breakpoint.after,
        breakpoint.address,
        resume,
        address,
        place,
    )
    .filter(|code| code.len() <= blank.len())?;
    let jump = arch::any_jump(address, place).filter(|jump| jump.len() <= trampoline.len())?;
    let edit = |address, old: &[u8], new: &[u8]| Edit {
        address,
        old: old.into(),
        new: new.into(),
        is_optional: false,
    };
    // No thread gets past the breakpoint until that is replaced, so it goes last.
    Some(vec![
        edit(place, &blank, &code),
        edit(address + UNIT as u64, &trampoline[UNIT..], &jump[UNIT..]),
        edit(address, &BREAKPOINT, &jump[..UNIT]),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const ORIGINAL: u64 = 0x10_0000;
    const COPY: u64 = 0x20_0000;

    /// It has nothing but these bytes, of which the one at `BEFORE` is at `COPY`.
    struct OnlyCopy(Vec<u8>);

    impl Memory for OnlyCopy {
        fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
            let offset = address.wrapping_sub(COPY - BEFORE as u64) as usize;
            let rest = self.0.get(offset..).unwrap_or_default();
            let count = rest.len().min(bytes.len());
            bytes[..count].copy_from_slice(&rest[..count]);
            count
        }
    }

    fn breakpoint() -> Breakpoint {
        Breakpoint {
            address: ORIGINAL,
            before: std::array::from_fn(|index| 1 + index as u8),
            after: std::array::from_fn(|index| 101 + index as u8),
            ..Breakpoint::default()
        }
    }

    /// With so many of the original's bytes after the breakpoint, and none before it.
    fn copy(bytes: usize, rest: &[u8]) -> OnlyCopy {
        let after = &breakpoint().after[UNIT..UNIT + bytes];
        OnlyCopy([&[0; BEFORE][..], &BREAKPOINT, after, rest].concat())
    }

    #[test]
    fn a_long_copy_gets_the_original_instruction() {
        let edits = repairs(&copy(28, &[]), COPY, &[breakpoint()]).unwrap();
        assert_eq!(edits.len(), 1);
        assert_eq!(edits[0].new, breakpoint().original());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_programs_own_breakpoint_is_left(alike in 0..20usize, rest in any::<[u8; 32]>()) {
            prop_assert!(repairs(&copy(alike, &rest), COPY, &[breakpoint()]).is_none());
        }
    }
}
