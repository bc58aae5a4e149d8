/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * From an address in the kernel to its `struct page` and its slab, and back. All of it is read without locks.
 *
 * The pages' records are one array, in the same order as the pages themselves. Where the two begin is chosen at
 * boot, and kept in variables that kallsyms need not show. But a slab that is partly free has the address of one of
 * its own objects in its record, and one such pair gives all the others.
 */
#pragma once

#include "base.h"
#include "slub.h"

#define PAGE_RECORD_BYTES bpf_core_type_size(struct page___slub)

/* A record and its page's address. Until they are known, each page still gets a number of its own for an address. */
struct page_origin { u64 page, address; } page_origin;

/* Any cache, from which the list of all can be followed. */
u64 some_cache;

static __always_inline u64 word_in_kernel(u64 address)
{
	u64 word = 0;

	bpf_probe_read_kernel(&word, sizeof(word), (void *)address);
	return word;
}

static __always_inline u64 address_of_page(u64 page)
{
	return page_origin.address + ((page - page_origin.page) / PAGE_RECORD_BYTES << PAGE_SHIFT);
}

static __always_inline u64 page_at(u64 address)
{
	return page_origin.page + ((address - page_origin.address) >> PAGE_SHIFT) * PAGE_RECORD_BYTES;
}

/* The older SLAB, which 6.1 can still be built with, has other records. */
static __always_inline bool has_slub(void)
{
	return bpf_core_field_exists(struct kmem_cache___slub, red_left_pad);
}

static __always_inline bool is_slab(u64 page)
{
	const u32 HAS_TYPE = 1u << 31;
	u32 type = BPF_CORE_READ((struct page___slub *)page, page_type);

	if (bpf_core_enum_value_exists(enum pagetype___6_12, PGTY_slab___6_12))
		return type >> 24 == bpf_core_enum_value(enum pagetype___6_12, PGTY_slab___6_12);
	if (bpf_core_enum_value_exists(enum pagetype___6_10, PG_slab___6_10))
		return (type & (HAS_TYPE | bpf_core_enum_value(enum pagetype___6_10, PG_slab___6_10))) == HAS_TYPE;
	if (bpf_core_enum_value_exists(enum pageflags___6_1, PG_slab___6_1))
		return word_in_kernel(page) >> bpf_core_enum_value(enum pageflags___6_1, PG_slab___6_1) & 1;
	return false;
}

#define UNREADABLE_PAGE 1

/*
 * The record of the slab that has this address, or 0 if there is none. A slab of several pages is aligned to its
 * size, and all its pages but the first have the lowest bit of their second word set.
 */
__noinline u64 slab_at(u64 address)
{
	for (u32 order = 0; order <= 10 && page_origin.page; order++) {
		u64 page = page_at(address & -(PAGE_SIZE << order));
		u64 second_word;

		if (bpf_probe_read_kernel(&second_word, sizeof(second_word), (void *)(page + 8)))
			break;
		if (!(second_word & 1))
			return is_slab(page) ? page : 0;
	}
	return UNREADABLE_PAGE;
}

static __always_inline u64 cache_of_slab(u64 slab)
{
	return slab > UNREADABLE_PAGE ? (u64)BPF_CORE_READ((struct slab___slub *)slab, slab_cache) : 0;
}

static __always_inline struct kmem_cache_per_node_ptrs___slub *pointers_of_node(u64 cache, u32 node)
{
	return (void *)(cache + bpf_core_field_offset(struct kmem_cache___slub, per_node) +
			node * bpf_core_type_size(struct kmem_cache_per_node_ptrs___slub));
}

static __always_inline struct kmem_cache_node___slub *node_of_cache(u64 cache, u32 node)
{
	if (bpf_core_field_exists(struct kmem_cache___slub, per_node))
		return BPF_CORE_READ(pointers_of_node(cache, node), node);
	return (void *)word_in_kernel(cache + bpf_core_field_offset(struct kmem_cache___slub, node) + 8 * node);
}

struct origin_search {
	u64 cache, node;
	struct page_origin first;
};

/* Looks at one cache's first partial slab. That can change as it is read, so two of them have to agree. */
static long try_cache(u32 index, struct origin_search *search)
{
	const u64 PAGES_BELOW = 1ull << 36;
	u64 cache = search->cache;
	struct kmem_cache_node___slub *node = node_of_cache(cache, search->node);
	u64 link = (u64)BPF_CORE_READ(node, partial.next);
	u64 slab = link - bpf_core_field_offset(struct slab___slub, slab_list);
	u64 address = (u64)BPF_CORE_READ((struct slab___slub *)slab, freelist) & -PAGE_SIZE;
	bool has_several_pages = word_in_kernel(slab) >> bpf_core_enum_value(enum pageflags, PG_head) & 1;

	search->cache = (u64)BPF_CORE_READ((struct kmem_cache___slub *)cache, list.next) -
			bpf_core_field_offset(struct kmem_cache___slub, list);
	if (!address || has_several_pages || !is_slab(slab) || cache_of_slab(slab) != cache || slab == search->first.page)
		return 0;
	if (((slab - search->first.page) << PAGE_SHIFT) != (address - search->first.address) * PAGE_RECORD_BYTES) {
		search->first = (struct page_origin){ slab, address };
		return 0;
	}
	/* BPF divides only without a sign, so the origin is put below every page. */
	page_origin.address = address - (PAGES_BELOW << PAGE_SHIFT);
	page_origin.page = slab - PAGES_BELOW * PAGE_RECORD_BYTES;
	return 1;
}

/* The tool runs this before it traces, with the number of a NUMA node. It returns whether the origin is known. */
SEC("?raw_tp")
int find_page_origin(u64 *ctx)
{
	struct origin_search search = { some_cache, ctx[0] };

	if (has_slub())
		bpf_loop(4096, try_cache, &search, 0);
	return page_origin.page != 0;
}
