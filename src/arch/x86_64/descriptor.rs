//! glibc's descriptor of a thread, to which the thread pointer points. These offsets are the same
//! in every version.

use crate::arch::Words;
use std::ops::Range;

const ALIGNMENT: usize = 64;
const POINTER_GUARD: u64 = 0x30;
/// Its links in the list of stacks that are in use, or in that of the saved ones.
pub const LIST: u64 = 0x2c0;
/// 32 bits, which say how far it has come in exiting.
pub const FLAGS: u64 = 0x308;

// These are from the thread pointer.
pub const STORAGE_TABLE: u64 = 8;
/// The descriptor's fields, in glibc and in musl.
pub const FIELDS: Range<i64> = 0..2048;
/// The start of thread-local storage, as far as an allocator's is likely to be.
pub const STORAGE: Range<i64> = -8192..0;
/// How far the memory that a thread is given can reach above it.
pub const MOST_ABOVE: u64 = 16 << 10;

/// The descriptors that seem to be in these words, since their first and third are their own
/// address.
pub fn found_in(address: u64, words: &[u64]) -> impl Iterator<Item = u64> {
    let places = (address..)
        .step_by(ALIGNMENT)
        .zip(words.chunks_exact(ALIGNMENT / 8));
    places
        .filter(|&(place, words)| words[0] == place && words[2] == place)
        .map(|(place, _)| place)
}

pub fn thread_pointer(_reader: &mut impl Words, descriptor: u64) -> Option<u64> {
    Some(descriptor)
}

/// The part of a thread's memory that is its thread-local storage, and is not below the descriptor.
pub fn storage_above(_thread_pointer: u64, end: u64) -> Range<u64> {
    end..end
}

pub fn pointer_guard(
    reader: &mut impl Words,
    _random_bytes: impl FnOnce() -> Option<u64>,
    thread_pointer: u64,
) -> Option<u64> {
    reader
        .words_at(thread_pointer.wrapping_add(POINTER_GUARD), 1)?
        .pop()
}

/// Undoes what `setjmp` does to a pointer.
pub fn unscramble(word: u64, guard: u64) -> u64 {
    word.rotate_right(17) ^ guard
}
