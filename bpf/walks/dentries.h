/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Counts a directory's negative dentries, each of which remembers that some name does not exist. */
#pragma once

#include "inodes.h"

/* The children were in a circular list until 6.8. Either kind of node starts with the pointer to the next. */
static __always_inline u32 sibling_offset(void)
{
	if (bpf_core_field_exists(struct dentry, d_sib))
		return bpf_core_field_offset(struct dentry, d_sib);
	return bpf_core_field_offset(struct dentry___6_1, d_child);
}

static __always_inline u64 head_of_children(u64 directory)
{
	if (bpf_core_field_exists(struct dentry, d_children))
		return ADDRESS_OF(directory, struct dentry, d_children);
	return ADDRESS_OF(directory, struct dentry___6_1, d_subdirs);
}

/* A name that does not fit in its dentry has a block of its own, after a count and an rcu_head. */
static __always_inline u64 bytes_of_long_name(struct dentry *dentry, u64 length)
{
	const u64 HEADER = 16;
	u64 name = (u64)BPF_CORE_READ(dentry, d_name.name);

	if (name - (u64)dentry < bpf_core_type_size(struct dentry))
		return 0;
	return kmalloc_size(HEADER + length + 1);
}

static __always_inline long step_child(void)
{
	u64 head = head_of_children(progress.subject);
	u64 next = kernel_word(progress.position ?: head);
	struct dentry *child = (void *)(next - sibling_offset());

	if (!next || next == head)
		return stop_as(WALK_DONE);
	if (next == progress.position || (u64)BPF_CORE_READ(child, d_parent) != progress.subject)
		return stop_as(WALK_LOST);
	progress.position = next;
	progress.identity = BPF_CORE_READ(child, d_name.hash_len);
	if (!BPF_CORE_READ(child, d_inode)) {
		progress.count++;
		progress.amount += bytes_of_long_name(child, progress.identity >> 32);
	}
	return 0;
}

/* The subject is a directory's dentry. `amount` is the bytes of the long names. */
SEC("?raw_tp")
int count_negative(struct progress *from)
{
	struct dentry *child = (void *)(from->position - sibling_offset());
	bool is_resuming = begin_run(from) && progress.position;

	if (is_dead((void *)progress.subject))
		stop_as(WALK_DONE);
	else if (is_resuming && (is_dead(child) || BPF_CORE_READ(child, d_name.hash_len) != progress.identity))
		stop_as(WALK_LOST);
	else
		REPEAT(from, step_child);
	return end_run();
}
