//! Where the heap's arenas are, and what the spans in them hold.

use super::blocks::Blocks;
use super::types::Type;
use super::variables::Variables;
use anyhow::{Context, Result, ensure};
use procfs::process::{MMPermissions, MemoryMap};
use rangemap::RangeSet;

const ARENA_BYTES: u64 = 64 << 20;
/// The runtime's own pages are of this size on any machine.
const PAGE_BYTES: u64 = 8 << 10;
const ADDRESS_BITS: u32 = 48;
/// On x86-64, the runtime numbers arenas from the lowest of the kernel's addresses.
const FIRST_ARENA: u64 = if cfg!(target_arch = "x86_64") {
    (1 << (ADDRESS_BITS - 1)) / ARENA_BYTES
} else {
    0
};
const HAS_OBJECTS: u64 = 1;
/// Such spans have stacks, and a few have the collector's lists of work.
const IS_MANUAL: u64 = 2;

/// The start of each, with the address of the runtime's record of it.
pub struct Arenas(Vec<(u64, u64)>);

#[derive(Default)]
pub struct Spans {
    /// With the garbage that has yet to be swept.
    pub object_bytes: u64,
    pub stacks: RangeSet<u64>,
}

impl Arenas {
    pub fn read(
        memory: &Blocks<'_>,
        variables: &Variables<'_>,
        mappings: &[MemoryMap],
    ) -> Result<Self> {
        let records = memory.word(variables.arenas()?);
        let records = records
            .filter(|&it| it != 0)
            .context("it has no heap yet")?;
        let is_candidate = |it: &&MemoryMap| {
            it.inode == 0
                && it.perms.contains(MMPermissions::WRITE)
                && it.address.1 >> ADDRESS_BITS == 0
        };
        let numbers =
            |it: &MemoryMap| it.address.0 / ARENA_BYTES..it.address.1.div_ceil(ARENA_BYTES);
        let mut numbers: Vec<u64> = mappings
            .iter()
            .filter(is_candidate)
            .flat_map(numbers)
            .collect();
        numbers.dedup();
        let arena = |number: u64| {
            let record = memory.field(records, 8 * (FIRST_ARENA + number))?;
            (record != 0).then_some((number * ARENA_BYTES, record))
        };
        let arenas: Vec<_> = numbers.into_iter().filter_map(arena).collect();
        ensure!(!arenas.is_empty(), "its list of arenas is out of reach");
        Ok(Self(arenas))
    }

    pub fn memory(&self) -> RangeSet<u64> {
        let starts = self.0.iter().map(|&(start, _)| start);
        starts.map(|start| start..start + ARENA_BYTES).collect()
    }

    /// `budget` is the most that this may allocate.
    pub fn spans(
        &self,
        memory: &Blocks<'_>,
        variables: &Variables<'_>,
        release: u32,
        budget: u64,
    ) -> Result<Spans> {
        let candidates = variables.constants_of("runtime.procresize");
        let processor = Type::with_field(memory, &candidates, "mspancache")?;
        let span = processor.behind("mspancache")?.behind("buf")?;
        let [start, pages, state, count, size] =
            ["startAddr", "npages", "state", "allocCount", "elemsize"].map(|it| span.offset_of(it));
        let [start, pages, state, count, size] = [start?, pages?, state?, count?, size?];

        let arenas = self.memory();
        let mut spans = Spans::default();
        for record in self.span_records(memory, release, budget)? {
            let mut add = || {
                let start = memory.field(record, start)?;
                let bytes = memory.field(record, pages)?.checked_mul(PAGE_BYTES)?;
                let end = start.checked_add(bytes).filter(|_| bytes > 0)?;
                // A record that is being used again can be anything.
                if !arenas.contains(&start) || !arenas.contains(&(end - 1)) {
                    return Some(());
                }
                match memory.number(record + state, 1)? {
                    HAS_OBJECTS => {
                        let count = memory.number(record + count, 2)?;
                        let used = count.saturating_mul(memory.field(record, size)?);
                        spans.object_bytes = spans.object_bytes.saturating_add(used.min(bytes));
                    }
                    IS_MANUAL => spans.stacks.insert(start..end),
                    _ => {}
                }
                Some(())
            };
            let is_readable = memory.field(record, size).is_some();
            ensure!(is_readable, "its records of spans are out of reach");
            add();
        }
        Ok(spans)
    }

    /// Sorted, since they are then read a block at a time. A page that is free may still point to
    /// a record, but that then says for itself what it is.
    fn span_records(&self, memory: &Blocks<'_>, release: u32, budget: u64) -> Result<Vec<u64>> {
        // Until Go 1.22, an arena's record began with bitmaps.
        let first = match release {
            ..=19 => ARENA_BYTES / 32,
            20..=21 => ARENA_BYTES / 64 + ARENA_BYTES / 4096,
            _ => 0,
        };
        let mut records = Vec::new();
        for &(_, arena) in &self.0 {
            for page in 0..ARENA_BYTES / PAGE_BYTES {
                let record = memory.field(arena, first + 8 * page);
                let record = record.context("its records of arenas are out of reach")?;
                if record != 0 && record >> ADDRESS_BITS == 0 && records.last() != Some(&record) {
                    records.push(record);
                }
            }
            ensure!(
                size_of_val(&records[..]) as u64 <= budget / 2,
                "it has too many spans; raise --max-memory"
            );
        }
        records.sort_unstable();
        records.dedup();
        Ok(records)
    }
}
