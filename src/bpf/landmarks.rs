//! The kernel's functions that tell what a page is for, or that a stack is an interrupt's.
//! `bpf/landmarks.h` looks for them in each stack, from the allocation outwards.

use super::Program;
use super::types::landmark_meaning as Landmark;
use super::types::memory_kind as Kind;
use super::types::{landmark, landmarks};
use crate::objects::symbols::KernelSymbols;
use anyhow::Result;

/// A name that ends in `*` is a prefix. Any one function may have been inlined, so each meaning has
/// several along the way. Those that matter most come first, in case there is no room for all.
const NAMES: &[(u32, &str)] = &[
    // The pages of the slab allocator, of vmalloc and of per-CPU memory.
    (
        Landmark::LANDMARK_NOT_TRACKED.0,
        "alloc_slab_page allocate_slab new_slab ___slab_alloc refill_objects cache_grow_begin \
         kmem_cache_alloc* __kmem_cache_alloc* kmalloc_large* __kmalloc* ___kmalloc* __kvmalloc* \
         vm_area_alloc_pages __vmalloc* pcpu_populate_chunk pcpu_alloc pcpu_balance_workfn",
    ),
    // A process's own pages and the page cache, where they happen not to be movable.
    (
        Landmark::LANDMARK_NOT_TRACKED.0,
        "do_anonymous_page do_huge_pmd_anonymous_page do_wp_page wp_page_copy filemap_alloc_folio \
         __filemap_get_folio* page_cache_ra_unbounded",
    ),
    (
        Kind::MEMORY_PAGE_TABLES.0,
        "pte_alloc_one __pte_alloc __pte_alloc_kernel __pmd_alloc __pud_alloc __p4d_alloc pgd_alloc",
    ),
    (
        Kind::MEMORY_SHARED.0,
        "shmem_alloc_folio shmem_alloc_and_add_folio shmem_get_folio_gfp",
    ),
    (Kind::MEMORY_PIPES.0, "pipe_write anon_pipe_write"),
    (
        Kind::MEMORY_SOCKETS.0,
        "skb_page_frag_refill sk_page_frag_refill alloc_skb_with_frags __page_frag_cache_refill \
         page_frag_alloc_align __page_frag_alloc_align __page_pool_alloc* packet_set_ring",
    ),
    (
        Kind::MEMORY_HUGETLB.0,
        "alloc_fresh_huge* only_alloc_fresh_huge* alloc_pool_huge* alloc_surplus_huge*",
    ),
    (Kind::MEMORY_COMPRESSED.0, "alloc_zspage zs_malloc"),
    // A fault, or the reclaiming of memory, can come in the middle of any of those.
    (
        Landmark::LANDMARK_OTHER_WORK.0,
        "handle_mm_fault try_to_free_pages try_to_free_mem_cgroup_pages handle_softirqs __do_softirq",
    ),
    (
        Landmark::LANDMARK_THREAD.0,
        "irqentry_exit irqentry_exit_to_user_mode exit_to_user_mode_loop do_notify_resume",
    ),
    // A BPF map that runs short of entries interrupts its own user at once, to get more.
    (Landmark::LANDMARK_THREAD.0, "alloc_bulk bpf_mem_refill"),
    // Whoever finds per-CPU memory used up makes a new chunk, whose records serve everybody.
    (
        Landmark::LANDMARK_NO_PROCESS.0,
        "pcpu_alloc_chunk pcpu_create_chunk",
    ),
    (
        Landmark::LANDMARK_NO_PROCESS.0,
        "irq_exit_rcu __irq_exit_rcu common_interrupt asm_common_interrupt el1_interrupt \
         el0_interrupt sysvec_* asm_sysvec_* fred_sysvec_*",
    ),
];

/// The function's place in `NAMES`.
fn rank_of(symbol: &str, patterns: &[(usize, &str)]) -> Option<usize> {
    // The compiler names its variants `name.part.0`, and allocation profiling adds a suffix too.
    let name = symbol.split('.').next()?;
    let name = name.strip_suffix("_noprof").unwrap_or(name);
    let matches = |pattern: &str| match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => name == pattern,
    };
    let found = patterns.iter().find(|(_, pattern)| matches(pattern));
    found.map(|&(rank, _)| rank)
}

fn patterns() -> Vec<(usize, &'static str)> {
    let ranked = NAMES.iter().enumerate();
    ranked
        .flat_map(|(rank, (_, names))| names.split(' ').map(move |name| (rank, name)))
        .collect()
}

/// In the order of `NAMES`.
pub struct Landmarks(Vec<landmark>);

impl Landmarks {
    pub fn among(symbols: &KernelSymbols) -> Self {
        let patterns = patterns();
        let mut ranked: Vec<_> = symbols
            .functions()
            .filter_map(|(name, code)| Some((rank_of(name, &patterns)?, code)))
            .collect();
        ranked.sort_by_key(|(rank, _)| *rank);
        let functions = ranked.into_iter().map(|(rank, code)| landmark {
            start: code.start,
            bytes: (code.end - code.start) as u32,
            meaning: NAMES[rank].0,
        });
        Self(functions.collect())
    }

    pub fn load(&self, program: &Program) -> Result<()> {
        let mut table = landmarks::default();
        let unused = landmark {
            start: u64::MAX,
            ..Default::default()
        };
        let functions = self.0.iter().copied().chain(std::iter::repeat(unused));
        for (place, function) in table.functions.iter_mut().zip(functions) {
            *place = function;
        }
        table.functions.sort_by_key(|function| function.start);
        program.map::<u32, landmarks>("landmarks")?.set(&0, &table)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_known_by_its_whole_name_whatever_the_compiler_adds() {
        let meaning = |name| rank_of(name, &patterns()).map(|rank| NAMES[rank].0);
        let not_tracked = Some(Landmark::LANDMARK_NOT_TRACKED.0);
        assert_eq!(meaning("pcpu_alloc_noprof"), not_tracked);
        assert_eq!(meaning("__kmalloc_large_node.constprop.0"), not_tracked);
        assert_eq!(meaning("pipe_write.cold"), Some(Kind::MEMORY_PIPES.0));
        for other in ["pcpu_alloc_area", "rpc_pipe_write", "__cfi_pipe_write", ""] {
            assert_eq!(meaning(other), None, "{other}");
        }
    }
}
