//! Which of another process's pages are in memory, and a way to read it that brings in no others.

use super::{Memory, proc_path};
use anyhow::{Context, Result, bail};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// Small enough to stay in the cache between the copy and its use.
pub const BYTES_PER_READ: u64 = 256 << 10;

/// An entry of `/proc/PID/pagemap`.
#[derive(Clone, Copy)]
pub struct Page(u64);

impl Page {
    pub fn is_present(self) -> bool {
        self.0 >> 63 == 1
    }

    /// A guard page that was made with madvise looks swapped, but for a bit of its own.
    pub fn is_swapped(self) -> bool {
        self.0 >> 62 & 1 == 1 && self.0 >> 58 & 1 == 0
    }

    /// It is present, and mapped nowhere else.
    pub fn is_exclusive(self) -> bool {
        self.0 >> 56 & 1 == 1
    }

    /// In a private mapping, such a page has never been written.
    pub fn is_of_file(self) -> bool {
        self.0 >> 61 & 1 == 1
    }
}

pub struct PageMap(File);

impl PageMap {
    pub fn of(tid: i32) -> Result<Self> {
        Ok(Self(File::open(proc_path(tid, "pagemap")).context("cannot open its page map")?))
    }

    fn pages(&self, start: u64, count: u64) -> Result<Vec<Page>> {
        let mut entries = vec![0; count as usize];
        let offset = start / procfs::page_size() * 8;
        self.0.read_exact_at(as_bytes(&mut entries), offset).context("cannot read its page map")?;
        Ok(entries.into_iter().map(Page).collect())
    }

    /// The stretches of wanted pages, in order. The range begins and ends with a page.
    pub fn runs(&self, range: Range<u64>, is_wanted: impl Fn(Page) -> bool) -> Result<Vec<Range<u64>>> {
        const PAGES_PER_READ: u64 = 4096;
        let (page_size, mut runs) = (procfs::page_size(), Vec::<Range<u64>>::new());
        for start in range.clone().step_by((PAGES_PER_READ * page_size) as usize) {
            let pages = self.pages(start, ((range.end - start) / page_size).min(PAGES_PER_READ))?;
            for (page, address) in pages.into_iter().zip((start..).step_by(page_size as usize)) {
                match runs.last_mut() {
                    _ if !is_wanted(page) => {}
                    Some(last) if last.end == address => last.end += page_size,
                    _ => runs.push(address..address + page_size),
                }
            }
        }
        Ok(runs)
    }
}

/// Reads words, and keeps the pages around the last. It reads further ahead the longer the addresses rise.
pub struct WordReader {
    memory: Memory,
    pub page_map: PageMap,
    start: u64,
    words: Vec<u64>,
}

impl WordReader {
    pub fn of(tid: i32) -> Result<Self> {
        let memory = Memory::of(tid).context("cannot open its memory")?;
        Ok(Self { memory, page_map: PageMap::of(tid)?, start: 0, words: Vec::new() })
    }

    /// A page that is not in memory reads as zeros, unless it is in swap.
    #[inline]
    pub fn word(&mut self, address: u64) -> Result<u64> {
        match self.words.get((address.wrapping_sub(self.start) / 8) as usize) {
            Some(&word) => Ok(word),
            None => self.load(address),
        }
    }

    pub fn words(&mut self, address: u64, count: usize) -> Result<Vec<u64>> {
        (0..count as u64).map(|index| self.word(address.wrapping_add(8 * index))).collect()
    }

    fn load(&mut self, address: u64) -> Result<u64> {
        let (page_size, held) = (procfs::page_size(), size_of_val(&self.words[..]) as u64);
        let start = address - address % page_size;
        let bytes = if start == self.start + held { (2 * held).clamp(page_size, BYTES_PER_READ) } else { page_size };
        // Beyond the end of the address space there are no entries, and no memory.
        let pages = self.page_map.pages(start, bytes / page_size).unwrap_or_default();
        if pages.first().is_some_and(|page| page.is_swapped()) {
            bail!("part of it is in swap, and to read that would bring it back in");
        }
        let present = pages.iter().take_while(|page| page.is_present()).count() as u64;
        self.start = start;
        self.words.resize((present.max(1) * page_size / 8) as usize, 0);
        if present == 0 {
            self.words.fill(0);
        } else {
            self.memory.read_or_zero(start, as_bytes(&mut self.words));
        }
        Ok(self.words[((address - start) / 8) as usize])
    }
}

pub fn as_bytes(words: &mut [u64]) -> &mut [u8] {
    // SAFETY: any bytes make a valid u64.
    unsafe { plain::as_mut_bytes(words) }
}
