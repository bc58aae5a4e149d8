/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Gives each file a number, and sends its path once, while the path still exists. */
#pragma once

#include "compat.h"
#include "vma.h"

MAP(files, HASH, struct file_key, struct file_entry, 65536, BPF_F_NO_PREALLOC);

struct path_walk {
	struct file_record *record;
	struct dentry *dentry, *root_dentry;
	struct vfsmount *mount, *root_mount;
};

static long add_component(u32 index, struct path_walk *walk)
{
	struct file_record *record = walk->record;
	struct dentry *dentry = walk->dentry, *parent = BPF_CORE_READ(dentry, d_parent);
	struct vfsmount *vfsmount = walk->mount;
	u32 length = record->length;
	long added;

	if (dentry == walk->root_dentry && vfsmount == walk->root_mount)
		record->length_in_root = length;
	if (vfsmount && dentry == BPF_CORE_READ(vfsmount, mnt_root)) {
		u32 inner = bpf_core_field_offset(struct mount, mnt);
		struct mount *mount = (void *)vfsmount - inner;
		struct mount *outer = BPF_CORE_READ(mount, mnt_parent);

		record->whole = outer == mount;
		walk->dentry = BPF_CORE_READ(mount, mnt_mountpoint);
		walk->mount = (void *)outer + inner;
		return outer == mount;
	}
	/* A file that never had a directory, such as a memfd, still has a name. */
	record->whole = parent == dentry;
	if ((record->whole && length) || length >= PATH_BYTES)
		return 1;
	added = bpf_probe_read_kernel_str(record->names + (length & (PATH_BYTES - 1)), 256,
					  BPF_CORE_READ(dentry, d_name.name));
	if (added <= 0)
		return 1;
	record->length = length + added;
	walk->dentry = parent;
	return parent == dentry;
}

/* Where a file was met. With no mount, its path stops at the root of its file system. */
struct sighting {
	u64 inode, dentry, mount;
	u64 start, end;
	u32 pid;
	struct file_key key;
};

static __always_inline void describe_file(struct file_record *record, const struct sighting *seen, u32 id)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct inode *inode = (void *)seen->inode;
	struct path_walk walk;

	record->kind = RECORD_FILE;
	record->id = id;
	record->pid = seen->pid;
	record->device = BPF_CORE_READ(inode, i_sb, s_dev);
	record->inode = BPF_CORE_READ(inode, i_ino);
	record->is_deleted = !BPF_CORE_READ(inode, i_nlink);
	record->start = seen->start;
	record->end = seen->end;
	record->key = seen->key;
	record->length = record->length_in_root = record->whole = 0;
	walk = (struct path_walk){
		record, (void *)seen->dentry, BPF_CORE_READ(task, fs, root.dentry),
		(void *)seen->mount, BPF_CORE_READ(task, fs, root.mnt),
	};
	if (walk.dentry)
		bpf_loop(256, add_component, &walk, 0);
}

u32 last_file;

TAKES_POINTERS int introduce_file(struct sighting *seen)
{
	struct file_entry entry = { FILE_FIRST + TAKE_NUMBER(last_file) };
	struct file_record *record;
	struct file_key key;

	if (!seen)
		return 0;
	key = seen->key;	/* 6.1 takes a key from the stack, but not from an argument */
	/* Reserved before the entry exists, so no record that uses the number can overtake it. */
	record = bpf_ringbuf_reserve(&ring, sizeof(*record), 0);
	if (!record)
		return 0;
	if (bpf_map_update_elem(&files, &key, &entry, BPF_NOEXIST)) {
		bpf_ringbuf_discard(record, BPF_RB_NO_WAKEUP);
		return 0;
	}
	describe_file(record, seen, entry.id);
	bpf_ringbuf_submit(record, BPF_RB_FORCE_WAKEUP);
	return 0;
}

static __always_inline struct file_entry *file_entry_of(struct sighting *seen)
{
	struct file_key key = seen->key;
	struct file_entry *entry = bpf_map_lookup_elem(&files, &key);

	if (entry)
		return entry;
	introduce_file(seen);
	entry = bpf_map_lookup_elem(&files, &key);
	if (!entry)
		count(LOST_FILE, 1);
	return entry;
}

static __always_inline void sight_mapping(struct sighting *seen, const struct mapping *mapping, u32 pid)
{
	struct file *file = (void *)mapping->file;

	seen->inode = (u64)BPF_CORE_READ(file, f_inode);
	seen->dentry = (u64)BPF_CORE_READ(file, f_path.dentry);
	seen->mount = (u64)BPF_CORE_READ(file, f_path.mnt);
	seen->start = mapping->start;
	seen->end = mapping->end;
	seen->pid = pid;
}

/*
 * Code is known by its content: a file that is rewritten is another file. User space makes the
 * same key from stat(2), so it has only what the two agree on. Under overlayfs and btrfs, stat
 * gives another device, and may alter the top half of the inode's number.
 */
static __always_inline void key_by_content(struct sighting *seen)
{
	struct inode *inode = (void *)seen->inode;

	seen->key.size = BPF_CORE_READ(inode, i_size);
	seen->key.inode = (u32)BPF_CORE_READ(inode, i_ino);
	read_mtime(inode, &seen->key);
}

/* The kernel's hash of a name also covers its folder's identity. */
static __always_inline u64 hash_of_name(u64 dentry)
{
	return BPF_CORE_READ((struct dentry *)dentry, d_name.hash_len);
}

/* Data is known by its inode, however often it is written. */
static __always_inline void key_by_inode(struct sighting *seen)
{
	struct inode *inode = (void *)seen->inode;

	seen->key.inode = BPF_CORE_READ(inode, i_ino);
	seen->key.generation = BPF_CORE_READ(inode, i_generation);
	seen->key.device = BPF_CORE_READ(inode, i_sb, s_dev);
}
