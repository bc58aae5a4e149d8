//! glibc's descriptor of a thread. It lies just below the thread pointer, and thread-local storage
//! above. Its size depends on the version, but these offsets do not.

use crate::arch::Words;
use std::ops::Range;

const ALIGNMENT: usize = 16;
/// Its links in the list of stacks that are in use, or in that of the saved ones.
pub const LIST: u64 = 0xc0;
/// 32 bits, which say how far it has come in exiting.
pub const FLAGS: u64 = 0x108;
/// The first block of its `pthread_setspecific` values, and then a pointer to that block.
const FIRST_KEYS: u64 = 0x110;
const KEY_BLOCKS: u64 = 0x310;
const SIZES: Range<u64> = 0x600..0xc00;

// These are from the thread pointer.
pub const STORAGE_TABLE: u64 = 0;
/// The descriptor's fields, in glibc and in musl.
pub const FIELDS: Range<i64> = -1280..0;
/// The start of thread-local storage, as far as an allocator's is likely to be.
pub const STORAGE: Range<i64> = 0..8192;
/// How far the memory that a thread is given can reach above it.
pub const MOST_ABOVE: u64 = 16 << 20;

/// The descriptors that seem to have a part in these words, since one of them points to the keys
/// just before it.
pub fn found_in(address: u64, words: &[u64]) -> impl Iterator<Item = u64> {
    let places = (address..)
        .step_by(ALIGNMENT)
        .zip(words.iter().step_by(ALIGNMENT / 8));
    let marks =
        places.filter(|&(place, word)| place.wrapping_sub(*word) == KEY_BLOCKS - FIRST_KEYS);
    marks.filter_map(|(place, _)| place.checked_sub(KEY_BLOCKS))
}

/// The word at the thread pointer leads to a table, which has its length before it, and leads back
/// to the storage.
pub fn thread_pointer(reader: &mut impl Words, descriptor: u64) -> Option<u64> {
    let words = reader.words_at(descriptor + SIZES.start, SIZES.step_by(8).count())?;
    let places = (descriptor + SIZES.start..)
        .step_by(ALIGNMENT)
        .zip(words.into_iter().step_by(ALIGNMENT / 8));
    let mut tables = places.filter(|&(_, word)| word >= 1 << 16 && word.is_multiple_of(16));
    let is_table = |&(place, table): &(u64, u64)| {
        let Some(words) = reader.words_at(table - 16, 32) else {
            return false;
        };
        let is_storage = |entry: &u64| (16..MOST_ABOVE).contains(&entry.wrapping_sub(place));
        (1..1 << 16).contains(&words[0]) && words[4..].iter().step_by(2).any(is_storage)
    };
    tables.find(is_table).map(|(place, _)| place)
}

/// The part of a thread's memory that is its thread-local storage, and is not below the descriptor.
pub fn storage_above(thread_pointer: u64, end: u64) -> Range<u64> {
    (thread_pointer + 16).min(end)..end
}

/// glibc takes it from the second half of the random bytes that the kernel gives a new program.
/// `random_bytes` finds their address.
pub fn pointer_guard(
    reader: &mut impl Words,
    random_bytes: impl FnOnce() -> Option<u64>,
    _thread_pointer: u64,
) -> Option<u64> {
    let address = random_bytes()?.checked_add(8)?;
    // They need not be aligned.
    let words = reader.words_at(address - address % 8, 2)?;
    Some(((u128::from(words[1]) << 64 | u128::from(words[0])) >> (address % 8 * 8)) as u64)
}

/// Undoes what `setjmp` does to a pointer.
pub fn unscramble(word: u64, guard: u64) -> u64 {
    word ^ guard
}
