/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Searches a process's mappings, which are in a red-black tree or in a maple tree. It takes no lock. */
#pragma once

#include "maple_tree.h"

static __always_inline struct vm_area_struct *search_red_black_tree(struct mm_struct *mm, u64 address, u64 *end)
{
	struct rb_node *node = BPF_CORE_READ((struct mm_struct___5_10 *)mm, mm_rb.rb_node);

	*end = 0;
#pragma nounroll
	for (int level = 0; level < 48 && node; level++) {
		struct vm_area_struct *vma = (void *)node - bpf_core_field_offset(struct vm_area_struct___5_10, vm_rb);
		u64 start = BPF_CORE_READ(vma, vm_start);

		if (address >= BPF_CORE_READ(vma, vm_end)) {
			node = BPF_CORE_READ(node, rb_right);
		} else if (address < start) {
			*end = start;
			node = BPF_CORE_READ(node, rb_left);
		} else {
			return vma;
		}
	}
	return NULL;
}

/* It is global, so that the verifier checks it once, and so has only one result: a mapping, or a gap's end plus one. */
__noinline u64 mapping_or_end(u64 mm, u64 address)
{
	struct vm_area_struct *vma;
	u64 end;

	if (bpf_core_field_exists(struct mm_struct___5_10, mm_rb))
		vma = search_red_black_tree((void *)mm, address, &end);
	else
		vma = search_maple_tree((void *)mm, address, &end);
	return (u64)vma ?: end + 1;
}

static __always_inline struct vm_area_struct *search_mappings(struct mm_struct *mm, u64 address, u64 *end)
{
	u64 found = mapping_or_end((u64)mm, address);

	*end = found & 1 ? found - 1 : 0;
	return found & 1 ? NULL : (void *)found;
}
