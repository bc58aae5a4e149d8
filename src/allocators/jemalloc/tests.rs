//! A small heap of jemalloc 5.3, built as bytes. Its pages are of 64 KiB, which suits any kernel's.

use super::Jemalloc;
use super::stale::keys_of_leaves;
use crate::allocators::heap::Census;
use crate::allocators::slabs::garbage;
use crate::image::{Bytes, Unreadable};
use anyhow::Result;

const PAGE: u64 = 64 << 10;
const MIB: u64 = 1 << 20;
const DATA: u64 = 0x5000_0000_0000;
const ROOT: u64 = DATA + 2 * PAGE;
const AREA: u64 = 0x6000_0000_0000;
const LEAF: u64 = AREA + PAGE;
const RECORDS: u64 = AREA + 10 * PAGE;
const HEAP: u64 = 0x7000_1234_0000;
const NO_CLASS: u64 = 232;

/// Writes the record of an extent, and the entries that lead to it from its first and last pages.
fn add_extent(image: &mut Bytes, record: u64, start: u64, pages: u64, class: u64, flags: u64) {
    image.write(record, &[(class << 20) | flags, start, pages * PAGE]);
    let is_slab = (flags >> 12) & 1;
    for page in [start / PAGE, start / PAGE + pages - 1] {
        image.write(
            LEAF + 8 * (page % (1 << 16)),
            &[(class << 48) | record | is_slab],
        );
    }
}

/// A slab of 32-byte blocks of which 64 are free, a dirty extent of two pages, and a large block of
/// one.
fn image() -> Bytes {
    let mut image = Bytes::default();
    image.map(DATA..DATA + PAGE, Some("/lib/libjemalloc.so.2"));
    image.map(DATA + PAGE..DATA + MIB, None);
    image.map(AREA..AREA + 2 * MIB, None);
    image.map(HEAP..HEAP + 4 * PAGE, None);
    image.touch(AREA..AREA + MIB);
    image.touch(HEAP..HEAP + 4 * PAGE);

    // The area is half full, and is the head of its own chain. Static data points to the arena in
    // it.
    image.write(
        AREA,
        &[2 * MIB, 0, (NO_CLASS << 20) | 0xafff, AREA + MIB, MIB],
    );
    image.write(AREA + 160, &[AREA]);
    image.write(DATA + PAGE, &[AREA + 1024]);
    image.write(ROOT + 8 * (HEAP >> 32), &[LEAF]);

    add_extent(&mut image, RECORDS, HEAP, 1, 2, (64 << 28) | (1 << 12));
    image.write(RECORDS + 64, &[u64::MAX]);
    add_extent(
        &mut image,
        RECORDS + 1024,
        HEAP + PAGE,
        2,
        NO_CLASS,
        1 << 17,
    );
    add_extent(&mut image, RECORDS + 2048, HEAP + 3 * PAGE, 1, 44, 0);
    image
}

fn census_of(image: &Bytes) -> Result<Option<Census>> {
    garbage::census_of(&Jemalloc, image)
}

#[test]
fn every_extent_is_in_use_or_free() {
    let split = census_of(&image()).unwrap().unwrap().split;
    assert_eq!(
        Vec::from_iter(split.memory),
        [AREA..AREA + 2 * MIB, HEAP..HEAP + 4 * PAGE]
    );
    assert_eq!(split.free.bytes, 64 * 32 + 2 * PAGE);
    assert_eq!(split.returnable, 2 * PAGE);
    assert_eq!(split.bookkeeping.bytes, MIB);
}

#[test]
fn tables_with_no_tree_are_refused() {
    let mut image = image();
    image.write(ROOT + 8 * (HEAP >> 32), &[0]);
    let error = census_of(&image).err().unwrap();
    assert!(error.is::<Unreadable>() && error.to_string().contains("map of its pages is missing"));
    assert!(census_of(&Bytes::default()).unwrap().is_none());
}

#[test]
fn an_extent_that_does_not_add_up_is_unknown_and_the_rest_is_listed() {
    let mut image = image();
    image.write(RECORDS + 64, &[1]);
    let census = census_of(&image).unwrap().unwrap();
    assert_eq!(garbage::blocks_of(&census), [(HEAP + 3 * PAGE, PAGE)]);
    assert!(census.unknown.iter().eq([&(HEAP..HEAP + PAGE)]));
    assert!(census.structures.contains(&ROOT));
}

#[test]
fn damage_is_survived() {
    let entries = LEAF + 8 * (HEAP / PAGE % (1 << 16));
    let records = [0, 1024, 2048].map(|offset| RECORDS + offset..RECORDS + offset + 72);
    let places = [&records[..], &[AREA..AREA + 40, entries..entries + 40]].concat();
    garbage::survives_damage(&Jemalloc, &image(), &places);
}

#[test]
fn only_a_whole_cache_of_leaves_has_keys() {
    let mut storage = vec![HEAP];
    storage.extend([1, 0].repeat(24));
    storage[5..7].copy_from_slice(&[0x7000_4000_0000, LEAF]);
    let keys = keys_of_leaves(DATA, &storage);
    assert!(keys.iter().eq([&(DATA + 40..DATA + 48)]), "{keys:x?}");
    assert!(keys_of_leaves(DATA, &storage[..47]).is_empty());
    storage[5] = HEAP;
    assert!(keys_of_leaves(DATA, &storage).is_empty());
}
