/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* From a code address to its file and unwind rule, through the tables that user space loads. */
#pragma once

#include "arch.h"
#include "files.h"
#include "target.h"

MAP(tables, HASH, struct chunk_key, struct chunk, 65536, BPF_F_NO_PREALLOC);

/* What is known of one address. As words, for the cache's check. */
struct code {
	union {
		struct { u32 file, offset; };
		u64 place;
	};
	union {
		struct rule rule;
		u64 rule_bits;
	};
};

static __always_inline struct row *row_at(u32 file, u32 index)
{
	struct chunk_key key = { file, index / CHUNK_ROWS };
	struct chunk *chunk = bpf_map_lookup_elem(&tables, &key);
	u64 within = index % CHUNK_ROWS;

	barrier_var(within);
	return chunk && within < CHUNK_ROWS ? &chunk->rows[within] : NULL;
}

struct search {
	u32 file, offset, low, high;
};

__noinline int halve(struct search *s)
{
	struct row *row;
	u32 middle;

	if (!s || s->high - s->low <= 1)
		return false;
	middle = s->low + (s->high - s->low) / 2;
	row = row_at(s->file, middle);
	if (row && row->start <= s->offset)
		s->low = middle;
	else
		s->high = middle;
	return true;
}

/* Scratch space, kept with the thread because a chain of calls has only 512 bytes of stack. */
struct lookup {
	u32 pid, space;
	struct mapping mapping;
	struct sighting seen;
	struct file_entry entry;
	struct search search;
	struct code code;
	u64 is_moved;		/* see find_entry; mapping.offset is then from the first byte of code */
};

/* Whether the range has any of the code of the program itself, as against its libraries. */
static __always_inline bool overlaps_program(struct mm_struct *mm, u64 start, u64 end)
{
	return start < FIELD(mm, end_code) && FIELD(mm, start_code) < end;
}

/* Whether a mapping in the place of the program's code is of something else than the program's file. */
static __always_inline bool is_copy(const struct mapping *mapping)
{
	struct file *file = (void *)mapping->file;
	struct inode *inode = BPF_CORE_READ(file, f_inode);
	u64 magic = BPF_CORE_READ(inode, i_sb, s_magic);

	/* Under overlayfs a mapping has another inode than the program has, so only these count. */
	if (magic == HUGETLBFS_MAGIC || magic == TMPFS_MAGIC) {
		struct mm_struct *mm = FIELD(bpf_get_current_task_btf(), mm);

		return !BPF_CORE_READ(inode, i_nlink) && inode != BPF_CORE_READ(mm, exe_file, f_inode);
	}
	return !file;
}

/* From lookup->mapping to lookup->entry. Anonymous code has no rules, and so needs no table. */
TAKES_POINTERS int find_entry(struct lookup *lookup)
{
	struct mm_struct *mm = FIELD(bpf_get_current_task_btf(), mm);
	u64 program = (u64)BPF_CORE_READ(mm, exe_file);
	struct mapping *mapping;
	struct file_entry *entry;

	if (!lookup)
		return 0;
	mapping = &lookup->mapping;
	/* A program that has copied its code to huge pages runs it at the same addresses as before. */
	lookup->is_moved = overlaps_program(mm, mapping->start, mapping->end) && is_copy(mapping);
	if (lookup->is_moved) {
		mapping->file = program;
		mapping->offset = mapping->start - FIELD(mm, start_code);
	}
	if (mapping->file) {
		sight_mapping(&lookup->seen, mapping, lookup->pid);
		key_by_content(&lookup->seen);
	} else if (mapping->start == (u64)FIELD(mm, context.vdso)) {
		/* User space enters the vDSO under the key of all zeros. */
		mapping->offset = 0;
		lookup->seen = (struct sighting){};
	} else {
		lookup->entry = (struct file_entry){ FILE_NONE, 0, true };
		return 0;
	}
	entry = file_entry_of(&lookup->seen);
	lookup->entry = entry ? *entry : (struct file_entry){ FILE_UNKNOWN, 0, true };
	return 0;
}

/* Fills lookup->code. Returns END_WALKING, or why the stack cannot go on from here. */
__noinline int look_up_code(struct lookup *lookup, u64 address)
{
	struct code *code;
	struct row *row;

	if (!lookup || !find_mapping(address, &lookup->mapping) || !(lookup->mapping.flags & VM_EXEC))
		return END_NOT_CODE;
	find_entry(lookup);
	code = &lookup->code;
	code->file = lookup->entry.id;
	code->offset = code->file == FILE_NONE ? 0 : address - lookup->mapping.start + lookup->mapping.offset;
	if (lookup->is_moved)
		code->offset += lookup->entry.code_offset;
	code->rule_bits = 0;
	if (code->file == FILE_NONE)
		code->rule = rule_of_anonymous_code(address + 1);
	if (code->file == FILE_UNKNOWN)
		return END_NO_TABLE;
	if (!lookup->entry.ready)
		return END_DEFERRED;
	lookup->search = (struct search){ code->file, code->offset, 0, lookup->entry.rows };
	for (int step = 0; step < 32 && halve(&lookup->search); step++)
		;
	row = lookup->entry.rows ? row_at(code->file, lookup->search.low) : NULL;
	if (row && row->start <= code->offset)
		code->rule = row->rule;
	return END_WALKING;
}

/* Tells user space of lookup->mapping, after find_entry. */
static __always_inline bool send_code(struct lookup *lookup)
{
	struct code_record *record = bpf_ringbuf_reserve(&ring, sizeof(*record), 0);
	struct mapping *mapping = &lookup->mapping;

	if (!record)
		return false;
	*record = (struct code_record){
		RECORD_CODE, lookup->space, lookup->entry.id, mapping->offset, lookup->is_moved, mapping->start, mapping->end,
	};
	bpf_ringbuf_submit(record, BPF_RB_NO_WAKEUP);
	return true;
}

struct listing {
	struct lookup *lookup;
	u64 address;
	bool failed;
};

static long list_mapping(u32 index, struct listing *listing)
{
	struct lookup *lookup = listing->lookup;
	struct mapping *mapping = &lookup->mapping;

	if (mapping_or_sure_gap(listing->address, mapping) && mapping->flags & VM_EXEC) {
		find_entry(lookup);
		if (!send_code(lookup)) {
			listing->failed = true;
			return 1;
		}
	}
	if (mapping->end <= listing->address)
		return 1;
	listing->address = mapping->end;
	return 0;
}

/* Tells user space where the code is, so that it can unwind after the process has gone. */
__noinline int list_code(struct lookup *lookup)
{
	struct listing listing = {};

	if (!lookup)
		return false;
	listing.lookup = lookup;
	bpf_loop(1 << 17, list_mapping, &listing, 0);
	return !listing.failed;
}
