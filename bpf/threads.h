/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What the stack tools keep for each thread. Per-CPU space would not survive preemption. */
#pragma once

#include "unwind.h"

/* An allocator call that has not returned. */
struct call {
	u64 slot;		/* where its return address is; 0 if unused */
	u64 size, pointer;
	u32 space, stack;
	u16 slack;
	u16 role;
};

#define CALLS 4			/* signal handlers can nest them */

struct thread {
	struct walk walk;
	struct call calls[CALLS];
	struct {
		u64 size;
		u32 site;
		u16 tail_calls, forwards;
	} last;			/* the call that the next probe may be part of */
	u64 before;		/* a figure taken when the mmap lock was */
};

MAP(threads, HASH, u32, struct thread, 65536, BPF_F_NO_PREALLOC);
const struct thread blank_thread;

/*
 * A thread takes the seat that its id points to, if that is free, and keeps it until it exits.
 * That saves a hash lookup, and the kernel's checks on a copy into slab memory.
 */
#define SEATS 64

MAP(seats, ARRAY, u32, struct thread, SEATS, 0);
u64 seated[SEATS];

static __always_inline struct thread *known_thread(u32 tid)
{
	u32 seat = tid % SEATS;

	return seated[seat] == tid ? bpf_map_lookup_elem(&seats, &seat) : bpf_map_lookup_elem(&threads, &tid);
}

static __always_inline void forget_thread(u32 tid)
{
	__sync_val_compare_and_swap(&seated[tid % SEATS], tid, 0);
	bpf_map_delete_elem(&threads, &tid);
}

__noinline int add_thread(u32 tid)
{
	u32 seat = tid % SEATS;

	if (settings.has_seats && !__sync_val_compare_and_swap(&seated[seat], 0, tid))
		bpf_map_update_elem(&seats, &seat, &blank_thread, BPF_ANY);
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
