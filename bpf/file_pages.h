/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The counts of mmfilepage --by-file. */
#pragma once

#include "file_names.h"

struct file_pages { u64 added, deleted; };
struct file_and_command { u32 file; u8 comm[16]; };

/* An event is counted in one of these: in the second only if the first is full, so that a file's total stays whole. */
MAP(command_pages, HASH, struct file_and_command, struct file_pages, 65536, BPF_F_NO_PREALLOC);
MAP(file_pages, HASH, u32, struct file_pages, 65536, BPF_F_NO_PREALLOC);

/* NULL if the key is new and the map is full. */
static __always_inline struct file_pages *pages_at(void *map, const void *key)
{
	struct file_pages blank = {}, *total = bpf_map_lookup_elem(map, key);

	if (total)
		return total;
	bpf_map_update_elem(map, key, &blank, BPF_NOEXIST);
	return bpf_map_lookup_elem(map, key);
}

static __always_inline void add_to_file(struct inode *inode, const void *comm, enum column column, u64 pages)
{
	struct sighting seen = { .inode = (u64)inode, .dentry = (u64)first_name(inode) };
	struct file_and_command key;
	struct file_pages *total;

	key_by_inode(&seen);
	key.file = follow_file(&seen);
	if (!key.file)
		return;
	__builtin_memcpy(key.comm, comm, sizeof(key.comm));
	total = pages_at(&command_pages, &key);
	if (!total) {
		total = pages_at(&file_pages, &key.file);
		count(LOST_COMMAND, total != NULL);
	}
	if (!total)
		count(LOST_FILE, 1);
	else
		__sync_fetch_and_add(column == COLUMN_CACHE_ADD ? &total->added : &total->deleted,
				     settings.events_as_one ? 1 : pages);
}

/*
 * No tracepoint says that a page has joined a file of tmpfs. So each page that a traced process takes for data is
 * noted, and is looked at again when it next shows up: as it joins the kernel's LRU lists, which it does in a batch and
 * perhaps in another process; as it leaves its file; or at the next report, whichever comes first.
 */
struct command { u8 comm[16]; };
MAP(fresh_pages, LRU_HASH, u64, struct command, 1, 0);

static __always_inline void note_fresh_page(struct page *page, u32 gfp_flags, struct process *process)
{
	const u32 GFP_MOVABLE = 8;
	u64 address = (u64)page;

	if (gfp_flags & GFP_MOVABLE)
		bpf_map_update_elem(&fresh_pages, &address, process->comm, BPF_ANY);
}

/* False if it was not noted, or another CPU has just taken it. */
static __always_inline bool take_fresh_page(u64 address, struct command *taker)
{
	struct command *noted = bpf_map_lookup_elem(&fresh_pages, &address);

	if (!noted)
		return false;
	*taker = *noted;
	return !bpf_map_delete_elem(&fresh_pages, &address);
}

/* The low bits of the pointer are set if it is not a file's. */
static __always_inline struct inode *tmpfs_file_of(struct folio *folio)
{
	struct address_space *mapping = mapping_of(folio);
	struct inode *inode = (u64)mapping & 3 ? NULL : BPF_CORE_READ(mapping, host);

	return inode && BPF_CORE_READ(inode, i_sb, s_magic) == TMPFS_MAGIC ? inode : NULL;
}

static __always_inline void settle_fresh_page(struct folio *folio)
{
	struct command taker;
	struct inode *inode;

	if (!take_fresh_page((u64)folio, &taker))
		return;
	inode = tmpfs_file_of(folio);
	if (inode)
		add_to_file(inode, taker.comm, COLUMN_CACHE_ADD, folio_pages(folio));
}

SEC("?tp_btf/mm_lru_insertion")
int BPF_PROG(on_lru_insertion, struct folio *folio)
{
	settle_fresh_page(folio);
	return 0;
}

/* One that is in no file yet may still be on its way there. */
static long settle_if_in_tmpfs(void *map, u64 *address, struct command *taker, void *unused)
{
	struct folio *folio = (void *)*address;

	if (tmpfs_file_of(folio))
		settle_fresh_page(folio);
	return 0;
}

/* The tool runs this before it reads the counts. In the basic tier it does so with each page in turn. */
SEC("?raw_tp")
int settle_fresh_pages(u64 *ctx)
{
	if (IS_BASIC)
		return settle_if_in_tmpfs(NULL, ctx, NULL, NULL);
	bpf_for_each_map_elem(&fresh_pages, settle_if_in_tmpfs, NULL, 0);
	return 0;
}
