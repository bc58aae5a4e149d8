// SPDX-License-Identifier: MIT OR Apache-2.0
/* kmalloc-top: counts the kernel stacks that reach the kmalloc family. */
#include "kmallocs.h"

SEC("tp_btf/kmalloc")
int BPF_PROG(on_kmalloc, unsigned long caller, const void *object, u64 requested)
{
	return count_kmalloc(ctx, caller, requested);
}

/* Before 6.1, the calls that name a node have a tracepoint of their own. */
SEC("?tp_btf/kmalloc_node")
int BPF_PROG(on_kmalloc_node, unsigned long caller, const void *object, u64 requested)
{
	return count_kmalloc(ctx, caller, requested);
}
