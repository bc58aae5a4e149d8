//! Everything that might be a pointer in a paused process. Only this is done during the
//! pause; following the pointers waits until the process runs again.

use super::{Block, Heap, jemalloc};
use crate::arch::RED_ZONE;
use crate::target::hold::{Thread, ThreadState};
use crate::target::{self, Memory, proc_path};
use anyhow::{Context, Result, ensure};
use procfs::process::{MMPermissions, MMapPath, MemoryMap, VmFlags};
use rangemap::RangeSet;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// Memory is searched and kept in chunks of this size, which divides every page size.
const CHUNK: u64 = 4096;
const WORDS: usize = CHUNK as usize / 8;
/// Small enough to stay in the cache between the copy and the search.
const BYTES_PER_READ: u64 = 256 << 10;

/// A chunk that holds at least one candidate: a word whose value lies within the span of the blocks.
struct Chunk {
    address: u64,
    /// The index of its first candidate in `Scan::candidates`.
    first: usize,
    /// A bit for each word that is a candidate.
    mask: [u64; WORDS / 64],
}

impl Chunk {
    fn is_candidate(&self, word: usize) -> bool {
        self.mask[word / 64] >> (word % 64) & 1 == 1
    }

    fn candidates_before(&self, word: usize) -> usize {
        let whole: u32 = self.mask[..word / 64].iter().map(|bits| bits.count_ones()).sum();
        let rest = self.mask.get(word / 64).map_or(0, |bits| (bits & ((1 << (word % 64)) - 1)).count_ones());
        (whole + rest) as usize
    }

    /// The index of the first word at or after the address, or `WORDS` if there is none.
    fn word_from(&self, address: u64) -> usize {
        address.saturating_sub(self.address).min(CHUNK).div_ceil(8) as usize
    }
}

#[derive(Default)]
pub struct Scan {
    pub(super) blocks: Vec<(u64, Block)>,
    pub(super) mappings: Vec<(u64, Block)>,
    chunks: Vec<Chunk>,
    candidates: Vec<u64>,
    /// Roots that are in registers, or were left with the kernel.
    pub(super) outside_memory: Vec<u64>,
    /// Not roots: freed memory, the allocator's own, and dead stack.
    pub(super) dead: RangeSet<u64>,
    /// Where glibc keeps pointers to the headers of free chunks.
    pub(super) glibc_data: RangeSet<u64>,
    /// From the lowest block to the end of the highest.
    span: Range<u64>,
}

impl Scan {
    /// Unless the heap can be `trusted` to hold every live block, no heap memory is taken for dead.
    /// `finished` is a thread whose `main` has returned.
    pub fn take(
        heap: &Heap,
        threads: &[Thread],
        finished: Option<i32>,
        trusted: bool,
        most_bytes: u64,
    ) -> Result<Self> {
        let tid = threads.first().context("it has no threads left")?.tid;
        let mut scan =
            Self { blocks: heap.settled().collect(), mappings: heap.mappings().collect(), ..Self::default() };
        let all = || scan.blocks.iter().chain(&scan.mappings);
        let (Some(low), Some(high)) =
            (all().map(|it| it.0).min(), all().map(|it| it.0.saturating_add(it.1.extent())).max())
        else {
            return Ok(scan);
        };
        scan.span = low..high;
        if trusted && !heap.is_resizing() {
            scan.dead = heap.dead.clone().unwrap_or_default();
        }
        for thread in threads.iter().filter(|thread| Some(thread.tid) != finished) {
            scan.outside_memory.extend(thread.state.iter().flat_map(|state| &state.words));
        }
        scan.outside_memory.extend(epoll_data(tid));

        let mappings = target::detailed_mappings(tid).context("cannot read its mappings")?;
        scan.note_dead_stacks(&mappings, threads, heap);
        if let Some(arguments) = finished.and_then(target::stat).map(|stat| stat.startstack)
            && let Some(stack) = mappings.iter().find(|mapping| mapping.pathname == MMapPath::Stack)
            && stack.address.0 < arguments
        {
            scan.dead.insert(stack.address.0..arguments);
        }
        let (pagemap, memory) = (File::open(proc_path(tid, "pagemap"))?, Memory::of(tid)?);
        for state in threads.iter().filter_map(|thread| thread.state.as_ref()) {
            // Thread-local storage lies just below the thread pointer.
            let mut words = [0; 2 * WORDS];
            memory.read_or_zero(state.thread_pointer.saturating_sub(2 * CHUNK), as_bytes(&mut words));
            scan.dead.extend(jemalloc::thread_cache(&words));
        }
        for mapping in mappings.iter().filter(|mapping| may_be_written(mapping)) {
            if matches!(&mapping.pathname, MMapPath::Path(path) if path.to_string_lossy().contains("/libc.so.6")) {
                scan.glibc_data.insert(range_of(mapping));
            }
            scan.read_mapping(mapping, &pagemap, &memory, most_bytes)?;
        }
        Ok(scan)
    }

    /// A mapping surely begins with a stack if it is the first thread's or lies on a
    /// guard page. Below the lowest stack pointer in it, nothing is live.
    fn note_dead_stacks(&mut self, mappings: &[MemoryMap], threads: &[Thread], heap: &Heap) {
        let Some(states) = threads.iter().map(|thread| thread.state.as_ref()).collect::<Option<Vec<_>>>() else {
            return;
        };
        // The first thread's storage is in a mapping of its own, which can merge with a stack below it.
        let first_stack = mappings.iter().find(|it| it.pathname == MMapPath::Stack).map(range_of).unwrap_or_default();
        for pair in mappings.windows(2) {
            let (below, range) = (range_of(&pair[0]), range_of(&pair[1]));
            let is_guarded = below.end == range.start
                && !pair[0].perms.contains(MMPermissions::READ)
                && below.end - below.start <= 1 << 20;
            let is_owner = |state: &&&ThreadState| {
                let sp = state.cursor.sp;
                range.contains(&sp) || (range.contains(&state.thread_pointer) && !first_stack.contains(&sp))
            };
            let owners: Vec<_> = states.iter().filter(is_owner).collect();
            let lowest = match owners[..] {
                // A thread that is running on another stack, for a signal or a fiber, has left no trace of its depth here.
                [only] if !range.contains(&only.cursor.sp) => None,
                [only] if range == first_stack || (is_guarded && range.contains(&only.thread_pointer)) => {
                    Some(only.cursor.sp.saturating_sub(RED_ZONE))
                }
                [] if is_guarded => heap.dead_stacks.overlapping(&range).next().map(|sp| sp.start),
                _ => None,
            };
            if let Some(lowest) = lowest
                && lowest > range.start
            {
                self.dead.insert(range.start..lowest);
            }
        }
    }

    fn read_mapping(&mut self, mapping: &MemoryMap, pagemap: &File, memory: &Memory, most_bytes: u64) -> Result<()> {
        const PRESENT_OR_SWAPPED: u64 = 3 << 62;
        const OF_FILE: u64 = 1 << 61;
        const ENTRIES: u64 = 4096;
        // A private page that still is the file's has never been written.
        let is_shared = mapping.perms.contains(MMPermissions::SHARED);
        let is_wanted = |entry: &u64| entry & PRESENT_OR_SWAPPED != 0 && (entry & OF_FILE == 0 || is_shared);
        let page_size = procfs::page_size();
        let (mut entries, mut words) = (vec![0u64; ENTRIES as usize], vec![0u64; BYTES_PER_READ as usize / 8]);
        for start in range_of(mapping).step_by((ENTRIES * page_size) as usize) {
            let entries = &mut entries[..((mapping.address.1 - start) / page_size).min(ENTRIES) as usize];
            pagemap.read_exact_at(as_bytes(entries), start / page_size * 8).context("cannot read its page map")?;
            let mut address = start;
            let runs = entries.chunk_by(|a, b| is_wanted(a) == is_wanted(b));
            for run in runs.flat_map(|run| run.chunks((BYTES_PER_READ / page_size) as usize)) {
                let bytes = run.len() as u64 * page_size;
                if is_wanted(&run[0]) {
                    let words = &mut words[..bytes as usize / 8];
                    memory.read_or_zero(address, as_bytes(words));
                    self.add_words(address, words);
                }
                address += bytes;
            }
            ensure!(
                size_of_val(&self.candidates[..]) as u64 <= most_bytes,
                "it holds too many pointers; raise --max-memory"
            );
        }
        Ok(())
    }

    /// Must be called in the order of the addresses.
    fn add_words(&mut self, start: u64, words: &[u64]) {
        let (low, length) = (self.span.start, self.span.end - self.span.start);
        for (words, address) in words.chunks(WORDS).zip((start..).step_by(CHUNK as usize)) {
            self.dead.extend(jemalloc::metadata_at(address, words));
            let (first, mut mask) = (self.candidates.len(), [0; WORDS / 64]);
            for (bits, words) in mask.iter_mut().zip(words.chunks(64)) {
                for (index, &word) in words.iter().enumerate().filter(|(_, word)| word.wrapping_sub(low) < length) {
                    *bits |= 1 << index;
                    self.candidates.push(word);
                }
            }
            if self.candidates.len() > first {
                self.chunks.push(Chunk { address, first, mask });
            }
        }
    }

    /// Each candidate that is stored in the range: its place, and its value.
    ///
    /// A place is not kept with each value, which would double the memory. The values are in one list, in
    /// the order of their places, and each chunk has a bit for each of its words that gave one. So the value
    /// of a word is as far beyond the chunk's first as there are bits set before the word's own.
    pub(super) fn pointers_in(&self, range: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
        let chunks = &self.chunks[self.chunks.partition_point(|chunk| chunk.address + CHUNK <= range.start)..];
        chunks.iter().take_while(move |chunk| chunk.address < range.end).flat_map(move |chunk| {
            let words = chunk.word_from(range.start)..chunk.word_from(range.end);
            let values = &self.candidates[chunk.first + chunk.candidates_before(words.start)..];
            let places = words.filter(|&word| chunk.is_candidate(word)).map(|word| chunk.address + 8 * word as u64);
            places.zip(values.iter().copied())
        })
    }

    #[cfg(test)]
    pub(super) fn of_words(blocks: Vec<(u64, Block)>, words: &[u64]) -> Self {
        let mut scan = Self { blocks, span: 1..u64::MAX, ..Self::default() };
        scan.add_words(0, words);
        scan
    }
}

fn as_bytes(words: &mut [u64]) -> &mut [u8] {
    // SAFETY: any bytes make a valid u64.
    unsafe { plain::as_mut_bytes(words) }
}

fn range_of(mapping: &MemoryMap) -> Range<u64> {
    mapping.address.0..mapping.address.1
}

/// Devices are never read, and terabytes of mere reservation are passed over without a look at their page map.
fn may_be_written(mapping: &MemoryMap) -> bool {
    let has = |field: &str| mapping.extension.map.get(field).is_some_and(|&bytes| bytes > 0);
    let is_device = mapping.extension.vm_flags.intersects(VmFlags::IO | VmFlags::PF);
    let is_shared_data = mapping.perms.contains(MMPermissions::SHARED | MMPermissions::WRITE) && has("Rss");
    !is_device && (is_shared_data || ["Anonymous", "Swap", "Private_Hugetlb", "Shared_Hugetlb"].into_iter().any(has))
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
