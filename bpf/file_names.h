/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Follows a file of data when it is renamed or deleted, by sending its record again under the same number.
 *
 * Each event checks the file's own name, which costs little. But a log that has been rotated may have no more events,
 * and a folder above it may be the one that moved. So before each report, the tool has every path checked in full.
 */
#pragma once

#include "files.h"

MAP(file_names, HASH, u32, struct file_name, 65536, BPF_F_NO_PREALLOC);	/* by the file's number */

struct path_hash {
	struct dentry *dentry;
	u64 hash;
};

static long hash_component(u32 index, struct path_hash *path)
{
	struct dentry *dentry = path->dentry;

	path->hash = (path->hash ^ hash_of_name((u64)dentry)) * 0x9e3779b97f4a7c15;
	path->dentry = BPF_CORE_READ(dentry, d_parent);
	return path->dentry == dentry;
}

__noinline u64 hash_of_whole_path(u64 dentry)
{
	struct path_hash path = { (void *)dentry };

	bpf_loop(256, hash_component, &path, 0);
	return path.hash;
}

static __always_inline bool is_deleted(const struct sighting *seen)
{
	struct inode *inode = (void *)seen->inode;

	return !BPF_CORE_READ(inode, i_nlink);
}

static __always_inline void note_name(struct file_name *name, const struct sighting *seen)
{
	name->is_deleted = is_deleted(seen);
	if (seen->dentry) {
		name->own_hash = hash_of_name(seen->dentry);
		name->path_hash = hash_of_whole_path(seen->dentry);
	}
}

/* False if the ring has no room to spare. The name then still differs at the next look. */
TAKES_POINTERS int send_name(struct file_name *name, struct sighting *seen, u32 id)
{
	struct file_record *record;

	if (!name || !seen || ring_used() > settings.ring_size / 2)
		return false;
	record = bpf_ringbuf_reserve(&ring, sizeof(*record), 0);
	if (!record)
		return false;
	note_name(name, seen);
	describe_file(record, seen, id);
	bpf_ringbuf_submit(record, BPF_RB_NO_WAKEUP);
	return true;
}

/* The file's number, or 0 if there is no room for it. `seen` has its key. */
static __always_inline u32 follow_file(struct sighting *seen)
{
	struct file_entry *entry = file_entry_of(seen);
	u32 id = entry ? entry->id : 0;
	struct file_name *name = bpf_map_lookup_elem(&file_names, &id);

	/* Most file systems give an inode a new generation when they use its number again. This is for the others. */
	if (name && name->is_deleted && !seen->key.generation && !is_deleted(seen)) {
		struct file_key key = seen->key;

		bpf_map_delete_elem(&file_names, &id);
		bpf_map_delete_elem(&files, &key);
		entry = file_entry_of(seen);
		id = entry ? entry->id : 0;
		name = NULL;
	}
	if (!id)
		return 0;
	if (!name) {
		struct file_name first = { seen->key, seen->inode };

		note_name(&first, seen);
		bpf_map_update_elem(&file_names, &id, &first, BPF_NOEXIST);
		return id;
	}
	name->inode = seen->inode;
	if (name->is_deleted != is_deleted(seen) || (seen->dentry && name->own_hash != hash_of_name(seen->dentry)))
		send_name(name, seen, id);
	return id;
}

/* The tool runs this with a file's number. It returns true if it is to be run again once the ring is emptier. */
SEC("raw_tp")
int check_path(u64 *ctx)
{
	u32 id = ctx[0];
	struct file_name *name = settings.by_file ? bpf_map_lookup_elem(&file_names, &id) : NULL;
	struct sighting seen = {};
	struct dentry *dentry;

	if (!name)
		return false;
	/* Nothing of ours keeps the inode in memory, but one that is gone has no pages left, and its last name will do. */
	seen.inode = name->inode;
	key_by_inode(&seen);
	if (seen.key.inode != name->key.inode || seen.key.generation != name->key.generation ||
	    seen.key.device != name->key.device)
		return false;
	/* A freed inode can keep its numbers for long, but its list of names is overwritten at once. */
	dentry = first_name((void *)seen.inode);
	if ((u64)BPF_CORE_READ(dentry, d_inode) == seen.inode)
		seen.dentry = (u64)dentry;
	if (name->is_deleted == is_deleted(&seen) && (!seen.dentry || name->path_hash == hash_of_whole_path(seen.dentry)))
		return false;
	return !send_name(name, &seen, id);
}
