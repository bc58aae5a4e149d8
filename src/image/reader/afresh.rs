//! For a process that runs: reading again what may have changed, and reading many pages at one
//! moment.

use super::{BYTES_PER_READ, WordReader};
use crate::arch::as_bytes;
use anyhow::Result;
use std::ops::Range;

impl WordReader {
    pub fn fresh_words(&mut self, address: u64, count: usize) -> Result<Vec<u64>> {
        self.forget();
        self.words(address, count)
    }

    pub fn holds(&self, range: &Range<u64>) -> bool {
        self.start <= range.start && range.end - self.start <= size_of_val(&self.words[..]) as u64
    }

    /// Reads the range anew, up to `BYTES_PER_READ` of it, and keeps that. It stops before a page
    /// that cannot be read, and leaves it to `word` to say why.
    pub fn fetch(&mut self, range: &Range<u64>) {
        let page_size = procfs::page_size();
        let words_per_page = (page_size / 8) as usize;
        self.start = range.start - range.start % page_size;
        let bytes = (range.end - self.start).min(BYTES_PER_READ);
        let mut pages = self
            .pages_from(self.start, bytes.div_ceil(page_size))
            .unwrap_or_default();
        pages.truncate(pages.iter().take_while(|page| !page.is_swapped()).count());
        self.words.resize(pages.len() * words_per_page, 0);
        let mut done = 0;
        for run in pages.chunk_by(|a, b| a.is_present() == b.is_present()) {
            let words = &mut self.words[done..][..run.len() * words_per_page];
            if run[0].is_present() {
                let address = self.start + 8 * done as u64;
                let read = self.memory.read_some(address, as_bytes(words)) / 8;
                if read < words.len() {
                    return self.words.truncate(done + read);
                }
            } else {
                words.fill(0);
            }
            done += words.len();
        }
    }
}
