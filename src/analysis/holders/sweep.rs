//! Reads whatever a process has written, in the order of the addresses, and brings in no page.

use crate::arch::as_bytes;
use crate::image::{self, BYTES_PER_READ, Memory, Page, PageMap, ProcessImage};
use anyhow::{Context, Result};
use procfs::process::{MMPermissions, MemoryMap, VmFlags};
use rangemap::{RangeMap, RangeSet};
use std::ops::Range;

/// The states of this many bytes of pages are looked up at a time.
const WINDOW: u64 = 8 << 20;

/// Whether it can have pointers into the heap. A device is never read. Nor is a shared file on a
/// disk, which can be vast, and outlives any address.
pub fn has_data(mapping: &MemoryMap) -> bool {
    let has = |field: &str| image::field(mapping, field) > 0;
    if mapping
        .extension
        .vm_flags
        .intersects(VmFlags::IO | VmFlags::PF)
    {
        return false;
    }
    if mapping.perms.contains(MMPermissions::SHARED) {
        return image::is_named_as_shared_memory(mapping);
    }
    ["Anonymous", "Swap", "Private_Hugetlb", "Shared_Hugetlb"]
        .into_iter()
        .any(has)
}

/// Whether all the data in a range could be read.
#[derive(Clone, Copy, PartialEq)]
pub enum Sight {
    Whole,
    /// Some is in swap, or the kernel lets nobody read it.
    Blind,
}

#[derive(Clone, Copy)]
enum Contents {
    Words,
    Nothing,
    Hidden,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Area {
    is_shared: bool,
    has_swap: bool,
}

pub struct Sweep {
    memory: Box<dyn Memory>,
    page_map: PageMap,
    areas: RangeMap<u64, Area>,
    /// Whether it reads on past the end of the range that is asked for.
    pub reads_ahead: bool,
    /// The addresses for which `written` and `swapped` are known.
    window: Range<u64>,
    written: Vec<Range<u64>>,
    swapped: Vec<Range<u64>>,
    /// The stretch that was loaded last.
    stretch: Range<u64>,
    contents: Contents,
    words: Vec<u64>,
}

impl Sweep {
    /// It reads those of the mappings that have data, and `also` whatever they say. A heap can have
    /// grown since they were listed.
    pub fn of(
        process: &dyn ProcessImage,
        mappings: &[MemoryMap],
        also: &RangeSet<u64>,
    ) -> Result<Self> {
        let page_size = procfs::page_size();
        let pages = |range: &Range<u64>| {
            range.start / page_size * page_size..range.end.next_multiple_of(page_size)
        };
        let mut areas: RangeMap<_, _> =
            also.iter().map(|it| (pages(it), Area::default())).collect();
        for mapping in image::without_stubs(mappings)
            .iter()
            .filter(|it| has_data(it))
        {
            let area = Area {
                is_shared: mapping.perms.contains(MMPermissions::SHARED),
                has_swap: image::field(mapping, "Swap") > 0,
            };
            areas.insert(image::range_of(mapping), area);
        }
        Ok(Self {
            memory: process.memory().context("cannot open its memory")?,
            page_map: PageMap::of(process)?,
            areas,
            reads_ahead: true,
            window: 0..0,
            written: Vec::new(),
            swapped: Vec::new(),
            stretch: 0..0,
            contents: Contents::Nothing,
            words: vec![0; (BYTES_PER_READ / 8) as usize],
        })
    }

    /// Visits the aligned words of the range in pieces, each with its address.
    #[inline]
    pub fn read(&mut self, range: Range<u64>, visit: impl FnMut(u64, &[u64])) -> Result<Sight> {
        self.read_with_preview(range, |_, _| {}, visit)
    }

    /// `preview` is first shown each stretch that is loaded, however much of it is in the range.
    #[inline]
    pub fn read_with_preview(
        &mut self,
        range: Range<u64>,
        preview: impl Fn(u64, &[u64]),
        mut visit: impl FnMut(u64, &[u64]),
    ) -> Result<Sight> {
        let mut sight = Sight::Whole;
        let mut address = range.start.next_multiple_of(8);
        let end = range.end / 8 * 8;
        while address < end {
            if !self.stretch.contains(&address) {
                self.load(address, end)?;
                if let Contents::Words = self.contents {
                    let count = (self.stretch.end - self.stretch.start) / 8;
                    preview(self.stretch.start, &self.words[..count as usize]);
                }
            }
            let until = end.min(self.stretch.end);
            let index = |address| ((address - self.stretch.start) / 8) as usize;
            match self.contents {
                Contents::Words => visit(address, &self.words[index(address)..index(until)]),
                Contents::Hidden => sight = Sight::Blind,
                Contents::Nothing => {}
            }
            address = until;
        }
        Ok(sight)
    }

    fn load(&mut self, address: u64, wanted_end: u64) -> Result<()> {
        let page_size = procfs::page_size();
        let start = address - address % page_size;
        let limit = if self.reads_ahead {
            u64::MAX
        } else {
            wanted_end.next_multiple_of(page_size)
        };
        if !self.window.contains(&start) {
            self.move_window(start, limit)?;
        }
        let next = |runs: &[Range<u64>]| {
            let run = runs.get(runs.partition_point(|run| run.end <= start));
            run.cloned().unwrap_or(self.window.end..self.window.end)
        };
        let written = next(&self.written);
        let swapped = next(&self.swapped);
        let (end, contents) = if written.contains(&start) {
            self.copy(start..written.end.min(start + BYTES_PER_READ).min(limit))?
        } else if swapped.contains(&start) {
            (swapped.end, Contents::Hidden)
        } else {
            (written.start.min(swapped.start), Contents::Nothing)
        };
        self.stretch = start..end;
        self.contents = contents;
        Ok(())
    }

    /// Returns where the stretch ends, and what it has.
    fn copy(&mut self, pages: Range<u64>) -> Result<(u64, Contents)> {
        let words = &mut self.words[..((pages.end - pages.start) / 8) as usize];
        let read = self.memory.read_some(pages.start, as_bytes(words)) as u64 / 8 * 8;
        if read > 0 {
            return Ok((pages.start + read, Contents::Words));
        }
        // It may simply have been unmapped since.
        let end = pages.start + procfs::page_size();
        if self
            .page_map
            .runs(pages.start..end, Page::is_in_use)?
            .is_empty()
        {
            return Ok((end, Contents::Nothing));
        }
        Ok((end, Contents::Hidden))
    }

    fn move_window(&mut self, start: u64, limit: u64) -> Result<()> {
        self.written.clear();
        self.swapped.clear();
        let Some((range, &area)) = self.areas.get_key_value(&start) else {
            let next = self.areas.overlapping(start..u64::MAX).next();
            self.window = start..next.map_or(u64::MAX, |(range, _)| range.start);
            return Ok(());
        };
        self.window = start..range.end.min(start + WINDOW).min(limit);
        let is_written = |page: Page| page.is_present() && (area.is_shared || !page.is_of_file());
        self.written = self.page_map.runs(self.window.clone(), is_written)?;
        // The kernel's markers look swapped too, and so does a page while it is being moved.
        if area.has_swap {
            self.swapped = self.page_map.runs(self.window.clone(), Page::is_swapped)?;
        }
        Ok(())
    }
}
