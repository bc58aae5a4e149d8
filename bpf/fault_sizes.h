/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * How much a page fault has mapped: one page, a huge page of any size, the pages of a file around the address, or
 * nothing but the kernel's page of zeros.
 *
 * No hook is told that. But a fault adds what it maps to the process's count of resident pages, and the tracepoint
 * rss_stat fires in the same thread just afterwards. It does not say by how much, so we remember each count as it was.
 *
 * From 6.2 a count has a shared part, and a part for each CPU. A change goes to this CPU's part, where no other thread
 * can disturb it, and so is known exactly. Only when that part would pass 32 pages or so does all of it move to the
 * shared part, and then the change is the sum of the two differences. For example:
 *
 *   shared   this CPU's
 *     1000           20
 *     1000           21     one page was mapped
 *     1533            0     533 - 21, so a huge page was
 *
 * If two CPUs move their parts within the same instant, one sees both moves and the other none. Such a figure is
 * seldom the size of any page, and `plausible` then falls back on one page.
 *
 * Linux 6.1 has only the shared part. It keeps small changes in the thread for a while, and fires no tracepoint for
 * them, so those are read from the thread at both ends of the fault.
 */
#pragma once

#include "threads.h"

enum { MM_FILEPAGES, MM_ANONPAGES, MM_SWAPENTS, MM_SHMEMPAGES };

struct rss_part {
	u64 mm;
	u64 cpu;		/* or SHARED_PART */
};

#define SHARED_PART -1ull
#define MOST_CPUS 8192

struct rss_counts {
	s64 pages[RSS_COUNTS];
	u64 space;		/* since the address of an mm is used again */
};

MAP(rss_counts, LRU_HASH, struct rss_part, struct rss_counts, 1, 0);

static __always_inline s64 read_part(const struct rss_part *part, u32 member)
{
	struct percpu_counter *counter;
	s64 shared = 0;
	s32 own = 0;

	if (bpf_core_field_exists(struct mm_struct___6_1, rss_stat)) {
		u64 counts = part->mm + bpf_core_field_offset(struct mm_struct___6_1, rss_stat);

		if (part->cpu == SHARED_PART)
			bpf_probe_read_kernel(&shared, sizeof(shared), (s64 *)counts + member);
		return shared;
	}
	counter = (void *)part->mm + bpf_core_field_offset(struct mm_struct, rss_stat) +
		  member * bpf_core_type_size(struct percpu_counter);
	if (part->cpu == SHARED_PART)
		return BPF_CORE_READ(counter, count);
	if (bpf_core_field_exists(counter->counters))
		bpf_probe_read_kernel(&own, sizeof(own), (void *)on_cpu((u64)BPF_CORE_READ(counter, counters), part->cpu));
	return own;
}

/*
 * From here on, on_rss_change keeps the part up to date. A CPU's part that is all zeros needs no entry. Returns whether
 * the part is new.
 */
__noinline int remember_part(u64 cpu, u32 space)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct rss_part part = { (u64)BPF_CORE_READ(task, mm), cpu };
	struct rss_counts *known = bpf_map_lookup_elem(&rss_counts, &part);
	struct rss_counts now = { .space = space };
	s64 any = 0;

	if (known && known->space == space)
		return false;
	for (u32 member = 0; member < RSS_COUNTS; member++) {
		now.pages[member] = read_part(&part, member);
		any |= now.pages[member];
	}
	if (any || cpu == SHARED_PART)
		bpf_map_update_elem(&rss_counts, &part, &now, BPF_ANY);
	return true;
}

static long remember_cpu(u32 cpu, u32 *space)
{
	if (!on_cpu(1, cpu))
		return 1;
	remember_part(cpu, *space);
	return 0;
}

/* This CPU's part. If it has no entry, it was all zeros. */
static __always_inline struct rss_counts *own_part(const struct rss_part *part, u64 space)
{
	struct rss_counts *known = bpf_map_lookup_elem(&rss_counts, part);
	struct rss_counts none = { .space = space };

	if (known && known->space == space)
		return known;
	bpf_map_update_elem(&rss_counts, part, &none, BPF_ANY);
	return bpf_map_lookup_elem(&rss_counts, part);
}

/* As many as one page of a page table has entries. No fault outside hugetlbfs maps more. */
#define HUGE_PAGES (s64)(PAGE_SIZE / 8)

static __always_inline u64 plausible(s64 pages, u32 member)
{
	if (pages <= 0)
		return 0;
	if (pages > HUGE_PAGES * 3 / 4)
		return HUGE_PAGES;
	return member == MM_ANONPAGES && pages & (pages - 1) ? 1 : pages;
}

static __always_inline struct task_rss_stat *changes_in_thread(void)
{
	struct task_struct___6_1 *task = (void *)bpf_get_current_task();

	return bpf_core_field_exists(task->rss_stat) ? &task->rss_stat : NULL;
}

/* At the start of every 66th fault, 6.1 moves the thread's earlier changes to the shared part. */
static __always_inline bool is_moving_old_changes(void)
{
	struct task_rss_stat *changes = changes_in_thread();

	return bpf_core_field_exists(struct task_struct___6_1, rss_stat) && BPF_CORE_READ(changes, events) > 65;
}

static __always_inline u64 rise_in_thread(const struct mapped_pages *mapped, u32 member)
{
	struct task_rss_stat *changes = changes_in_thread();
	s32 now = 0;

	if (!bpf_core_field_exists(struct task_struct___6_1, rss_stat))
		return 0;
	bpf_probe_read_kernel(&now, sizeof(now),
			      (s32 *)((void *)changes + bpf_core_field_offset(struct task_rss_stat, count)) + member);
	return now > mapped->in_thread[member] ? now - mapped->in_thread[member] : 0;
}

SEC("?raw_tp/rss_stat")
int on_rss_change(u64 *ctx)
{
	struct rss_part part = { ctx[0], SHARED_PART };
	struct rss_counts *shared = bpf_map_lookup_elem(&rss_counts, &part), *own;
	struct task_struct *task = bpf_get_current_task_btf();
	u32 member = ctx[1] % RSS_COUNTS;
	struct thread *thread;
	s64 now, change;

	if (!shared || member == MM_SWAPENTS)
		return 0;
	part.cpu = bpf_get_smp_processor_id();
	own = own_part(&part, shared->space);
	if (!own)
		return 0;
	now = read_part(&part, member);
	change = now - own->pages[member];
	own->pages[member] = now;
	if (!now) {
		part.cpu = SHARED_PART;
		now = read_part(&part, member);
		change += now - __sync_lock_test_and_set(&shared->pages[member], now);
	}
	thread = part.mm == (u64)BPF_CORE_READ(task, mm) ? known_thread(FIELD(task, pid)) : NULL;
	if (!thread)
		return 0;
	if (is_moving_old_changes()) {
		thread->mapped.pages += rise_in_thread(&thread->mapped, member);
		thread->mapped.in_thread[member] = 0;
	} else {
		thread->mapped.pages += plausible(change, member);
		thread->mapped.has_changed = true;
	}
	return 0;
}

static __always_inline void start_counting_pages(struct mapped_pages *mapped, u32 space)
{
	struct task_rss_stat *changes = changes_in_thread();

	/* The thread can be moved in the middle of the fault, to a CPU that has counted for it before the trace began. */
	if (remember_part(SHARED_PART, space) && !bpf_core_field_exists(struct mm_struct___6_1, rss_stat))
		bpf_loop(MOST_CPUS, remember_cpu, &space, 0);
	/* The map may have dropped this one. */
	remember_part(bpf_get_smp_processor_id(), space);
	mapped->pages = 0;
	mapped->has_changed = false;
	if (bpf_core_field_exists(struct task_struct___6_1, rss_stat))
		bpf_core_read(mapped->in_thread, sizeof(mapped->in_thread), &changes->count);
}

/* Since start_counting_pages. */
static __always_inline u64 pages_mapped(const struct mapped_pages *mapped)
{
	return mapped->pages + rise_in_thread(mapped, MM_FILEPAGES) + rise_in_thread(mapped, MM_ANONPAGES) +
	       rise_in_thread(mapped, MM_SHMEMPAGES);
}

/* For a fault that has just been serviced. */
TAKES_POINTERS u64 bytes_of_fault(struct thread *thread)
{
	struct mapping mapping = {};
	struct inode *inode;
	struct file *file;
	u64 pages;

	if (!thread)
		return 0;
	pages = pages_mapped(&thread->mapped);
	if (pages || thread->mapped.has_changed)
		return (pages ?: 1) << PAGE_SHIFT;
	/* The pages of hugetlbfs are in no count of resident ones. Its block is its page. */
	if (find_mapping(thread->fault.address, &mapping) && mapping.file) {
		file = (void *)mapping.file;
		inode = BPF_CORE_READ(file, f_inode);
		if ((u32)BPF_CORE_READ(inode, i_sb, s_magic) == HUGETLBFS_MAGIC)
			return 1ull << BPF_CORE_READ(inode, i_blkbits);
	}
	/*
	 * A copy on write takes the place of the old page, so no count changes. It is of one page, even where that was part
	 * of a huge one. Any other such fault has mapped the page of zeros, or found that another thread was quicker.
	 */
	return thread->fault.may_copy ? PAGE_SIZE : 0;
}
