// SPDX-License-Identifier: MIT OR Apache-2.0
/* mmfilepage: page and page cache counters, kept in each process's entry. */
#include "faults.h"
#include "file_pages.h"
#if !IS_BASIC
#include "walks/descriptors.h"
#include "walks/pages.h"
#endif

__noinline int join_task(u64 task)
{
	/* An entry made after the last thread's exit must still be reaped. */
	struct process *process = add_process((void *)task, 0, PROCESS_TRACED);

	if (process)
		process->exited = !BPF_CORE_READ((struct task_struct *)task, signal, live.counter);
	return 0;
}

/* Returns the task's process if it is traced. With no target, a process is entered at its first event. */
static __always_inline struct process *process_of(struct task_struct *task, u32 tgid)
{
	struct process *process = traced_process(tgid);

	if (!process && settings.selection == SELECT_ALL && gate.tracing && tgid != own_tgid) {
		join_task((u64)task);
		process = traced_process(tgid);
	}
	return process;
}

static __always_inline struct process *add_for(struct task_struct *task, u32 tgid, enum column column, u64 pages)
{
	struct process *process = process_of(task, tgid);

	if (!process)
		return NULL;
	count(COUNT_EVENTS, 1);
	__sync_fetch_and_add(&process->columns[column], settings.events_as_one ? 1 : pages);
	return process;
}

static __always_inline struct process *add(enum column column, u64 pages)
{
	return add_for((void *)bpf_get_current_task(), bpf_get_current_pid_tgid() >> 32, column, pages);
}

SEC("tp_btf/mm_page_alloc")
int BPF_PROG(on_page_alloc, struct page *page, unsigned int order, unsigned int gfp_flags)
{
	struct process *process = page ? add(COLUMN_ALLOC, 1ull << order) : NULL;

	if (process && settings.by_file)
		note_fresh_page(page, gfp_flags, process);
	return 0;
}

/*
 * mm_page_free_batched only repeats this event. A page counts for whoever frees it, so a skip matters only in a target.
 * src/bpf/skips.rs tells that from mem-leak's hook by the name.
 */
SEC("tp_btf/mm_page_free")
int BPF_PROG(on_own_page_free, struct page *page, unsigned int order)
{
	struct command taker;

	add(COLUMN_FREE, 1ull << order);
	if (settings.by_file)
		take_fresh_page((u64)page, &taker);
	return 0;
}

static __always_inline int count_cache(struct folio *folio, enum column column)
{
	struct inode *inode = BPF_CORE_READ(mapping_of(folio), host);
	u32 pages = folio_pages(folio);
	struct process *process = NULL;

	/* A page of tmpfs comes here only when it is deleted, so a process's columns count it neither way. */
	if (BPF_CORE_READ(inode, i_sb, s_magic) != TMPFS_MAGIC) {
		process = add(column, pages);
	} else if (settings.by_file && column == COLUMN_CACHE_DEL) {
		settle_fresh_page(folio);
		process = process_of((void *)bpf_get_current_task(), bpf_get_current_pid_tgid() >> 32);
	}
	if (process && settings.by_file)
		add_to_file(inode, process->comm, column, pages);
	return 0;
}

HOOK_WITH_SPARE("tp_btf/mm_filemap_add_to_page_cache", SKIP_OWN_EVENT,
		on_cache_add, struct folio *folio)
{
	return count_cache(folio, COLUMN_CACHE_ADD);
}

SEC("tp_btf/mm_filemap_delete_from_page_cache")
int BPF_PROG(on_cache_delete, struct folio *folio)
{
	return count_cache(folio, COLUMN_CACHE_DEL);
}

/* --wide */

SEC("?perf_event")
int on_fault(struct bpf_perf_event_data *ctx)
{
	struct mapping mapping = {};
	struct fault fault;

	if (!end_fault(ctx, &fault))
		return 0;
	if (!find_mapping(fault.address, &mapping) || is_anonymous(&mapping))
		return 0;
	add(COLUMN_FILE_FAULT, 1);
	/* A page that is present may already be a private copy, shared with a child by fork. */
	if (fault.error_code & FAULT_WRITE && !(mapping.flags & VM_SHARED) &&
	    (!(fault.error_code & FAULT_PRESENT) || fault.dropped_file_page))
		add(COLUMN_FILE_COW, 1);
	return 0;
}

static __always_inline void note_dropped_file_page(void)
{
	struct fault *fault = fault_under_way();

	if (fault)
		fault->dropped_file_page = true;
}

/*
 * Without fentry, the only sign of that is a change in the count of file pages. Where a fault does not say whether
 * its page was present, any change counts: a copy of a page that was private already changes none.
 */
SEC("?tp_btf/rss_stat")
int BPF_PROG(on_rss_change, struct mm_struct *mm, int member)
{
	const int MM_ANONPAGES = 1, MM_SWAPENTS = 2;

	if (!HAS_FAULT_TRACEPOINTS || (member != MM_ANONPAGES && member != MM_SWAPENTS))
		note_dropped_file_page();
	return 0;
}

static __always_inline int count_unmap(struct folio *folio, struct vm_area_struct *vma, u64 pages)
{
	const u32 PF_MEMALLOC = 0x800, MAPPING_ANON = 1;
	struct task_struct *task = bpf_get_current_task_btf(), *owner;
	struct mm_struct *mm = BPF_CORE_READ(vma, vm_mm);

	if ((u64)BPF_CORE_READ(folio, mapping) & MAPPING_ANON)
		return 0;
	/* At exit and exec, the space being torn down is no longer the task's. */
	if (!(task->flags & PF_MEMALLOC) && ((u64)mm == (u64)task->mm || !BPF_CORE_READ(mm, mm_users.counter))) {
		note_dropped_file_page();
		add(COLUMN_USER_UNMAP, pages);
	} else if (bpf_core_field_exists(mm->owner) && (owner = BPF_CORE_READ(mm, owner))) {
		add_for(owner, BPF_CORE_READ(owner, tgid), COLUMN_KERNEL_UNMAP, pages);
	}
	return 0;
}

/* As many as one page of a page table has entries. */
#define HUGE_PAGES (PAGE_SIZE / 8)

SEC("?fentry/folio_remove_rmap_ptes")
int BPF_PROG(on_unmap_pages, struct folio *folio, struct page *page, int pages, struct vm_area_struct *vma)
{
	return count_unmap(folio, vma, pages);
}

SEC("?fentry/folio_remove_rmap_pmd")
int BPF_PROG(on_unmap_huge, struct folio *folio, struct page *page, struct vm_area_struct *vma)
{
	return count_unmap(folio, vma, HUGE_PAGES);
}

/* Before 6.8. */
SEC("?fentry/page_remove_rmap")
int BPF_PROG(on_unmap_page, struct page *page, struct vm_area_struct *vma, bool huge)
{
	u64 head = BPF_CORE_READ((struct page___6_1 *)page, compound_head);

	return count_unmap(head & 1 ? (void *)(head - 1) : page, vma, huge ? HUGE_PAGES : 1);
}
