/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* mem-leak --kernel. These are raw tracepoints, since 6.1 will not read a typed argument that points to const void. */
#pragma once

#include "kernel_stacks.h"
#include "leak_blocks.h"

static __always_inline void add_object(u64 *ctx, u32 slot, u64 address, u64 size)
{
	const u64 ZERO_SIZE_PTR = 16;
	struct weight weight;

	if (address <= ZERO_SIZE_PTR || !gate.tracing)
		return;
	if (current_is_traced() && weigh(size, &weight)) {
		count(COUNT_EVENTS, 1);
		send_block(BLOCK_ALLOCATED, 0, address, size, kernel_stack_id(ctx, slot, ctx[0], &weight), 0);
	} else {
		/* Whoever gets the address, its last owner has let it go. */
		send_block(BLOCK_ALLOCATED, 0, address, 0, STACK_UNTRACKED, 0);
	}
}

static __always_inline void drop_object(u64 address)
{
	if (gate.tracing)
		send_free(0, address);
}

SEC("?raw_tp/kmalloc")
int on_kmalloc(u64 *ctx)
{
	add_object(ctx, 0, ctx[1], ctx[2]);
	return 0;
}

SEC("?raw_tp/kmem_cache_alloc")
int BPF_PROG(on_slab_alloc, unsigned long caller, const void *object, struct kmem_cache *cache)
{
	add_object(ctx, 1, (u64)object, BPF_CORE_READ(cache, object_size));
	return 0;
}

SEC("?raw_tp/kfree")
int on_kfree(u64 *ctx)
{
	drop_object(ctx[1]);
	return 0;
}

SEC("?raw_tp/kmem_cache_free")
int on_slab_free(u64 *ctx)
{
	drop_object(ctx[1]);
	return 0;
}

static long drop_listed(u32 index, u64 *list)
{
	u64 address = 0;

	bpf_probe_read_kernel(&address, sizeof(address), (void *)(*list + 8 * index));
	drop_object(address);
	return 0;
}

/* The verifier will not read an argument that points to a pointer, so the helper does. */
SEC("?fentry/kmem_cache_free_bulk")
int on_bulk_free(u64 *ctx)
{
	u64 list = 0;

	bpf_get_func_arg(ctx, 2, &list);
	bpf_loop(ctx[1], drop_listed, &list, 0);
	return 0;
}

/* Before 6.3 the second argument is the head's offset in the object, if there is a head. */
SEC("?fentry/kvfree_call_rcu")
int on_rcu_free(u64 *ctx)
{
	u64 head = 0, object = 0;

	bpf_get_func_arg(ctx, 0, &head);
	bpf_get_func_arg(ctx, 1, &object);
	drop_object(object < PAGE_SIZE ? head - object : object);
	return 0;
}
