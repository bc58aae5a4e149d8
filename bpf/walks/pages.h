/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Counts one file's pages that are dirty, or that are charged to a cgroup. They are the leaves of a tree with 64 slots
 * in each node. Between runs the position is a page's index in the file, which no change to the tree can spoil.
 */
#pragma once

#include "inodes.h"

enum { XA_SLOTS = 64 };

struct {
	u64 node;		/* 0 to start again from the top */
	u64 charge, is_wanted;	/* the latest folio's, and whether it is under the cgroup */
	u64 ancestor, levels;	/* while that is being found out */
} among_pages;

static __always_inline bool is_xa_node(u64 entry)
{
	return (entry & 3) == 2 && entry > 4096;
}

/* The other entries stand for evicted pages, or for the rest of a large folio. */
static __always_inline bool is_folio(u64 entry)
{
	return entry && !(entry & 3);
}

/* A folio pointed to its memory cgroup, and in later kernels points to an obj_cgroup that leads there. */
static __always_inline struct cgroup_subsys_state *memory_cgroup_of(u64 charge)
{
	struct cgroup_subsys_state *css = (void *)charge;
	struct cgroup *cgroup = BPF_CORE_READ(css, cgroup);

	if (cgroup && BPF_CORE_READ(cgroup, self.cgroup) == cgroup)
		return css;
	if (!bpf_core_type_exists(struct obj_cgroup))
		return NULL;
	return (void *)BPF_CORE_READ((struct obj_cgroup *)charge, memcg);
}

/* Goes up by one cgroup. */
static __always_inline void climb(void)
{
	struct cgroup_subsys_state *css = (void *)among_pages.ancestor;

	among_pages.is_wanted = BPF_CORE_READ(css, cgroup, kn, id) == progress.detail;
	among_pages.ancestor = among_pages.is_wanted || ++among_pages.levels > 64 ? 0 : (u64)BPF_CORE_READ(css, parent);
}

/* False if it has to be asked again, once the climb from the folio's cgroup is over. */
static __always_inline bool count_folio(struct folio *folio)
{
	u64 pages = folio_pages(folio);

	if (progress.detail) {
		u64 charge = bpf_core_field_exists(folio->memcg_data) ? BPF_CORE_READ(folio, memcg_data) & ~7ull : 0;

		if (charge != among_pages.charge) {
			among_pages.charge = charge;
			among_pages.ancestor = (u64)memory_cgroup_of(charge);
			among_pages.is_wanted = among_pages.levels = 0;
			return false;
		}
		if (!among_pages.is_wanted)
			return true;
	}
	progress.count += pages;
	if (kernel_word((u64)folio) >> bpf_core_enum_value(enum pageflags, PG_dirty) & 1)
		progress.amount += pages;
	return true;
}

static __always_inline long start_at_top(u64 tree)
{
	u64 top = (u64)BPF_CORE_READ((struct xarray *)tree, xa_head);
	struct xa_node *node = (void *)(top - 2);

	if (!is_xa_node(top)) {
		if (is_folio(top) && !progress.position && !count_folio((void *)top))
			return 0;
		return stop_as(WALK_DONE);
	}
	if (progress.position >> (BPF_CORE_READ(node, shift) & 63) >= XA_SLOTS)
		return stop_as(WALK_DONE);
	among_pages.node = (u64)node;
	return 0;
}

static __always_inline long step_page(void)
{
	u64 tree = ADDRESS_OF(progress.subject, struct inode, i_data.i_pages);
	struct xa_node *node = (void *)among_pages.node;
	u64 shift, slot, entry;
	bool is_wanted;

	if (among_pages.ancestor) {
		climb();
		return 0;
	}
	if (!node)
		return start_at_top(tree);
	if ((u64)BPF_CORE_READ(node, array) != tree)
		return stop_as(WALK_LOST);
	shift = BPF_CORE_READ(node, shift) & 63;
	slot = progress.position >> shift & (XA_SLOTS - 1);
	/* The first of a node's marks has a bit for each slot that leads to a dirty page. */
	is_wanted = progress.detail || kernel_word(ADDRESS_OF(node, struct xa_node, marks)) >> slot & 1;
	entry = is_wanted ? kernel_word(ADDRESS_OF(node, struct xa_node, slots) + slot * sizeof(entry)) : 0;
	if (is_xa_node(entry)) {
		among_pages.node = entry - 2;
		return 0;
	}
	if (is_folio(entry) && !count_folio((void *)entry))
		return 0;
	progress.position = ((progress.position >> shift) + 1) << shift;
	if (slot == XA_SLOTS - 1)
		among_pages.node = 0;
	return progress.position ? 0 : stop_as(WALK_DONE);
}

/*
 * The subject is an inode, and `detail` a cgroup's number. `count` is the pages that are charged to that cgroup or to
 * one under it, and `amount` those of them that are dirty. With no cgroup, only the dirty pages are visited.
 */
SEC("?raw_tp")
int count_pages(struct progress *from)
{
	if (begin_run(from))
		__builtin_memset(&among_pages, 0, sizeof(among_pages));
	REPEAT(from, step_page);
	return end_run();
}
