//! Turns the blocks that probes have seen into samples, for a stub that takes over.

use super::{Block, Heap};
use crate::analysis::leaks::Usage;
use crate::model::Weight;
use foldhash::quality::RandomState;
use std::hash::BuildHasher;

/// The stub names a resize by a number with this bit, and probes by the thread's id.
const OF_STUB: u32 = 1 << 31;

impl Heap {
    /// The stub hears only of the releases of the blocks in its table, which has room for `most`.
    /// If there are more, they are thinned as its own samples would be, so their sums stay unbiased.
    /// Returns the address and the level of each that stays, and the floor that it took.
    pub fn hand_over(&mut self, floor: u8, most: usize, usage: &mut Usage) -> (Vec<(u64, u8)>, u8) {
        self.freed_pages = None;
        // Nothing will tell how these have ended, and a resize hardly ever fails.
        let unfinished = self.resizing.extract_if(|&(tid, _), _| tid & OF_STUB == 0);
        for (_, (block, weight)) in unfinished {
            usage.release_resized(block, weight);
        }

        let random = RandomState::default();
        let with_level = |address: u64, block: Block, weight: Weight| {
            let uniform = ((random.hash_one(address) >> 11) + 1) as f64 / (1u64 << 53) as f64;
            let weight = weight.with_level(block.size(), uniform)?;
            Some(weight.dealt(|| random.hash_one(!address)))
        };
        let mut by_level = [0; 64];
        let resizing = self
            .resizing
            .iter()
            .map(|(key, &(block, weight))| (key.1, block, weight));
        for (address, block, weight) in self.placed().chain(resizing) {
            if let Some(level) = with_level(address, block, weight).and_then(Weight::level) {
                by_level[usize::from(level)] += 1;
            }
        }
        let fits = |&floor: &u8| by_level[floor.into()..].iter().sum::<usize>() <= most;
        let floor = (floor..63).find(fits).unwrap_or(63);

        let mut handed = Vec::new();
        let mut changes = Vec::new();
        let mut keep = |address: u64, block: Block, weight: &mut Weight| {
            let Some(sample) = with_level(address, block, *weight) else {
                return true;
            };
            let new = sample.thinned(floor);
            changes.push((block, *weight, new));
            handed.extend(new.and_then(Weight::level).map(|level| (address, level)));
            *weight = new.unwrap_or(*weight);
            new.is_some()
        };
        self.resizing
            .retain(|&(_, address), (block, weight)| keep(address, *block, weight));
        self.blocks.retain(|&address, &mut block| {
            let mut weight = self.weights.remove(&address).unwrap_or(Weight::EXACT);
            let stays = keep(address, block, &mut weight);
            self.weights.extend(stays.then_some((address, weight)));
            stays
        });
        usage.reweigh(&changes);
        (handed, floor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Hands over blocks of 100 bytes. Returns how many stay, and the bytes that those stand for.
    fn hand_over(blocks: u64, most: usize) -> (usize, u64) {
        let usage = &mut Usage::new(usize::MAX, None);
        let mut heap = Heap::default();
        for index in 1..=blocks {
            let block = (Block::new(100, 0, 1, 0), Weight::EXACT);
            heap.allocate(112 * index, Some(block), usage);
        }
        let (handed, _) = heap.hand_over(0, most, usage);
        let bytes = heap.blocks().map(|(_, weight)| weight.bytes(100)).sum();
        assert_eq!(usage.space.total.present(), bytes);
        for &(address, _) in &handed {
            heap.free(address, usage);
        }
        assert_eq!(heap.blocks().count(), 0, "a release would be missed");
        (handed.len(), bytes)
    }

    #[test]
    fn few_blocks_stay_exact_and_many_are_thinned_without_bias() {
        assert_eq!(hand_over(1000, 1000), (1000, 100_000));
        let (count, bytes) = hand_over(200_000, 20_000);
        assert!((9_000..=20_000).contains(&count), "{count}");
        assert!(bytes.abs_diff(20_000_000) < 1_200_000, "{bytes}");
    }
}
