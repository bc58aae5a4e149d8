/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* kmalloc-top: counts a call under its stack. */
#pragma once

#include "whole_stacks.h"

static __always_inline int count_kmalloc(void *ctx, u64 caller, u64 requested)
{
	struct kernel_stack *stack = current_is_traced() ? kernel_scratch(0) : NULL;

	if (!stack)
		return 0;
	count(COUNT_EVENTS, 1);
	if (!weigh(requested, &stack->weight))
		return 0;
	identify_kernel_stack(ctx, stack, caller);
	whole_stack_id(ctx, stack, 0);
	return 0;
}
