/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What the stack tools keep for each thread. Per-CPU space would not survive preemption. */
#pragma once

#include "base.h"
#if IS_BASIC
#include "rules.h"
#else
#include "unwind.h"
#endif

/* An allocator call that has not returned. */
struct call {
	u64 slot;		/* where its return address is; 0 if unused */
	u64 size, pointer;
	u32 space, stack;
	u16 slack;
	u8 role;
	u8 is_string;		/* its size is to be read from the result */
	u64 place;		/* where the function stores the address, if it does not return it */
	u64 return_address;
	u32 site;
	u8 tail_calls;		/* it may jump to another allocator function */
	u8 has_escaped;		/* it has jumped to code that is not known to be probed */
};

#define CALLS 4			/* signal handlers can nest them */

#define RSS_COUNTS 4

/* What a thread has added to its process's resident pages. fault_sizes.h keeps it. */
struct mapped_pages {
	u64 pages;
	u32 has_changed;	/* the count has, even if it is not known to have risen */
	s32 in_thread[RSS_COUNTS];
};

struct thread {
#if !IS_BASIC
	struct walk walk;
	struct call calls[CALLS];
#endif
	struct {
		u64 size;
		u32 site;
		u16 tail_calls, forwards;
	} last;			/* the call that the next probe may be part of */
	struct {
		u64 bytes;
		u64 is_set;
	} before_lock;		/* malloc-stacks: what `measure` gave when the mmap lock was taken */
	struct {
		u64 start_ns;	/* 0 outside a fault */
		u64 address;
		u64 serviced_before;
		u32 may_copy;	/* it is a write to a page that is present */
		u32 counted;	/* in COUNT_FAULT_STARTS */
	} fault;		/* malloc-stacks: the one under way */
	struct {
		u64 locked_ns;	/* 0 without the lock */
		u64 serviced_before, major_before;
		u64 released_ns, call_hash;
		u64 releases;	/* by that call, from the one for writing on */
	} populating;		/* malloc-stacks: see populated.h */
	struct mapped_pages mapped;
	u64 old_break;		/* mem-leak: the end of the heap, when brk began */
};

MAP(threads, HASH, u32, struct thread, 65536, BPF_F_NO_PREALLOC);
const struct thread blank_thread;

/*
 * A shortcut in front of `threads`. A thread takes the element of this array that its id points to,
 * if that is free, and keeps it until it exits. That saves a hash lookup, and the kernel's checks on
 * a copy into slab memory.
 */
#define ARRAY_THREADS 64

MAP(thread_array, ARRAY, u32, struct thread, ARRAY_THREADS, 0);
u64 array_owners[ARRAY_THREADS];

static __always_inline struct thread *known_thread(u32 tid)
{
	u32 index = tid % ARRAY_THREADS;

	if (array_owners[index] == tid)
		return bpf_map_lookup_elem(&thread_array, &index);
	return bpf_map_lookup_elem(&threads, &tid);
}

static __always_inline void forget_thread(u32 tid)
{
	if (!IS_BASIC)
		__sync_val_compare_and_swap(&array_owners[tid % ARRAY_THREADS], tid, 0);
	bpf_map_delete_elem(&threads, &tid);
}

__noinline int add_thread(u32 tid)
{
	u32 index = tid % ARRAY_THREADS;

	if (!IS_BASIC && settings.has_thread_array && !__sync_val_compare_and_swap(&array_owners[index], 0, tid))
		bpf_map_update_elem(&thread_array, &index, &blank_thread, BPF_ANY);
	else if (bpf_map_update_elem(&threads, &tid, &blank_thread, BPF_NOEXIST))
		count(LOST_THREAD, 1);
	return 0;
}

static __always_inline struct thread *current_thread(void)
{
	u32 tid = bpf_get_current_pid_tgid();
	struct thread *thread = known_thread(tid);

	if (thread)
		return thread;
	add_thread(tid);
	return known_thread(tid);
}
