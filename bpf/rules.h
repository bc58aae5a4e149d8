/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* From a code address to its file and unwind rule, through the tables that user space loads. */
#pragma once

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
};

/* From lookup->mapping to lookup->entry. Anonymous code has no rules, and so needs no table. */
__noinline int find_entry(struct lookup *lookup)
{
	struct file_entry *entry;

	if (!lookup)
		return 0;
	if (lookup->mapping.file) {
		sight_mapping(&lookup->seen, &lookup->mapping, lookup->pid);
		key_by_content(&lookup->seen);
	} else if (lookup->mapping.start == (u64)bpf_get_current_task_btf()->mm->context.vdso) {
		/* User space enters the vDSO under the key of all zeros. */
		lookup->mapping.offset = 0;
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
	code->rule_bits = 0;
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

struct listing {
	struct lookup *lookup;
	u64 address;
	bool failed;
};

static long list_mapping(u32 index, struct listing *listing)
{
	struct lookup *lookup = listing->lookup;
	struct mapping *mapping = &lookup->mapping;

	if (mapping_or_gap(listing->address, mapping) && mapping->flags & VM_EXEC) {
		struct code_record *record;

		find_entry(lookup);
		record = bpf_ringbuf_reserve(&ring, sizeof(*record), 0);
		if (!record) {
			listing->failed = true;
			return 1;
		}
		*record = (struct code_record){
			RECORD_CODE, lookup->space, lookup->entry.id, mapping->offset, mapping->start, mapping->end,
		};
		bpf_ringbuf_submit(record, BPF_RB_NO_WAKEUP);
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

/*
 * Under our ptrace, any signal stops the thread. This sends one that the target ignores,
 * so nothing comes of it if the tool dies first.
 */
static __always_inline bool hold_current(void)
{
	enum { SIGURG = 23, SIGWINCH = 28 };
	struct task_struct *task = bpf_get_current_task_btf();
	struct sighand_struct *handlers = task->sighand;
	u64 blocked = task->blocked.sig[0];

	if (!task->ptrace || task->parent->tgid != own_tgid)
		return false;
	if (!(blocked >> (SIGURG - 1) & 1) &&
	    (u64)BPF_CORE_READ(handlers, action[SIGURG - 1].sa.sa_handler) <= 1)
		return !bpf_send_signal_thread(SIGURG);
	if (!(blocked >> (SIGWINCH - 1) & 1) &&
	    (u64)BPF_CORE_READ(handlers, action[SIGWINCH - 1].sa.sa_handler) <= 1)
		return !bpf_send_signal_thread(SIGWINCH);
	return false;
}

/* Starts a new epoch, which empties the rule cache, when code is mapped or unmapped. */
SEC("?tp_btf/mmap_lock_released")
int BPF_PROG(on_code_change, struct mm_struct *mm)
{
	struct process *process;
	struct syscall call;
	bool mapped;

	current_syscall(&call);
	if (call.number < 0 || mm != bpf_get_current_task_btf()->mm)
		return 0;
	process = find_process(bpf_get_current_pid_tgid() >> 32);
	if (!process || process->state != PROCESS_TRACED)
		return 0;
	mapped = lock_is_for_writing(ctx) && call.number == SYS_mmap && call.arg[2] & PROT_EXEC;
	/* A JIT that flips its pages with mprotect leaves each address in the same file. */
	if (mapped || (mm->exec_vm < process->code_pages && call.number != SYS_mprotect))
		process->epoch = new_id();
	process->code_pages = mm->exec_vm;
	if (mapped && !(call.arg[3] & MAP_ANONYMOUS))
		ANNOUNCE(process, CHANGE_CODE_MAPPED, .stopping = hold_current());
	return 0;
}
