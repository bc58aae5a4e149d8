//! An image that a test builds. A page is resident and private once it has been written.

use super::{Mapping, Memory, Page, PageStates, ProcessImage, Processes};
use anyhow::Result;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, MemoryPageFlags};
use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone, Default)]
pub struct Bytes {
    mappings: Vec<MemoryMap>,
    pages: BTreeMap<u64, Vec<u8>>,
}

impl Bytes {
    /// Adds a private and writable mapping, above all the others.
    pub fn map(&mut self, range: Range<u64>, file: Option<&str>) {
        self.mappings.push(MemoryMap {
            address: (range.start, range.end),
            perms: MMPermissions::READ | MMPermissions::WRITE | MMPermissions::PRIVATE,
            offset: 0,
            dev: (0, 0),
            inode: file.is_some().into(),
            pathname: file.map_or(MMapPath::Anonymous, |path| MMapPath::Path(path.into())),
            extension: Default::default(),
        });
    }

    pub fn write(&mut self, address: u64, words: &[u64]) {
        let page_size = procfs::page_size();
        for (word, place) in words.iter().zip((address..).step_by(8)) {
            let offset = place % page_size;
            let page = self
                .pages
                .entry(place - offset)
                .or_insert_with(|| vec![0; page_size as usize]);
            page[offset as usize..][..8].copy_from_slice(&word.to_ne_bytes());
        }
    }

    /// Makes the pages resident, and fills them with zeros.
    pub fn touch(&mut self, range: Range<u64>) {
        self.write(range.start, &vec![0; range.step_by(8).count()]);
    }
}

impl Memory for Bytes {
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        for (byte, place) in bytes.iter_mut().zip(address..) {
            let offset = place % procfs::page_size();
            *byte = self
                .pages
                .get(&(place - offset))
                .map_or(0, |page| page[offset as usize]);
        }
        bytes.len()
    }
}

impl PageStates for Bytes {
    fn pages(&self, start: u64, count: u64) -> Result<Vec<Page>> {
        let private = (MemoryPageFlags::PRESENT | MemoryPageFlags::MMAP_EXCLUSIVE).bits();
        let addresses = (0..count).map(|index| start.wrapping_add(index * procfs::page_size()));
        Ok(addresses
            .map(|page| {
                Page::of_entry(if self.pages.contains_key(&page) {
                    private
                } else {
                    0
                })
            })
            .collect())
    }
}

impl ProcessImage for Bytes {
    fn memory(&self) -> Result<Box<dyn Memory>> {
        Ok(Box::new(self.clone()))
    }

    fn page_states(&self) -> Result<Box<dyn PageStates>> {
        Ok(Box::new(self.clone()))
    }

    fn detailed_mappings(&self) -> Result<Vec<MemoryMap>> {
        let mut mappings = self.mappings.clone();
        for mapping in &mut mappings {
            let bytes = self
                .pages
                .range(mapping.address.0..mapping.address.1)
                .count() as u64
                * procfs::page_size();
            mapping.extension.map.extend(
                ["Rss", "Pss", "Anonymous", "Private_Dirty"].map(|name| (name.into(), bytes)),
            );
        }
        Ok(mappings)
    }

    fn exact_mappings(&self) -> Result<Vec<Mapping>> {
        Ok(Vec::new())
    }
}

/// For a test of events alone.
pub struct NoProcesses;

impl Processes for NoProcesses {
    fn of_process(&self, _pid: i32) -> Option<Box<dyn ProcessImage>> {
        None
    }

    fn of_thread(&self, _tid: i32) -> Box<dyn ProcessImage> {
        Box::new(Bytes::default())
    }
}
