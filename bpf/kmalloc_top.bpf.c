// SPDX-License-Identifier: MIT OR Apache-2.0
/* kmalloc-top: counts the kernel stacks that reach the kmalloc family. */
#include "whole_stacks.h"

SEC("tp_btf/kmalloc")
int BPF_PROG(on_kmalloc, unsigned long caller, const void *object, u64 requested)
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
