//! Where each of many chunks leads.
//!
//! A GiB can hold 33 million of them, and a hash map of those would be larger than the heap. So a
//! chunk's address is kept as one bit.

use super::arena::HEADER;
use foldhash::HashMap;

/// A chunk can start at 64 places in this many bytes.
const STRETCH_BYTES: u64 = 64 * HEADER;
const TAKEN: u64 = u64::MAX;

struct Stretch {
    /// A bit for each place where one of the chunks starts.
    places: u64,
    /// The index of the first one's link.
    first: usize,
}

/// The number of a chunk's stretch, and its bit there.
fn place_of(chunk: u64) -> (u64, u64) {
    (chunk / STRETCH_BYTES, 1 << (chunk % STRETCH_BYTES / HEADER))
}

#[derive(Default)]
pub struct LinkList {
    stretches: Vec<(u64, Stretch)>,
    links: Vec<u64>,
}

impl LinkList {
    /// The chunks of a page have to come together, and in order.
    #[inline]
    pub fn add(&mut self, chunk: u64, link: u64) {
        let (number, bit) = place_of(chunk);
        match self.stretches.last_mut() {
            Some((last, stretch)) if *last == number => stretch.places |= bit,
            _ => self.stretches.push((
                number,
                Stretch {
                    places: bit,
                    first: self.links.len(),
                },
            )),
        }
        self.links.push(link);
    }

    pub fn into_table(self) -> LinkTable {
        LinkTable {
            stretches: self.stretches.into_iter().collect(),
            links: self.links,
        }
    }
}

pub struct LinkTable {
    stretches: HashMap<u64, Stretch>,
    links: Vec<u64>,
}

impl LinkTable {
    fn index_of(&self, chunk: u64) -> Option<usize> {
        let (number, bit) = place_of(chunk);
        let stretch = self
            .stretches
            .get(&number)
            .filter(|it| it.places & bit != 0)?;
        Some(stretch.first + (stretch.places & (bit - 1)).count_ones() as usize)
    }

    /// Whether it has been taken or not.
    fn has(&self, chunk: u64) -> bool {
        self.index_of(chunk).is_some()
    }

    /// Each link is given only once, so a list that goes round in a circle comes to an end.
    pub fn take(&mut self, chunk: u64) -> Option<u64> {
        let index = self.index_of(chunk)?;
        Some(std::mem::replace(&mut self.links[index], TAKEN)).filter(|&link| link != TAKEN)
    }

    /// The chunks that have not been taken and lead to another of the table's.
    pub fn linked(&self) -> Vec<u64> {
        let starts = self.stretches.keys().map(|number| number * STRETCH_BYTES);
        let chunks =
            starts.flat_map(|start| (start..start + STRETCH_BYTES).step_by(HEADER as usize));
        let link_of = |chunk| Some(self.links[self.index_of(chunk)?]).filter(|&link| link != TAKEN);
        chunks
            .filter(|&chunk| link_of(chunk).is_some_and(|link| self.has(link)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_link_is_found_once_and_no_other_chunk_has_one() {
        let chunks = [0x9000, 0x9020, 0x93f0, 0x9400, 0x9ff0, 0x2010, 0x2030];
        let mut list = LinkList::default();
        chunks.iter().for_each(|&chunk| list.add(chunk, 2 * chunk));
        let mut table = list.into_table();
        assert_eq!(
            [0x9010, 0x2000, 0x5000].map(|chunk| table.take(chunk)),
            [None; 3]
        );
        assert_eq!(
            chunks.map(|chunk| table.take(chunk)),
            chunks.map(|chunk| Some(2 * chunk))
        );
        assert_eq!(chunks.map(|chunk| table.take(chunk)), [None; 7]);
    }
}
