//! Takes our breakpoints and jumps out of the bytes that a hooking library has saved.
//!
//! Such a library keeps a function's first bytes, and writes them back when it removes its hook. That
//! may be long after the trace. A breakpoint among them would then kill the process, and so would
//! the first half of a jump.

use crate::arch::{BREAKPOINT, jump_target};
use crate::image::Memory;
use crate::target::ptracer::Edit;

/// Instructions begin at multiples of this.
const UNIT: usize = BREAKPOINT.len();
/// Data does not have this many given bytes by chance.
const SURE_BYTES: usize = 8;
/// A hook's shortest jump on x86-64. That on arm64 would leave only our own instruction to go by.
const FEWEST_BYTES: usize = if UNIT == 1 { 5 } else { SURE_BYTES };
/// How much is looked at on either side of a copy's start.
const SURROUNDINGS: usize = 16;

/// The first bytes of a function.
#[derive(Clone)]
pub struct Opening {
    pub entry: u64,
    pub original: Vec<u8>,
    /// As we have made them.
    pub changed: Vec<u8>,
}

impl Opening {
    pub fn first_change(&self) -> Option<usize> {
        let mut pairs = std::iter::zip(self.original.chunks(UNIT), self.changed.chunks(UNIT));
        Some(UNIT * pairs.position(|(original, changed)| original != changed)?)
    }

    /// What even the shortest copy has, if it has anything of ours.
    fn pattern(&self) -> Option<&[u8]> {
        let length = FEWEST_BYTES.max(self.first_change()? + UNIT);
        self.changed.get(..length)
    }

    pub fn is_copied_in(&self, bytes: &[u8]) -> bool {
        self.pattern().is_some_and(|it| bytes.starts_with(it))
    }

    /// The change that would mend the bytes at this address, if they are a copy.
    pub fn repair(&self, memory: &dyn Memory, address: u64) -> Option<Edit> {
        let mut old = memory.read_up_to(address, self.changed.len());
        if !self.is_copied_in(&old) || self.has_adjusted_jump(&old, address) {
            return None;
        }
        let pairs = std::iter::zip(old.chunks(UNIT), self.changed.chunks(UNIT));
        old.truncate(UNIT * pairs.take_while(|(copy, changed)| copy == changed).count());
        Some(Edit {
            address,
            new: self.original[..old.len()].into(),
            old,
            is_optional: true,
        })
    }

    /// A trampoline's jump to the stub works as it is, and may begin with the same bytes as ours.
    pub fn has_adjusted_jump(&self, copy: &[u8], address: u64) -> bool {
        let ours = self.jump_in(&self.changed, self.entry);
        ours.is_some() && self.jump_in(copy, address) == ours
    }

    /// Where a jump in the place of ours leads, in a copy that begins at this address.
    pub fn jump_in(&self, copy: &[u8], address: u64) -> Option<u64> {
        let offset = self.first_change()?;
        jump_target(copy.get(offset..)?, address + offset as u64)
    }
}

/// Writes as many of the bytes at `address` as fall into `code`, which begins at `start`.
pub fn overlay(code: &mut [u8], start: u64, address: u64, bytes: &[u8]) {
    let rest = code.get_mut(address.wrapping_sub(start) as usize..);
    for (byte, &new) in std::iter::zip(rest.unwrap_or_default(), bytes) {
        *byte = new;
    }
}

/// Whether the bytes may be the program's own, and be like a function's opening only by chance.
fn may_be_chance(memory: &dyn Memory, address: u64, old: &[u8]) -> bool {
    let before = memory.read_up_to(address - SURROUNDINGS as u64, SURROUNDINGS);
    let after = memory.read_up_to(address, SURROUNDINGS);
    // Gigabytes of random bytes have any five. A library's records have zeros too, as in pointers.
    let zeros = before.iter().chain(&after).filter(|&&it| it == 0).count();
    // On x86-64, compilers put breakpoints before a function, so as to align it.
    let is_padding = old.starts_with(&[0xcc])
        && (matches!(before.last(), Some(0xcc | 0xc3)) || (address + 1).is_multiple_of(16));
    is_padding || (old.len() < SURE_BYTES && zeros < 4)
}

/// Functions may begin alike but for the bytes that we have changed. The longest match decides, and
/// a tie is left alone, since a wrong instruction would be worse than a crash.
fn likeliest_repair(memory: &dyn Memory, address: u64, openings: &[Opening]) -> Option<Edit> {
    let repair = |opening: &Opening| opening.repair(memory, address);
    let mut edits: Vec<Edit> = openings.iter().filter_map(repair).collect();
    edits.sort_by_key(|edit| edit.old.len());
    let best = edits
        .pop()
        .filter(|it| !may_be_chance(memory, address, &it.old))?;
    let is_rival = |it: &Edit| it.old.len() == best.old.len() && it.new != best.new;
    (!edits.iter().any(is_rival)).then_some(best)
}

/// What to search for. That takes a read of all of the process's data, so do it only for functions
/// that show a sign of a hook.
pub fn patterns(openings: &[Opening]) -> Vec<Vec<u8>> {
    let patterns = openings.iter().filter_map(Opening::pattern);
    patterns.map(<[u8]>::to_vec).collect()
}

/// For those of the places that have a copy.
pub fn repairs(memory: &dyn Memory, places: &[u64], openings: &[Opening]) -> Vec<Edit> {
    let repair = |&place| likeliest_repair(memory, place, openings);
    places.iter().filter_map(repair).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const COPY: u64 = 0x20_0000;

    /// It has nothing but these bytes, of which the one at `SURROUNDINGS` is at `COPY`.
    struct Saved(Vec<u8>);

    impl Memory for Saved {
        fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
            let rest = &self.0[(address + SURROUNDINGS as u64 - COPY) as usize..];
            let count = rest.len().min(bytes.len());
            bytes[..count].copy_from_slice(&rest[..count]);
            count
        }
    }

    /// A function with a breakpoint at its entry, and these bytes under that and at offset 12.
    fn function(first: u8, later: u8) -> Opening {
        let mut original: Vec<u8> = (101..133).collect();
        (original[0], original[12]) = (first, later);
        Opening {
            entry: 0x10_0000,
            changed: [&BREAKPOINT, &original[UNIT..]].concat(),
            original,
        }
    }

    /// The first byte after the repair of a copy of the first function, amid bytes of `filling`.
    fn repaired(functions: &[Opening], saved: usize, filling: u8) -> Option<u8> {
        let around = [filling; SURROUNDINGS];
        let memory = Saved([&around, &functions[0].changed[..saved], &around].concat());
        likeliest_repair(&memory, COPY, functions).map(|edit| edit.new[0])
    }

    #[test]
    fn a_copy_is_at_least_as_long_as_a_jump() {
        assert_eq!(repaired(&[function(7, 1)], FEWEST_BYTES, 0), Some(7));
        assert_eq!(repaired(&[function(7, 1)], FEWEST_BYTES - 1, 0), None);
    }

    #[test]
    fn a_copy_that_fits_two_functions_is_left_alone() {
        let functions = [function(7, 1), function(9, 2)];
        assert_eq!(repaired(&functions, 12, 0), None);
        assert_eq!(repaired(&functions, 16, 0), Some(7));
    }

    #[test]
    fn a_few_bytes_amid_others_that_may_be_random_are_left_alone() {
        assert_eq!(repaired(&[function(7, 1)], SURE_BYTES - 1, 77), None);
        assert_eq!(repaired(&[function(7, 1)], SURE_BYTES, 77), Some(7));
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn the_padding_before_another_function_is_left_alone() {
        assert_eq!(repaired(&[function(7, 1)], 12, 0xcc), None);
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn a_jump_that_has_been_adjusted_is_left_alone() {
        let with_jump = |from: u64| {
            let distance = (0x30_0000 - (from + 8)) as u32;
            [&[0x48, 0x85, 0xff, 0xe9], &distance.to_le_bytes()[..]].concat()
        };
        let mut opening = function(7, 1);
        opening.original[..3].copy_from_slice(&[0x48, 0x85, 0xff]);
        opening.changed = [&with_jump(opening.entry), &opening.original[8..]].concat();
        let is_repaired = |copy: &[u8]| {
            let memory = Saved([&[0; SURROUNDINGS], copy].concat());
            opening.repair(&memory, COPY).is_some()
        };
        assert!(is_repaired(&opening.changed[..5]));
        assert!(!is_repaired(&with_jump(COPY)));
    }
}
