/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Every file system, and its inodes that have pages in memory. A file comes with its own name and the address of its
 * directory's dentry. The tool asks for each directory's name once, which costs much less than a path for each file.
 */
#pragma once

#include "walk.h"

struct found_super {
	u64 address;
	u32 device, magic;
};

enum inode_flag {
	INODE_DELETED = 1,
	INODE_DIRECTORY = 2,
	INODE_MAY_BE_DIRTY = 4,
	INODE_BLOCK_DEVICE = 8,
};
EXPORT(enum, inode_flag);

struct found_inode {
	u64 address, number, size, pages;
	u64 dentry;		/* 0 if the kernel has forgotten its name */
	u64 parent;		/* 0 for the top of a file system, and for a file that never had a directory */
	u64 next_link;		/* the dentry of another of its names */
	u32 mapped_by;		/* one of the processes that have it mapped */
	u16 flags, name_length;
};

struct {
	struct found_inode inode;
	char name[256];
} named;

EXPORT(struct, found_super);

/* This also tells a file system from the head of their list, which has no symbol that we could count on. */
static __always_inline bool is_mounted(struct super_block *sb)
{
	return (u64)BPF_CORE_READ(sb, s_root, d_sb) == (u64)sb;
}

static __always_inline void send_super(struct super_block *sb)
{
	struct found_super found = { (u64)sb, BPF_CORE_READ(sb, s_dev), BPF_CORE_READ(sb, s_magic) };

	if (is_mounted(sb))
		send_found(&found, sizeof(found));
}

static __always_inline long step_super(void)
{
	u64 next = next_in_list(progress.subject);

	if (!next)
		return 1;
	progress.position = next;
	send_super(CONTAINER(next, struct super_block, s_list));
	return 0;
}

/* It goes once round the list, from the file system of the tool's own root. */
SEC("?raw_tp")
int walk_supers(struct progress *from)
{
	struct task_struct *task = (void *)bpf_get_current_task();
	struct super_block *first = BPF_CORE_READ(task, fs, root.dentry, d_sb);

	begin_run(from);
	progress.subject = ADDRESS_OF(first, struct super_block, s_list);
	REPEAT(from, step_super);
	if (progress.outcome == WALK_DONE)
		send_super(first);
	return end_run();
}

static __always_inline u32 alias_offset(void)
{
	if (bpf_core_field_exists(struct dentry___d_u, d_u))
		return bpf_core_field_offset(struct dentry___d_u, d_u);
	return bpf_core_field_offset(struct dentry, d_alias);
}

static __always_inline bool is_dead(struct dentry *dentry)
{
	return BPF_CORE_READ(dentry, d_lockref.count) < 0;
}

/* The rest of `named.inode` has been filled in. */
static __always_inline void send_named(struct dentry *dentry, bool may_have_links)
{
	long length = 0;

	named.inode.dentry = (u64)dentry;
	named.inode.parent = named.inode.next_link = 0;
	if (dentry) {
		struct dentry *parent = BPF_CORE_READ(dentry, d_parent);
		u64 next_alias = may_have_links ? kernel_word((u64)dentry + alias_offset()) : 0;

		named.inode.parent = parent == dentry ? 0 : (u64)parent;
		named.inode.next_link = next_alias ? next_alias - alias_offset() : 0;
		length = bpf_probe_read_kernel_str(named.name, sizeof(named.name), BPF_CORE_READ(dentry, d_name.name)) - 1;
	}
	named.inode.name_length = length < 0 ? 0 : length;
	send_found(&named, sizeof(named.inode) + (*(volatile u16 *)&named.inode.name_length & 255));
}

static __always_inline u32 one_mapper(struct inode *inode)
{
	struct rb_node *node = BPF_CORE_READ(inode, i_data.i_mmap.rb_root.rb_node);
	struct vm_area_struct *vma = CONTAINER(node, struct vm_area_struct, shared.rb);

	if (!node || !bpf_core_field_exists(struct mm_struct, owner))
		return 0;
	return pid_in_own_namespace(BPF_CORE_READ(vma, vm_mm, owner, group_leader));
}

static __always_inline void send_file(struct inode *inode, u64 pages)
{
	const u32 S_IFMT = 0170000, S_IFBLK = 060000, S_DAX = 1 << 13;
	u32 links = BPF_CORE_READ(inode, i_nlink);

	/* It has entries, but they stand for persistent memory. */
	if (BPF_CORE_READ(inode, i_flags) & S_DAX)
		return;
	named.inode = (struct found_inode){ (u64)inode, BPF_CORE_READ(inode, i_ino), BPF_CORE_READ(inode, i_size), pages };
	named.inode.mapped_by = one_mapper(inode);
	if (!links)
		named.inode.flags |= INODE_DELETED;
	/* The bits that say whether any page has a mark are above those of a gfp_t, whose number varies. */
	if (BPF_CORE_READ(inode, i_data.i_pages.xa_flags) >> 16)
		named.inode.flags |= INODE_MAY_BE_DIRTY;
	if ((BPF_CORE_READ(inode, i_mode) & S_IFMT) == S_IFBLK) {
		named.inode.flags |= INODE_BLOCK_DEVICE;
		named.inode.number = BPF_CORE_READ(inode, i_rdev);
	}
	send_named(first_name(inode), links > 1);
}

static __always_inline void send_if_directory(struct inode *inode)
{
	const u32 S_IFMT = 0170000, S_IFDIR = 040000;
	struct found_inode found = { .flags = INODE_DIRECTORY };

	if ((BPF_CORE_READ(inode, i_mode) & S_IFMT) != S_IFDIR)
		return;
	found.dentry = (u64)first_name(inode);
	if (found.dentry)
		send_found(&found, sizeof(found));
}

static __always_inline u64 identity_of(struct inode *inode)
{
	return BPF_CORE_READ(inode, i_ino) ^ (u64)BPF_CORE_READ(inode, i_generation) << 32;
}

static __always_inline long step_inode(void)
{
	u64 next = next_in_list(ADDRESS_OF(progress.subject, struct super_block, s_inodes));
	struct inode *inode = CONTAINER(next, struct inode, i_sb_list);
	u64 pages;

	if (!next)
		return 1;
	if ((u64)BPF_CORE_READ(inode, i_sb) != progress.subject)
		return stop_as(WALK_LOST);
	progress.position = next;
	/* Not through i_mapping, by which a device's node would count the device's pages again. */
	pages = BPF_CORE_READ(inode, i_data.nrpages);
	if (pages)
		send_file(inode, pages);
	if (progress.detail)
		send_if_directory(inode);
	return 0;
}

/* The subject is a file system. With `detail`, its directories are sent too. */
SEC("?raw_tp")
int walk_inodes(struct progress *from)
{
	bool is_resuming = begin_run(from) && progress.position;

	if (!is_mounted(subject()))
		stop_as(WALK_DONE);
	else if (is_resuming && identity_of(CONTAINER(progress.position, struct inode, i_sb_list)) != progress.identity)
		stop_as(WALK_LOST);
	else
		REPEAT(from, step_inode);
	/* Only here, since each part of an inode that is read is a miss in the processor's cache. */
	if (progress.position != from->position)
		progress.identity = identity_of(CONTAINER(progress.position, struct inode, i_sb_list));
	return end_run();
}

/* The subject is an inode. Nothing is sent if it has no pages. */
SEC("?raw_tp")
int describe_inode(struct progress *from)
{
	struct inode *inode = (void *)from->subject;
	u64 pages = BPF_CORE_READ(inode, i_data.nrpages);

	begin_run(from);
	if (pages && (u64)BPF_CORE_READ(inode, i_data.host) == progress.subject)
		send_file(inode, pages);
	stop_as(WALK_DONE);
	return end_run();
}

/* The subject is a dentry, and `detail` its file system. Nothing is sent if it has gone. */
SEC("?raw_tp")
int describe_dentry(struct progress *from)
{
	struct dentry *dentry = (void *)from->subject;

	begin_run(from);
	named.inode = (struct found_inode){ .address = (u64)BPF_CORE_READ(dentry, d_inode) };
	if ((u64)BPF_CORE_READ(dentry, d_sb) == progress.detail && !is_dead(dentry))
		send_named(dentry, true);
	stop_as(WALK_DONE);
	return end_run();
}
