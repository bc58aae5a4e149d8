//! Everything that might be a pointer in a paused process, and what is known of the memory that
//! holds it.

use super::origins::Origin;
use super::pointers::{CHUNK, Pointers, WORDS, untagged};
use super::written::Written;
use super::{Births, Placed, exited_threads, range_of};
use crate::allocators::glibc::FreePeriods;
use crate::allocators::{ALLOCATORS, Allocator, Arenas, FindTables};
use crate::analysis::leaks::{Block, Heap};
use crate::analysis::stacks::StackIndex;
use crate::analysis::thread_stacks::{Revival, ThreadStacks, Unused};
use crate::analysis::threads::words_around;
use crate::arch::{GENERAL_WORDS, as_bytes, descriptor};
use crate::image::{
    self, BYTES_PER_READ, Memory, Page, PageMap, ProcessImage, ThreadState, WordReader,
};
use crate::objects::Objects;
use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use procfs::process::{MMPermissions, MemoryMap, VmFlags};
use rangemap::RangeSet;
use std::ops::Range;

/// A process whose threads are all stopped.
pub struct Paused<'a> {
    pub process: &'a dyn ProcessImage,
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
    /// Roots too, but a vector register keeps whatever was last copied through it.
    pub(super) in_vectors: Vec<u64>,
    /// Not roots: freed memory, the allocator's own, and what is left of threads that have exited.
    pub(super) dead: RangeSet<u64>,
    /// Sorted.
    pub(super) unused_stacks: Vec<Unused>,
    pub(super) code: RangeSet<u64>,
    /// The tables of dynamic storage of threads that have exited.
    pub(super) idle_tables: Vec<u64>,
    /// Blocks that could be an array of no elements, by the address of their last word, which is
    /// zero. Sorted.
    pub(super) empty_arrays: Vec<u64>,
    pub(super) arenas: Arenas,
    pub(super) free_periods: FreePeriods,
    /// Empty unless some block may have kept a link in its first word.
    pub(super) births: Births,
    pub(super) batch_tables: RangeSet<u64>,
    tables_finders: Vec<FindTables>,
    /// Those that the trace's blocks came from.
    allocators: Vec<&'static dyn Allocator>,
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
        let process = paused.process;
        ensure!(
            !process.thread_states().is_empty(),
            "it has no threads left"
        );
        let mut scan = Self {
            blocks: heap.settled().collect(),
            mappings: heap.mappings().collect(),
            ..Self::default()
        };
        if scan.blocks.is_empty() && scan.mappings.is_empty() {
            return Ok(scan);
        }
        for placed @ &(address, block) in scan.blocks.iter().chain(&scan.mappings) {
            scan.pointers.sieve.add(range_of(placed));
            let origin = scan
                .origins
                .entry(block.stack)
                .or_insert_with(|| origin_of(block.stack));
            // Such an array is only its count, padded to the alignment of an element.
            let is_count = block.size().is_power_of_two() && (8..=256).contains(&block.size());
            if origin.may_be_array && is_count {
                scan.empty_arrays.push(address + block.size() - 8);
            }
        }
        scan.empty_arrays.sort_unstable();

        let memory = process.memory()?;
        let mappings = process
            .detailed_mappings()
            .context("cannot read its mappings")?;
        let is_trusted = paused.has_every_block && !heap.is_resizing();
        if let Some(history) = &heap.history {
            scan.free_periods = history.free_periods.clone();
            if scan.origins.values().any(|origin| origin.may_keep_link) {
                scan.births = history.births.clone();
            }
            scan.dead = if is_trusted {
                history.dead.clone()
            } else {
                RangeSet::new()
            };
        }
        // An allocator's own pointers keep no block, and its records tell which those are.
        let reader = &mut WordReader::with_swap(process)?;
        scan.look_at_allocators(reader, &mappings, !heap.is_resizing());
        scan.look_at_threads(paused, &*memory, reader)?;
        scan.outside_memory.extend(process.words_left_with_kernel());

        let page_map = PageMap::of(process)?;
        let mut noticed = Noticed::default();
        let written = Written {
            memory: &*memory,
            page_map: &page_map,
            process,
        };
        for mapping in image::without_stubs(&mappings)
            .iter()
            .filter(|it| may_be_written(it))
        {
            scan.read_mapping(mapping, &written, &mut noticed, most_bytes)?;
        }
        scan.empty_arrays
            .retain(|place| noticed.filled.binary_search(place).is_err());
        scan.look_at_exited_threads(noticed.descriptors, paused, reader);
        Ok(scan)
    }

    pub(super) fn origin(&self, block: Block) -> Origin {
        self.origins.get(&block.stack).copied().unwrap_or_default()
    }

    fn look_at_allocators(
        &mut self,
        reader: &mut WordReader,
        mappings: &[MemoryMap],
        trusts_free_chunks: bool,
    ) {
        for allocator in ALLOCATORS {
            let name = allocator.name();
            if self
                .origins
                .values()
                .any(|origin| origin.allocator == Some(name))
            {
                self.allocators.push(*allocator);
                allocator.add_arenas(
                    reader,
                    mappings,
                    &mut self.arenas,
                    &mut self.dead,
                    trusts_free_chunks,
                );
            }
            self.batch_tables.extend(allocator.batch_tables(mappings));
            self.tables_finders.extend(allocator.tables_finder());
        }
        for range in self
            .arenas
            .structures
            .iter()
            .chain(self.arenas.heaps.iter())
        {
            self.pointers.sieve.add(range.clone());
        }
    }

    fn look_at_threads(
        &mut self,
        paused: &Paused<'_>,
        memory: &dyn Memory,
        reader: &mut WordReader,
    ) -> Result<()> {
        let stacks = ThreadStacks::new(paused.process, memory, paused.objects)?;
        for code in stacks.code() {
            self.pointers.sieve.add(code.clone());
            self.code.insert(code);
        }
        let threads = paused.process.thread_states();
        let states: Vec<&ThreadState> = threads.iter().copied().flatten().collect();
        for state in &states {
            // A thread that would not stop could be running on any stack.
            let unused = stacks
                .unused(reader, state, paused.is_exiting)
                .filter(|_| states.len() == threads.len());
            if unused
                .as_ref()
                .is_none_or(|unused| unused.revival != Revival::Never)
            {
                let live = stacks.live_registers(state);
                // A thread that waits in the C library has only those that a call keeps.
                let has_vectors = std::ptr::eq(live, &state.words[..]);
                let general = if has_vectors {
                    GENERAL_WORDS
                } else {
                    live.len()
                };
                let (vectors, others) = live.split_at(live.len().saturating_sub(general));
                self.in_vectors.extend(vectors);
                self.outside_memory.extend(others);
            }
            self.unused_stacks
                .extend(unused.filter(|unused| !unused.range.is_empty()));

            let words =
                words_around(reader, state.thread_pointer, descriptor::STORAGE).unwrap_or_default();
            let storage = state
                .thread_pointer
                .saturating_add_signed(descriptor::STORAGE.start);
            self.dead.extend(
                ALLOCATORS
                    .iter()
                    .flat_map(|allocator| allocator.thread_caches(storage, &words)),
            );
            if let Some(guard) = descriptor::pointer_guard(
                reader,
                || paused.process.random_bytes(),
                state.thread_pointer,
            ) {
                self.pointers.guard = guard;
            }
        }
        self.unused_stacks.sort_by_key(|unused| unused.range.start);
        for unused in &self.unused_stacks {
            self.pointers.sieve.add(unused.range.clone());
        }
        Ok(())
    }

    fn look_at_exited_threads(
        &mut self,
        descriptors: Vec<u64>,
        paused: &Paused<'_>,
        reader: &mut WordReader,
    ) {
        let live = paused
            .process
            .thread_states()
            .into_iter()
            .map(|state| Some(state?.thread_pointer));
        let Some(live) = live.collect::<Option<foldhash::HashSet<u64>>>() else {
            return;
        };
        let exited = descriptors
            .into_iter()
            .filter_map(|descriptor| exited_threads::examine(reader, descriptor));
        for thread in exited.filter(|thread| !live.contains(&thread.thread_pointer)) {
            self.dead
                .extend(thread.dead.into_iter().filter(|range| !range.is_empty()));
            self.idle_tables.push(thread.storage_table);
        }
    }

    fn read_mapping(
        &mut self,
        mapping: &MemoryMap,
        written: &Written<'_>,
        noticed: &mut Noticed,
        most_bytes: u64,
    ) -> Result<()> {
        let is_shared = mapping.perms.contains(MMPermissions::SHARED);
        let file = if is_shared {
            written.process.shared_memory(mapping)
        } else {
            Ok(None)
        }
        .unwrap_or_else(|doubt| {
            self.doubt = Some(doubt);
            None
        });
        let is_written = |page: Page| page.is_in_use() && (is_shared || !page.is_of_file());
        let runs: Vec<Range<u64>> = match &file {
            Some(file) => file.runs(),
            None => written
                .page_map
                .runs(image::range_of(mapping), is_written)?,
        };
        let mut buffer =
            vec![0u64; (BYTES_PER_READ.min(mapping.address.1 - mapping.address.0) / 8) as usize];
        for run in runs {
            for start in run.clone().step_by(BYTES_PER_READ as usize) {
                let words = &mut buffer[..((run.end - start).min(BYTES_PER_READ) / 8) as usize];
                match &file {
                    Some(file) => file
                        .read(start, as_bytes(words))
                        .context("cannot read its shared memory")?,
                    None => written.read(mapping, start, words)?,
                }
                if is_part_of_program(mapping) && mapping.perms.contains(MMPermissions::READ) {
                    clear_constants(words);
                }
                self.add_words(start, words, noticed);
                ensure!(
                    self.pointers.bytes() <= most_bytes,
                    "it holds too many pointers; raise --max-memory"
                );
            }
        }
        Ok(())
    }

    /// Must be called in the order of the addresses.
    fn add_words(&mut self, start: u64, words: &[u64], noticed: &mut Noticed) {
        for allocator in &self.allocators {
            self.dead.extend(allocator.starts_of_slabs(start, words));
        }
        for (words, address) in words
            .chunks_exact(WORDS)
            .zip((start..).step_by(CHUNK as usize))
        {
            self.dead.extend(
                self.tables_finders
                    .iter()
                    .filter_map(|find| find(address, words)),
            );
            noticed
                .descriptors
                .extend(descriptor::found_in(address, words));
            self.pointers.add(address, words);
        }
        let word_at = |place: u64| words.get((place - start) as usize / 8);
        let counts =
            &self.empty_arrays[self.empty_arrays.partition_point(|&place| place < start)..];
        for (&place, &count) in counts
            .iter()
            .map_while(|place| Some((place, word_at(*place)?)))
        {
            if count != 0 {
                noticed.filled.push(place);
            }
        }
    }

    #[cfg(test)]
    pub(super) fn of_words(blocks: Vec<Placed>, words: &[u64]) -> Self {
        let mut scan = Self {
            blocks,
            ..Self::default()
        };
        scan.pointers.sieve.add(0..1 << 20);
        scan.add_words(0, words, &mut Noticed::default());
        scan
    }
}

/// Devices are never read, and terabytes of mere reservation are passed over without a look at
/// their page map.
fn may_be_written(mapping: &MemoryMap) -> bool {
    let has = |field: &str| image::field(mapping, field) > 0;
    let flags = mapping.extension.vm_flags;
    // Whatever its protection is now, this flag says that the file was opened for writing.
    let is_shared_data = flags.contains(VmFlags::SH);
    let is_code = is_part_of_program(mapping) && mapping.perms.contains(MMPermissions::EXECUTE);
    !flags.intersects(VmFlags::IO | VmFlags::PF)
        && !is_code
        && (is_shared_data
            || is_read_only_view(mapping)
            || ["Anonymous", "Swap", "Private_Hugetlb", "Shared_Hugetlb"]
                .into_iter()
                .any(has))
}

/// Shared memory can be mapped through a descriptor that is only for reading, after it was filled
/// through another.
fn is_read_only_view(mapping: &MemoryMap) -> bool {
    mapping.perms.contains(MMPermissions::SHARED) && image::is_named_as_shared_memory(mapping)
}

/// Whether it is a file's code or constants. Relocation, and our own jumps and breakpoints, make
/// such pages count as written. What else is in them can look like an address, and so keep a lost
/// block.
fn is_part_of_program(mapping: &MemoryMap) -> bool {
    let may_change = MMPermissions::WRITE | MMPermissions::SHARED;
    mapping.inode != 0 && !mapping.perms.intersects(may_change)
}

/// The loader keeps pointers among the constants, but gives none a tag.
fn clear_constants(words: &mut [u64]) {
    let tagged = words.iter_mut().filter(|word| untagged(**word) != **word);
    tagged.for_each(|word| *word = 0);
}
