//! Small heaps of mimalloc, built as bytes. Each has one page, with eight blocks of 2 KiB.

use super::Mimalloc;
use super::pages::SLICE;
use crate::allocators::heap::Census;
use crate::allocators::slabs::garbage::{self, blocks_of};
use crate::image::Bytes;
use std::ops::Range;

const MIB: u64 = 1 << 20;
const DATA: u64 = 0x5000_0000_0000;
const MAIN_HEAP: u64 = DATA + 1024;
/// Of a segment or an arena.
const START: u64 = 0x200_0000_0000;
const PAGE: u64 = START + 2 * SLICE;
const SIZE: u64 = 2048;
const MAP: u64 = 0x6000_0000_0000;
const LEAF: u64 = MAP + 3 * MIB;

fn block(index: u64) -> u64 {
    PAGE + SIZE * index
}

/// Blocks 1 and 2 are on the chain of free blocks, 3 has been freed by its own thread, and 4 by
/// another. A slice after the page is free and resident.
fn with_blocks() -> Bytes {
    let mut image = Bytes::default();
    image.map(START..START + 32 * MIB, None);
    image.map(DATA..DATA + SLICE, Some("/lib/libmimalloc.so"));
    image.touch(PAGE..PAGE + 2 * SLICE);
    image.write(block(1), &[block(2)]);
    image
}

const RECORDS: u64 = START + 8 * 33;

/// Block 5 is on the heap's chain of delayed frees.
fn release_2_0() -> Bytes {
    const COOKIE: u64 = 0x1234_5678_9abc_def1;
    let mut image = with_blocks();
    let sizes = [
        8, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224,
    ];
    image.write(
        MAIN_HEAP + 1040,
        sizes.map(|size| [0, 0, size]).as_flattened(),
    );
    image.write(MAIN_HEAP + 2840, &[block(5), 0, 0, COOKIE]);
    image.write(RECORDS - 56, &[1, START ^ COOKIE, 512, 2, 0, 512, 0, 2]);
    let counts = 32 << 32 | 8 << 16;
    let page = [
        1,
        counts,
        block(1),
        SIZE << 32 | 5,
        block(3),
        block(4) | 2,
        MAIN_HEAP,
    ];
    image.write(RECORDS + 2 * 80, &page);
    image.write(RECORDS + 3 * 80, &[509]);
    image
}

const RECORD: u64 = START + 256;

/// Block 5 is in a batch that a thread has yet to hand over.
fn release_3_7() -> Bytes {
    let mut image = with_blocks();
    image.map(MAP..MAP + 4 * MIB, None);
    image.write(DATA, &[MAP, START + SLICE]);
    image.write(START + SLICE, &[START, 0, 0, DATA, 0, START, 512, 2]);
    image.write(
        MAP + 88,
        &[(MAP + 88 + 2 * MIB).next_multiple_of(procfs::page_size())],
    );
    image.write(MAP + 88 + 8 * (START >> 29), &[LEAF]);
    image.write(LEAF + 16, &[RECORD]);
    let counts = 32 << 16 | 8;
    let page = [
        0,
        PAGE,
        block(1),
        block(3),
        SIZE,
        5,
        RECORD,
        counts,
        block(4) | 1,
        MAIN_HEAP,
    ];
    image.write(RECORD, &page);
    image.write(MAIN_HEAP + 4096, &[RECORD, block(5), block(5), 1]);
    image
}

fn census_of(image: &Bytes) -> Census {
    garbage::census_of(&Mimalloc, image).unwrap().unwrap()
}

#[test]
fn blocks_on_any_chain_are_free() {
    for image in [release_2_0(), release_3_7()] {
        let census = census_of(&image);
        assert_eq!(blocks_of(&census), [0, 6, 7].map(|it| (block(it), SIZE)));
        assert_eq!(census.split.free.bytes, 2 * SLICE - 3 * SIZE);
        assert_eq!(census.split.returnable, SLICE);
        assert!(census.structures.contains(&MAIN_HEAP) && census.unknown.is_empty());
    }
    assert!(matches!(
        garbage::census_of(&Mimalloc, &with_blocks()),
        Ok(None)
    ));
}

#[test]
fn a_page_whose_chain_leads_elsewhere_is_unknown() {
    for mut image in [release_2_0(), release_3_7()] {
        image.write(block(2), &[block(2) + 8]);
        let census = census_of(&image);
        assert_eq!(blocks_of(&census), []);
        assert!(census.unknown.iter().eq([&(PAGE..PAGE + SLICE)]));
    }
}

#[test]
fn damage_is_survived() {
    let with_links = |places: &[Range<u64>]| {
        let links = (0..8).map(|index| block(index)..block(index) + 8);
        Vec::from_iter(links.chain(places.iter().cloned()))
    };
    let of_2 = [RECORDS - 56..RECORDS + 8, RECORDS + 160..RECORDS + 280];
    garbage::survives_damage(&Mimalloc, &release_2_0(), &with_links(&of_2));
    let of_3 = [
        RECORD..RECORD + 80,
        START + SLICE..START + SLICE + 64,
        LEAF..LEAF + 32,
    ];
    garbage::survives_damage(&Mimalloc, &release_3_7(), &with_links(&of_3));
}
