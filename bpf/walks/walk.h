/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Walks the kernel's own lists, to find who holds its memory now.
 *
 * A walk takes no lock and no reference, so it delays nobody, and it reads only with bpf_probe_read_kernel, so a stale
 * pointer gives zeros or nonsense but never a fault. Each step therefore checks that it is still in the list.
 *
 * The programs are attached to nothing. The tool runs one with a `struct progress`, and gets back through the ring what
 * it has found, followed by the new progress. A run cannot be preempted, so it stops after about 130 steps, and
 * the tool runs it again from there. If the node that it stood on has left the list by then, the run says so, and the
 * tool goes back to an earlier progress.
 *
 * A program repeats by a tail call to itself, and has no function that is not inlined. libbpf searches the kernel's
 * types for every such function, whether or not its program is loaded, and bpf_loop would add 50 ms to each trace's start.
 */
#pragma once

#include "compat.h"
#include "target.h"
#include "walked.h"

enum walk_outcome { WALK_PAUSED, WALK_DONE, WALK_LOST };

enum walk_limit { WALK_PROGRAMS = 32 };
MAP(walks, PROG_ARRAY, u32, u32, WALK_PROGRAMS, 0);

/* Only words, since it is also a program's arguments. */
struct progress {
	u64 subject;		/* the address of what is walked */
	u64 detail;		/* each program has its own meaning for this */
	u64 position;		/* 0 at the start */
	u64 identity;		/* tells what is at `position` from whatever takes its address later */
	u64 count, amount;	/* sums, for a walk that sends no records */
	u64 outcome;
	u64 program;		/* its place in `walks` */
};

EXPORT(enum, walk_outcome);
EXPORT(enum, walk_limit);

struct progress progress;
u32 is_running;

/* False if the program has only called itself. */
static __always_inline bool begin_run(const struct progress *from)
{
	if (is_running)
		return false;
	is_running = true;
	progress = *from;
	progress.outcome = WALK_PAUSED;
	return true;
}

/*
 * Takes steps until one returns true, or the kernel allows no more tail calls, which is after 33. No walk has a true
 * loop, since 6.1 refuses some of the ways in which the compiler may lay one out.
 */
#define REPEAT(context, step)                                                     \
	do {                                                                      \
		if (!step() && !step() && !step() && !step())                     \
			bpf_tail_call((void *)context, &walks, progress.program); \
	} while (0)

static __always_inline void send_found(void *record, u64 size)
{
	bpf_ringbuf_output(&ring, record, size, BPF_RB_NO_WAKEUP);
}

static __always_inline int end_run(void)
{
	is_running = false;
	send_found(&progress, sizeof(progress));
	return 0;
}

/* For a step to return. */
static __always_inline long stop_as(enum walk_outcome outcome)
{
	progress.outcome = outcome;
	return 1;
}

static __always_inline u64 kernel_word(u64 address)
{
	u64 word = 0;

	bpf_probe_read_kernel(&word, sizeof(word), (void *)address);
	return word;
}

/* BPF_CORE_READ looks for each field in its arguments among the kernel's types, so ours must not be there. */
static __always_inline void *subject(void)
{
	return (void *)progress.subject;
}

#define ADDRESS_OF(base, type, field) ((u64)(base) + bpf_core_field_offset(type, field))
#define CONTAINER(address, type, field) ((void *)((u64)(address) - bpf_core_field_offset(type, field)))

/* The node after `progress.position` in a circular list. If there is none, this sets the outcome and returns 0. */
static __always_inline u64 next_in_list(u64 head)
{
	u64 node = progress.position ?: head;
	u64 next = kernel_word(node);

	if (next == head)
		stop_as(WALK_DONE);
	else if (next == node || kernel_word(next + sizeof(void *)) != node)
		stop_as(WALK_LOST);
	else
		return next;
	return 0;
}

/* What kmalloc takes for a small request. */
static __always_inline u64 kmalloc_size(u64 bytes)
{
	if (bytes <= 64)
		return bytes <= 32 ? 32 : 64;
	if (bytes <= 128)
		return bytes <= 96 ? 96 : 128;
	if (bytes <= 256)
		return bytes <= 192 ? 192 : 256;
	return 512;
}
