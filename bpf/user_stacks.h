/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Turns the current thread's stack into an id, sending what user space does not yet have. */
#pragma once

#include "threads.h"

__noinline int learn_stack(struct walk *walk)
{
	if (!walk || walk->from.end != END_WALKING || walk->end != END_COMPLETE)
		return 0;
	walk->memo.outcome.key = walk->key;
	walk->memo.outcome.first_return = walk->first_return;
	learn(&walk->memo, false);
	return 0;
}

/* False if the stack is not one that was learnt. */
__noinline int recall_stack(struct walk *walk)
{
	struct memo *memo;

	if (!walk)
		return false;
	memo = &walk->memo;
	memo->window.bytes = walk->generated.steps = 0;
	memo->base = walk->from.sp;
	memo->bp = walk->registers[REG_BP];
	memo->start = walk->from.ip * settings.odd[1] + walk->from.sp * settings.odd[2] + walk->from.epoch * settings.odd[3] +
		      link_register(walk->registers) * settings.odd[5] + walk->from.round * settings.odd[6];
	/* Until a runtime is entered, its frames pass for any others, and such walks are learnt. */
	memo->start += gate.generating_runtimes * settings.odd[7];
	if (walk->from.end != END_WALKING || !recall(memo, false))
		return false;
	walk->key = memo->outcome.key;
	walk->first_return = memo->outcome.first_return;
	walk->flags = walk->from.flags;
	/* What an allocator's frame means depends on the thread's last call, so that is worked out anew. */
	if (memo->outcome.marks) {
		walk->purpose = TO_HASH;
		walk->depth = memo->outcome.marked_depth;
		walk->at.ip = memo->outcome.marked_return;
		walk->at.sp = walk->from.sp + memo->outcome.marked_offset;
		note_marks(walk, memo->outcome.marks);
	}
	return true;
}

/* Sets walk->key, walk->flags and walk->first_return. */
static __always_inline void hash_stack(struct walk *walk)
{
	if (recall_stack(walk))
		return;
	count(COUNT_WALKS, 1);
	if (!begin_draft(&walk->memo)) {
		walk_stack(walk, TO_HASH);
		return;
	}
	walk_stack(walk, TO_LEARN);
	learn_stack(walk);
}

/* Adds any Python frames to walk->key. That comes after the native ones are learnt, which do not depend on them. */
__noinline int add_python_frames(struct walk *walk, u32 is_recording)
{
	if (!walk || !gate.has_python || walk->from.end != END_WALKING)
		return 0;
	walk->python.key = walk->key;
	walk->python.sp = walk->from.sp;
	walk_python(&walk->python, walk->lookup.space, is_recording);
	walk->key = walk->python.key;
	return 0;
}

static __always_inline void start_at(struct walk *walk, const struct process *process, u64 ip, u64 sp, u32 flags)
{
	walk->from = (struct origin){ ip, sp, process->epoch, flags, END_WALKING };
	if (process->journal)
		walk->from.flags |= STACK_UNDER_STUB;
	walk->lookup.pid = process->pid;
	walk->lookup.space = process->space;
}

/* Walks from the point at which the thread entered the kernel. */
static __always_inline void walk_from_kernel(struct walk *walk, const struct process *process)
{
	struct pt_regs *regs = user_registers();

	start_at(walk, process, place_of_entry(regs), stack_pointer(regs), 0);
	copy_registers(walk->registers, regs);
	if (!is_64_bit(regs))
		walk->from.end = END_NOT_64_BIT;
	/* During exec the saved registers are the old program's; the new one has no stack yet. */
	if (BPF_CORE_READ_BITFIELD_PROBED(bpf_get_current_task_btf(), in_execve))
		walk->from.end = END_COMPLETE;
	hash_stack(walk);
}

#define COPY_BYTES 2048
#define COPY_LIMIT (512 * 1024)

struct copy {
	u64 address, end;
};

static long copy_piece(u32 index, struct copy *copy)
{
	struct {
		struct bytes_record header;
		u8 bytes[COPY_BYTES];
	} *record;

	if (copy->address >= copy->end || ring_used() > settings.ring_size / 2)
		return 1;
	record = bpf_ringbuf_reserve(&ring, sizeof(*record), 0);
	if (!record)
		return 1;
	record->header = (struct bytes_record){ RECORD_BYTES, bpf_get_current_pid_tgid(), copy->address };
	/* A large frame may have pages that were never touched. */
	if (bpf_probe_read_user(record->bytes, COPY_BYTES, (void *)copy->address))
		bpf_ringbuf_discard(record, BPF_RB_NO_WAKEUP);
	else
		bpf_ringbuf_submit(record, BPF_RB_NO_WAKEUP);
	copy->address += COPY_BYTES;
	return 0;
}

/* Sends the rest of the stack as bytes, then the return addresses that probes have replaced. */
__noinline int copy_stack(u64 sp)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct return_instance *pending = BPF_CORE_READ(task, utask, return_instances);
	u64 first_frame = BPF_CORE_READ(task, mm, start_stack);
	struct copy copy = { (sp - RED_ZONE_BYTES) & ~(COPY_BYTES - 1ull) };
	struct mapping mapping = {};

	if (!find_mapping(sp, &mapping))
		return 0;
	copy.end = first_frame >= sp && first_frame < mapping.end ? first_frame + 8 : mapping.end;
	bpf_loop(COPY_LIMIT / COPY_BYTES, copy_piece, &copy, 0);

	for (int i = 0; i < 16 && pending; i++) {
		struct displaced_record record = {
			RECORD_DISPLACED, bpf_get_current_pid_tgid(), BPF_CORE_READ(pending, stack),
			BPF_CORE_READ(task, mm, uprobes_state.xol_area, vaddr), BPF_CORE_READ(pending, orig_ret_vaddr),
		};

		bpf_ringbuf_output(&ring, &record, sizeof(record), BPF_RB_NO_WAKEUP);
		pending = BPF_CORE_READ(pending, next);
	}
	return 0;
}

__noinline int send_registers(struct walk *walk)
{
	struct registers_record *record;

	if (!walk || !(record = bpf_ringbuf_reserve(&ring, sizeof(*record), 0)))
		return 0;
	record->kind = RECORD_REGISTERS;
	record->tid = bpf_get_current_pid_tgid();
	__builtin_memcpy(record->registers, walk->registers, sizeof(record->registers));
	bpf_ringbuf_submit(record, BPF_RB_NO_WAKEUP);
	return 0;
}

/* Walks again, this time sending the frames, and fills in the record that completes them. */
static __always_inline bool record_stack(struct process *process, struct walk *walk, struct stack_record *record)
{
	u32 tid = bpf_get_current_pid_tgid();

	if (gate.stacks_full)
		return false;
	walk->out.kind = RECORD_FRAMES;
	walk->out.tid = tid;
	walk_stack(walk, TO_RECORD);
	walk->python.records = walk->python.is_cut = 0;
	add_python_frames(walk, true);
	if (walk->end == END_DEFERRED) {
		if (process->listed_epoch != walk->from.epoch && list_code(&walk->lookup))
			process->listed_epoch = walk->from.epoch;
		copy_stack(walk->at.sp);
		if (!walk->depth)
			send_registers(walk);
	}
	record->tid = tid;
	record->space = walk->lookup.space;
	record->depth = walk->depth;
	record->end = walk->end;
	record->flags = walk->flags | (walk->python.is_cut ? STACK_INTERPRETED_CUT : 0);
	record->interpreted_records = walk->python.records;
	record->generated_records = walk->generated.records;
	record->key = walk->key;
	record->cursor = walk->at;
	return !walk->failed;
}

/* A stack with generated frames is never recognised, so its walk costs the target more than any probe's figure has. */
static __always_inline void charge_for_walk(struct process *process, const struct walk *walk)
{
	const u64 STEP_NS = 500;

	if (!walk->generated.steps)
		return;
	process->probe_ns += walk->generated.steps * STEP_NS;
	count(COUNT_PROBE_NS, walk->generated.steps * STEP_NS);
}

/* The id of the stack that hash_stack has just hashed. */
static __always_inline u32 user_stack_id(struct process *process, struct walk *walk, const struct weight *weight)
{
	u32 id;

	charge_for_walk(process, walk);
	add_python_frames(walk, false);
	id = known_stack(&walk->key, weight);
	if (id)
		return id;
	if (!record_stack(process, walk, &walk->record))
		return overflow(weight);
	return send_stack(&walk->record, sizeof(walk->record), weight);
}
