//! Heaps that are built as bytes. Each root is a mapping with a name.

use super::*;
use crate::allocators::heap::{Census, Slab};
use crate::image::{Bytes, PageMap};
use crate::log::Log;
use crate::objects::symbols::DebugFiles;
use proptest::prelude::*;
use std::collections::BTreeSet;
use std::ops::Range;

const HEAP: Range<u64> = 0x1000_0000..0x1001_0000;
const SIZE: u64 = 64;
const ROOTS: [(&str, u64); 2] = [("/first", 0x2000_0000), ("/second", 0x3000_0000)];

struct Row(u64);

impl Slab for Row {
    fn used_bytes(&self) -> u64 {
        self.0 * SIZE
    }

    fn in_use(&self) -> impl Iterator<Item = Range<u64>> {
        (0..self.0).map(|index| block(index)..block(index + 1))
    }
}

fn block(index: u64) -> u64 {
    HEAP.start + index * SIZE
}

/// A pointer is its block, its word in that, and its target. The roots point to one block each.
fn holders_of(count: u64, roots: [u64; 2], pointers: &[(u64, u64, u64)]) -> Vec<Holder> {
    let mut image = Bytes::default();
    image.map(HEAP, None);
    image.touch(HEAP);
    for ((name, start), target) in ROOTS.into_iter().zip(roots) {
        image.map(start..start + 0x1_0000, Some(name));
        image.write(start, &[block(target)]);
    }
    for &(from, word, to) in pointers {
        image.write(block(from) + 8 * word, &[block(to)]);
    }
    let mappings = image.detailed_mappings().unwrap();
    let page_map = PageMap::of(&image).unwrap();
    let mut census = Census::new([HEAP].into(), &page_map, &mappings, usize::MAX).unwrap();
    census.add_slab(&HEAP, &Row(count));
    let classes = &mut Classes::new(&image, &mappings);
    let heaps = Heaps {
        mappings,
        censuses: vec![("test", Ok(census))],
        of_runtimes: Default::default(),
    };
    let mut threads = Threads::default();
    threads.has_all_registers = true;
    let files = &mut Files {
        debug_files: DebugFiles::new(&[], Log::default()),
        root: None,
        budget: 0,
    };
    let reading = Reading::take(
        &image,
        heaps,
        threads,
        None,
        classes,
        Modules(Vec::new()),
        1 << 20,
    );
    reading
        .unwrap()
        .finish(None, classes, files)
        .unwrap()
        .holders
}

fn counts(holders: &[Holder]) -> Vec<(&str, u64)> {
    holders.iter().map(|it| (&*it.name, it.count)).collect()
}

#[test]
fn a_list_is_one_step_and_goes_to_whoever_has_its_head() {
    let forwards: Vec<_> = (0..99).map(|index| (index, 0, index + 1)).collect();
    let backwards = (0..99).map(|index| (index + 1, 1, index));
    let both_ways: Vec<_> = backwards.chain(forwards.clone()).collect();
    for links in [forwards, both_ways] {
        let holders = holders_of(100, [40, 0], &links);
        assert_eq!(counts(&holders), [("/second", 100)]);
        assert_eq!(holders[0].children[0].own_count, 100);
    }
}

#[test]
fn a_lost_structure_is_under_its_head_and_a_cycle_is_lost() {
    // 4 leads to 3 and then 2, and 5 and 6 to each other.
    let holders = holders_of(7, [0, 1], &[(4, 2, 3), (3, 3, 2), (5, 4, 6), (6, 5, 5)]);
    assert_eq!(
        counts(&holders),
        [("lost", 5), ("/first", 1), ("/second", 1)]
    );
    assert_eq!(holders[0].children[0].own_count, 2);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_block_has_one_holder_and_just_those_out_of_reach_are_lost(
        roots in [0..40u64, 0..40u64],
        words in prop::collection::btree_map((0..40u64, 0..3u64), 0..40u64, 0..70),
    ) {
        let pointers: Vec<_> = words.into_iter().map(|((from, word), to)| (from, word, to)).collect();
        let mut reached = BTreeSet::from(roots);
        while let Some(&(.., to)) = pointers.iter().find(|it| reached.contains(&it.0) && !reached.contains(&it.2)) {
            reached.insert(to);
        }
        let holders = holders_of(40, roots, &pointers);
        let lost = holders.iter().find(|it| it.name == "lost").map_or(0, |it| it.count);
        prop_assert_eq!(lost, 40 - reached.len() as u64);
        prop_assert_eq!(holders.iter().map(|it| it.bytes).sum::<u64>(), 40 * SIZE);
    }
}
