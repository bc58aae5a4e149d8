//! The static data of the program and its libraries, where the search for jemalloc starts.

use super::words::{ADDRESS_LIMIT, each_word};
use crate::image::{Page, WordReader};
use anyhow::Result;
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use std::ops::Range;

/// The root of the radix tree is static, and is at least this large. Few other libraries have as
/// much.
const SMALLEST_DATA: u64 = 256 << 10;
/// The kernel joins the zeroed part of the data to any like mapping that follows, which may be
/// vast.
const LARGEST_DATA: u64 = 1 << 30;
/// Far more than jemalloc has of any kind. It limits the work that a table of other pointers can
/// cause.
const MOST_POINTERS: usize = 1 << 16;

pub struct Pointer {
    pub at: u64,
    pub to: u64,
}

pub fn is_anonymous(mapping: &MemoryMap) -> bool {
    mapping.inode == 0
        && mapping.perms.contains(MMPermissions::PRIVATE)
        && mapping.address.1 <= ADDRESS_LIMIT
}

/// The data of each file that has enough of it to hold jemalloc's: a writable part of the file, and
/// the zeroed part.
pub fn large_enough(mappings: &[MemoryMap]) -> Vec<Range<u64>> {
    let is_writable = |mapping: &MemoryMap| {
        mapping
            .perms
            .contains(MMPermissions::WRITE | MMPermissions::PRIVATE)
    };
    let mut found = Vec::new();
    for pair in mappings.windows(2) {
        let file = &pair[0];
        let zeroed = &pair[1];
        let is_data = matches!(file.pathname, MMapPath::Path(_)) && is_writable(file);
        let is_continued =
            file.address.1 == zeroed.address.0 && is_anonymous(zeroed) && is_writable(zeroed);
        if is_data && is_continued && zeroed.address.1 - file.address.0 >= SMALLEST_DATA {
            let start = file
                .address
                .0
                .max(file.address.1.saturating_sub(LARGEST_DATA));
            found.push(start..zeroed.address.1.min(zeroed.address.0 + LARGEST_DATA));
        }
    }
    found
}

/// The words of the data that could point to a structure, and whose values are wanted.
pub fn pointers(
    reader: &mut WordReader,
    data: &Range<u64>,
    is_wanted: impl Fn(u64) -> bool,
) -> Result<Vec<Pointer>> {
    let is_written = |page: Page| page.is_present() && !page.is_of_file();
    let mut found = Vec::new();
    each_word(reader, data, is_written, |at, to| {
        if to.is_multiple_of(8)
            && to < ADDRESS_LIMIT
            && found.len() < MOST_POINTERS
            && is_wanted(to)
        {
            found.push(Pointer { at, to });
        }
    })?;
    Ok(found)
}
