//! A small heap of musl, built as bytes.

use super::Musl;
use crate::allocators::heap::Census;
use crate::allocators::slabs::garbage::{self, blocks_of};
use crate::image::Bytes;

const SECRET: u64 = 0x1234_5678_9abc_def0;
/// As large as any kernel's page.
const PAGE: u64 = 64 << 10;
const DATA: u64 = 0x5000_0000_0000;
const AREA: u64 = 0x6000_0000_0000;
const OUTER_RECORD: u64 = AREA + 24;
const INNER_RECORD: u64 = OUTER_RECORD + 40;
const GROUP: u64 = 0x7000_0000_0000;
/// That of size class 19.
const STRIDE: u64 = 1008;

fn slot(index: u64) -> u64 {
    GROUP + 16 + STRIDE * index
}

fn write_header(image: &mut Bytes, before: u64, tag: u64, offset: u64) {
    image.write(before - 8, &[offset << 48 | tag << 40]);
}

/// A mapped group of four slots. The first has a block, and the second has one that starts 32 bytes
/// in. The third holds a group of three slots of 48 bytes, of which only the middle one is in use.
/// The fourth is free.
fn image() -> Bytes {
    let mut image = Bytes::default();
    image.map(DATA..DATA + PAGE, Some("/lib/ld-musl-x86_64.so.1"));
    image.map(AREA..AREA + PAGE, None);
    image.map(GROUP..GROUP + PAGE, None);
    image.touch(GROUP..GROUP + PAGE);
    image.write(DATA + 64, &[SECRET, 1, 0, 0, 0, 0, 0, AREA, AREA]);
    image.write(AREA, &[SECRET, 0, 101]);
    image.write(OUTER_RECORD, &[0, 0, GROUP, 0b1000, PAGE | 19 << 6 | 3]);
    image.write(
        INNER_RECORD,
        &[0, 0, slot(2), 0b100 << 32 | 0b001, 2 << 6 | 2],
    );
    image.write(GROUP, &[OUTER_RECORD]);
    image.write(slot(2), &[INNER_RECORD]);
    write_header(&mut image, slot(1), 7 << 5, 2);
    write_header(&mut image, slot(1) + 32, 1, (STRIDE + 32) / 16);
    write_header(&mut image, slot(2), 6 << 5 | 2, 2 * STRIDE / 16);
    image
}

fn census_of(image: &Bytes) -> Census {
    garbage::census_of(&Musl, image).unwrap().unwrap()
}

#[test]
fn each_block_starts_where_malloc_said_and_a_group_is_no_block() {
    let census = census_of(&image());
    assert_eq!(
        blocks_of(&census),
        [
            (slot(0), STRIDE),
            (slot(1) + 32, STRIDE - 32),
            (slot(2) + 64, 48)
        ]
    );
    assert_eq!(census.split.free.bytes, PAGE - (2 * STRIDE - 32 + 48));
}

#[test]
fn a_block_that_is_freed_after_its_record_is_read_is_free() {
    let mut image = image();
    write_header(&mut image, slot(0), 0xff, 0);
    write_header(&mut image, slot(1) + 32, 0xff, 0);
    assert_eq!(blocks_of(&census_of(&image)), [(slot(2) + 64, 48)]);
}

#[test]
fn a_group_that_is_not_its_records_is_unknown() {
    let mut image = image();
    image.write(slot(2), &[OUTER_RECORD]);
    let census = census_of(&image);
    assert_eq!(blocks_of(&census), []);
    assert!(census.unknown.iter().eq([&(GROUP..GROUP + PAGE)]));
}

#[test]
fn an_area_with_another_secret_is_not_musls() {
    let mut image = image();
    image.write(AREA, &[SECRET + 1]);
    assert!(matches!(garbage::census_of(&Musl, &image), Ok(None)));
}

#[test]
fn damage_is_survived() {
    let mut places = vec![AREA..OUTER_RECORD, OUTER_RECORD..INNER_RECORD + 40];
    places.extend((0..4).map(|index| slot(index) - 8..slot(index) + 8));
    garbage::survives_damage(&Musl, &image(), &places);
}
