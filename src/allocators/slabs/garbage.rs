//! What the unit tests of the readers share: a look at a census, and damage to a heap.

use crate::allocators::heap::{Census, HeapReader};
use crate::image::{Bytes, ProcessImage, WordReader};
use anyhow::Result;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use std::ops::Range;

/// Its list is sorted.
pub fn census_of(heap: &dyn HeapReader, image: &Bytes) -> Result<Option<Census>> {
    let reader = &mut WordReader::of(image)?;
    let Some(mut census) = heap.list(reader, &image.detailed_mappings()?, usize::MAX)? else {
        return Ok(None);
    };
    census.list.sort();
    Ok(Some(census))
}

/// The start and the size of each block in use.
pub fn blocks_of(census: &Census) -> Vec<(u64, u64)> {
    census.list.iter().map(|it| (it.start, it.size())).collect()
}

/// Overwrites words in those places with numbers, with pointers to one another, and with what they
/// held but for a bit. The reader must come to an end, and count no more than there is.
pub fn survives_damage(heap: &dyn HeapReader, image: &Bytes, places: &[Range<u64>]) {
    let words: Vec<u64> = places.iter().flat_map(|it| it.clone().step_by(8)).collect();
    let value = prop_oneof![any::<u64>(), 0..300_u64, select(words.clone())];
    let change = (select(words), value, proptest::option::of(0..64_u32));
    let mut runner = TestRunner::new(Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(25),
        failure_persistence: None,
        ..Config::default()
    });
    let outcome = runner.run(&proptest::collection::vec(change, 1..6), |changes| {
        let mut image = image.clone();
        for (address, value, bit) in changes {
            let old = WordReader::of(&image).unwrap().word(address).unwrap();
            image.write(address, &[bit.map_or(value, |bit| old ^ 1 << bit)]);
        }
        if let Ok(Some(census)) = census_of(heap, &image) {
            let split = &census.split;
            let resident = census.resident.amount().bytes;
            prop_assert!(split.free.bytes + split.bookkeeping.bytes <= resident);
            prop_assert!(super::without(&census.unknown, &split.memory).is_empty());
        }
        Ok(())
    });
    outcome.unwrap();
}
