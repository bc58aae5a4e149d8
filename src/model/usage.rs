//! What a process's memory is, at one moment. These names are JSON's too.

use super::Holder;
use serde::{Serialize, Serializer};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PartKind {
    HeapUsed,
    HeapFree,
    Stacks,
    Anonymous,
    /// Given back with `MADV_FREE`, and resident only until the kernel wants it.
    LazyFree,
    Shared,
    /// The kernel's own pages, which a socket or a driver has lent to the process.
    Device,
    File,
}

/// Which of its kind a part is. Text and JSON both have it in words.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum PartName {
    LiveThreads,
    EndedThreads,
    /// These three have the allocator's name.
    Heap(&'static str),
    Bookkeeping(&'static str),
    UnsplitHeap(&'static str),
    /// A file's path, or what else is known of some mappings.
    Mappings(String),
}

impl fmt::Display for PartName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LiveThreads => out.write_str("threads"),
            Self::EndedThreads => out.write_str("ended threads"),
            Self::Heap(allocator) => out.write_str(allocator),
            Self::Bookkeeping(allocator) => write!(out, "{allocator}'s bookkeeping"),
            Self::UnsplitHeap(allocator) => write!(out, "{allocator}'s heap, not split"),
            Self::Mappings(name) => out.write_str(name),
        }
    }
}

impl Serialize for PartName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Serialize)]
pub struct Part {
    pub kind: PartKind,
    pub name: PartName,
    pub bytes: u64,
    /// What no other process has mapped.
    pub private_bytes: u64,
    /// With each shared page divided among the processes that have it mapped.
    pub pss_bytes: u64,
}

/// Blocks in use of one size and type.
#[derive(Serialize)]
pub struct BlockGroup {
    #[serde(skip)]
    pub allocator: &'static str,
    /// What the program may use of each, which is a little more than it may have asked for.
    pub size: u64,
    pub count: u64,
    pub bytes: u64,
    pub resident_bytes: u64,
    #[serde(rename = "type")]
    pub class: Option<String>,
    /// The smallest request that gets such a block.
    #[serde(skip)]
    pub smallest_request: u64,
}

#[derive(Default, Serialize)]
pub struct HeapFacts {
    pub allocator: &'static str,
    /// Why it is not split, if it is not.
    pub not_split: Option<String>,
    /// It may be that it is not split only because it changed while it was read.
    #[serde(skip)]
    pub may_have_changed: bool,
    /// Of what is free: the whole pages.
    pub returnable_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arenas: Option<usize>,
    #[serde(skip)]
    pub free_in_other_arenas: u64,
}

#[derive(Default, Serialize)]
pub struct ProcessUsage {
    pub pid: i32,
    pub comm: String,
    pub threads: usize,
    /// Those that have ended, and whose stacks are still mapped.
    pub ended_threads: usize,
    /// It was forked, and has not called exec since.
    #[serde(skip)]
    pub is_forked: bool,
    pub rss_bytes: u64,
    pub private_bytes: u64,
    pub pss_bytes: u64,
    /// Largest first. They add up to `rss_bytes`.
    pub parts: Vec<Part>,
    pub swap_bytes: u64,
    /// Transparent huge pages are within `rss_bytes`, and those of hugetlbfs are not.
    pub huge_page_bytes: u64,
    pub hugetlb_bytes: u64,
    pub page_table_bytes: u64,
    /// Of the pages of files: those that it has locked in memory.
    #[serde(skip)]
    pub locked_file_bytes: u64,
    pub heaps: Vec<HeapFacts>,
    /// Those with the most resident bytes first.
    pub blocks: Vec<BlockGroup>,
    /// Largest first. With `unplaced_bytes`, they add up to the heap in use. None if they could not
    /// be found, and a warning then says why.
    pub holders: Option<Vec<Holder>>,
    /// The heap in use that has no holder and is not known to be lost, mostly because it changed
    /// while it was read.
    pub unplaced_bytes: u64,
    /// The longest that it stood still.
    pub paused_s: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CgroupPartKind {
    /// Their anonymous memory.
    Processes,
    PageCache,
    Tmpfs,
    Slab,
    Sockets,
    /// The kernel's memory apart from the slab.
    Kernel,
    Hugetlb,
    Other,
}

#[derive(Serialize)]
pub struct CgroupPart {
    pub kind: CgroupPartKind,
    pub bytes: u64,
}

#[derive(Serialize)]
pub struct CgroupUsage {
    pub path: String,
    pub current_bytes: u64,
    pub max_bytes: Option<u64>,
    /// Largest first. They add up to `current_bytes`.
    pub parts: Vec<CgroupPart>,
}
