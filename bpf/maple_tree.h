/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Searches the maple tree, in which a process has its mappings from Linux 6.1 on. It takes no lock. */
#pragma once

#include "base.h"

struct descent {
	u64 address, entry, last;
	u64 at_leaf;
};

/* Global, so that the verifier checks it once. */
TAKES_POINTERS int descend(struct descent *d)
{
	u64 pivot[4], node, first_pivot, slots;
	u32 type, pivots, i;

	if (!d)
		return false;
	node = d->entry & ~255ull;
	first_pivot = node + bpf_core_field_offset(struct maple_range_64, pivot);
	type = d->entry >> 3 & 15;
	if (type == bpf_core_enum_value(enum maple_type, maple_arange_64)) {
		pivots = 9;
		slots = node + bpf_core_field_offset(struct maple_arange_64, slot);
	} else {
		pivots = 15;
		slots = node + bpf_core_field_offset(struct maple_range_64, slot);
	}
	for (i = 0; i < 15 && i < pivots; i++) {
		/* Four at a time, as the whole chain of calls has 512 bytes of stack. */
		if (i % 4 == 0 && bpf_probe_read_kernel(pivot, sizeof(pivot), (void *)(first_pivot + 8 * i)))
			return false;
		/* A zero pivot after the first stands for the node's own limit. */
		if (i && !pivot[i % 4])
			break;
		if (pivot[i % 4] >= d->address) {
			d->last = pivot[i % 4];
			break;
		}
	}
	d->at_leaf = type == bpf_core_enum_value(enum maple_type, maple_leaf_64);
	return !bpf_probe_read_kernel(&d->entry, 8, (void *)(slots + 8 * i));
}

/* The mapping at the address, or NULL. `end` gets where that ends, or the gap. */
static __always_inline struct vm_area_struct *search_maple_tree(struct mm_struct *mm, u64 address, u64 *end)
{
	struct descent d = { address, (u64)BPF_CORE_READ(mm, mm_mt.ma_root), -1 };

	for (int level = 0; level < 8 && !d.at_leaf; level++) {
		if (!descend(&d))
			break;
	}
	*end = d.last + 1;
	return d.at_leaf ? (void *)d.entry : NULL;
}
