//! What a process's memory is, at one moment. These names are JSON's too.

use serde::Serialize;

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

/// The name of the part of kind `Stacks` that no living thread uses.
pub const ENDED_THREADS: &str = "ended threads";

#[derive(Serialize)]
pub struct Part {
    pub kind: PartKind,
    /// The allocator, the file, or what else is known of it.
    pub name: String,
    pub bytes: u64,
    /// What no other process has mapped.
    pub private_bytes: u64,
    /// With each shared page divided among the processes that have it mapped.
    pub pss_bytes: u64,
}

/// Blocks in use of one size and type.
#[derive(Serialize)]
pub struct BlockGroup {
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
    pub paused_s: Option<f64>,
}

#[derive(Serialize)]
pub struct CgroupPart {
    pub kind: &'static str,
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
