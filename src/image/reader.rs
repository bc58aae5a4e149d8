//! Reads an image word by word. Unless it is told to, it brings in no page that is not in memory.

mod afresh;

use super::{Memory, Page, PageMap, ProcessImage};
use crate::arch::{Words, as_bytes};
use anyhow::{Context, Result, ensure};

/// Small enough to stay in the cache between the copy and its use.
pub const BYTES_PER_READ: u64 = 256 << 10;

/// An error that another try would meet again, as against one that comes of a change during the
/// reading.
#[derive(Debug)]
pub struct Unreadable(pub &'static str);

impl std::fmt::Display for Unreadable {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(self.0)
    }
}

/// Reads words, and keeps the pages around the last. It reads further ahead the longer the
/// addresses rise. The image is called only to load pages, so a word costs no dynamic call.
pub struct WordReader {
    memory: Box<dyn Memory>,
    pub page_map: PageMap,
    pub reads_swap: bool,
    start: u64,
    words: Vec<u64>,
}

impl WordReader {
    pub fn of(image: &dyn ProcessImage) -> Result<Self> {
        let memory = image.memory().context("cannot open its memory")?;
        Ok(Self {
            memory,
            page_map: PageMap::of(image)?,
            reads_swap: false,
            start: 0,
            words: Vec::new(),
        })
    }

    /// For work that reads all of the process anyway. It brings a page back from swap.
    pub fn with_swap(image: &dyn ProcessImage) -> Result<Self> {
        Ok(Self {
            reads_swap: true,
            ..Self::of(image)?
        })
    }

    /// A page that has never been touched reads as zeros. One that must stay in swap, or cannot be
    /// read, is an error.
    #[inline]
    pub fn word(&mut self, address: u64) -> Result<u64> {
        match self
            .words
            .get((address.wrapping_sub(self.start) / 8) as usize)
        {
            Some(&word) => Ok(word),
            None => self.load(address),
        }
    }

    pub fn words(&mut self, address: u64, count: usize) -> Result<Vec<u64>> {
        (0..count as u64)
            .map(|index| self.word(address.wrapping_add(8 * index)))
            .collect()
    }

    /// The next word comes from the process, even if its page has been read before.
    pub fn forget(&mut self) {
        self.words.clear();
    }

    fn load(&mut self, address: u64) -> Result<u64> {
        let page_size = procfs::page_size();
        let held = size_of_val(&self.words[..]) as u64;
        let start = address - address % page_size;
        let bytes = if start == self.start + held {
            (2 * held).clamp(page_size, BYTES_PER_READ)
        } else {
            page_size
        };
        let pages = self.pages_from(start, bytes / page_size)?;
        let is_swapped = pages.first().is_some_and(|page| page.is_swapped());
        ensure!(
            !is_swapped || self.reads_swap,
            Unreadable("part of it is in swap, and to read that would bring it back in")
        );
        let present = pages.iter().take_while(|page| page.is_present()).count() as u64;
        let present = present.max(is_swapped.into());
        self.start = start;
        self.words
            .resize((present.max(1) * page_size / 8) as usize, 0);
        if present == 0 {
            self.words.fill(0);
        } else {
            let read = self.memory.read_some(start, as_bytes(&mut self.words));
            self.words.truncate(read / 8);
            ensure!(
                read > 0,
                "the kernel will not let part of it be read, as it may not if the program has \
                 protected it"
            );
        }
        Ok(self.words[((address - start) / 8) as usize])
    }

    /// Up to `count` entries. There are none beyond the end of the address space, and none at all
    /// once it has gone.
    fn pages_from(&self, start: u64, count: u64) -> Result<Vec<Page>> {
        if let Ok(pages) = self
            .page_map
            .pages(start, count)
            .or_else(|_| self.page_map.pages(start, 1))
        {
            return Ok(pages);
        }
        self.page_map.pages(0, 1).context("it has exited")?;
        Ok(Vec::new())
    }
}

impl Words for WordReader {
    fn words_at(&mut self, address: u64, count: usize) -> Option<Vec<u64>> {
        self.words(address, count).ok()
    }
}
