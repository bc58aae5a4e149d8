//! Which of another process's pages are in memory, and a way to read it that brings in no others.

use super::{Memory, proc_path};
use anyhow::{Context, Result, ensure};
use rangemap::RangeSet;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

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

    /// Only `CAP_SYS_ADMIN` may see it. To others it is 0.
    fn frame(self) -> u64 {
        self.0 % (1 << 55)
    }
}

/// Found by reading a page of our own that has never been written.
static FRAME_OF_ZEROS: LazyLock<Option<u64>> = LazyLock::new(|| {
    let length = procfs::page_size() as usize;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
    // SAFETY: a new mapping, at an address of the kernel's choice.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), length, libc::PROT_READ, flags, -1, 0) };
    if start == libc::MAP_FAILED {
        return None;
    }
    let pages = File::open("/proc/self/pagemap").ok().and_then(|file| PageMap(file).pages(start as u64, 1).ok());
    // SAFETY: nothing refers to the mapping.
    unsafe { libc::munmap(start, length) };
    let page = *pages?.first()?;
    (page.is_present() && !page.is_exclusive() && page.frame() != 0).then_some(page.frame())
});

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

    /// The same for the anonymous pages that take up room. One that has only been read does not: it is the kernel's
    /// page of zeros. Before Linux 6.7 it takes `CAP_SYS_ADMIN` to tell, and without that such pages are included.
    pub fn anonymous_runs(&self, range: Range<u64>, is_wanted: impl Fn(Page) -> bool) -> Result<Vec<Range<u64>>> {
        let is_anonymous =
            |page: Page| page.is_present() && !page.is_of_file() && Some(page.frame()) != *FRAME_OF_ZEROS;
        let runs = self.runs(range.clone(), |page| is_anonymous(page) && is_wanted(page))?;
        if FRAME_OF_ZEROS.is_some() || runs.is_empty() {
            return Ok(runs);
        }
        let zeros = self.zeros_in(range);
        Ok(runs.iter().flat_map(|run| zeros.gaps(run)).collect())
    }

    /// Empty if the kernel cannot say.
    fn zeros_in(&self, mut range: Range<u64>) -> RangeSet<u64> {
        const PAGEMAP_SCAN: u32 = 0xc060_6610;
        const PAGE_IS_PFNZERO: u64 = 1 << 5;
        #[repr(C)]
        #[derive(Default)]
        struct Scan {
            size: u64,
            flags: u64,
            start: u64,
            end: u64,
            walk_end: u64,
            vec: u64,
            vec_len: u64,
            max_pages: u64,
            category_inverted: u64,
            category_mask: u64,
            category_anyof_mask: u64,
            return_mask: u64,
        }
        let mut zeros = RangeSet::new();
        // Each has a start, an end and its categories.
        let mut regions = [[0_u64; 3]; 256];
        while !range.is_empty() {
            let mut scan = Scan {
                size: size_of::<Scan>() as u64,
                start: range.start,
                end: range.end,
                vec: regions.as_mut_ptr() as u64,
                vec_len: regions.len() as u64,
                category_mask: PAGE_IS_PFNZERO,
                return_mask: PAGE_IS_PFNZERO,
                ..Scan::default()
            };
            // SAFETY: the kernel writes only to `scan`, and to at most `vec_len` regions.
            let count = unsafe { libc::ioctl(self.0.as_raw_fd(), PAGEMAP_SCAN as _, &raw mut scan) };
            if count <= 0 || scan.walk_end <= range.start {
                break;
            }
            zeros.extend(regions.iter().take(count as usize).map(|&[start, end, _]| start..end));
            range.start = scan.walk_end;
        }
        zeros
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

    /// A page that has never been touched reads as zeros. One that is in swap, or cannot be read, is an error.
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
        let pages = self.pages_from(start, bytes / page_size)?;
        let is_swapped = pages.first().is_some_and(|page| page.is_swapped());
        ensure!(!is_swapped, "part of it is in swap, and to read that would bring it back in");
        let present = pages.iter().take_while(|page| page.is_present()).count() as u64;
        self.start = start;
        self.words.resize((present.max(1) * page_size / 8) as usize, 0);
        if present == 0 {
            self.words.fill(0);
        } else {
            let read = self.memory.read_some(start, as_bytes(&mut self.words));
            self.words.truncate(read / 8);
            ensure!(
                read > 0,
                "the kernel will not let part of it be read, as it may not if the program has protected it"
            );
        }
        Ok(self.words[((address - start) / 8) as usize])
    }

    /// Up to `count` entries. There are none beyond the end of the address space, and none at all once it has gone.
    fn pages_from(&self, start: u64, count: u64) -> Result<Vec<Page>> {
        if let Ok(pages) = self.page_map.pages(start, count).or_else(|_| self.page_map.pages(start, 1)) {
            return Ok(pages);
        }
        self.page_map.pages(0, 1).context("it has exited")?;
        Ok(Vec::new())
    }
}

pub fn as_bytes(words: &mut [u64]) -> &mut [u8] {
    // SAFETY: any bytes make a valid u64.
    unsafe { plain::as_mut_bytes(words) }
}
