/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* malloc-stacks: the probes of --source calls. */
#pragma once

#include "calls.h"
#include "samples.h"

#define LARGEST_REQUEST (1ull << 47)

static __always_inline u64 size_at_entry(const u64 *registers, const struct site *site)
{
	if (site->sizing != SIZING_STRING)
		return requested_size(registers, site);
	if (!makes_string(registers, site))
		return 0;
	return string_size(argument(registers, site->size, 0), argument(registers, site->count, -1));
}

SEC("?uprobe")
int on_call(struct pt_regs *ctx)
{
	struct thread *thread;
	struct weight weight;
	struct walk *walk;
	struct hit hit;
	bool jumped_here, taken;
	u64 size;

	keep_thread_stack(ctx);
	if (!identify(ctx, &hit) || (hit.process->journal && stub_has_taken_over(hit.process)) ||
	    !(thread = current_thread()))
		return 0;
	walk = &thread->walk;
	copy_registers(walk->registers, ctx);
	if (hit.site->role == ROLE_UNREADABLE) {
		count(LOST_RESULT, 1);
		return 0;
	}
	size = size_at_entry(walk->registers, hit.site);
	if (!size && hit.site->sizing == SIZING_STRING)
		return 0;
	taken = weigh(size, &weight);
	if (!taken && !hit.site->tail_calls && hit.site->role != ROLE_FORWARD) {
		thread->last.tail_calls = false;
		remember_call(thread, return_slot(ctx, hit.site), size, false);
		count(COUNT_EVENTS, 1);
		return 0;
	}
	walk_from_entry(walk, ctx, &hit);
	if (walk->flags & (STACK_NESTED | STACK_FORWARDED)) {
		/* The nothrow operator new calls the plain one, which calls malloc. */
		if (!(walk->flags & STACK_NESTED) && hit.site->role == ROLE_FORWARD)
			remember_call(thread, walk->from.sp, size, true);
		return 0;
	}

	/* A tail call, as from realloc(NULL, n) to malloc, leaves no frame to be recognised. */
	jumped_here = thread->last.tail_calls && walk->outer_slot == walk->from.sp && thread->last.size == size &&
		      walk->outer_return == walk->first_return && thread->last.site != hit.site_index;
	thread->last.tail_calls = hit.site->tail_calls;
	if (jumped_here)
		return 0;
	remember_call(thread, walk->from.sp, size, true);
	thread->last.site = hit.site_index;

	count(COUNT_EVENTS, 1);
	if (size > LARGEST_REQUEST)
		weight.bytes = 0;
	if (taken)
		user_stack_id(hit.process, walk, &weight);
	return 0;
}
