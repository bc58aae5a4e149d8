//! The BPF programs that Rust has to know by name. The rest are loaded and attached unasked.

use std::ffi::OsStr;

/// Only `Rename` and `Seed` are loaded without being listed in a `Setup`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    Seed,
    Rename,
    CgroupMove,
    CodeChange,
    /// A timer is cancelled.
    PreciseTimer,
    CoarseTimer,
    /// Of the mmap lock. In the basic tier they are at the two ends of a system call.
    Lock,
    Unlock,
    SyscallExit,
    /// The probes at the entries and exits of allocator functions.
    Call,
    /// The probe in the stub.
    Stub,
    /// The start of a page fault.
    UserFault,
    KernelFault,
    /// The same, where no tracepoint marks it.
    AnyFault,
    /// Its end.
    Fault,
    MinorFault,
    MajorFault,
    RssChange,
    /// These two find the pages that have joined files of tmpfs.
    LruInsertion,
    FreshPages,
    UnmapPages,
    UnmapHuge,
    UnmapPage,
    Kmalloc,
    KmallocNode,
    SlabAlloc,
    Kfree,
    SlabFree,
    BulkFree,
    RcuFree,
    PageAlloc,
    PageFree,
    PercpuAlloc,
    PercpuFree,
    /// The tool runs these two itself.
    FindPageOrigin,
    AuditSlabs,
}

impl Hook {
    pub const FAULT_STARTS: &[Self] = if crate::arch::HAS_FAULT_TRACEPOINTS {
        &[Self::UserFault, Self::KernelFault]
    } else {
        &[Self::AnyFault]
    };

    /// Its function in `bpf/`.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Seed => "seed",
            Self::Rename => "on_rename",
            Self::CgroupMove => "on_cgroup_move",
            Self::CodeChange => "on_code_change",
            Self::PreciseTimer => "on_precise_timer",
            Self::CoarseTimer => "on_coarse_timer",
            Self::Lock => "on_lock",
            Self::Unlock => "on_unlock",
            Self::SyscallExit => "on_syscall_exit",
            Self::Call => "on_call",
            Self::Stub => "on_stub",
            Self::UserFault => "on_user_fault",
            Self::KernelFault => "on_kernel_fault",
            Self::AnyFault => "on_any_fault",
            Self::Fault => "on_fault",
            Self::MinorFault => "on_minor",
            Self::MajorFault => "on_major",
            Self::RssChange => "on_rss_change",
            Self::LruInsertion => "on_lru_insertion",
            Self::FreshPages => "settle_fresh_pages",
            Self::UnmapPages => "on_unmap_pages",
            Self::UnmapHuge => "on_unmap_huge",
            Self::UnmapPage => "on_unmap_page",
            Self::Kmalloc => "on_kmalloc",
            Self::KmallocNode => "on_kmalloc_node",
            Self::SlabAlloc => "on_slab_alloc",
            Self::Kfree => "on_kfree",
            Self::SlabFree => "on_slab_free",
            Self::BulkFree => "on_bulk_free",
            Self::RcuFree => "on_rcu_free",
            Self::PageAlloc => "on_page_alloc",
            Self::PageFree => "on_page_free",
            Self::PercpuAlloc => "on_percpu_alloc",
            Self::PercpuFree => "on_percpu_free",
            Self::FindPageOrigin => "find_page_origin",
            Self::AuditSlabs => "audit_slabs",
        }
    }

    /// Whether it is attached only once there is a ptracer.
    pub(super) fn is_for_ptracer(name: &OsStr) -> bool {
        [Self::PreciseTimer, Self::CoarseTimer]
            .iter()
            .any(|hook| name == hook.name())
    }

    /// The kernel function that it attaches to, if it is an fentry program.
    pub(super) fn kernel_function(self) -> Option<&'static str> {
        match self {
            Self::UnmapPages => Some("folio_remove_rmap_ptes"),
            Self::UnmapHuge => Some("folio_remove_rmap_pmd"),
            Self::UnmapPage => Some("page_remove_rmap"),
            Self::BulkFree => Some("kmem_cache_free_bulk"),
            Self::RcuFree => Some("kvfree_call_rcu"),
            _ => None,
        }
    }
}
