//! The heap of musl 1.2.1 and later, whose allocator is called mallocng.
//!
//! Blocks are in the slots of *groups*. A group has a mapping of its own, or lies in a slot of a
//! larger group, or in the spare end of a file's data. Its record says which slots are in use. The
//! four bytes before a slot say where in it the block starts, which changes with each use.

use super::groups::{Group, Records, UNIT};
use crate::allocators::heap::{Census, Slab};
use crate::allocators::slabs::{joined, pages_around, read_ahead, statics};
use crate::image::WordReader;
use anyhow::{Result, ensure};
use procfs::process::MemoryMap;
use std::ops::Range;

// The second byte of a slot's header has the slot's index, and above that one of these marks or a
// smaller number. The last two bytes are an offset.
const HOLDS_A_GROUP: u64 = 6;
const STARTS_LATER: u64 = 7;
const FREED: u64 = 0xff;
/// With longer slots it is quicker to read each header than the group.
const LONGEST_DENSE_STRIDE: u64 = 16 << 10;
/// As many as one read can hold.
const GROUPS_AHEAD: usize = 1024;

/// The blocks in a group, and in the groups within it.
#[derive(Default)]
struct Blocks(Vec<Range<u64>>);

impl Slab for Blocks {
    fn used_bytes(&self) -> u64 {
        self.0.iter().map(|block| block.end - block.start).sum()
    }

    fn in_use(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().cloned()
    }
}

pub fn list(
    reader: &mut WordReader,
    mappings: &[MemoryMap],
    most_blocks: usize,
) -> Result<Option<Census>> {
    let anonymous = statics::anonymous(mappings);
    let all_data = statics::of_each_file(mappings);
    let mut records = Records::default();
    for data in &all_data {
        records.add_from(reader, data, &anonymous)?;
    }
    let Records { areas, mut groups } = records;
    if areas.is_empty() {
        return Ok(None);
    }
    groups.sort_unstable_by_key(|group| group.range.start);
    let mapped = groups.iter().filter(|group| group.is_mapped);
    let mapped = joined(mapped.map(|group| pages_around(&group.range)));
    let tables = joined(areas.iter().map(pages_around));
    let memory = &(&mapped | &tables) & &anonymous;
    let mut census = Census::new(memory, &reader.page_map, mappings, most_blocks)?;
    census.split.frees_lazily = true;
    for table in tables.iter() {
        census.add_bookkeeping(table);
    }

    let all_data = joined(all_data);
    let mut blocks = Blocks::default();
    let mut rest = &groups[..];
    while let Some((outer, following)) = rest.split_first() {
        let is_inside = |group: &&Group| group.range.start < outer.range.end;
        let inner = &following[..following.iter().take_while(is_inside).count()];
        rest = &following[inner.len()..];
        let range = &outer.range;
        if outer.is_mapped && census.split.memory.contains(&range.start) {
            if let Some(headers) = dense_headers(outer) {
                let ahead = following.iter().take(GROUPS_AHEAD);
                read_ahead(reader, &headers, ahead.filter_map(dense_headers));
            }
        } else if !outer.is_mapped && all_data.contains(&range.start) {
            census.structures.insert(range.clone());
        } else {
            continue;
        }
        blocks.0.clear();
        if !tables.overlaps(range) && add_blocks(reader, outer, inner, &mut blocks).is_ok() {
            census.add_slab(range, &blocks);
        } else {
            census.structures.remove(range.clone());
            census.unknown.insert(range.clone());
        }
    }
    census.unknown = &census.unknown & &census.split.memory;
    Ok(Some(census))
}

/// Where the headers of its slots are, if it is worth reading all of that.
fn dense_headers(group: &Group) -> Option<Range<u64>> {
    (group.stride <= LONGEST_DENSE_STRIDE).then(|| group.range.clone())
}

/// `inner` are the groups within it, in order. It fails if it has changed too much since its record
/// was read.
fn add_blocks(
    reader: &mut WordReader,
    group: &Group,
    inner: &[Group],
    blocks: &mut Blocks,
) -> Result<()> {
    ensure!(
        reader.word(group.range.start)? == group.record,
        "it is gone"
    );
    for index in (0..32).filter(|index| group.used >> index & 1 == 1) {
        let start = group.range.start + UNIT + index * group.stride;
        let slot = start..start + group.stride;
        let (tag, offset) = header_before(reader, start)?;
        if tag == FREED {
            continue;
        }
        match tag >> 5 {
            HOLDS_A_GROUP => {
                let from = inner.partition_point(|it| it.range.start < slot.start);
                let to = inner.partition_point(|it| it.range.start < slot.end);
                match inner[from..to].split_first() {
                    Some((first, others)) if first.range.start == start => {
                        ensure!(first.range.end <= slot.end, "it is another's by now");
                        add_blocks(reader, first, others, blocks)?;
                    }
                    _ => anyhow::bail!("it has a new group"),
                }
            }
            STARTS_LATER => {
                let start = later_start(reader, group, index, &slot, offset)?;
                blocks.0.extend(start.map(|start| start..slot.end));
            }
            _ => blocks.0.push(slot),
        }
    }
    Ok(())
}

/// The byte with the index and the mark, and the offset.
#[inline]
fn header_before(reader: &mut WordReader, address: u64) -> Result<(u64, u64)> {
    let word = reader.word(address - 8)?;
    Ok((word >> 40 & 0xff, word >> 48))
}

/// Where the block starts, or None if it has just been freed. The slot's header has only 16 bits of
/// the offset, and an alignment of more than 1 MiB needs more. The block's own header then has its
/// whole offset from the first slot, after which comes a byte of 1.
fn later_start(
    reader: &mut WordReader,
    group: &Group,
    index: u64,
    slot: &Range<u64>,
    offset: u64,
) -> Result<Option<u64>> {
    const WRAP: u64 = UNIT << 16;
    /// For an alignment of up to 1 GiB.
    const MOST_WRAPS: usize = 1 << 10;
    let starts = (slot.start + UNIT * offset..slot.end).step_by(WRAP as usize);
    for start in starts.take(MOST_WRAPS) {
        let header = reader.word(start - 8)?;
        let tag = header >> 40 & 0xff;
        let units = if header >> 32 & 0xff == 0 {
            header >> 48
        } else {
            header & 0xffff_ffff
        };
        if tag == FREED {
            return Ok(None);
        }
        if tag & 31 == index && group.range.start + UNIT + UNIT * units == start {
            return Ok(Some(start));
        }
    }
    // It is being handed out.
    Ok(Some(slot.start))
}
