/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The records of the slab allocator and of vmalloc, for mem-leak --kernel. They change often, so one type here has
 * the fields of every version, and the code asks which of them exist.
 */
#pragma once

/* How a slab's page is marked: by a flag, from 6.10 by a bit of its type that is clear, and from 6.12 by the type's top byte. */
enum pageflags___6_1 { PG_slab___6_1 };
enum pagetype___6_10 { PG_slab___6_10 };
enum pagetype___6_12 { PGTY_slab___6_12 };

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct list_head___slub { void *next; };
struct page___slub { void *mapping; unsigned int page_type; };
struct slab___slub { void *slab_cache, *freelist; struct list_head___slub slab_list; unsigned long counters; };
struct kmem_cache_cpu___slub { void *freelist; };
struct kmem_cache_node___slub { struct list_head___slub partial; void *barn; };
struct kmem_cache_per_node_ptrs___slub { void *barn, *node; };

/* From 6.18, free objects also wait in arrays called sheaves: three for each CPU, and more in each node's barn. */
struct slab_sheaf___slub { struct list_head___slub barn_list; void *cache; unsigned int size; void *objects[0]; };
struct slub_percpu_sheaves___slub { void *main, *spare, *rcu_free; };
struct node_barn___slub { struct list_head___slub sheaves_full; };

struct kmem_cache___slub {
	void *cpu_slab, *cpu_sheaves;
	unsigned int size, offset, red_left_pad;
	const char *name;
	struct list_head___slub list;
	unsigned long random;
	void *node[1];
	struct kmem_cache_per_node_ptrs___slub per_node[1];
};

struct vm_struct___slub { void *addr, *pages; unsigned long size, flags; };

#pragma clang attribute pop
