//! A small heap of tcmalloc, built as bytes.

use super::Tcmalloc;
use crate::allocators::heap::Census;
use crate::allocators::slabs::garbage::{self, blocks_of};
use crate::image::{Bytes, Unreadable};

const PAGE: u64 = 8 << 10;
const MIB: u64 = 1 << 20;
const DATA: u64 = 0x5000_0000_0000;
const SIZES: u64 = DATA + 64 * 1024;
const CENTRAL: u64 = DATA + 128 * 1024;
const ROOT: u64 = DATA + MIB;
const CLASSES: u64 = 33;
const METADATA: u64 = 0x6000_0000_0000;
const THREAD: u64 = METADATA + 64 * 1024;
const LEAF: u64 = METADATA + MIB;
const HEAP: u64 = METADATA + 8 * MIB;
/// Its blocks are of 1 KiB.
const CLASS: u64 = 32;

fn size_of_class(class: u64) -> u64 {
    if class == CLASS { 1024 } else { 8 * class }
}

fn block(index: u64) -> u64 {
    HEAP + 1024 * index
}

fn entry_of(address: u64) -> u64 {
    LEAF + 8 * (address / PAGE % (1 << 18))
}

fn add_span(image: &mut Bytes, record: u64, start: u64, pages: u64, head: u64, flags: u64) {
    image.write(record, &[start / PAGE, pages, 0, 0, head, flags]);
    image.write(entry_of(start), &[record]);
    image.write(entry_of(start + (pages - 1) * PAGE), &[record]);
}

/// A span of eight blocks, of which two are on its own chain, two in a thread's cache and one in
/// the transfer cache. Then a large block of three pages, and a free span of four.
fn image() -> Bytes {
    let mut image = Bytes::default();
    image.map(DATA..SIZES, Some("/lib/libtcmalloc.so.4"));
    image.map(SIZES..DATA + 3 * MIB, None);
    image.map(METADATA..HEAP + 8 * PAGE, None);
    image.touch(HEAP..HEAP + 8 * PAGE);
    for class in 0..CLASSES {
        let list = CENTRAL + 1216 * class;
        image.write(list, &[0, class, 0, 0, list + 16, 0, 0, 0, 0, 0, list + 64]);
        image.write(THREAD + 32 * class + 24, &[size_of_class(class)]);
    }
    for class in (1..CLASSES).step_by(2) {
        let pair = size_of_class(class + 1) << 32 | size_of_class(class);
        image.write(SIZES + 4 + 4 * class, &[pair]);
    }
    image.write(ROOT + 8 * (HEAP >> 31), &[LEAF]);
    image.write(SIZES + 1024, &[THREAD]);

    add_span(&mut image, METADATA, HEAP, 1, block(1), CLASS << 16 | 6);
    add_span(&mut image, METADATA + 48, HEAP + PAGE, 3, 0, 0);
    add_span(&mut image, METADATA + 96, HEAP + 4 * PAGE, 4, 0, 1 << 24);
    image.write(block(1), &[block(6)]);
    image.write(THREAD + 32 * CLASS, &[block(4), 2]);
    image.write(block(4), &[block(2)]);
    let list = CENTRAL + 1216 * CLASS;
    image.write(list + 80, &[METADATA]);
    // The second batch has been taken, and is still there.
    image.write(list + 128, &[block(7), block(7), block(0), block(0)]);
    image.write(list + 1152, &[1]);
    image
}

fn census_of(image: &Bytes) -> Census {
    garbage::census_of(&Tcmalloc, image).unwrap().unwrap()
}

const LARGE: (u64, u64) = (HEAP + PAGE, 3 * PAGE);

#[test]
fn blocks_on_any_chain_are_free() {
    let census = census_of(&image());
    let [a, b, c] = [0, 3, 5].map(|index| (block(index), 1024));
    assert_eq!(blocks_of(&census), [a, b, c, LARGE]);
    assert_eq!(census.split.free.bytes, 5 * 1024 + 4 * PAGE);
    assert_eq!(census.split.returnable, 4 * PAGE);
    assert!(
        census
            .split
            .memory
            .iter()
            .eq([&(METADATA..HEAP + 8 * PAGE)])
    );
    assert!(census.structures.contains(&CENTRAL) && census.unknown.is_empty());
}

#[test]
fn a_span_whose_chain_loops_or_is_short_is_unknown() {
    for link in [block(1), 0] {
        let mut image = image();
        image.write(block(1), &[link]);
        let census = census_of(&image);
        assert_eq!(blocks_of(&census), [LARGE]);
        assert!(census.unknown.iter().eq([&(HEAP..HEAP + PAGE)]));
    }
}

#[test]
fn a_stale_entry_is_passed_over() {
    let mut image = image();
    image.write(entry_of(HEAP + 5 * PAGE), &[METADATA + 48]);
    let census = census_of(&image);
    assert!(census.list.len() == 4 && census.unknown.is_empty());
}

#[test]
fn lists_with_no_map_are_refused() {
    let mut image = image();
    image.write(ROOT + 8 * (HEAP >> 31), &[0]);
    let outcome = garbage::census_of(&Tcmalloc, &image);
    assert!(outcome.is_err_and(|error| error.is::<Unreadable>()));
    assert!(matches!(
        garbage::census_of(&Tcmalloc, &Bytes::default()),
        Ok(None)
    ));
}

#[test]
fn damage_is_survived() {
    let mut places = vec![
        METADATA..METADATA + 144,
        entry_of(HEAP)..entry_of(HEAP + 8 * PAGE),
        THREAD + 32 * CLASS..THREAD + 32 * CLASSES + 8,
        CENTRAL + 1216 * CLASS + 128..CENTRAL + 1216 * CLASS + 144,
    ];
    places.extend((0..8).map(|index| block(index)..block(index) + 8));
    garbage::survives_damage(&Tcmalloc, &image(), &places);
}
