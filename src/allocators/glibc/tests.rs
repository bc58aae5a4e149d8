//! A small heap, built as bytes.

use super::listing::list;
use crate::allocators::heap::Census;
use crate::image::{Bytes, ProcessImage, WordReader};
use anyhow::Result;

const HEAP: u64 = 0x1000_0000;
const HEAP_BYTES: u64 = 0x4_0000;
const MAPPED: u64 = 0x2000_0000;
const MAPPED_BYTES: u64 = 0x2_0000;
const DATA: u64 = 0x3000_0000;
const FREE_BYTES: u64 = 0x2_0000;

/// Two chunks of 48 bytes, one in a fast bin, a large free one, one of 112 and the top. Another is
/// mapped by itself.
fn image() -> Bytes {
    let mut image = Bytes::default();
    image.map(HEAP..HEAP + HEAP_BYTES, None);
    image.map(MAPPED..MAPPED + MAPPED_BYTES, None);
    image.map(DATA..DATA + 0x1_0000, Some("/lib/libc.so.6"));
    image.touch(HEAP..HEAP + HEAP_BYTES);
    image.touch(MAPPED..MAPPED + MAPPED_BYTES);

    // The lowest bit of a size says that the chunk before is in use.
    let fast = HEAP + 96;
    let free = fast + 32;
    let top = free + FREE_BYTES + 112;
    image.write(HEAP, &[0, 48 | 1]);
    image.write(HEAP + 48, &[0, 48 | 1]);
    image.write(fast, &[0, 32 | 1]);
    image.write(free, &[0, FREE_BYTES | 1]);
    image.write(free + FREE_BYTES, &[FREE_BYTES, 112]);
    image.write(top, &[0, (HEAP + HEAP_BYTES - top) | 1]);
    image.write(MAPPED, &[0, MAPPED_BYTES | 2]);

    let arena = DATA + 0x100;
    let bins = arena + 112;
    image.write(bins - 96, &[fast]);
    image.write(bins - 16, &[top]);
    // The last bin, which is empty; the next arena, which is itself; and what it has taken from the
    // kernel.
    image.write(bins + 2016, &[bins + 2000, bins + 2000]);
    image.write(bins + 2048, &[arena]);
    image.write(bins + 2072, &[HEAP_BYTES]);
    // The parameters state one mapped chunk.
    image.write(
        DATA + 0x2000,
        &[0, (65536 << 32) | 1, 1, MAPPED_BYTES, MAPPED_BYTES, HEAP],
    );
    image
}

fn census_of(image: &Bytes) -> Result<Option<Census>> {
    list(
        &mut WordReader::of(image)?,
        &image.detailed_mappings()?,
        usize::MAX,
    )
}

#[test]
fn every_chunk_is_in_use_or_free() {
    let mut census = census_of(&image()).unwrap().unwrap();
    let mut blocks: Vec<_> = census
        .blocks()
        .map(|(kind, alike)| (kind.size, alike.count, alike.bytes))
        .collect();
    blocks.sort();
    assert_eq!(
        blocks,
        [
            (40, 2, 96),
            (104, 1, 112),
            (MAPPED_BYTES - 16, 1, MAPPED_BYTES)
        ]
    );
    assert_eq!(census.split.free.bytes, HEAP_BYTES - 96 - 112);
    // The blocks pin the first page, and one in the middle.
    assert_eq!(
        census.split.returnable,
        HEAP_BYTES - 2 * procfs::page_size()
    );
    assert_eq!(
        (census.arenas, census.split.bookkeeping.bytes),
        (Some(1), 0)
    );
}

#[test]
fn a_cache_of_glibc_2_28_is_known_by_its_counters() {
    // The first chunk of 48 bytes is in the cache, which takes the start of the large free chunk.
    let cache = HEAP + 128;
    let rest = FREE_BYTES - 0x250;
    let free_bytes_with = |counter: u64| {
        let mut image = image();
        image.write(cache, &[0, 0x250 | 1, counter << 8]);
        image.write(cache + 16 + 64, &[0, HEAP + 16]);
        image.write(cache + 0x250, &[0, rest | 1]);
        image.write(cache + FREE_BYTES, &[rest]);
        census_of(&image).unwrap().unwrap().split.free.bytes
    };
    assert_eq!(free_bytes_with(1), HEAP_BYTES - 48 - 0x250 - 112);
    assert_eq!(free_bytes_with(2), HEAP_BYTES - 96 - 0x250 - 112);
}

#[test]
fn a_chunk_that_does_not_fit_is_passed_over() {
    let mut image = image();
    image.write(HEAP + 48, &[0, HEAP_BYTES | 1]);
    let mut census = census_of(&image).unwrap().unwrap();
    census.list.sort();
    assert_eq!(
        Vec::from_iter(census.unknown),
        Vec::from_iter(Some(HEAP + 48..HEAP + 96))
    );
    assert_eq!(census.list.len(), 3);
    assert_eq!(census.split.free.bytes, HEAP_BYTES - 96 - 112);
}

#[test]
fn a_heap_that_does_not_add_up_is_refused() {
    let mut image = image();
    image.write(HEAP + 128, &[0, HEAP_BYTES | 1]);
    assert_eq!(
        census_of(&image).err().unwrap().to_string(),
        "its chunks do not fit together"
    );
    assert!(census_of(&Bytes::default()).unwrap().is_none());
}
