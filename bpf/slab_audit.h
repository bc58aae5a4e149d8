/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Asks the slab allocator which of its objects are free. Its twin is src/bpf/slabs.rs.
 *
 * Objects that are freed in bulk, or by kfree_rcu, pass no tracepoint. But a free object is always in one of a few
 * places: on its slab's list, on a CPU's list, or in a sheaf. Or its whole slab is gone.
 *
 * Nothing is locked, so an object that is on its way between two places can be missed, until the next audit. The
 * opposite must not happen. A list is linked through the objects, and one that has just been handed out holds
 * anything, so a list counts only if its head is the same afterwards.
 */
#pragma once

#include "per_cpu.h"
#include "slab_pages.h"

MAP(slab_audits, ARRAY, u32, struct slab_audit, 1, 0);

static __always_inline void add_free_object(struct slab_audit *audit, u64 object)
{
	u64 index = audit->found;

	barrier_var(index);
	if (index < MOST_FREE_OBJECTS) {
		audit->free_objects[index] = object;
		audit->found = index + 1;
	}
}

static __always_inline u32 objects_in(u64 slab)
{
	return BPF_CORE_READ((struct slab___slub *)slab, counters) >> 16 & 0x7fff;
}

struct free_list {
	struct slab_audit *audit;
	struct kmem_cache___slub *cache;
	u64 object;
	u64 start, bytes;	/* of the slab */
};

static long add_linked_object(u32 index, struct free_list *list)
{
	struct kmem_cache___slub *cache = list->cache;
	u64 link;

	if (list->object - list->start >= list->bytes)
		return 1;
	add_free_object(list->audit, list->object);
	link = list->object + BPF_CORE_READ(cache, offset);
	list->object = word_in_kernel(link);
	if (bpf_core_field_exists(cache->random))
		list->object ^= BPF_CORE_READ(cache, random) ^ __builtin_bswap64(link);
	return 0;
}

/* `head` points to the first object. The word after it changes with the list, in a slab and for a CPU alike. */
static __always_inline void add_free_list(struct slab_audit *audit, u64 cache, u64 head)
{
	u64 version = word_in_kernel(head + 8);
	u64 first = word_in_kernel(head);
	u64 slab = first ? slab_at(first) : 0;
	struct free_list list = { audit, (void *)cache, first };
	u32 found_before = audit->found;

	if (cache_of_slab(slab) != cache)
		return;
	list.start = address_of_page(slab);
	list.bytes = (u64)objects_in(slab) * BPF_CORE_READ((struct kmem_cache___slub *)cache, size);
	bpf_loop(objects_in(slab), add_linked_object, &list, 0);
	if (list.object || word_in_kernel(head) != first || word_in_kernel(head + 8) != version)
		audit->found = found_before;
}

struct sheaf_list {
	struct slab_audit *audit;
	u64 objects;
};

static long add_sheaved_object(u32 index, struct sheaf_list *list)
{
	add_free_object(list->audit, word_in_kernel(list->objects + 8 * index));
	return 0;
}

/* False if it is not one of this cache's sheaves, or is no longer. */
static __noinline bool add_sheaf(struct slab_audit *audit, u64 cache, struct slab_sheaf___slub *sheaf)
{
	struct sheaf_list list = { audit, (u64)sheaf + bpf_core_field_offset(struct slab_sheaf___slub, objects) };
	u32 size = BPF_CORE_READ(sheaf, size);
	u32 found_before = audit->found;

	if ((u64)BPF_CORE_READ(sheaf, cache) != cache || size > MOST_FREE_OBJECTS)
		return false;
	bpf_loop(size, add_sheaved_object, &list, 0);
	if ((u64)BPF_CORE_READ(sheaf, cache) == cache && BPF_CORE_READ(sheaf, size) == size)
		return true;
	audit->found = found_before;
	return false;
}

static __always_inline bool has_sheaves(void)
{
	return bpf_core_field_exists(struct kmem_cache___slub, cpu_sheaves);
}

static __always_inline void audit_page(struct slab_audit *audit, struct slab_question *question)
{
	u64 slab = slab_at(question->subject);
	struct kmem_cache___slub *cache = (void *)cache_of_slab(slab);

	question->is_no_slab = !slab;
	if (!cache)
		return;
	question->cache = (u64)cache;
	question->first_object = address_of_page(slab) + BPF_CORE_READ(cache, red_left_pad);
	/* KFENCE gives an object a slab of its own, and puts it anywhere in that. */
	question->stride = objects_in(slab) > 1 ? BPF_CORE_READ(cache, size) : 1;
	if (slab != audit->last_slab)
		add_free_list(audit, (u64)cache, slab + bpf_core_field_offset(struct slab___slub, freelist));
	audit->last_slab = slab;
}

static __always_inline void audit_cpu(struct slab_audit *audit, struct kmem_cache___slub *cache, u32 cpu)
{
	struct slub_percpu_sheaves___slub *sheaves;

	if (bpf_core_field_exists(cache->cpu_slab))
		add_free_list(audit, (u64)cache, on_cpu((u64)BPF_CORE_READ(cache, cpu_slab), cpu) +
						 bpf_core_field_offset(struct kmem_cache_cpu___slub, freelist));
	if (!has_sheaves() || !BPF_CORE_READ(cache, cpu_sheaves))
		return;
	sheaves = (void *)on_cpu((u64)BPF_CORE_READ(cache, cpu_sheaves), cpu);
	add_sheaf(audit, (u64)cache, BPF_CORE_READ(sheaves, main));
	add_sheaf(audit, (u64)cache, BPF_CORE_READ(sheaves, spare));
	add_sheaf(audit, (u64)cache, BPF_CORE_READ(sheaves, rcu_free));
}

struct barn_walk {
	struct slab_audit *audit;
	u64 cache, head, link;
};

static long add_barns_sheaf(u32 index, struct barn_walk *walk)
{
	walk->link = word_in_kernel(walk->link);
	return walk->link == walk->head ||
	       !add_sheaf(walk->audit, walk->cache, (void *)(walk->link - bpf_core_field_offset(struct slab_sheaf___slub, barn_list)));
}

static __always_inline void audit_node(struct slab_audit *audit, u64 cache, u32 node)
{
	struct barn_walk walk = { audit, cache };
	void *barn;

	if (!has_sheaves())
		return;
	if (bpf_core_field_exists(struct kmem_cache___slub, per_node))
		barn = BPF_CORE_READ(pointers_of_node(cache, node), barn);
	else
		barn = BPF_CORE_READ(node_of_cache(cache, node), barn);
	walk.head = (u64)barn + bpf_core_field_offset(struct node_barn___slub, sheaves_full);
	walk.link = walk.head;
	if (barn)
		bpf_loop(64, add_barns_sheaf, &walk, 0);
}

static long answer_question(u32 index, struct slab_audit **context)
{
	struct slab_audit *audit = *context;
	struct slab_question *question = &audit->questions[index % MOST_QUESTIONS];

	if (question->topic == TOPIC_PAGE)
		audit_page(audit, question);
	else if (question->topic == TOPIC_CPU)
		audit_cpu(audit, (void *)question->subject, question->index);
	else
		audit_node(audit, question->subject, question->index);
	audit->answered = index + 1;
	return audit->found > MOST_FREE_OBJECTS / 2;
}

/* The tool runs this. It answers questions until the list of free objects is half full. */
SEC("?raw_tp")
int audit_slabs(u64 *ctx)
{
	u32 zero = 0;
	struct slab_audit *audit = bpf_map_lookup_elem(&slab_audits, &zero);

	if (audit && has_slub())
		bpf_loop(audit->asked, answer_question, &audit, 0);
	return 0;
}
