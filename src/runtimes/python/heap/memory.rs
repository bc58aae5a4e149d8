//! Reads a process at random, through a cache, and brings in no page that is not in memory.

use crate::arch::as_bytes;
use crate::files::KeptFile;
use crate::image::{self, Page, PageMap, ProcessImage};
use anyhow::{Context, Result};
use foldhash::HashMap;
use procfs::process::{MMPermissions, MemoryMap, VmFlags};
use std::ops::Range;
use std::os::unix::fs::FileExt;

const SMALLEST_CHUNK: u64 = 16 << 10;
const FIRST_CAPACITY: u64 = 32 << 20;
/// A walk goes over the heap a few times. More than this means that the cache is too small.
const USUAL_SWEEPS: u64 = 5;
const NO_CHUNK: u64 = u64::MAX;

#[derive(Clone)]
struct Slot {
    chunk: u64,
    /// Empty if none of it could be read.
    words: Vec<u64>,
}

const EMPTY: Slot = Slot {
    chunk: NO_CHUNK,
    words: Vec::new(),
};

/// Whatever cannot be read is zeros, which the walk takes for null pointers.
pub struct Memory<'a> {
    process: &'a dyn ProcessImage,
    mappings: &'a [MemoryMap],
    source: Box<dyn image::Memory>,
    page_map: PageMap,
    /// By the start of their mappings. None for a file with no code.
    files: HashMap<u64, Option<KeptFile>>,
    chunk_bits: u32,
    /// Their number is a power of two, and a chunk can be in only one of them.
    slots: Vec<Slot>,
    most_slots: usize,
    misses: u64,
    /// The chunks of one sweep.
    sweep: u64,
    grows_at: u64,
}

impl<'a> Memory<'a> {
    /// The cache stays small unless the objects are so shuffled that it has to grow, up to `room`.
    pub fn new(
        process: &'a dyn ProcessImage,
        mappings: &'a [MemoryMap],
        room: u64,
    ) -> Result<Self> {
        let chunk_bits = SMALLEST_CHUNK.max(procfs::page_size()).ilog2();
        let most_slots = 1 << (room >> chunk_bits).max(16).ilog2();
        let anonymous: u64 = mappings
            .iter()
            .map(|it| image::field(it, "Anonymous"))
            .sum();
        let sweep = (anonymous >> chunk_bits) + 1;
        Ok(Self {
            process,
            mappings,
            source: process.memory().context("cannot open its memory")?,
            page_map: PageMap::of(process)?,
            files: HashMap::default(),
            chunk_bits,
            slots: vec![EMPTY; most_slots.min((FIRST_CAPACITY >> chunk_bits) as usize)],
            most_slots,
            misses: 0,
            sweep,
            grows_at: USUAL_SWEEPS * sweep,
        })
    }

    #[inline]
    pub fn word(&mut self, address: u64) -> u64 {
        let index = (address & ((1 << self.chunk_bits) - 1)) / 8;
        let words = self.chunk(address);
        words.get(index as usize).copied().unwrap_or(0)
    }

    /// The word at an offset in a structure.
    #[inline]
    pub fn field(&mut self, start: u64, offset: u64) -> u64 {
        self.word(start.wrapping_add(offset))
    }

    #[inline]
    pub fn byte(&mut self, address: u64) -> u8 {
        self.word(address).to_ne_bytes()[(address % 8) as usize]
    }

    pub fn int(&mut self, start: u64, offset: u64) -> u32 {
        (self.field(start, offset) >> (8 * (offset % 8))) as u32
    }

    /// Whether nothing near the address can be read. That ends an array whose length is stale.
    #[inline]
    pub fn is_blank(&mut self, address: u64) -> bool {
        self.chunk(address).is_empty()
    }

    pub fn is_writable(&self, address: u64) -> bool {
        let mapping = self.mapping_at(address);
        mapping.is_some_and(|it| it.perms.contains(MMPermissions::WRITE))
    }

    /// What is read next of the range comes from the process.
    pub fn forget(&mut self, range: Range<u64>) {
        let chunks = range.start >> self.chunk_bits..=range.end >> self.chunk_bits;
        let mask = self.slots.len() - 1;
        for chunk in chunks.clone().take(self.slots.len()) {
            let slot = &mut self.slots[chunk as usize & mask];
            if chunks.contains(&slot.chunk) {
                slot.chunk = NO_CHUNK;
            }
        }
    }

    pub fn forget_all(&mut self) {
        self.forget(0..u64::MAX);
    }

    #[inline]
    fn chunk(&mut self, address: u64) -> &[u64] {
        let chunk = address >> self.chunk_bits;
        if self.slots[chunk as usize & (self.slots.len() - 1)].chunk != chunk {
            self.load(chunk);
        }
        &self.slots[chunk as usize & (self.slots.len() - 1)].words
    }

    #[cold]
    fn load(&mut self, chunk: u64) {
        self.misses += 1;
        if self.misses > self.grows_at && self.slots.len() < self.most_slots {
            self.slots = vec![EMPTY; (4 * self.slots.len()).min(self.most_slots)];
            self.grows_at = self.misses + 2 * self.sweep;
        }
        let index = chunk as usize & (self.slots.len() - 1);
        let mut words = std::mem::take(&mut self.slots[index].words);
        words.clear();
        words.resize(1 << self.chunk_bits >> 3, 0);
        if !self.read(chunk << self.chunk_bits, as_bytes(&mut words)) {
            words.clear();
        }
        self.slots[index] = Slot { chunk, words };
    }

    /// Returns whether any of it could be read.
    fn read(&mut self, start: u64, bytes: &mut [u8]) -> bool {
        let Some(end) = start.checked_add(bytes.len() as u64) else {
            return false;
        };
        let is_written = |page: Page| page.is_present() && !page.is_of_file();
        let written = self.page_map.runs(start..end, is_written);
        let written = written.unwrap_or_default();
        let page_size = procfs::page_size() as usize;
        let mut has_any = false;
        for page in (start..end).step_by(page_size) {
            let offset = (page - start) as usize;
            match written.iter().find(|run| run.contains(&page)) {
                Some(run) if run.start == page && !self.has_device(run) => {
                    let bytes = &mut bytes[offset..(run.end - start) as usize];
                    has_any |= self.source.read_some(page, bytes) > 0;
                }
                Some(_) => {}
                None => has_any |= self.read_file(page, &mut bytes[offset..][..page_size]),
            }
        }
        has_any
    }

    fn mapping_at(&self, address: u64) -> Option<&'a MemoryMap> {
        let index = self.mappings.partition_point(|it| it.address.1 <= address);
        let mapping = self.mappings.get(index)?;
        (mapping.address.0 <= address).then_some(mapping)
    }

    fn has_device(&self, range: &Range<u64>) -> bool {
        let first = self
            .mappings
            .partition_point(|it| it.address.1 <= range.start);
        let mappings = self.mappings[first..].iter();
        let mut mappings = mappings.take_while(|it| it.address.0 < range.end);
        mappings.any(|it| it.extension.vm_flags.intersects(VmFlags::IO | VmFlags::PF))
    }

    /// The names of built-in types, and some whole objects, are in pages that nobody has written.
    /// A core lacks those.
    fn read_file(&mut self, page: u64, bytes: &mut [u8]) -> bool {
        let Some(mapping) = self.mapping_at(page).filter(|it| it.inode != 0) else {
            return false;
        };
        let is_its_code = |other: &MemoryMap| {
            (other.dev, other.inode) == (mapping.dev, mapping.inode)
                && other.perms.contains(MMPermissions::EXECUTE)
        };
        let file = self.files.entry(mapping.address.0).or_insert_with(|| {
            let code = self.mappings.iter().find(|other| is_its_code(other))?;
            self.process.mapped_file(code)
        });
        let offset = mapping.offset.wrapping_add(page - mapping.address.0);
        file.as_ref()
            .is_some_and(|file| file.read_at(bytes, offset).is_ok_and(|count| count > 0))
    }
}
