//! Everything that might be a pointer in a paused process. Only this is done during the
//! pause; following the pointers waits until the process runs again.

use super::{Block, Heap, jemalloc};
use crate::arch::{PAGE_SIZE, RED_ZONE};
use crate::target::{Mapping, Thread, proc_path};
use anyhow::{Context, Result, ensure};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rangemap::RangeSet;
use std::fs::File;
use std::io::IoSliceMut;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const WORDS: usize = PAGE_SIZE as usize / 8;
/// Small enough to stay in the cache between the copy and the search.
const PAGES_PER_READ: usize = 64;

/// A page that holds at least one candidate.
pub(super) struct Page {
    pub address: u64,
    /// The index of its first candidate among all.
    pub first: usize,
    /// A bit for each word that is one.
    pub mask: [u64; WORDS / 64],
}

#[derive(Default)]
pub struct Snapshot {
    pub(super) blocks: Vec<(u64, Block)>,
    pub(super) mappings: Vec<(u64, Block)>,
    pub(super) pages: Vec<Page>,
    pub(super) candidates: Vec<u64>,
    /// In registers, or left with the kernel.
    pub(super) held: Vec<u64>,
    /// Not roots: freed memory, the allocator's own, and dead stack.
    pub(super) dead: RangeSet<u64>,
    /// Where glibc keeps pointers to the headers of free chunks.
    pub(super) glibc_data: RangeSet<u64>,
    span: Range<u64>,
}

impl Snapshot {
    /// Unless the books can be `trusted` to hold every live block, no heap memory is taken for dead.
    /// `finished` is a thread whose `main` has returned.
    pub fn take(
        heap: &Heap,
        threads: &[Thread],
        finished: Option<i32>,
        trusted: bool,
        most_bytes: u64,
    ) -> Result<Self> {
        let tid = threads.first().context("it has no threads left")?.tid;
        let mut snapshot =
            Self { blocks: heap.settled().collect(), mappings: heap.mappings().collect(), ..Self::default() };
        let all = || snapshot.blocks.iter().chain(&snapshot.mappings);
        let (Some(low), Some(high)) =
            (all().map(|it| it.0).min(), all().map(|it| it.0.saturating_add(it.1.extent())).max())
        else {
            return Ok(snapshot);
        };
        snapshot.span = low..high;
        snapshot.dead = heap.dead.clone().filter(|_| trusted && !heap.is_resizing()).unwrap_or_default();
        for thread in threads.iter().filter(|thread| Some(thread.tid) != finished) {
            snapshot
                .held
                .extend(thread.registers.iter().flat_map(|registers| registers.words(Pid::from_raw(thread.tid))));
        }
        snapshot.held.extend(epoll_data(tid));

        let mappings = mappings_in_use(tid)?;
        snapshot.note_dead_stacks(&mappings, threads, heap);
        let stack = mappings.iter().find(|(mapping, _)| mapping.path == b"[stack]").map(|(it, _)| it.range.start);
        let arguments = finished.and_then(crate::target::stat).map(|stat| stat.startstack);
        snapshot.dead.extend(stack.zip(arguments).filter(|(start, end)| start < end).map(|(start, end)| start..end));
        let (pagemap, memory) = (File::open(proc_path(tid, "pagemap"))?, File::open(proc_path(tid, "mem"))?);
        for pointer in threads.iter().filter_map(|thread| Some(thread.registers.as_ref()?.thread_pointer())) {
            // Thread-local storage lies just below the thread pointer.
            let mut words = [0; 2 * WORDS];
            read(tid, &memory, pointer.saturating_sub(2 * PAGE_SIZE), as_bytes(&mut words));
            snapshot.dead.extend(jemalloc::thread_cache(&words));
        }
        for (mapping, _) in mappings.iter().filter(|(_, in_use)| *in_use) {
            if mapping.path.ends_with(b"/libc.so.6") {
                snapshot.glibc_data.insert(mapping.range.clone());
            }
            snapshot.read_mapping(tid, mapping, &pagemap, &memory, most_bytes)?;
        }
        Ok(snapshot)
    }

    /// A mapping surely begins with a stack if it is the first thread's or lies on a
    /// guard page. Below the lowest stack pointer in it, nothing is live.
    fn note_dead_stacks(&mut self, mappings: &[(Mapping, bool)], threads: &[Thread], heap: &Heap) {
        let Some(registers) = threads.iter().map(|thread| thread.registers.as_ref()).collect::<Option<Vec<_>>>() else {
            return;
        };
        // The first thread's storage is in a mapping of its own, which can merge with a stack below it.
        let is_first = |sp: u64| mappings.iter().any(|(it, _)| it.path == b"[stack]" && it.range.contains(&sp));
        for pair in mappings.windows(2) {
            let ((below, _), (stack, _)) = (&pair[0], &pair[1]);
            let range = &stack.range;
            let is_guarded =
                below.range.end == range.start && !below.allows(b'r') && below.range.end - below.range.start <= 1 << 20;
            let owners: Vec<_> = registers
                .iter()
                .filter(|it| range.contains(&it.sp()) || (range.contains(&it.thread_pointer()) && !is_first(it.sp())))
                .collect();
            // A thread that is running on another stack, for a signal or a fiber, has left no trace of its depth here.
            let lowest = match owners[..] {
                [only] if stack.path == b"[stack]" || (is_guarded && range.contains(&only.thread_pointer())) => {
                    Some(only.sp()).filter(|sp| range.contains(sp)).map(|sp| sp.saturating_sub(RED_ZONE))
                }
                [] if is_guarded => heap.dead_stacks.overlapping(range).next().map(|sp| sp.start),
                _ => None,
            };
            self.dead.extend(lowest.filter(|&lowest| lowest > range.start).map(|lowest| range.start..lowest));
        }
    }

    fn read_mapping(
        &mut self,
        tid: i32,
        mapping: &Mapping,
        pagemap: &File,
        memory: &File,
        most_bytes: u64,
    ) -> Result<()> {
        const PRESENT_OR_SWAPPED: u64 = 3 << 62;
        const OF_FILE: u64 = 1 << 61;
        // A private page that still is the file's has never been written.
        let is_wanted = |entry: &u64| entry & PRESENT_OR_SWAPPED != 0 && (entry & OF_FILE == 0 || mapping.allows(b's'));
        let (mut entries, mut words) = (vec![0u64; 4096], vec![0u64; PAGES_PER_READ * WORDS]);
        for start in mapping.range.clone().step_by(entries.len() * PAGE_SIZE as usize) {
            let pages = ((mapping.range.end - start) / PAGE_SIZE).min(4096) as usize;
            pagemap
                .read_exact_at(as_bytes(&mut entries[..pages]), start / PAGE_SIZE * 8)
                .context("cannot read its page map")?;
            let mut address = start;
            for run in entries[..pages]
                .chunk_by(|a, b| is_wanted(a) == is_wanted(b))
                .flat_map(|run| run.chunks(PAGES_PER_READ))
            {
                if is_wanted(&run[0]) {
                    let words = &mut words[..run.len() * WORDS];
                    read(tid, memory, address, as_bytes(words));
                    words
                        .chunks(WORDS)
                        .zip((address..).step_by(PAGE_SIZE as usize))
                        .for_each(|(page, at)| self.add_page(at, page));
                }
                address += run.len() as u64 * PAGE_SIZE;
            }
            ensure!(
                size_of_val(&self.candidates[..]) as u64 <= most_bytes,
                "it holds too many pointers; raise --max-memory"
            );
        }
        Ok(())
    }

    fn add_page(&mut self, address: u64, words: &[u64]) {
        self.dead.extend(jemalloc::metadata_at(address, words));
        let (first, mut mask) = (self.candidates.len(), [0; WORDS / 64]);
        let (low, length) = (self.span.start, self.span.end - self.span.start);
        for (bits, words) in mask.iter_mut().zip(words.chunks(64)) {
            for (index, &word) in words.iter().enumerate().filter(|(_, word)| word.wrapping_sub(low) < length) {
                *bits |= 1 << index;
                self.candidates.push(word);
            }
        }
        if self.candidates.len() > first {
            self.pages.push(Page { address, first, mask });
        }
    }

    /// Each candidate in the range, with where it is.
    pub(super) fn pointers_in(&self, range: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
        let pages = &self.pages[self.pages.partition_point(|page| page.address + PAGE_SIZE <= range.start)..];
        pages.iter().take_while(move |page| page.address < range.end).flat_map(move |page| {
            let word = |address: u64| (address.saturating_sub(page.address).min(PAGE_SIZE).div_ceil(8)) as usize;
            let (from, to) = (word(range.start), word(range.end));
            let before = |index: usize| {
                (page.mask[index] & 1u64.checked_shl((from - index * 64) as u32).unwrap_or(0).wrapping_sub(1))
                    .count_ones()
            };
            let skipped: u32 = (0..from.div_ceil(64)).map(before).sum();
            let places = (from..to).filter(|index| page.mask[index / 64] >> (index % 64) & 1 == 1);
            places
                .map(|index| page.address + 8 * index as u64)
                .zip(self.candidates[page.first + skipped as usize..].iter().copied())
        })
    }

    #[cfg(test)]
    pub(super) fn of_words(blocks: Vec<(u64, Block)>, words: &[u64]) -> Self {
        let mut snapshot = Self { blocks, span: 1..u64::MAX, ..Self::default() };
        words.chunks(WORDS).zip((0..).step_by(PAGE_SIZE as usize)).for_each(|(page, at)| snapshot.add_page(at, page));
        snapshot
    }
}

fn as_bytes(words: &mut [u64]) -> &mut [u8] {
    // SAFETY: any bytes make a valid u64.
    unsafe { plain::as_mut_bytes(words) }
}

/// The `mem` file is slower, but also reads pages that are protected. What neither reads is zero.
fn read(tid: i32, memory: &File, address: u64, bytes: &mut [u8]) {
    let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
    let done = process_vm_readv(Pid::from_raw(tid), &mut [IoSliceMut::new(bytes)], &remote).unwrap_or(0);
    for (page, at) in
        bytes[done..].chunks_mut(PAGE_SIZE as usize).zip((address + done as u64..).step_by(PAGE_SIZE as usize))
    {
        if memory.read_exact_at(page, at).is_err() {
            page.fill(0);
        }
    }
}

/// Every mapping, and whether it may hold written pages. Devices are never read, and
/// terabytes of mere reservation are passed over without a look at their page map.
fn mappings_in_use(tid: i32) -> Result<Vec<(Mapping, bool)>> {
    let mut mappings: Vec<(Mapping, bool)> = Vec::new();
    for line in std::fs::read(proc_path(tid, "smaps")).context("cannot read its mappings")?.split(|&byte| byte == b'\n')
    {
        mappings.extend(Mapping::parse(line).map(|mapping| (mapping, false)));
        let Some((mapping, in_use)) = mappings.last_mut() else { continue };
        let mut fields = line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty());
        match fields.next().unwrap_or_default() {
            b"Anonymous:" | b"Swap:" | b"Private_Hugetlb:" | b"Shared_Hugetlb:" => {
                *in_use |= fields.next() != Some(b"0")
            }
            b"Rss:" => *in_use |= mapping.allows(b's') && mapping.allows(b'w') && fields.next() != Some(b"0"),
            b"VmFlags:" => *in_use &= !fields.any(|flag| flag == b"io" || flag == b"pf"),
            _ => {}
        }
    }
    Ok(mappings)
}

/// An event loop often leaves its only pointer to a connection with epoll.
fn epoll_data(tid: i32) -> Vec<u64> {
    let descriptors = std::fs::read_dir(proc_path(tid, "fd")).into_iter().flatten().flatten();
    let epolls = descriptors
        .filter(|fd| std::fs::read_link(fd.path()).is_ok_and(|to| to.as_os_str() == "anon_inode:[eventpoll]"));
    let infos = epolls.filter_map(|fd| std::fs::read_to_string(proc_path(tid, "fdinfo").join(fd.file_name())).ok());
    let data = |line: &str| u64::from_str_radix(line.split_once("data:")?.1.split_whitespace().next()?, 16).ok();
    infos.flat_map(|info| info.lines().filter_map(data).collect::<Vec<_>>()).collect()
}
