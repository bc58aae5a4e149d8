//! Which of a process's pages are in memory.

use super::ProcessImage;
use anyhow::Result;
use procfs::process::MemoryPageFlags as Flags;
use rangemap::RangeSet;
use std::ops::Range;

/// An entry of `/proc/PID/pagemap`.
#[derive(Clone, Copy)]
pub struct Page(Flags);

impl Page {
    /// These are for an image that has no entries of the kernel's.
    pub const PRIVATE: Self = Self(Flags::PRESENT.union(Flags::MMAP_EXCLUSIVE));
    pub const OF_FILE: Self = Self(Flags::PRESENT.union(Flags::FILE));
    pub const SWAPPED: Self = Self(Flags::SWAP);

    pub fn of_entry(entry: u64) -> Self {
        Self(Flags::from_bits_retain(entry))
    }

    pub fn is_present(self) -> bool {
        self.0.contains(Flags::PRESENT)
    }

    /// A guard page that was made with madvise looks swapped, but for a bit of its own.
    pub fn is_swapped(self) -> bool {
        const GUARD: Flags = Flags::from_bits_retain(1 << 58);
        self.0.contains(Flags::SWAP) && !self.0.contains(GUARD)
    }

    /// It has contents, in memory or in swap.
    pub fn is_in_use(self) -> bool {
        self.is_present() || self.is_swapped()
    }

    /// For a page that looks swapped, whether it is known to be in no swap area. The kernel numbers
    /// those from 0, and gives the highest numbers to other uses, such as a page that it is moving.
    /// Only `CAP_SYS_ADMIN` may see the number. To others it is 0.
    pub fn is_in_no_swap_area(self) -> bool {
        const AREA_MASK: u64 = 0x1f;
        const FEWEST_AREAS: u64 = 23;
        self.0.bits() & AREA_MASK >= FEWEST_AREAS
    }

    /// It is present, and mapped nowhere else.
    pub fn is_exclusive(self) -> bool {
        self.0.contains(Flags::MMAP_EXCLUSIVE)
    }

    /// In a private mapping, such a page has never been written.
    pub fn is_of_file(self) -> bool {
        self.0.contains(Flags::FILE)
    }

    /// Only `CAP_SYS_ADMIN` may see it. To others it is 0.
    pub fn frame(self) -> u64 {
        self.0.get_page_frame_number().0
    }
}

/// Where an image's pages are.
pub trait PageStates {
    /// Fails unless it has an entry for each of them.
    fn pages(&self, start: u64, count: u64) -> Result<Vec<Page>>;

    /// That of the kernel's page of zeros, if frames can be seen.
    fn frame_of_zeros(&self) -> Option<u64> {
        None
    }

    /// The other way to tell where the page of zeros is mapped. Empty if that is not known.
    fn zeros_in(&self, _range: Range<u64>) -> RangeSet<u64> {
        RangeSet::new()
    }
}

pub struct PageMap(Box<dyn PageStates>);

impl PageMap {
    pub fn of(image: &dyn ProcessImage) -> Result<Self> {
        image.page_states().map(Self)
    }

    pub(super) fn pages(&self, start: u64, count: u64) -> Result<Vec<Page>> {
        self.0.pages(start, count)
    }

    /// The stretches of wanted pages, in order. The range begins and ends with a page.
    pub fn runs(
        &self,
        range: Range<u64>,
        is_wanted: impl Fn(Page) -> bool,
    ) -> Result<Vec<Range<u64>>> {
        const PAGES_PER_READ: u64 = 4096;
        let page_size = procfs::page_size();
        let mut runs = Vec::<Range<u64>>::new();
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

    /// The same for the anonymous pages that take up room. One that has only been read does not: it
    /// is the kernel's page of zeros. Before Linux 6.7 it takes `CAP_SYS_ADMIN` to tell, and
    /// without that such pages are included.
    pub fn anonymous_runs(
        &self,
        range: Range<u64>,
        is_wanted: impl Fn(Page) -> bool,
    ) -> Result<Vec<Range<u64>>> {
        let frame_of_zeros = self.0.frame_of_zeros();
        let is_anonymous = |page: Page| {
            page.is_present() && !page.is_of_file() && Some(page.frame()) != frame_of_zeros
        };
        let runs = self.runs(range.clone(), |page| is_anonymous(page) && is_wanted(page))?;
        if frame_of_zeros.is_some() || runs.is_empty() {
            return Ok(runs);
        }
        let zeros = self.0.zeros_in(range);
        Ok(runs.iter().flat_map(|run| zeros.gaps(run)).collect())
    }
}
