//! The size classes, and the central list that each has. These two static tables are what tcmalloc
//! is recognised by.

use crate::allocators::slabs::statics;
use crate::image::WordReader;
use std::ops::Range;

/// A span's record has eight bits for its class.
const MOST_CLASSES: u64 = 256;
const FEWEST_CLASSES: usize = 32;

// A central list has a lock, its class, the heads of two rings of spans, two counts, and then the
// transfer cache.
const CENTRAL_BYTES: u64 = 1216;
const CLASS_OFFSET: u64 = 8;
const RING_OFFSETS: [u64; 2] = [16, 64];
const BATCHES_OFFSET: u64 = 128;
const MOST_BATCHES: usize = 64;
/// The head of a ring is shaped like a span's record, which has the link to the next here.
const NEXT_OFFSET: u64 = 16;

pub struct Classes {
    /// By class. Class 0 is that of large blocks, and has 0.
    pub sizes: Vec<u64>,
    pub central_lists: Range<u64>,
}

impl Classes {
    pub fn find(reader: &mut WordReader, data: &Range<u64>) -> Option<Self> {
        let sizes = find_sizes(reader, data)?;
        let count = sizes.len() as u64;
        // Class 0 has a list too. Its rings are always empty, and so link to themselves.
        let start = statics::words(reader, data, |at, to| to == at - NEXT_OFFSET)
            .into_iter()
            .map(|ring| ring.to - RING_OFFSETS[0])
            .find(|start| {
                (0..count).all(|class| {
                    let place = start + class * CENTRAL_BYTES + CLASS_OFFSET;
                    reader.word(place).is_ok_and(|word| word == class)
                })
            })?;
        Some(Self {
            sizes,
            central_lists: start..start + count * CENTRAL_BYTES,
        })
    }

    pub fn each_central_list(&self) -> impl Iterator<Item = u64> {
        self.central_lists.clone().step_by(CENTRAL_BYTES as usize)
    }

    /// The record of the first span in each ring.
    pub fn some_spans(&self, reader: &mut WordReader) -> Vec<u64> {
        self.each_central_list()
            .flat_map(|list| RING_OFFSETS.map(|ring| list + ring + NEXT_OFFSET))
            .filter_map(|link| reader.word(link).ok())
            .filter(|record| !self.central_lists.contains(record))
            .collect()
    }
}

/// The first and the last block of each batch in a central list's transfer cache.
pub fn batches(reader: &mut WordReader, central_list: u64) -> Vec<(u64, u64)> {
    let Ok(words) = reader.fresh_words(central_list + BATCHES_OFFSET, 2 * MOST_BATCHES + 1) else {
        return Vec::new();
    };
    let filled = words[2 * MOST_BATCHES] as u32;
    let ends = words.chunks_exact(2).map(|ends| (ends[0], ends[1]));
    ends.take(filled as usize).collect()
}

/// The table has 32 bits for each size. It rises from 0, 8 and 16 to a power of two.
fn find_sizes(reader: &mut WordReader, data: &Range<u64>) -> Option<Vec<u64>> {
    const FROM_CLASS_0: u64 = 8 << 32;
    const FROM_CLASS_1: u64 = 16 << 32 | 8;
    let starts = statics::words(reader, data, |_, word| {
        word == FROM_CLASS_0 || word == FROM_CLASS_1
    });
    starts.into_iter().find_map(|start| {
        let table = start.at - if start.to == FROM_CLASS_1 { 4 } else { 0 };
        let mut sizes = vec![0];
        for place in (1..MOST_CLASSES).map(|class| table + 4 * class) {
            let size = reader.word(place / 8 * 8).ok()? >> (place % 8 * 8) & 0xffff_ffff;
            if size <= sizes[sizes.len() - 1] || !size.is_multiple_of(8) {
                break;
            }
            sizes.push(size);
        }
        (sizes.len() >= FEWEST_CLASSES && sizes[sizes.len() - 1].is_power_of_two()).then_some(sizes)
    })
}
