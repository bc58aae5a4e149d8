//! What the analysis finds. A report holds much of it as it is, so these names are JSON's too.

use super::{CollectedHeap, Hex, Rate, RawStack, StackHolder, Totals};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ToolName {
    #[default]
    MallocStacks,
    MemLeak,
    KmallocTop,
    Pfaults,
    Mmfilepage,
}

impl ToolName {
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::MallocStacks => "malloc-stacks",
            Self::MemLeak => "mem-leak",
            Self::KmallocTop => "kmalloc-top",
            Self::Pfaults => "pfaults",
            Self::Mmfilepage => "mmfilepage",
        }
    }
}

impl std::fmt::Display for ToolName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}

/// What a stack tool counts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Syscalls,
    Calls,
    Faults,
    Kmalloc,
    /// A process's blocks that are not freed.
    Heap,
    /// The kernel's objects that are not freed.
    Kernel,
}

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// What was found under one stack, before its frames are named.
#[derive(Default)]
pub struct Row {
    /// None for the row that stands for all the stacks that did not fit.
    pub stack: Option<Arc<RawStack>>,
    pub totals: Totals,
    /// In a report of what has changed: its totals in the report before.
    pub before: Option<Totals>,
    /// Of its bytes, as an estimate. None if that is not known.
    pub variance: Option<f64>,
    pub histogram: Vec<Bucket>,
    pub oldest_s: Option<f64>,
    pub trend: Option<Trend>,
    pub leak: Option<Leak>,
    pub pinned_bytes: Option<u64>,
    /// What the `held_by` of other rows calls its stack.
    pub id: Option<Hex>,
    pub held_by: Vec<HeldPart>,
    pub holders: Vec<StackHolder>,
}

/// Those of a stack's lost blocks to which lost blocks of these stacks lead, at any remove.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HeldPart {
    pub stacks: Vec<Hex>,
    pub bytes: u64,
    pub count: u64,
    pub histogram: Vec<Bucket>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Leak {
    Direct,
    Indirect,
}

/// Blocks of at least `size` bytes and fewer than twice that.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bucket {
    pub size: u64,
    pub count: u64,
}

/// The lower bound of the value's bucket.
pub fn bucket_of(value: u64) -> u64 {
    value.checked_ilog2().map_or(0, |bits| 1 << bits)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trend {
    #[serde(flatten)]
    pub rate: Rate,
    /// Seconds, and the bytes outstanding then.
    pub series: Vec<(f64, u64)>,
}

/// How a process has ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "how", rename_all = "snake_case")]
pub enum ProcessEnd {
    Exited { status: u8 },
    Killed { signal: u8 },
    OomKilled,
}

/// The parts of a process's growth beyond its tracked bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Unexplained {
    /// Its own copies of pages that it had shared since a fork.
    pub copied_bytes: u64,
    /// Freed, but still resident.
    pub freed_bytes: u64,
    pub shared_bytes: u64,
    pub stack_bytes: u64,
    pub other_bytes: u64,
}

/// What was tracked in a process, beside what the kernel says it gained.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessGrowth {
    pub pid: i32,
    pub comm: String,
    pub tracked_bytes: u64,
    /// The most that was ever tracked in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_bytes: Option<u64>,
    /// None once it has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rss_bytes: Option<u64>,
    pub rss_growth_bytes: Option<i64>,
    /// Only if the tracked bytes explain less than half of its growth.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unexplained: Option<Unexplained>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ending: Option<ProcessEnd>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused_s: Option<f64>,
    /// Only if its runtime's own profile was read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub collected_heap: Option<CollectedHeap>,
    /// The name of its runtime, if that keeps small objects in pools of its own.
    #[serde(skip)]
    pub runtime_with_pools: Option<&'static str>,
    /// The same, if that keeps all its objects in a heap of its own.
    #[serde(skip)]
    pub runtime_with_heap: Option<&'static str>,
}
