//! The kinds of kernel memory that `mem-leak --kernel` tracks, and what the kernel says of them.

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KernelKind {
    /// With the objects that are too large for a cache, which kmalloc gives whole pages.
    Slab,
    Vmalloc,
    Percpu,
    PageTables,
    /// Of tmpfs, memfds and System V segments.
    Shared,
    Pipes,
    Sockets,
    Hugetlb,
    /// Of zram and zswap.
    Compressed,
    /// Any other pages.
    Pages,
}

impl KernelKind {
    pub fn words(self) -> &'static str {
        match self {
            Self::Slab => "slab",
            Self::Vmalloc => "vmalloc",
            Self::Percpu => "per-CPU memory",
            Self::PageTables => "page tables",
            Self::Shared => "shared memory",
            Self::Pipes => "pages of pipes",
            Self::Sockets => "pages of sockets",
            Self::Hugetlb => "reserved huge pages",
            Self::Compressed => "compressed memory",
            Self::Pages => "pages",
        }
    }

    /// Whether it comes straight from the page allocator.
    pub fn is_whole_pages(self) -> bool {
        !matches!(self, Self::Slab | Self::Vmalloc | Self::Percpu)
    }

    /// The kind under which the kernel's own counters have it.
    pub fn counted_as(self) -> Self {
        match self {
            Self::Pipes | Self::Sockets | Self::Hugetlb | Self::Compressed => Self::Pages,
            _ => self,
        }
    }
}

/// What one stack allocates.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelMemory {
    pub kind: KernelKind,
    /// As `/proc/slabinfo` names it.
    pub cache: Option<String>,
}

/// One kind of kernel memory, since tracing began.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelCounter {
    pub kind: KernelKind,
    /// What is outstanding, of any age.
    pub tracked_bytes: u64,
    /// On the whole machine, by the kernel's own count.
    pub growth_bytes: i64,
}

impl KernelCounter {
    /// The tracked bytes and the growth of all of them.
    pub fn sum(counters: &[Self]) -> (u64, i64) {
        let tracked = counters.iter().map(|it| it.tracked_bytes);
        let growth = counters.iter().map(|it| it.growth_bytes);
        (
            tracked.fold(0, u64::saturating_add),
            growth.fold(0, i64::saturating_add),
        )
    }
}

/// What a page is to the slab allocator.
#[derive(Clone, Copy)]
pub enum SlabPage {
    NoSlab,
    /// Its slab's objects begin at this address, and are this far apart.
    Objects {
        first: u64,
        stride: u64,
    },
}

/// What the slab allocator says of some pages.
#[derive(Default)]
pub struct SlabCensus {
    /// By address. A page that could not be looked at is missing.
    pub pages: HashMap<u64, SlabPage>,
    /// The free objects on them, and perhaps others.
    pub free_objects: HashSet<u64>,
}
