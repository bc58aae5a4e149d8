//! What the rest of memtap asks of an allocator.

use super::heap::HeapReader;
use crate::image::WordReader;
use crate::objects::allocators::Family;
use procfs::process::MemoryMap;
use rangemap::RangeSet;
use std::ops::Range;

/// `family` is enough for its calls to be traced. The next few are for `--explain`, and those from
/// `links` on keep `--unreachable` from taking the allocator's own pointers for the program's.
pub trait Allocator: Sync {
    /// Its functions, and the symbols that identify it.
    fn family(&self) -> Family;

    fn name(&self) -> &'static str {
        self.family().name
    }

    /// How the name of its library begins. That is all there is to go by if the file cannot be
    /// opened.
    fn library(&self) -> Option<&'static str> {
        None
    }

    /// A string that gives it away in a stripped program. It counts only with a NUL after it, so
    /// memtap's own does not.
    fn telltale_string(&self) -> Option<&'static str> {
        None
    }

    /// Whether to say that its heap is not split, if a process has its code and no such heap was
    /// read.
    fn is_named_if_present(&self) -> bool {
        true
    }

    fn heap_reader(&self) -> Option<&dyn HeapReader> {
        None
    }

    fn links(&self) -> Links {
        Links::None
    }

    /// Adds its arenas to `found`, and to `dead` what in them cannot hold a pointer of the
    /// program's.
    fn add_arenas(
        &self,
        _reader: &mut WordReader,
        _mappings: &[MemoryMap],
        _found: &mut Arenas,
        _dead: &mut RangeSet<u64>,
        _trusts_free_chunks: bool,
    ) {
    }

    /// A scan calls the finder for every page, so an allocator with none costs nothing there.
    fn tables_finder(&self) -> Option<FindTables> {
        None
    }

    /// The places among these words, which start at `address`, where it keeps the start of a slab.
    /// That is also the address of the slab's first block.
    fn starts_of_slabs(&self, _address: u64, _words: &[u64]) -> Vec<Range<u64>> {
        Vec::new()
    }

    /// Where it keeps addresses for one thread, such as those of its free blocks. It is given the
    /// address and the words of the start of that thread's local storage.
    fn thread_caches(&self, _address: u64, _storage: &[u64]) -> Vec<Range<u64>> {
        Vec::new()
    }

    /// Where it leaves the first and the last block of each batch that it passes between threads.
    fn batch_tables(&self, _mappings: &[MemoryMap]) -> RangeSet<u64> {
        RangeSet::new()
    }

    /// Whether the blocks that the function with this symbol asks for are the allocator's own.
    fn allocates_for_itself_in(&self, _function: &[u8]) -> bool {
        false
    }

    /// Whether its `operator new` may only jump to the function with this symbol.
    fn is_behind_new(&self, _function: &[u8]) -> bool {
        false
    }
}

/// Given the address and the words of a page, returns the allocator's tables that start there.
pub type FindTables = fn(u64, &[u64]) -> Option<Range<u64>>;

/// How an allocator chains its free memory.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Links {
    /// It does not, as jemalloc, or that is not known.
    #[default]
    None,
    /// As glibc does.
    Paired,
    Single,
}

#[derive(Default)]
pub struct Arenas {
    /// Their own structures, into which no program points.
    pub structures: RangeSet<u64>,
    /// Their blocks, free and in use.
    pub heaps: RangeSet<u64>,
}
