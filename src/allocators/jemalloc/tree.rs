//! The radix tree that leads from a page to the record of its extent.
//!
//! It has two levels, or three if jemalloc is built for 57-bit addresses. The root is static, the
//! other tables are in the metadata, and each level takes an equal share of the bits of a page's
//! number. A leaf has entries for the first and last pages of every extent, and for all the pages
//! of a slab.

use super::metadata::{Build, CACHE_LINE, Metadata, Version};
use crate::allocators::slabs::{ADDRESS_LIMIT, each_word, has_entries, statics};
use crate::image::WordReader;
use anyhow::Result;
use std::collections::BTreeSet;
use std::ops::Range;

/// The first entry of a leaf may be for the end of an extent, and others may be changing.
const ENTRIES_TO_TRY: usize = 64;
/// jemalloc has about ten static pointers to tables that are not the tree's.
const MOST_TABLES_TO_TRY: usize = 256;

/// What is fixed when jemalloc is built.
#[derive(Clone, Copy)]
struct Shape {
    address_bits: u32,
    /// jemalloc's page may be larger than the kernel's.
    page_bits: u32,
}

impl Shape {
    fn all() -> impl Iterator<Item = Self> {
        let with_each_page = |address_bits| {
            [12, 14, 16].map(|page_bits| Self {
                address_bits,
                page_bits,
            })
        };
        [48, 57]
            .into_iter()
            .flat_map(with_each_page)
            .filter(|shape| 1 << shape.page_bits >= procfs::page_size())
    }

    /// Level 0 is the leaves.
    fn root_level(self) -> u32 {
        if self.address_bits == 48 { 1 } else { 2 }
    }

    /// The bits of a page's number that the levels below this one take. Those that are left over go
    /// to the lowest.
    fn bits_below(self, level: u32) -> u32 {
        let bits = self.address_bits - self.page_bits;
        let levels = self.root_level() + 1;
        bits / levels * level + level.min(bits % levels)
    }

    fn entries(self, level: u32) -> u64 {
        1 << (self.bits_below(level + 1) - self.bits_below(level))
    }

    /// Above a 57-bit address there is no room for the size class, so a leaf's entry has a second
    /// word.
    fn entry_bytes(self, level: u32) -> u64 {
        if level == 0 && self.address_bits > 48 {
            16
        } else {
            8
        }
    }

    fn table_at(self, address: u64, level: u32) -> Range<u64> {
        address..address + self.entries(level) * self.entry_bytes(level)
    }

    fn index_of(self, page_number: u64, level: u32) -> u64 {
        (page_number >> self.bits_below(level)) % self.entries(level)
    }
}

pub struct Tree {
    pub build: Build,
    shape: Shape,
    pub root: Range<u64>,
    /// The number of the first page that each leaf covers, and where that leaf is. In order.
    leaves: Vec<(u64, u64)>,
}

/// What the tree says of one extent.
pub struct Listing {
    pub record: u64,
    pub pages: Range<u64>,
    pub class: u64,
    pub is_slab: bool,
}

/// An entry can have the size class above the record's address, and flags below it.
fn record_of(entry: u64) -> u64 {
    entry % ADDRESS_LIMIT / CACHE_LINE * CACHE_LINE
}

impl Tree {
    /// Nothing marks the root. But the extents under a table tell which addresses it covers, and so
    /// how far into the root the pointer to that table must be.
    pub fn find(
        reader: &mut WordReader,
        data: &Range<u64>,
        metadata: &Metadata,
    ) -> Result<Option<Self>> {
        for shape in Shape::all() {
            let tables = Tables { metadata, shape };
            let level = shape.root_level();
            let pointers = statics::pointers(reader, data, |to| tables.has_room(to, level - 1));
            for pointer in pointers.iter().take(MOST_TABLES_TO_TRY) {
                let Some(build) = metadata.area_of(pointer.to).and_then(|area| area.build) else {
                    continue;
                };
                let Some(page_number) = tables.page_under(reader, pointer.to, level - 1)? else {
                    continue;
                };
                let Some(root) = pointer
                    .at
                    .checked_sub(8 * shape.index_of(page_number, level))
                else {
                    continue;
                };
                if data.start <= root
                    && shape.table_at(root, level).end <= data.end
                    && let Some(leaves) = tables.leaves_under(reader, root)?
                {
                    return Ok(Some(Self {
                        build,
                        shape,
                        root: shape.table_at(root, level),
                        leaves,
                    }));
                }
            }
        }
        Ok(None)
    }

    pub fn page_size(&self) -> u64 {
        1 << self.shape.page_bits
    }

    /// The extents among these addresses, in the order of their pages, which cannot overlap.
    /// Entries in a row that lead to one record are one extent.
    pub fn listings(&self, reader: &mut WordReader, among: &Range<u64>) -> Result<Vec<Listing>> {
        let mut listings = Vec::<Listing>::new();
        for &(first_page, leaf) in &self.leaves {
            let index_of = |address: u64| {
                (address / self.page_size())
                    .saturating_sub(first_page)
                    .min(self.shape.entries(0))
            };
            let indexes = index_of(among.start)..index_of(among.end);
            for (index, entry) in entries_among(reader, self.shape, leaf, 0, indexes)? {
                let record = record_of(entry);
                let page = (first_page + index) * self.page_size();
                let pages = page..page + self.page_size();
                match listings.last_mut() {
                    _ if record == 0 => {}
                    Some(last) if last.record == record => last.pages.end = pages.end,
                    _ => {
                        let (class, is_slab) = self.class_and_kind(reader, leaf, index, entry)?;
                        listings.push(Listing {
                            record,
                            pages,
                            class,
                            is_slab,
                        });
                    }
                }
            }
        }
        Ok(listings)
    }

    /// The size class in a leaf's entry, and whether that is of a slab.
    fn class_and_kind(
        &self,
        reader: &mut WordReader,
        leaf: u64,
        index: u64,
        entry: u64,
    ) -> Result<(u64, bool)> {
        if self.shape.entry_bytes(0) == 8 {
            return Ok((entry / ADDRESS_LIMIT, entry & 1 == 1));
        }
        let second = reader.word(leaf + 16 * index + 8)?;
        Ok(match self.build.version {
            Version::Before5_3 => (second & 0xff, second >> 32 & 1 == 1),
            Version::From5_3 => (second >> 5 & 0xff, second & 1 == 1),
        })
    }
}

/// The index and the first word of each entry that has one.
fn entries_of(
    reader: &mut WordReader,
    shape: Shape,
    table: u64,
    level: u32,
) -> Result<Vec<(u64, u64)>> {
    entries_among(reader, shape, table, level, 0..shape.entries(level))
}

fn entries_among(
    reader: &mut WordReader,
    shape: Shape,
    table: u64,
    level: u32,
    indexes: Range<u64>,
) -> Result<Vec<(u64, u64)>> {
    if indexes.is_empty() {
        return Ok(Vec::new());
    }
    let step = shape.entry_bytes(level);
    let mut entries = Vec::new();
    each_word(
        reader,
        &(table + step * indexes.start..table + step * indexes.end),
        has_entries,
        |at, word| {
            if (at - table).is_multiple_of(step) {
                entries.push(((at - table) / step, word));
            }
        },
    )?;
    Ok(entries)
}

/// The metadata, read as if it held a tree of this shape.
struct Tables<'a> {
    metadata: &'a Metadata,
    shape: Shape,
}

impl Tables<'_> {
    fn has_room(&self, address: u64, level: u32) -> bool {
        let fits = |filled_to| self.shape.table_at(address, level).end <= filled_to;
        address.is_multiple_of(CACHE_LINE)
            && self
                .metadata
                .area_of(address)
                .is_some_and(|area| fits(area.filled_to))
    }

    /// The number of a page that the table covers, if it is the tree's: the way to a record then
    /// matches the address in that record.
    fn page_under(&self, reader: &mut WordReader, table: u64, level: u32) -> Result<Option<u64>> {
        let leads_on = |&(_, entry): &(u64, u64)| match level {
            0 => self.metadata.area_of(record_of(entry)).is_some(),
            _ => self.has_room(entry, level - 1),
        };
        for (index, entry) in entries_of(reader, self.shape, table, level)?
            .into_iter()
            .filter(leads_on)
            .take(ENTRIES_TO_TRY)
        {
            let page_number = match level {
                0 => Some(reader.word(record_of(entry) + 8)?)
                    .filter(|start| (1..ADDRESS_LIMIT).contains(start))
                    .map(|start| start >> self.shape.page_bits),
                _ => self.page_under(reader, entry, level - 1)?,
            };
            if page_number.is_some_and(|number| self.shape.index_of(number, level) == index) {
                return Ok(page_number);
            }
        }
        Ok(None)
    }

    /// None, unless every word above the leaves is zero or could point to a table of its own.
    fn leaves_under(&self, reader: &mut WordReader, root: u64) -> Result<Option<Vec<(u64, u64)>>> {
        let mut tables = vec![(0, root)];
        for level in (1..=self.shape.root_level()).rev() {
            let table_bytes = self.shape.table_at(0, level - 1).end;
            let mut seen = BTreeSet::new();
            for (first_page, table) in std::mem::take(&mut tables) {
                for (index, child) in entries_of(reader, self.shape, table, level)? {
                    // A new table may lie past where its area was filled to a moment ago, so only
                    // its start is checked.
                    let is_table =
                        child.is_multiple_of(CACHE_LINE) && self.metadata.area_of(child).is_some();
                    if !is_table || !seen.insert(child / table_bytes) {
                        return Ok(None);
                    }
                    tables.push((first_page + (index << self.shape.bits_below(level)), child));
                }
            }
        }
        Ok(Some(tables))
    }
}

#[cfg(test)]
mod tests {
    use super::Shape;

    #[test]
    fn the_levels_share_the_bits_of_a_pages_number() {
        let bits = |address_bits, page_bits| {
            let shape = Shape {
                address_bits,
                page_bits,
            };
            (0..=shape.root_level())
                .rev()
                .map(|level| shape.entries(level).ilog2())
                .collect::<Vec<_>>()
        };
        assert_eq!([bits(48, 12), bits(48, 16)], [[18, 18], [16, 16]]);
        assert_eq!(
            [bits(57, 12), bits(57, 14), bits(57, 16)],
            [[15, 15, 15], [14, 14, 15], [13, 14, 14]]
        );
    }
}
