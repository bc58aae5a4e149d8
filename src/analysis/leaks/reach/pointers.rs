//! Keeps the words of a process that might be pointers, with their places, in little memory.

use crate::allocators::glibc::could_be_free_size;
use crate::arch::descriptor::unscramble;
use std::ops::Range;

/// Memory is searched and kept in chunks of this size, which divides every page size.
pub const CHUNK: u64 = 4096;
pub const WORDS: usize = CHUNK as usize / 8;

/// Programs keep counters and types in the top 16 bits of a pointer.
pub fn untagged(word: u64) -> u64 {
    word & (u64::MAX >> 16)
}

/// A set of addresses, rounded out to whole megabytes. It ignores tags, and a test takes two loads
/// and no branch.
pub struct Sieve {
    /// For each 4 GiB, the number of its leaf. Leaf 0 is empty.
    leaf_numbers: Box<[u16]>,
    leaves: Vec<[bool; 1 << 12]>,
}

impl Default for Sieve {
    fn default() -> Self {
        Self {
            leaf_numbers: vec![0; 1 << 16].into(),
            leaves: vec![[false; 1 << 12]],
        }
    }
}

impl Sieve {
    /// The address just past the range is added too.
    pub fn add(&mut self, range: Range<u64>) {
        for megabyte in range.start >> 20..=range.end >> 20 {
            let number = &mut self.leaf_numbers[usize::from((megabyte >> 12) as u16)];
            if *number == 0 {
                *number = self.leaves.len() as u16;
                self.leaves.push([false; 1 << 12]);
            }
            self.leaves[usize::from(*number)][megabyte as usize % (1 << 12)] = true;
        }
    }

    fn has(&self, word: u64) -> bool {
        let number = self.leaf_numbers[usize::from((word >> 32) as u16)];
        self.leaves[usize::from(number)][(word >> 20) as usize % (1 << 12)]
    }
}

/// A chunk that holds at least one candidate: a word that has passed the sieve.
struct Chunk {
    address: u64,
    /// The index of its first candidate in `Pointers::values`.
    first: usize,
    candidates: Mask,
    /// The candidates, and other words, that come just after what could be the size of one of
    /// glibc's free chunks.
    after_size: Mask,
}

/// A bit for each word of a chunk.
#[derive(Default)]
struct Mask([u64; WORDS / 64]);

impl Mask {
    fn has(&self, word: usize) -> bool {
        self.0[word / 64] >> (word % 64) & 1 == 1
    }

    fn set(&mut self, word: usize, value: bool) {
        self.0[word / 64] |= u64::from(value) << (word % 64);
    }

    fn count_before(&self, word: usize) -> usize {
        let whole: u32 = self.0[..word / 64]
            .iter()
            .map(|bits| bits.count_ones())
            .sum();
        let rest = self
            .0
            .get(word / 64)
            .map_or(0, |bits| (bits & ((1 << (word % 64)) - 1)).count_ones());
        (whole + rest) as usize
    }
}

impl Chunk {
    /// The index of the first word at or after the address, or `WORDS` if there is none.
    fn word_from(&self, address: u64) -> usize {
        address.saturating_sub(self.address).min(CHUNK).div_ceil(8) as usize
    }
}

/// A place is not kept with each value, which would double the memory. The values are in one list,
/// in the order of their places, and each chunk has a bit for each of its words that gave one. So
/// the value of a word is as far beyond the chunk's first as there are bits set before the word's
/// own.
#[derive(Default)]
pub struct Pointers {
    pub sieve: Sieve,
    /// The secret with which glibc scrambles the stack and frame pointers in a `jmp_buf`.
    pub guard: u64,
    chunks: Vec<Chunk>,
    values: Vec<u64>,
}

impl Pointers {
    /// Takes one chunk. They must come in the order of their addresses.
    pub fn add(&mut self, address: u64, words: &[u64]) {
        let mut chunk = Chunk {
            address,
            first: self.values.len(),
            candidates: Mask::default(),
            after_size: Mask::default(),
        };
        for (index, &word) in words.iter().enumerate() {
            let unscrambled = unscramble(word, self.guard);
            let value = if self.sieve.has(word) {
                word
            } else if unscrambled == untagged(unscrambled) && self.sieve.has(unscrambled) {
                unscrambled
            } else {
                continue;
            };
            self.values.push(value);
            chunk.candidates.set(index, true);
            let pair = index & !1;
            chunk
                .after_size
                .set(pair, pair > 0 && could_be_free_size(words[pair - 1]));
        }
        if self.values.len() > chunk.first {
            self.chunks.push(chunk);
        }
    }

    pub fn bytes(&self) -> u64 {
        (size_of_val(&self.values[..]) + size_of_val(&self.chunks[..])) as u64
    }

    fn chunks_from(&self, address: u64) -> &[Chunk] {
        &self.chunks[self
            .chunks
            .partition_point(|chunk| chunk.address + CHUNK <= address)..]
    }

    /// Each candidate that is stored in the range: its place, and its value.
    pub fn stored_in(&self, range: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
        let chunks = self
            .chunks_from(range.start)
            .iter()
            .take_while(move |chunk| chunk.address < range.end);
        chunks.flat_map(move |chunk| {
            let words = chunk.word_from(range.start)..chunk.word_from(range.end);
            let values = &self.values[chunk.first + chunk.candidates.count_before(words.start)..];
            let places = words
                .filter(|&word| chunk.candidates.has(word))
                .map(|word| chunk.address + 8 * word as u64);
            places.zip(values.iter().copied())
        })
    }

    /// The last `count` candidates before a place, or as many as there are `within` that distance.
    pub fn last_before(&self, place: u64, count: usize, within: u64) -> Vec<(u64, u64)> {
        let mut distance = 64;
        loop {
            let mut found: Vec<_> = self
                .stored_in(place.saturating_sub(distance)..place)
                .collect();
            if found.len() >= count || distance >= within {
                return found.split_off(found.len().saturating_sub(count));
            }
            distance *= 4;
        }
    }

    pub fn at(&self, place: u64) -> Option<u64> {
        self.stored_in(place..place + 8)
            .next()
            .map(|(_, value)| value)
    }

    /// `pair` is the first of two words that start at a multiple of 16, and of which one is a
    /// candidate.
    pub fn follows_free_size(&self, pair: u64) -> bool {
        let chunk = self
            .chunks_from(pair)
            .first()
            .filter(|chunk| chunk.address <= pair);
        chunk.is_some_and(|chunk| chunk.after_size.has(chunk.word_from(pair)))
    }
}
