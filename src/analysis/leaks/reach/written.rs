//! Reads the pages that a paused process has written. To take one that cannot be read for zeros
//! would lose its pointers, and so blame blocks that are in use.

use crate::arch::as_bytes;
use crate::image::{self, Memory, Page, PageMap, ProcessImage};
use anyhow::{Result, ensure};
use procfs::process::MemoryMap;

pub struct Written<'a> {
    pub memory: &'a dyn Memory,
    pub page_map: &'a PageMap,
    pub process: &'a dyn ProcessImage,
}

impl Written<'_> {
    /// Fills `words`, which are whole pages of the mapping.
    pub fn read(&self, mapping: &MemoryMap, mut address: u64, mut words: &mut [u64]) -> Result<()> {
        while !words.is_empty() {
            let mut count = self.memory.read_some(address, as_bytes(words)) / 8;
            if count == 0 {
                count = self.read_refused(mapping, address, words)?;
            }
            address += 8 * count as u64;
            words = &mut words[count..];
        }
        Ok(())
    }

    /// Fills at least the first page, which we may not read ourselves, and returns the number of
    /// words.
    fn read_refused(&self, mapping: &MemoryMap, address: u64, words: &mut [u64]) -> Result<usize> {
        let page = address..address + procfs::page_size();
        let page_words = procfs::page_size() as usize / 8;
        for count in [words.len(), page_words] {
            if let Some(read) = self.process.protected_words(address, count) {
                words[..count].copy_from_slice(&read);
                return Ok(count);
            }
        }
        // The kernel's markers have no contents, but look swapped: those of userfaultfd, and guard
        // pages before 6.15.
        let is_marker = image::field(mapping, "Swap") == 0
            && self.page_map.runs(page, Page::is_swapped)?.len() == 1;
        ensure!(
            is_marker,
            "the kernel lets nobody read its page at {address:#x}, which may hold pointers"
        );
        words[..page_words].fill(0);
        Ok(page_words)
    }
}
