//! What a source tells the analysis, in the order in which it happened.

use super::{
    Description, FileId, ProcessEnd, ProfileReading, RawStack, Space, SpaceId, Totals, Weight,
};
use std::ops::Range;
use std::sync::Arc;

pub enum Event {
    Space(SpaceEvent),
    Stack(StackEvent),
    Heap(HeapEvent),
    /// What is new in the profile that a runtime keeps of its collected heap.
    Profile(Box<ProfileReading>),
    Fault(Fault),
    /// A file was met for the first time, or is one of data that has been renamed or deleted since.
    File(SeenFile),
    /// A process has been reaped, and these are its last counts.
    Pages(ProcessPages),
}

/// The life of an address space.
#[derive(Clone, Debug)]
pub enum SpaceEvent {
    Opened {
        space: Arc<Space>,
        after_exec: bool,
    },
    /// More is known of it.
    Described {
        space: SpaceId,
        description: Arc<Description>,
    },
    /// The process is held on its way out, and still has its memory.
    Exiting {
        space: SpaceId,
        held: i32,
    },
    /// The process went on before the tool was done with its pause, so what was read of it is
    /// worthless.
    RanWhilePaused(SpaceId),
    /// No more blocks come or go. A dying process can still fault, so its stacks stay.
    Closed {
        space: SpaceId,
        by_exec: bool,
        /// None if the process lives on, or the notice of its end was lost.
        ending: Option<ProcessEnd>,
    },
    /// No event will name the space, or any of its stacks, again.
    Retired(SpaceId),
}

/// A source's number for a stack. One stack can get several.
pub type StackId = u32;

pub enum StackEvent {
    /// Comes before any use of the id.
    New {
        id: StackId,
        /// None if part of it was lost on the way.
        stack: Option<RawStack>,
        /// The weight of the event that brought it.
        first: Totals,
        /// Whether later events may use the id too.
        lasting: bool,
    },
    /// A lasting id is out of use. The source had added this up under it, beyond the first event.
    Retired { id: StackId, counted: Totals },
}

/// The stack of a block or a mapping.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StackRef {
    Id(StackId),
    /// There was no room for another stack.
    Overflow,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HeapEvent {
    pub space: SpaceId,
    pub change: HeapChange,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allocation {
    /// As requested.
    pub size: u64,
    /// Bytes that the program may use beyond its request.
    pub slack: u16,
    pub stack: StackRef,
    pub weight: Weight,
}

/// A release is told before it happens and an allocation after, so an address never has two owners.
#[derive(Clone, Debug, PartialEq)]
pub enum HeapChange {
    /// The address is 0 if the call failed, or only calls are counted. There is no block if a size
    /// limit or sampling left it out.
    Allocated {
        address: u64,
        block: Option<Allocation>,
    },
    Freed {
        address: u64,
    },
    /// Whole pages of the kernel's, which need not have been allocated together.
    PagesFreed {
        range: Range<u64>,
    },
    /// A realloc has begun. Another thread may be given the address before it ends.
    Resizing {
        tid: u32,
        address: u64,
    },
    /// The thread's realloc of `old` has ended. If it failed, the old block is `kept`.
    Resized {
        tid: u32,
        old: u64,
        kept: bool,
        address: u64,
        block: Option<Allocation>,
    },
    /// The program has learnt how much of the block it may use.
    Measured {
        address: u64,
        usable: u64,
    },
    Mapped {
        tid: u32,
        range: Range<u64>,
        how: Mapped,
        stack: StackRef,
        in_allocator: bool,
    },
    /// Samples below this level are tracked no longer, and the others stand for more.
    Thinned {
        floor: u8,
    },
    /// A file was mapped over the range.
    Replaced {
        range: Range<u64>,
    },
    /// An munmap or mremap has begun.
    Unmapping {
        tid: u32,
        range: Range<u64>,
    },
    /// It has ended. If it failed, the range is `kept`.
    Unmapped {
        tid: u32,
        kept: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mapped {
    Anonymous,
    ByBreak,
    /// By mremap, from the range that the thread began to unmap.
    Moved,
    /// The same, with the old range left mapped.
    Copied,
}

/// A serviced page fault.
#[derive(Clone, Copy)]
pub struct Fault {
    pub pid: u32,
    pub tid: u32,
    /// As the kernel has it, so that a run of faults by one process needs no conversion.
    pub comm: [u8; 16],
    pub address: u64,
    pub write: bool,
    pub major: bool,
    /// When servicing ended, on the monotonic clock.
    pub time_ns: u64,
    pub elapsed_ns: u64,
    pub region: Region,
    /// In the file or the region.
    pub offset: u64,
}

/// What is mapped at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Region {
    Anonymous,
    Heap,
    Stack,
    Vdso,
    /// Shared memory that has no name in any file system.
    Shared,
    File(FileId),
    /// A file that there was no room to tell apart.
    Unknown,
}

#[derive(Clone)]
pub struct SeenFile {
    pub id: FileId,
    /// From the root of the mount namespace, or of the file system if no mount was known.
    pub path: Vec<u8>,
    /// As the process itself would spell it.
    pub path_in_root: Vec<u8>,
    /// Major and minor.
    pub device: (u32, u32),
    pub inode: u64,
    pub is_deleted: bool,
}

/// mmfilepage's counts for one process.
#[derive(Clone, Debug, Default)]
pub struct ProcessPages {
    pub serial: u32,
    pub pid: u32,
    pub comm: String,
    /// Allocated, freed, added to the cache, deleted from it; then faults on, copies of, and the
    /// kernel's and the process's unmaps of file pages.
    pub counts: [u64; 8],
}

/// The pages of one file that one command has added to the cache, and deleted from it.
pub struct FilePages {
    pub file: FileId,
    /// None where there was no room to tell commands apart.
    pub comm: Option<String>,
    pub added: u64,
    pub deleted: u64,
}
