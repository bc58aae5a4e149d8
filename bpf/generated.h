/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * What a runtime needs in order to step through the code that it generates, and to name it.
 * src/runtimes/generated.rs receives what is sent from here.
 *
 * Such code has no unwind rules, so `step` offers each frame without one to every runtime. The one that claims it
 * moves the cursor to the caller, and adds a frame for each call of its language that the machine's frame stands for:
 * none for a stub, and several where calls are inlined.
 *
 * A function goes by an *identity*, which is a hash of what stays the same when it is moved, and is not used again
 * once it is gone. Its *excerpts* are copies of the parts of the target's memory that name it. They are sent with the
 * first stack that has the identity, while the function is running. So a name is never stale, and it does not matter
 * if the process is gone by the time that the tool reads it.
 *
 * This is a part of unwind.h, which includes it.
 */
#pragma once

/*
 * The identities whose excerpts have been sent, each plus the round in which it was. If one takes the place of another,
 * that is only sent again. The tool begins a new round when it wants to forget the excerpts that are no longer used.
 */
#define SENT_BITS 14
u64 sent_identities[1 << SENT_BITS];

#define MOST_EXCERPT_PIECES 2048

/* Adds nothing to the stack's key, so the runtime must have added something that determines these. */
__noinline int send_generated_frame(struct walk *walk, u32 runtime, u64 function, u64 file, u64 position)
{
	struct generated_frame_record *record;

	if (!walk || walk->purpose != TO_RECORD)
		return 0;
	record = &walk->generated.frame;
	record->kind = RECORD_GENERATED_FRAME;
	record->tid = bpf_get_current_pid_tgid();
	record->index = walk->generated.records++;
	record->runtime = runtime;
	record->function = function;
	record->file = file;
	record->position = position;
	if (!try_send(record, sizeof(*record)))
		walk->failed = true;
	return 0;
}

/* `function` is an identity. So is `file`, unless the runtime has another use for it, as it has for `position`. */
static __always_inline void add_generated_frame(struct walk *walk, u32 runtime, u64 function, u64 file, u64 position)
{
	add_to_hash(&walk->key, function + file * settings.odd[7], position);
	if (walk->purpose == TO_RECORD)
		send_generated_frame(walk, runtime, function, file, position);
}

static __always_inline u64 *sent_mark(u64 identity)
{
	return &sent_identities[identity * 0x9e3779b97f4a7c15 >> (64 - SENT_BITS)];
}

/* If so, call send_excerpt for each part, and then excerpts_sent. */
static __always_inline bool needs_excerpts(struct walk *walk, u64 identity)
{
	if (walk->purpose != TO_RECORD)
		return false;
	walk->generated.mark = identity + gate.excerpt_round;
	return *sent_mark(identity) != walk->generated.mark;
}

static __always_inline void excerpts_sent(struct walk *walk, u64 identity)
{
	if (!walk->failed)
		*sent_mark(identity) = walk->generated.mark;
}

static long send_excerpt_piece(u32 index, struct walk **context)
{
	struct walk *walk = *context;
	struct excerpt_record *record = &walk->generated.excerpt;
	u64 bytes = record->total - record->start;

	barrier_var(bytes);
	if (bytes > sizeof(record->bytes))
		bytes = sizeof(record->bytes);
	/* The page is not resident. The tool then has no such part, and may look for it elsewhere. */
	if (bpf_probe_read_user(record->bytes, bytes, (void *)(walk->generated.excerpt_address + record->start)))
		return 1;
	/* A stack that came without its names would go without them for good, so it is given up instead. */
	if (!try_send(record, offsetof(struct excerpt_record, bytes) + bytes)) {
		walk->failed = true;
		return 1;
	}
	record->start += bytes;
	return record->start >= record->total;
}

/* `part` is the runtime's own number for it, below 256. One of over 1 MiB is not sent. */
__noinline int send_excerpt(struct walk *walk, u64 identity, u32 part, u64 address, u64 bytes)
{
	struct excerpt_record *record;
	struct walk *context;

	if (!walk || walk->failed || bytes > MOST_EXCERPT_PIECES * sizeof(record->bytes))
		return 0;
	context = walk;
	record = &walk->generated.excerpt;
	record->kind = RECORD_EXCERPT;
	record->part = part;
	record->space = walk->lookup.space;
	record->identity = identity;
	record->start = 0;
	record->total = bytes;
	walk->generated.excerpt_address = address;
	bpf_loop(MOST_EXCERPT_PIECES, send_excerpt_piece, &context, 0);
	return 0;
}

/*
 * Leaves a frame whose last two words, below `end`, are the caller's frame pointer and the return address. The
 * architecture's own step could do that, but its calls would be nested deeper than BPF allows.
 */
__noinline int leave_generated_frame(struct walk *walk, u64 end, u64 callers_sp)
{
	const u64 LARGEST_FRAME = 1 << 23;

	if (!walk)
		return 0;
	if (end & 7 || end - 16 - walk->at.sp > LARGEST_FRAME || callers_sp <= walk->at.sp) {
		walk->end = END_NO_RULE;
		return 0;
	}
	walk->at = (struct cursor){ .sp = walk->at.sp };
	walk->at.bp = word_at(walk, end - 16);
	walk->at.ip = word_at(walk, end - 8) & (settings.code_address_mask ?: -1);
	walk->at.sp = callers_sp;
	return 0;
}

/* Moves the cursor to the caller of a frame that keeps a frame pointer, or sets walk->end. */
static __always_inline void follow_frame_pointer(struct walk *walk)
{
	leave_generated_frame(walk, walk->at.bp + 16, walk->at.bp + 16);
}

/*
 * Each runtime has one function. If the frame at walk->at is not its own, that changes nothing and returns false.
 * Otherwise it adds its frames, moves walk->at to the caller or sets walk->end, and returns true.
 */
#include "java.h"
#include "v8.h"

/* Returns whether a runtime has claimed the frame, which is in `code`. */
static __always_inline bool step_generated(struct walk *walk, const struct code *code)
{
	walk->generated.file = code->file;
	walk->generated.offset = code->offset;
	walk->generated.frame.sp = walk->at.sp;
	if (!step_java(walk) && !step_v8(walk))
		return false;
	/* The step has read more than the stack, and no fingerprint covers that. */
	walk->memo.draft.unusable = true;
	walk->generated.steps++;
	if (walk->purpose == TO_RECORD)
		walk->out.frames[(walk->out.count - 1) % CHUNK_FRAMES].file = FILE_GENERATED;
	return true;
}
