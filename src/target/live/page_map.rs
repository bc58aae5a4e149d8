//! A live process's `/proc/PID/pagemap`.

use crate::arch::as_bytes;
use crate::image::{Page, PageStates};
use crate::task::{Status, proc_path};
use anyhow::{Context, Result};
use rangemap::RangeSet;
use std::cell::Cell;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// The kernel mostly moves a page in microseconds, but it may be preempted meanwhile.
const LONGEST_MOVE: Duration = Duration::from_millis(200);

/// Found by reading a page of our own that has never been written.
static FRAME_OF_ZEROS: LazyLock<Option<u64>> = LazyLock::new(|| {
    let length = procfs::page_size() as usize;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
    // SAFETY: a new mapping, at an address of the kernel's choice.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), length, libc::PROT_READ, flags, -1, 0) };
    if start == libc::MAP_FAILED {
        return None;
    }
    let file = File::open("/proc/self/pagemap").ok();
    let pages = file.and_then(|file| read(&file, start as u64, 1).ok());
    // SAFETY: nothing refers to the mapping.
    unsafe { libc::munmap(start, length) };
    let page = *pages?.first()?;
    (page.is_present() && !page.is_exclusive() && page.frame() != 0).then_some(page.frame())
});

fn read(file: &File, start: u64, count: u64) -> Result<Vec<Page>> {
    let mut entries = vec![0; count as usize];
    let offset = start / procfs::page_size() * 8;
    file.read_exact_at(as_bytes(&mut entries), offset)
        .context("cannot read its page map")?;
    Ok(entries.into_iter().map(Page::of_entry).collect())
}

pub struct PageMapFile {
    file: File,
    tid: i32,
    has_swap: Cell<bool>,
    /// Whether it has pages that look swapped, are not, and stay so.
    has_markers: Cell<bool>,
}

impl PageMapFile {
    pub fn of(tid: i32) -> Result<Self> {
        Ok(Self {
            file: File::open(proc_path(tid, "pagemap")).context("cannot open its page map")?,
            tid,
            has_swap: Cell::new(false),
            has_markers: Cell::new(false),
        })
    }

    /// A page also looks swapped while the kernel moves it, as it does to compact memory.
    fn may_be_moving(&self, page: Page) -> bool {
        if !page.is_swapped() || self.has_markers.get() {
            return false;
        }
        if !self.has_swap.get() {
            let swapped_kib = Status::of(self.tid).and_then(|it| it.number("VmSwap"));
            self.has_swap.set(swapped_kib != Some(0));
        }
        !self.has_swap.get() || page.is_in_no_swap_area()
    }

    fn await_move(&self, address: u64, page: &mut Page) -> Result<()> {
        let start = Instant::now();
        while self.may_be_moving(*page) {
            std::thread::sleep(Duration::from_micros(100));
            let is_last_look = start.elapsed() > LONGEST_MOVE;
            *page = read(&self.file, address, 1)?[0];
            self.has_markers.set(is_last_look && page.is_swapped());
        }
        Ok(())
    }
}

impl PageStates for PageMapFile {
    fn pages(&self, start: u64, count: u64) -> Result<Vec<Page>> {
        let mut pages = read(&self.file, start, count)?;
        let addresses = (start..).step_by(procfs::page_size() as usize);
        for (page, address) in pages.iter_mut().zip(addresses) {
            if page.is_swapped() {
                self.await_move(address, page)?;
            }
        }
        Ok(pages)
    }

    fn frame_of_zeros(&self) -> Option<u64> {
        *FRAME_OF_ZEROS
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
            let count =
                unsafe { libc::ioctl(self.file.as_raw_fd(), PAGEMAP_SCAN as _, &raw mut scan) };
            if count <= 0 || scan.walk_end <= range.start {
                break;
            }
            zeros.extend(
                regions
                    .iter()
                    .take(count as usize)
                    .map(|&[start, end, _]| start..end),
            );
            range.start = scan.walk_end;
        }
        zeros
    }
}
