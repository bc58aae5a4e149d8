//! Everything that might be a pointer in a paused process, and what is known of the memory that holds it.

use super::origins::{Links, Origin};
use super::pointers::{CHUNK, Pointers, WORDS};
use super::shared::SharedFile;
use super::stacks::{Revival, ThreadStacks, Unused};
use super::written::Written;
use super::{FreeSpells, Placed, exited_threads, jemalloc, range_of};
use crate::analysis::heaps::glibc;
use crate::analysis::leaks::{Block, Heap};
use crate::analysis::stacks::StackIndex;
use crate::analysis::threads::words_around;
use crate::arch::descriptor;
use crate::objects::Objects;
use crate::target::hold::{Thread, ThreadState};
use crate::target::{self, BYTES_PER_READ, Memory, Page, PageMap, WordReader, as_bytes, proc_path};
use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, VmFlags};
use rangemap::RangeSet;
use std::ops::Range;

/// A process whose threads are all stopped.
pub struct Paused<'a> {
    pub threads: &'a [Thread],
    pub is_exiting: bool,
    /// Unless every live block of the trace is known, no heap memory is taken for dead.
    pub has_every_block: bool,
    pub objects: &'a Objects,
}

#[derive(Default)]
pub struct Scan {
    pub(super) blocks: Vec<Placed>,
    pub(super) mappings: Vec<Placed>,
    origins: HashMap<StackIndex, Origin>,
    pub(super) pointers: Pointers,
    /// Roots that are in registers, or were left with the kernel.
    pub(super) outside_memory: Vec<u64>,
    /// Not roots: freed memory, the allocator's own, and what is left of threads that have exited.
    pub(super) dead: RangeSet<u64>,
    /// Sorted.
    pub(super) unused_stacks: Vec<Unused>,
    pub(super) code: RangeSet<u64>,
    /// The tables of dynamic storage of threads that have exited.
    pub(super) idle_tables: Vec<u64>,
    /// Blocks that could be an array of no elements, by the address of their last word, which is zero. Sorted.
    pub(super) empty_arrays: Vec<u64>,
    pub(super) glibc_arenas: RangeSet<u64>,
    pub(super) glibc_heaps: RangeSet<u64>,
    pub(super) spells: FreeSpells,
    pub(super) tcmalloc_data: RangeSet<u64>,
    /// Why a block that is in use may be blamed.
    pub doubt: Option<&'static str>,
}

/// What is noticed while the memory goes by.
#[derive(Default)]
struct Noticed {
    descriptors: Vec<u64>,
    /// Those of `Scan::empty_arrays` whose last word turns out not to be zero.
    filled: Vec<u64>,
}

impl Scan {
    pub fn take(
        heap: &Heap,
        paused: &Paused<'_>,
        mut origin_of: impl FnMut(StackIndex) -> Origin,
        most_bytes: u64,
    ) -> Result<Self> {
        let tid = paused.threads.first().context("it has no threads left")?.tid;
        let mut scan =
            Self { blocks: heap.settled().collect(), mappings: heap.mappings().collect(), ..Self::default() };
        if scan.blocks.is_empty() && scan.mappings.is_empty() {
            return Ok(scan);
        }
        for placed @ &(address, block) in scan.blocks.iter().chain(&scan.mappings) {
            scan.pointers.sieve.add(range_of(placed));
            let origin = scan.origins.entry(block.stack).or_insert_with(|| origin_of(block.stack));
            // Such an array is only its count, padded to the alignment of an element.
            let is_count = block.size().is_power_of_two() && (8..=256).contains(&block.size());
            if origin.may_be_array && is_count {
                scan.empty_arrays.push(address + block.size() - 8);
            }
        }
        scan.empty_arrays.sort_unstable();

        let (memory, mappings) =
            (Memory::of(tid)?, target::detailed_mappings(tid).context("cannot read its mappings")?);
        let is_trusted = paused.has_every_block && !heap.is_resizing();
        if let Some(history) = &heap.history {
            scan.spells = history.spells.clone();
            scan.dead = if is_trusted { history.dead.clone() } else { RangeSet::new() };
        }
        let reader = &mut WordReader::of(tid)?;
        if scan.origins.values().any(|origin| origin.links == Links::Paired) {
            scan.look_at_glibc(reader, &mappings, !heap.is_resizing());
        }
        scan.tcmalloc_data = tcmalloc_data(&mappings);
        scan.look_at_threads(tid, paused, &memory, reader)?;
        scan.outside_memory.extend(epoll_data(tid));

        let (page_map, mut noticed) = (PageMap::of(tid)?, Noticed::default());
        let thread = paused.threads.iter().find(|thread| thread.state.is_some());
        let written = Written { memory: &memory, page_map: &page_map, thread };
        for mapping in mappings.iter().filter(|mapping| may_be_written(mapping)) {
            scan.read_mapping(tid, mapping, &written, &mut noticed, most_bytes)?;
        }
        scan.empty_arrays.retain(|place| noticed.filled.binary_search(place).is_err());
        scan.look_at_exited_threads(noticed.descriptors, paused, reader);
        Ok(scan)
    }

    pub(super) fn origin(&self, block: Block) -> Origin {
        self.origins.get(&block.stack).copied().unwrap_or_default()
    }

    /// Whatever cannot be read or does not add up stays a root.
    fn look_at_glibc(&mut self, reader: &mut WordReader, mappings: &[MemoryMap], can_trust_free_chunks: bool) {
        for arena in glibc::arenas(reader, &glibc::library_data(mappings)).unwrap_or_default() {
            self.glibc_arenas.insert(arena.range());
            self.dead.insert(arena.range());
            self.pointers.sieve.add(arena.range());
            for span in arena.spans(reader).unwrap_or_default() {
                if span.chunks.is_empty() {
                    continue;
                }
                self.glibc_heaps.insert(span.chunks.clone());
                self.pointers.sieve.add(span.chunks.clone());
                // What the heap has gained while tracing is known to be dead already, but for the blocks.
                let until = self.dead.get(&(span.chunks.end - 1)).map_or(u64::MAX, |known| known.start);
                let mut free = Vec::new();
                let walked = span.walk(reader, until, |chunk| {
                    if chunk.is_free && chunk.size > glibc::HEADER {
                        free.push(chunk.address + glibc::HEADER..chunk.address + chunk.size);
                    }
                });
                if walked.is_ok() && can_trust_free_chunks {
                    self.dead.extend(free);
                }
            }
        }
    }

    fn look_at_threads(
        &mut self,
        tid: i32,
        paused: &Paused<'_>,
        memory: &Memory,
        reader: &mut WordReader,
    ) -> Result<()> {
        let stacks = ThreadStacks::new(tid, memory, paused.objects)?;
        for code in stacks.code() {
            self.pointers.sieve.add(code.clone());
            self.code.insert(code);
        }
        let states: Vec<&ThreadState> = paused.threads.iter().filter_map(|thread| thread.state.as_ref()).collect();
        for state in &states {
            // A thread that would not stop could be running on any stack.
            let unused =
                stacks.unused(reader, state, paused.is_exiting).filter(|_| states.len() == paused.threads.len());
            if unused.as_ref().is_none_or(|unused| unused.revival != Revival::Never) {
                self.outside_memory.extend(stacks.live_registers(state));
            }
            self.unused_stacks.extend(unused.filter(|unused| !unused.range.is_empty()));

            let words = words_around(reader, state.thread_pointer, descriptor::STORAGE).unwrap_or_default();
            self.dead.extend(jemalloc::thread_cache(&words));
            if let Some(guard) = descriptor::pointer_guard(reader, tid, state.thread_pointer) {
                self.pointers.guard = guard;
            }
        }
        self.unused_stacks.sort_by_key(|unused| unused.range.start);
        for unused in &self.unused_stacks {
            self.pointers.sieve.add(unused.range.clone());
        }
        Ok(())
    }

    fn look_at_exited_threads(&mut self, descriptors: Vec<u64>, paused: &Paused<'_>, reader: &mut WordReader) {
        let live = paused.threads.iter().map(|thread| Some(thread.state.as_ref()?.thread_pointer));
        let Some(live) = live.collect::<Option<foldhash::HashSet<u64>>>() else { return };
        let exited = descriptors.into_iter().filter_map(|descriptor| exited_threads::examine(reader, descriptor));
        for thread in exited.filter(|thread| !live.contains(&thread.thread_pointer)) {
            self.dead.extend(thread.dead.into_iter().filter(|range| !range.is_empty()));
            self.idle_tables.push(thread.storage_table);
        }
    }

    fn read_mapping(
        &mut self,
        tid: i32,
        mapping: &MemoryMap,
        written: &Written<'_>,
        noticed: &mut Noticed,
        most_bytes: u64,
    ) -> Result<()> {
        let is_shared = mapping.perms.contains(MMPermissions::SHARED);
        let file = if is_shared { SharedFile::of(tid, mapping) } else { Ok(None) }.unwrap_or_else(|doubt| {
            self.doubt = Some(doubt);
            None
        });
        let is_written = |page: Page| (page.is_present() || page.is_swapped()) && (is_shared || !page.is_of_file());
        let runs: Vec<Range<u64>> = match &file {
            Some(file) => file.runs(),
            None => written.page_map.runs(target::range_of(mapping), is_written)?,
        };
        let mut buffer = vec![0u64; (BYTES_PER_READ.min(mapping.address.1 - mapping.address.0) / 8) as usize];
        for run in runs {
            for start in run.clone().step_by(BYTES_PER_READ as usize) {
                let words = &mut buffer[..((run.end - start).min(BYTES_PER_READ) / 8) as usize];
                match &file {
                    Some(file) => file.read(start, as_bytes(words)).context("cannot read its shared memory")?,
                    None => written.read(mapping, start, words)?,
                }
                self.add_words(start, words, noticed);
                ensure!(self.pointers.bytes() <= most_bytes, "it holds too many pointers; raise --max-memory");
            }
        }
        Ok(())
    }

    /// Must be called in the order of the addresses.
    fn add_words(&mut self, start: u64, words: &[u64], noticed: &mut Noticed) {
        for (words, address) in words.chunks_exact(WORDS).zip((start..).step_by(CHUNK as usize)) {
            self.dead.extend(jemalloc::metadata_at(address, words));
            noticed.descriptors.extend(descriptor::found_in(address, words));
            self.pointers.add(address, words);
        }
        let word_at = |place: u64| words.get((place - start) as usize / 8);
        let counts = &self.empty_arrays[self.empty_arrays.partition_point(|&place| place < start)..];
        for (&place, &count) in counts.iter().map_while(|place| Some((place, word_at(*place)?))) {
            if count != 0 {
                noticed.filled.push(place);
            }
        }
    }

    #[cfg(test)]
    pub(super) fn of_words(blocks: Vec<Placed>, words: &[u64]) -> Self {
        let mut scan = Self { blocks, ..Self::default() };
        scan.pointers.sieve.add(0..1 << 20);
        scan.add_words(0, words, &mut Noticed::default());
        scan
    }
}

/// Devices are never read, and terabytes of mere reservation are passed over without a look at their page map.
fn may_be_written(mapping: &MemoryMap) -> bool {
    let has = |field: &str| target::field(mapping, field) > 0;
    let flags = mapping.extension.vm_flags;
    // Whatever its protection is now, this flag says that the file was opened for writing.
    let is_shared_data = flags.contains(VmFlags::SH);
    !flags.intersects(VmFlags::IO | VmFlags::PF)
        && (is_shared_data
            || is_read_only_view(mapping)
            || ["Anonymous", "Swap", "Private_Hugetlb", "Shared_Hugetlb"].into_iter().any(has))
}

/// Shared memory can be mapped through a descriptor that is only for reading, after it was filled through another.
fn is_read_only_view(mapping: &MemoryMap) -> bool {
    mapping.perms.contains(MMPermissions::SHARED) && target::is_named_as_shared_memory(mapping)
}

/// The library's variables that start as zeros, which are in the anonymous mapping after its file's.
fn tcmalloc_data(mappings: &[MemoryMap]) -> RangeSet<u64> {
    let is_its = |mapping: &MemoryMap| matches!(&mapping.pathname, MMapPath::Path(path) if path.to_string_lossy().contains("/libtcmalloc"));
    let pairs = mappings.windows(2).filter(|pair| is_its(&pair[0]) && pair[0].address.1 == pair[1].address.0);
    pairs.filter(|pair| pair[1].pathname == MMapPath::Anonymous).map(|pair| target::range_of(&pair[1])).collect()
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
