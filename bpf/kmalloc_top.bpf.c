// SPDX-License-Identifier: MIT OR Apache-2.0
/* kmalloc-top: counts the kernel stacks that reach the kmalloc family. */
#include "kernel_stacks.h"
#include "target.h"

static __always_inline void forget_thread(u32 tid) {}

SEC("tp_btf/kmalloc")
int BPF_PROG(on_kmalloc, unsigned long caller, const void *object, u64 requested)
{
	struct weight weight;

	if (!current_is_traced())
		return 0;
	count(COUNT_EVENTS, 1);
	if (weigh(requested, &weight))
		kernel_stack_id(ctx, 0, caller, &weight);
	return 0;
}
