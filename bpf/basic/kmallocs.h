/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* kmalloc-top: counts a call under its kernel stack, which is unwound each time. */
#pragma once

#include "kernel_stacks.h"
#include "target.h"

static __always_inline void forget_thread(u32 tid) {}

/* These kernels run a program even in an interrupt of itself, so each level has its own scratch space. */
MAP(nesting, PERCPU_ARRAY, u32, u32, 1, 0);

static __always_inline void count_under_stack(void *ctx, struct kernel_stack *stack)
{
	struct stack_record *record = &stack->record;

	unwind_kernel(ctx, stack);
	__builtin_memset(record, 0, sizeof(*record));
	start_hash(&record->key, 0);
	hash_kernel_frames(stack, 0, &record->key);
	if (known_stack(&record->key, &stack->weight))
		return;
	record->end = stack->depth ? END_COMPLETE : END_UNREADABLE;
	if (gate.stacks_full)
		overflow(&stack->weight);
	else
		send_with_kernel_frames(stack, &stack->weight);
}

static __always_inline int count_kmalloc(void *ctx, u64 caller, u64 requested)
{
	u32 zero = 0;
	volatile u32 *level = current_is_traced() ? bpf_map_lookup_elem(&nesting, &zero) : NULL;
	struct kernel_stack *stack;

	if (!level)
		return 0;
	count(COUNT_EVENTS, 1);
	/* A task can be interrupted by a soft interrupt, and that by a hard one. kernel_stacks has three slots. */
	stack = kernel_scratch((*level)++);
	if (stack && weigh(requested, &stack->weight))
		count_under_stack(ctx, stack);
	(*level)--;
	return 0;
}
