/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The stack of an event, where BPF cannot walk it. It sends a copy, and user space does the whole walk.
 *
 * A program that touches new pages in a loop would send the same copy hundreds of thousands of times. So a stack is also
 * known by the hash of all its bytes, and gets a lasting id once two events in a row have had the same.
 */
#pragma once

#include "kernel_stacks.h"
#include "threads.h"

#define PIECE_BYTES 2048
#define MOST_PIECES 64
/* As much as any processor lets a function use below the stack pointer. */
#define BELOW_SP 128

struct copying {
	u64 words[PIECE_BYTES / 8];
	u64 last_hash;
	struct registers_record registers;
	struct lookup lookup;
};

MAP(copying, PERCPU_ARRAY, u32, struct copying, 1, 0);

static __always_inline struct copying *copying_scratch(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(&copying, &zero);
}

/* These return the address to go on from, or 0 at the end. CANNOT_LIST says that the ring is full. */
#define CANNOT_LIST 1

__noinline u64 list_one_mapping(u64 address)
{
	struct copying *scratch = copying_scratch();
	struct listing listing = { .address = address };

	if (!scratch)
		return CANNOT_LIST;
	listing.lookup = &scratch->lookup;
	return list_mapping(0, &listing) ? listing.failed : listing.address;
}

__noinline u64 list_some_mappings(u64 address)
{
#pragma nounroll
	for (int turn = 0; turn < 2 * MOST_TURNS; turn++) {
		address = list_one_mapping(address);
		if (address <= CANNOT_LIST)
			break;
	}
	return address;
}

__noinline int list_all_mappings(void)
{
	u64 address = 0;

#pragma nounroll
	for (int turn = 0; turn < MOST_TURNS; turn++) {
		address = list_some_mappings(address);
		if (address <= CANNOT_LIST)
			break;
	}
	return address != CANNOT_LIST;
}

/* How many pieces there are from `start` to the end of the stack that the pointer is in. */
__noinline u64 pieces_of_stack(u64 start, u64 sp)
{
	u64 first_frame = FIELD(bpf_get_current_task_btf(), mm, start_stack), end;
	struct mapping mapping = {};

	if (!find_mapping(sp, &mapping))
		return 0;
	end = first_frame >= sp && first_frame < mapping.end ? first_frame + 8 : mapping.end;
	return (end - start + PIECE_BYTES - 1) / PIECE_BYTES;
}

/* A piece that cannot be read counts as zeros. */
__noinline u64 hash_piece(u64 address, u64 hash)
{
	struct copying *scratch = copying_scratch();

	if (!scratch)
		return 0;
	bpf_probe_read_user(scratch->words, PIECE_BYTES, (void *)address);
	for (int i = 0; i < PIECE_BYTES / 8; i++) {
		hash = (hash ^ scratch->words[i]) * 0x9e3779b97f4a7c15;
		hash ^= hash >> 32;
	}
	return hash;
}

__noinline u64 hash_pieces(u64 start, u64 pieces)
{
	u64 hash = settings.seed[0];

#pragma nounroll
	for (u64 i = 0; i < MOST_PIECES && i < pieces; i++)
		hash = hash_piece(start + i * PIECE_BYTES, hash);
	return hash;
}

/* False if the ring is full. */
__noinline int send_piece(u64 address)
{
	struct {
		struct bytes_record header;
		u8 bytes[PIECE_BYTES];
	} *record = bpf_ringbuf_reserve(&ring, sizeof(*record), 0);

	if (!record)
		return false;
	record->header = (struct bytes_record){ RECORD_BYTES, bpf_get_current_pid_tgid(), address };
	/* A large frame may have pages that were never touched. */
	if (bpf_probe_read_user(record->bytes, PIECE_BYTES, (void *)address))
		bpf_ringbuf_discard(record, BPF_RB_NO_WAKEUP);
	else
		bpf_ringbuf_submit(record, BPF_RB_NO_WAKEUP);
	return true;
}

__noinline int send_pieces(u64 start, u64 pieces)
{
	if (ring_used() > settings.ring_size / 4 * 3)
		return false;
#pragma nounroll
	for (u64 i = 0; i < MOST_PIECES && i < pieces; i++) {
		if (!send_piece(start + i * PIECE_BYTES))
			return false;
	}
	return true;
}

/* Sends what user space needs for the walk, but for the record that completes it. */
static __always_inline bool send_copy(struct process *process, struct copying *scratch, u64 start, u64 pieces)
{
	struct counters *mine = of_this_cpu();
	u32 epoch = process->epoch;

	if (process->listed_epoch != epoch) {
		scratch->lookup.pid = process->pid;
		scratch->lookup.space = process->space;
		if (!list_all_mappings())
			return false;
		process->listed_epoch = epoch;
	}
	scratch->registers.kind = RECORD_REGISTERS;
	scratch->registers.tid = bpf_get_current_pid_tgid();
	/* The pieces have used up this CPU's credit, so try_send has to look at the ring's level. */
	if (mine)
		mine->ring_credit = 0;
	return send_pieces(start, pieces) && try_send(&scratch->registers, sizeof(scratch->registers));
}

/* Fills in where the walk begins. */
static __always_inline void begin_record(struct stack_record *record, const struct process *process, u64 *registers)
{
	struct pt_regs *regs = user_registers();

	__builtin_memset(record, 0, sizeof(*record));
	copy_registers(registers, regs);
	record->kind = RECORD_STACK;
	record->tid = bpf_get_current_pid_tgid();
	record->space = process->space;
	record->flags = STACK_EXACT;
	record->cursor = first_cursor(place_of_entry(regs), stack_pointer(regs), registers);
	record->end = is_64_bit(regs) ? END_DEFERRED : END_NOT_64_BIT;
	/* During exec the saved registers are the old program's; the new one has no stack yet. */
	if (BPF_CORE_READ_BITFIELD_PROBED(bpf_get_current_task_btf(), in_execve))
		record->end = END_COMPLETE;
}

/* `weight` is that of the event, before any sampling. */
static __always_inline void add_whole_stack(void *ctx, u32 slot, struct process *process,
					    struct thread *thread, struct weight *weight)
{
	struct kernel_stack *kernel = kernel_scratch(slot);
	struct copying *scratch = copying_scratch();
	struct stack_record *record;
	u64 start, pieces = 0;
	bool is_repeat;

	if (!kernel || !scratch || !is_sample(weight))
		return;
	record = &kernel->record;
	unwind_kernel(ctx, kernel);
	begin_record(record, process, scratch->registers.registers);
	start = (record->cursor.sp - BELOW_SP) & ~(PIECE_BYTES - 1ull);
	if (record->end == END_DEFERRED)
		pieces = pieces_of_stack(start, record->cursor.sp);
	start_hash(&record->key, (u64)process->epoch << 32 | process->space);
	add_to_hash(&record->key, record->cursor.ip, record->cursor.sp);
	add_to_hash(&record->key, record->cursor.bp, link_register(scratch->registers.registers));
	add_to_hash(&record->key, hash_pieces(start, pieces), record->end);
	hash_kernel_frames(kernel, 0, &record->key);
	if (known_stack(&record->key, weight))
		return;
	is_repeat = scratch->last_hash == record->key.hash[0];
	scratch->last_hash = record->key.hash[0];
	if (gate.stacks_full || (record->end == END_DEFERRED && !send_copy(process, scratch, start, pieces)))
		overflow(weight);
	else
		send_numbered(record, sizeof(*record) + (kernel->depth & KERNEL_DEPTH) * 8, weight, is_repeat);
}
