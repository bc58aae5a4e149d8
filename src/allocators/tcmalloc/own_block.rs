//! The one block that tcmalloc loses itself.
//!
//! As release 2.10 starts, it allocates a `MallocExtension`, and then overwrites the pointer to that.
//! The object is only a pointer to its vtable, and is among the first blocks of the smallest size.

use crate::allocators::slabs::{Chained, is_address};
use crate::image::{self, WordReader};
use procfs::process::MemoryMap;

const SIZE: u64 = 8;
/// As many as a thread takes at once.
const FIRST_BLOCKS: u64 = 32;
const MANGLED_NAME: [u8; 8] = *b"15Malloc";

/// `data` is an address in tcmalloc's static data.
pub fn find(
    reader: &mut WordReader,
    mappings: &[MemoryMap],
    data: u64,
    spans: &[Chained],
) -> Option<u64> {
    let file_at = |address: u64| {
        let mapping = mappings
            .iter()
            .find(|it| image::range_of(it).contains(&address));
        mapping.map(|it| (it.dev, it.inode))
    };
    let file = file_at(data);
    let of_size = || spans.iter().filter(|span| span.size == SIZE);
    // The oldest span is the lowest if the heap came from `brk`, and mostly has the first record.
    let firsts = [of_size().next()?, of_size().min_by_key(|it| it.record)?];
    firsts
        .into_iter()
        .flat_map(|span| (0..FIRST_BLOCKS).map(|index| span.start + SIZE * index))
        .find(|&block| {
            let vtable = reader.word(block).unwrap_or_default();
            is_address(vtable) && file_at(vtable) == file && has_its_name(reader, vtable)
        })
}

/// A name on a page that has never been read shows as zeros, and gets the benefit of the doubt.
fn has_its_name(reader: &mut WordReader, vtable: u64) -> bool {
    let mut name = || {
        let type_info = reader.word(vtable - 8).ok().filter(|&it| is_address(it))?;
        let name = reader.word(type_info + 8).ok()?;
        let words = reader
            .words(Some(name / 8 * 8).filter(|&it| is_address(it))?, 2)
            .ok()?;
        let both = u128::from(words[1]) << 64 | u128::from(words[0]);
        Some((both >> (name % 8 * 8)) as u64)
    };
    name().is_some_and(|name| name == 0 || name.to_le_bytes() == MANGLED_NAME)
}
