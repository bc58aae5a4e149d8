/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * mem-leak --kernel: slab objects, vmalloc areas, per-CPU memory and pages.
 *
 * The first three are made of pages too, and landmarks.h tells such pages from the rest, so that nothing is counted
 * twice. Everything goes by its address in the kernel, so a block is also gone when the page at its start is freed.
 *
 * The hooks are raw tracepoints, since 6.1 will not read a typed argument that points to const void. They have spares
 * although interrupts reach them. That can only repeat an event, and to be told one twice changes nothing.
 */
#pragma once

#include "leak_blocks.h"
#include "slab_audit.h"
#include "whole_stacks.h"

/* A hook's slot of scratch space. Its spare has the next. */
enum { SLOT_KMALLOC = 0, SLOT_SLAB = 2, SLOT_PAGES = 4, SLOT_PERCPU = 6 };

/*
 * A bit for each page on which a block has ever been tracked. Pages share a bit on a large machine. It keeps the frees
 * of the rest of the machine out of the ring buffer, which one large process would overflow as it exits.
 */
#define MARK_WORDS (1 << 17)
u64 marked_pages[MARK_WORDS];

static __always_inline u64 *word_of_marks(u64 address)
{
	return &marked_pages[(address >> PAGE_SHIFT) / 64 % MARK_WORDS];
}

static __always_inline u64 mark_of(u64 address)
{
	return 1ull << (address >> PAGE_SHIFT) % 64;
}

static __always_inline bool is_marked(u64 address)
{
	return *word_of_marks(address) & mark_of(address);
}

static long mark_page(u32 index, u64 *start)
{
	u64 address = *start + ((u64)index << PAGE_SHIFT);

	if (!is_marked(address))
		__sync_fetch_and_or(word_of_marks(address), mark_of(address));
	return 0;
}

__noinline int add_block(u64 address, u64 size, u32 stack, u32 kind)
{
	/* Pages that came together can be freed one at a time. */
	if (kind >= MEMORY_PAGES)
		bpf_loop(size >> PAGE_SHIFT, mark_page, &address, 0);
	else
		mark_page(0, &address);
	send_block(BLOCK_ALLOCATED, 0, address, size, stack, 0);
	return 0;
}

/* The gate does not stop frees, so that what is on its way out when tracing ends is seen to go. */
static __always_inline void drop_block(u64 address)
{
	if (is_marked(address))
		send_free(0, address);
}

/* NULL if the allocation is not to be tracked. */
static __always_inline struct kernel_stack *begin_allocation(void *ctx, u32 slot, u64 caller, u64 size)
{
	struct kernel_stack *stack = kernel_scratch(slot);

	if (!stack || !weigh(size, &stack->weight))
		return NULL;
	identify_kernel_stack(ctx, stack, caller);
	/* An interrupt does no work for the process that it happens to find running. */
	if (settings.selection != SELECT_ALL && stack->meaning.context == LANDMARK_NO_PROCESS)
		return NULL;
	return stack;
}

static __always_inline void end_allocation(void *ctx, u32 slot, struct kernel_stack *stack, u64 address, u64 size)
{
	count(COUNT_EVENTS, 1);
	add_block(address, size, whole_stack_id(ctx, stack, slot), stack->kind);
}

/* The ptracer works for the tracing, just as the tool does. */
static __always_inline bool is_tracked(void)
{
	return current_is_traced() && (!ptracer_tgid || bpf_get_current_pid_tgid() >> 32 != ptracer_tgid);
}

/* Slab objects */

#define ZERO_SIZE_PTR 16

/*
 * vmalloc has no tracepoint that tells its areas from mere mappings, and takes most of its pages in bulk, which has
 * none at all. But it first gets a `vm_struct` from kmalloc, and frees that along with the area. Its next kmalloc is
 * for the list of the area's pages, and by then the vm_struct has the size. So that object stands for the area.
 */
struct new_area {
	u64 record;		/* the thread's last object of a vm_struct's size */
	u32 tid, tries;		/* the slab's own upkeep can come in between */
} new_areas[4096];

struct block { u64 address, size; };

/* If this kmalloc is the one for an area's pages, it puts the area in its place. */
__noinline int replace_by_area(struct block *block)
{
	const u64 VM_ALLOC = 2, VM_UNINITIALIZED = 0x20, RECORD_BYTES = bpf_core_type_size(struct vm_struct___slub);
	u32 tid = bpf_get_current_pid_tgid();
	struct new_area *last = &new_areas[tid % 4096];
	struct vm_struct___slub *record = (void *)last->record;
	bool is_area = false;
	u64 bytes = 0;

	if (!block)
		return false;
	if (last->tid == tid && last->tries) {
		u64 list_bytes;

		last->tries--;
		bytes = BPF_CORE_READ(record, size) - PAGE_SIZE;	/* less the guard page */
		list_bytes = (bytes >> PAGE_SHIFT) * 8;
		/* A long list is an area itself, and so begins with a vm_struct of its own. */
		is_area = block->size == (list_bytes > PAGE_SIZE ? RECORD_BYTES : list_bytes) &&
			  !(~BPF_CORE_READ(record, flags) & (VM_ALLOC | VM_UNINITIALIZED)) && !BPF_CORE_READ(record, pages) &&
			  !((bytes | (u64)BPF_CORE_READ(record, addr)) & (PAGE_SIZE - 1)) && (s64)BPF_CORE_READ(record, addr) < 0;
	}
	if (block->size == RECORD_BYTES)
		*last = (struct new_area){ block->address, tid, 4 };
	else if (is_area)
		last->tries = 0;
	if (is_area) {
		drop_block(block->address);
		*block = (struct block){ (u64)record, bytes };
	}
	return is_area;
}

/* Whoever gets an address, its last owner has let it go. */
__noinline int pass_over(u64 address)
{
	drop_block(address);
	return 0;
}

HOOK_WITH_SPARE("?raw_tp/kmalloc", SKIP_OWN_EVENT,
		on_kmalloc, u64 caller, u64 object, u64 requested)
{
	struct block block = { object, requested };
	struct kernel_stack *stack = NULL;
	bool is_area = false;

	if (object <= ZERO_SIZE_PTR)
		return 0;
	if (is_tracked()) {
		is_area = replace_by_area(&block);
		stack = begin_allocation(ctx, SLOT_KMALLOC + is_spare, caller, block.size);
	}
	if (!stack)
		return pass_over(block.address);
	stack->kind = is_area ? MEMORY_VMALLOC : MEMORY_SLAB;
	stack->cache = is_area ? 0 : cache_of_slab(slab_at(block.address));
	end_allocation(ctx, SLOT_KMALLOC + is_spare, stack, block.address, block.size);
	return 0;
}

HOOK_WITH_SPARE("?raw_tp/kmem_cache_alloc", SKIP_OWN_EVENT,
		on_slab_alloc, u64 caller, u64 object, struct kmem_cache *cache)
{
	struct kernel_stack *stack = NULL;
	u64 size = 0;

	if (!some_cache)
		some_cache = (u64)cache;
	if (!object)
		return 0;
	if (is_tracked()) {
		size = BPF_CORE_READ(cache, object_size);
		stack = begin_allocation(ctx, SLOT_SLAB + is_spare, caller, size);
	}
	if (!stack)
		return pass_over(object);
	stack->kind = MEMORY_SLAB;
	stack->cache = (u64)cache;
	end_allocation(ctx, SLOT_SLAB + is_spare, stack, object, size);
	return 0;
}

HOOK_WITH_SPARE("?raw_tp/kfree", SKIP_ANYONES_EVENT,
		on_kfree, u64 caller, u64 object)
{
	drop_block(object);
	return 0;
}

HOOK_WITH_SPARE("?raw_tp/kmem_cache_free", SKIP_ANYONES_EVENT,
		on_slab_free, u64 caller, u64 object)
{
	drop_block(object);
	return 0;
}

/* The next two tell at once what slab_audit.h would find later. */

static long drop_listed(u32 index, u64 *list)
{
	drop_block(word_in_kernel(*list + 8 * index));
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
	drop_block(object < PAGE_SIZE ? head - object : object);
	return 0;
}

/* Pages */

HOOK_WITH_SPARE("?raw_tp/mm_page_alloc", SKIP_OWN_EVENT,
		on_page_alloc, u64 page, u32 order, u32 flags)
{
	const u32 GFP_MOVABLE = 8;
	struct kernel_stack *stack;
	u32 use;

	if (!page || !is_tracked())
		return 0;
	stack = begin_allocation(ctx, SLOT_PAGES + is_spare, flags, PAGE_SIZE << order);
	if (!stack)
		return 0;
	use = stack->meaning.use;
	/* Unless a landmark says otherwise, a page that can be moved is a process's, or in the page cache. */
	if (!use || use == LANDMARK_OTHER_WORK)
		use = flags & GFP_MOVABLE ? LANDMARK_NOT_TRACKED : MEMORY_PAGES;
	if (use == LANDMARK_NOT_TRACKED)
		return 0;
	stack->kind = use;
	stack->cache = 0;
	end_allocation(ctx, SLOT_PAGES + is_spare, stack, address_of_page(page), PAGE_SIZE << order);
	return 0;
}

HOOK_WITH_SPARE("?raw_tp/mm_page_free", SKIP_ANYONES_EVENT,
		on_page_free, u64 page, u32 order)
{
	const u64 MAPPING_KIND = 3, MAPPING_ANONYMOUS = 1;
	u64 address = address_of_page(page);

	/* In a long trace most pages come to be marked, so a process's own are left out by what they are. */
	if (is_marked(address) && ((u64)BPF_CORE_READ((struct page___slub *)page, mapping) & MAPPING_KIND) != MAPPING_ANONYMOUS)
		send_block(BLOCK_PAGES_FREED, 0, address, PAGE_SIZE << order, STACK_UNTRACKED, 0);
	return 0;
}

/* Per-CPU memory goes by the address of the first CPU's copy, and has the size of all the copies. */

HOOK_WITH_SPARE("?raw_tp/percpu_alloc_percpu", SKIP_OWN_EVENT,
		on_percpu_alloc, u64 caller, u64 is_reserved, u64 is_atomic, u64 size_of_one, u64 alignment, u64 chunk, u32 offset)
{
	u64 size = size_of_one * settings.possible_cpus;
	struct kernel_stack *stack = is_tracked() ? begin_allocation(ctx, SLOT_PERCPU + is_spare, caller, size) : NULL;

	if (!stack)
		return pass_over(chunk + offset);
	stack->kind = MEMORY_PERCPU;
	stack->cache = 0;
	end_allocation(ctx, SLOT_PERCPU + is_spare, stack, chunk + offset, size);
	return 0;
}

HOOK_WITH_SPARE("?raw_tp/percpu_free_percpu", SKIP_ANYONES_EVENT,
		on_percpu_free, u64 chunk, u32 offset)
{
	drop_block(chunk + offset);
	return 0;
}
