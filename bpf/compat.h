/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Differences between kernels, each decided by BTF and not by version. */
#pragma once

#include "base.h"

/* The time was renamed in 6.7 and split into two fields in 6.11. */
static __always_inline void read_mtime(struct inode *inode, struct file_key *key)
{
	if (bpf_core_field_exists(inode->i_mtime_sec)) {
		key->mtime = BPF_CORE_READ(inode, i_mtime_sec);
		key->mtime_nsec = BPF_CORE_READ(inode, i_mtime_nsec);
	} else if (bpf_core_field_exists(struct inode___6_7, __i_mtime)) {
		key->mtime = BPF_CORE_READ((struct inode___6_7 *)inode, __i_mtime.tv_sec);
		key->mtime_nsec = BPF_CORE_READ((struct inode___6_7 *)inode, __i_mtime.tv_nsec);
	} else {
		key->mtime = BPF_CORE_READ((struct inode___6_1 *)inode, i_mtime.tv_sec);
		key->mtime_nsec = BPF_CORE_READ((struct inode___6_1 *)inode, i_mtime.tv_nsec);
	}
}

/* The field was renamed in 5.17. */
static __always_inline bool is_in_exec(struct signal_struct *signal)
{
	if (IS_BASIC && !bpf_core_field_exists(signal->group_exec_task))
		return ((struct signal_struct___5_10 *)signal)->group_exit_task;
	return signal->group_exec_task;
}

/* Before 5.16 the tracepoints that now have a folio had its first page. */
static __always_inline struct address_space *mapping_of(struct folio *folio)
{
	if (IS_BASIC && !bpf_core_type_exists(struct folio))
		return BPF_CORE_READ((struct page___5_10 *)folio, mapping);
	return BPF_CORE_READ(folio, mapping);
}

/* The union that holds d_alias lost its name in 7.x. */
static __always_inline struct dentry *first_name(struct inode *inode)
{
	void *alias = BPF_CORE_READ(inode, i_dentry.first);

	if (!alias)
		return NULL;
	if (bpf_core_field_exists(struct dentry___d_u, d_u))
		return alias - bpf_core_field_offset(struct dentry___d_u, d_u);
	return alias - bpf_core_field_offset(struct dentry, d_alias);
}

/* The order moved into the second page's flags in 6.6. The flags' own type changed in 6.18. */
static __always_inline u32 folio_pages(struct folio *folio)
{
	u64 flags = 0;

	bpf_probe_read_kernel(&flags, sizeof(flags), folio);
	if (!(flags >> bpf_core_enum_value(enum pageflags, PG_head) & 1))
		return 1;
	if (IS_BASIC && bpf_core_field_exists(struct page___5_10, compound_order))
		return 1 << BPF_CORE_READ((struct page___5_10 *)((void *)folio + bpf_core_type_size(struct page)), compound_order);
	if (bpf_core_field_exists(struct folio___6_1, _folio_order))
		return 1 << BPF_CORE_READ((struct folio___6_1 *)folio, _folio_order);
	return 1 << (BPF_CORE_READ(folio, _flags_1) & 0xff);
}

/* The mmap_lock tracepoints had a cgroup's path as their second argument until 6.13. */
static __always_inline bool lock_is_for_writing(u64 *ctx)
{
	u64 write;

	/* In C the two loads could merge into one at a varying offset, which the verifier refuses. */
	if (settings.lock_has_path)
		asm volatile("%0 = *(u64 *)(%1 + 16)" : "=r"(write) : "r"(ctx));
	else
		asm volatile("%0 = *(u64 *)(%1 + 8)" : "=r"(write) : "r"(ctx));
	return write;
}

MAP(no_programs, PROG_ARRAY, u32, u32, 1, 0);
u32 never;

/*
 * From 6.13 a program's stack may be per-CPU, and another thread overwrites it when a
 * uprobe program is preempted. A program that contains a tail call keeps the thread's
 * own stack, so every uprobe program begins with one that is never taken.
 */
static __always_inline void keep_thread_stack(void *ctx)
{
	if (never)
		bpf_tail_call(ctx, &no_programs, 0);
}
