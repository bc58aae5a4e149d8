//! What a process's memory is, at one moment. These names are JSON's too.

use super::{Holder, MachinePart, RuntimeUsage};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::fmt;

/// With an alias, serde does not try to borrow it from the text that it reads.
type AllocatorName = &'static str;

/// A saved name may be one that this release does not know. There are only a few in a file.
pub(super) fn leaked<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<AllocatorName, D::Error> {
    Ok(String::deserialize(deserializer)?.leak())
}

/// A figure that early releases did not save. It is then unknown, which is not the same as zero.
pub trait Figure: PartialEq + Sized {
    fn unknown() -> Self;

    fn is_unknown(&self) -> bool {
        *self == Self::unknown()
    }
}

impl Figure for u64 {
    fn unknown() -> Self {
        Self::MAX
    }
}

impl Figure for usize {
    fn unknown() -> Self {
        Self::MAX
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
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
    /// Where a language's runtime keeps its objects, outside `malloc`'s heap.
    RuntimeHeap,
    /// What a runtime has generated.
    CompiledCode,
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
    /// A runtime's own name for some of its memory.
    OfRuntime(String),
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
            Self::OfRuntime(name) | Self::Mappings(name) => out.write_str(name),
        }
    }
}

impl Serialize for PartName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// What has been saved is only shown, so its words will do.
impl<'de> Deserialize<'de> for PartName {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::Mappings)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Part {
    pub kind: PartKind,
    pub name: PartName,
    pub bytes: u64,
    /// What no other process has mapped.
    #[serde(
        default = "Figure::unknown",
        skip_serializing_if = "Figure::is_unknown"
    )]
    pub private_bytes: u64,
    /// With each shared page divided among the processes that have it mapped.
    #[serde(
        default = "Figure::unknown",
        skip_serializing_if = "Figure::is_unknown"
    )]
    pub pss_bytes: u64,
}

/// Blocks in use of one size and type.
#[derive(Serialize, Deserialize)]
pub struct BlockGroup {
    #[serde(skip)]
    pub allocator: AllocatorName,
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

#[derive(Default, Serialize, Deserialize)]
pub struct HeapFacts {
    #[serde(deserialize_with = "leaked")]
    pub allocator: AllocatorName,
    /// Why it is not split, if it is not.
    pub not_split: Option<String>,
    /// It may be that it is not split only because it changed while it was read.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_have_changed: bool,
    /// Of what is free: the whole pages.
    pub returnable_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arenas: Option<usize>,
    #[serde(skip)]
    pub free_in_other_arenas: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct ProcessUsage {
    pub pid: i32,
    pub comm: String,
    /// It was read from a core file, which does not tell what was shared, swapped or of files.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub from_core: bool,
    pub threads: usize,
    /// Those that have ended, and whose stacks are still mapped.
    #[serde(
        default = "Figure::unknown",
        skip_serializing_if = "Figure::is_unknown"
    )]
    pub ended_threads: usize,
    /// It was forked, and has not called exec since.
    #[serde(skip)]
    pub is_forked: bool,
    pub rss_bytes: u64,
    #[serde(
        default = "Figure::unknown",
        skip_serializing_if = "Figure::is_unknown"
    )]
    pub private_bytes: u64,
    #[serde(
        default = "Figure::unknown",
        skip_serializing_if = "Figure::is_unknown"
    )]
    pub pss_bytes: u64,
    /// Largest first. They add up to `rss_bytes`.
    pub parts: Vec<Part>,
    pub swap_bytes: u64,
    /// Transparent huge pages are within `rss_bytes`, and those of hugetlbfs are not.
    pub huge_page_bytes: u64,
    pub hugetlb_bytes: u64,
    pub page_table_bytes: u64,
    /// What it holds outside its RSS, largest first. That includes the last two figures.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kernel_parts: Vec<MachinePart>,
    /// Of the pages of files: those that it has locked in memory.
    #[serde(skip)]
    pub locked_file_bytes: u64,
    pub heaps: Vec<HeapFacts>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub runtimes: Vec<RuntimeUsage>,
    /// Those with the most resident bytes first.
    pub blocks: Vec<BlockGroup>,
    /// Largest first. With `unplaced_bytes`, they add up to the heap in use. None if they could not
    /// be found, and a warning then says why.
    pub holders: Option<Vec<Holder>>,
    /// The heap in use that has no holder and is not known to be lost, mostly because it changed
    /// while it was read.
    #[serde(default)]
    pub unplaced_bytes: u64,
    /// The longest that it stood still.
    pub paused_s: Option<f64>,
}

impl ProcessUsage {
    /// What the holders account for.
    pub fn heap_used_bytes(&self) -> u64 {
        let parts = self.parts.iter();
        let used = parts.filter(|part| part.kind == PartKind::HeapUsed);
        let of_runtimes = self.runtimes.iter().map(|it| it.heap_used_bytes);
        used.map(|part| part.bytes).chain(of_runtimes).sum()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CgroupPartKind {
    /// Their anonymous memory.
    Processes,
    PageCache,
    Tmpfs,
    Slab,
    Sockets,
    /// The kernel's memory apart from the slab. In cgroup v1 it includes the slab.
    Kernel,
    Hugetlb,
    Other,
}

#[derive(Serialize, Deserialize)]
pub struct CgroupPart {
    pub kind: CgroupPartKind,
    pub bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct CgroupUsage {
    pub path: String,
    pub current_bytes: u64,
    pub max_bytes: Option<u64>,
    /// Largest first. They add up to `current_bytes`.
    pub parts: Vec<CgroupPart>,
    /// The holders of all but its processes' anonymous memory, largest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kernel_parts: Vec<MachinePart>,
}
