//! The pages on which a tracked block has been freed. Every release comes through here, so it has
//! to be quick.

use foldhash::HashMap;
use std::ops::Range;

/// Any page size is a multiple of this.
const UNIT: u64 = 4096;
const GROUP: u64 = 64 * UNIT;
/// A block of this size goes back to the kernel, under any allocator.
const LARGEST: u64 = 1 << 30;
const SMALLEST_MAPPED: u64 = 128 << 10;

/// The room to align a block counts towards its size.
pub fn may_be_mapped(address: u64, size: u64) -> bool {
    size.saturating_add(1 << address.trailing_zeros().min(30)) >= SMALLEST_MAPPED - UNIT
}

#[derive(Default)]
pub struct FreedPages {
    /// Of blocks that any allocator keeps in its heap.
    pub small: PageSet,
    /// Of blocks that it may have mapped by themselves, and unmapped when they were freed.
    pub large: PageSet,
}

impl FreedPages {
    pub fn add(&mut self, address: u64, size: u64) {
        // glibc maps a large block by itself, just after its header, and unmaps it at once.
        // Anything may take its place.
        let is_mapped = size >= SMALLEST_MAPPED && address % UNIT == 16;
        if size > LARGEST || is_mapped {
            return;
        }
        if may_be_mapped(address, size) {
            &mut self.large
        } else {
            &mut self.small
        }
        .add(address, size);
    }
}

/// A bit for each unit, in groups by their address.
#[derive(Default)]
pub struct PageSet {
    groups: HashMap<u64, u64>,
    /// The end of the last unit that was added. Most blocks are freed near the one before.
    last_end: u64,
}

impl PageSet {
    fn add(&mut self, address: u64, size: u64) {
        let mut unit = address / UNIT;
        let last = address.saturating_add(size.max(1) - 1) / UNIT;
        if std::mem::replace(&mut self.last_end, last + 1) == last + 1 && unit == last {
            return;
        }
        while unit <= last {
            let count = (last - unit + 1).min(64 - unit % 64);
            *self.groups.entry(unit / 64).or_default() |= u64::MAX >> (64 - count) << (unit % 64);
            unit += count;
        }
    }

    /// In order, and rounded out to whole pages.
    pub fn runs(&self) -> Vec<Range<u64>> {
        let mut groups: Vec<(u64, u64)> = self
            .groups
            .iter()
            .map(|(&group, &bits)| (group * GROUP, bits))
            .collect();
        groups.sort_unstable();
        let page_size = procfs::page_size();
        let mut runs = Vec::<Range<u64>>::new();
        for (start, bits) in groups {
            for address in (0..64)
                .filter(|bit| bits >> bit & 1 == 1)
                .map(|bit| start + bit * UNIT)
            {
                let page = address - address % page_size;
                match runs.last_mut() {
                    Some(last) if last.end >= page => last.end = page + page_size,
                    _ => runs.push(page..page.saturating_add(page_size)),
                }
            }
        }
        runs
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_block_marks_every_page_that_it_touches() {
        let mut pages = super::PageSet::default();
        pages.add(0x3_0008, 0x10_0000);
        pages.add(0x50_0000, 0);
        assert_eq!(pages.runs(), [0x3_0000..0x13_1000, 0x50_0000..0x50_1000]);
    }
}
