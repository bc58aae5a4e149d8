//! A process image: memory, page states, mappings, threads and files behind one interface.
//!
//! Nothing here does I/O. `target::Live` is the image of a running process, and `Bytes` is one that
//! a test builds.

#[cfg(test)]
mod bytes;
mod mappings;
mod pages;
mod reader;

#[cfg(test)]
pub use bytes::{Bytes, NoProcesses};
pub use mappings::{
    Mapping, STUB_DATA_BYTES, STUB_JOURNAL_BYTES, field, is_named_as_shared_memory,
    memory_of_stubs, range_of, without_stubs,
};
pub use pages::{Page, PageMap, PageStates};
pub use reader::{BYTES_PER_READ, Unreadable, WordReader};

use crate::arch::Cursor;
use crate::files::KeptFile;
use anyhow::Result;
use procfs::process::MemoryMap;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::path::{Path, PathBuf};

/// A kind of image leaves out the methods for what it does not know.
pub trait ProcessImage {
    fn memory(&self) -> Result<Box<dyn Memory>>;

    fn page_states(&self) -> Result<Box<dyn PageStates>>;

    /// In order, with their sizes and flags. For those the kernel goes through all of a live
    /// process's page tables.
    fn detailed_mappings(&self) -> Result<Vec<MemoryMap>>;

    /// The same, but the sizes and flags may be missing.
    fn plain_mappings(&self) -> Result<Vec<MemoryMap>> {
        self.detailed_mappings()
    }

    /// The same again, with paths that need not be UTF-8.
    fn exact_mappings(&self) -> Result<Vec<Mapping>>;

    /// Words of pages that `memory` refuses, because the program has protected them.
    fn protected_words(&self, _address: u64, _count: usize) -> Option<Vec<u64>> {
        None
    }

    /// All the data of a shared mapping. None for a device. The error says why only its resident
    /// pages can be read.
    fn shared_memory(
        &self,
        _mapping: &MemoryMap,
    ) -> Result<Option<Box<dyn SharedMemory>>, &'static str> {
        Ok(None)
    }

    /// Values that the program has left with the kernel, and may get back.
    fn words_left_with_kernel(&self) -> Vec<u64> {
        Vec::new()
    }

    /// The address of the random bytes that the kernel gave the program.
    fn random_bytes(&self) -> Option<u64> {
        None
    }

    fn thread_ids(&self) -> Vec<i32> {
        Vec::new()
    }

    /// An entry for each thread of a process that stands still. It is None for a thread that would
    /// not stop.
    fn thread_states(&self) -> Vec<Option<&ThreadState>> {
        Vec::new()
    }

    /// The head of a thread's list of robust mutexes, which glibc keeps in the thread's descriptor.
    fn robust_list(&self, _tid: i32) -> Option<u64> {
        None
    }

    /// None if the thread is running.
    fn waiting_stack_pointer(&self, _tid: i32) -> Option<u64> {
        None
    }

    /// Where the first thread's first frame is.
    fn stack_start(&self) -> Option<u64> {
        None
    }

    fn program(&self) -> Option<PathBuf> {
        None
    }

    fn mapped_file(&self, _mapping: &MemoryMap) -> Option<KeptFile> {
        None
    }

    /// The devices of the mounts that the process can see, and that have no disk behind them.
    fn devices_in_memory(&self) -> Vec<(i32, i32)> {
        Vec::new()
    }

    /// The path is as the process sees it.
    fn is_character_device(&self, _path: &Path) -> bool {
        false
    }

    fn summary(&self) -> Option<Summary> {
        None
    }

    fn own_memory(&self) -> Option<OwnMemory> {
        None
    }

    fn minor_faults(&self) -> Option<u64> {
        None
    }

    /// Whether what has been read so far can be believed. The page map of a thread that is exiting
    /// is empty.
    fn is_intact(&self) -> bool {
        true
    }
}

/// The way to get the images of a trace's processes.
pub trait Processes: Sync {
    /// None if it has exited.
    fn of_process(&self, pid: i32) -> Option<Box<dyn ProcessImage>>;

    /// The image lasts only as long as that thread does.
    fn of_thread(&self, tid: i32) -> Box<dyn ProcessImage>;
}

pub trait Memory {
    /// Returns how many bytes were read, which is fewer if it came to a page that cannot be read.
    #[must_use]
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize;

    /// The bytes at the address, as far as they can be read.
    fn read_up_to(&self, address: u64, most: usize) -> Vec<u8> {
        let mut bytes = vec![0; most];
        let count = self.read_some(address, &mut bytes);
        bytes.truncate(count);
        bytes
    }
}

/// A shared mapping, which can have data in pages that this process has never touched.
pub trait SharedMemory {
    /// The addresses at which it has data, in whole pages.
    fn runs(&self) -> Vec<Range<u64>>;

    fn read(&self, address: u64, bytes: &mut [u8]) -> std::io::Result<()>;
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ThreadState {
    pub cursor: Cursor,
    pub thread_pointer: u64,
    /// Whatever could be a pointer in any of its registers.
    pub words: Vec<u64>,
    /// If it is in a system call: those of `words` that would still mean something had it been an
    /// ordinary call.
    pub words_across_call: Option<Vec<u64>>,
}

pub struct Summary {
    pub pid: i32,
    pub comm: String,
    pub threads: usize,
    /// It was forked, and has not called exec since.
    pub is_forked: bool,
    pub page_table_bytes: u64,
}

/// In bytes.
pub struct OwnMemory {
    /// Resident or swapped.
    pub anonymous: i64,
    pub shared: i64,
    /// Its whole RSS.
    pub resident: u64,
}
