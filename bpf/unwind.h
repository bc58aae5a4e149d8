/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Walks a user stack by the rules. src/objects/unwind/replay.rs is the same walk over a copy. */
#pragma once

#include "memo.h"
#include "python.h"
#include "rules.h"
#include "stacks.h"

/* Where a walk begins. */
struct origin {
	u64 ip, sp;
	u32 epoch, flags;
	u32 end;		/* END_WALKING, or why there is nothing to walk */
	u32 round;		/* of a stub's teaching; it gives every stack a new key */
};

/* Every walk hashes the frames. It may also note the stack's shape for memo.h, or send the frames to user space. */
enum purpose { TO_HASH, TO_LEARN, TO_RECORD };

/* For generated.h. */
struct generated_walk {
	u32 file, offset;	/* of the code of the frame that is on offer */
	u32 is_exact;		/* its address is an instruction's, not a return address */
	u32 records;		/* the frames that have been sent */
	u32 steps;		/* the frames that runtimes have claimed */
	u32 method_depth;	/* for java.h: that of the last frame of a method */
	u64 mark, excerpt_address;
	struct generated_frame_record frame;
	struct excerpt_record excerpt;
	u64 scratch[96];	/* for a runtime to use within one step */
};

struct walk {
	struct memo memo;
	struct origin from;
	struct cursor at;
	struct stack_key key;
	u64 salt;		/* the epoch, spread over the word */
	u64 bp_slot;		/* where the cursor's frame pointer was read; 0 if it is still the register's own */
	u64 first_return;	/* the innermost frame's return address */
	u64 outer_slot;		/* the last allocator call: where its return address is, */
	u64 outer_return;	/* and what */
	u32 depth, end, flags;
	u32 purpose, failed;
	struct lookup lookup;
	u64 registers[REG_COUNT];
	struct python_walk python;
	struct generated_walk generated;
	struct frames_record out;
	struct stack_record record;
};

/*
 * Shared by all threads, with no lock: `check` covers the address, the epoch and the
 * entry, so a torn entry reads as a miss.
 */
#define CACHE_BITS 15

struct cached {
	u64 check, place, rule_bits, unused;
} rule_cache[1 << CACHE_BITS];

static __always_inline u64 cache_check(u64 key, u64 place, u64 rule_bits)
{
	return key ^ place ^ rule_bits * 0xd6e8feb86659fd93;
}

static __always_inline volatile struct cached *cache_entry(u64 key)
{
	return &rule_cache[key * 0x9e3779b97f4a7c15 >> (64 - CACHE_BITS)];
}

/* A walk reads less than a whole window, since it does not know where the stack ends, and a failed read is slow. */
#define BLIND_BYTES 1024

/* Global, so that its branches do not multiply the verifier's work. */
__noinline int move_window(struct walk *walk, u64 address)
{
	u64 start, bytes;

	if (!walk)
		return 0;
	/* A frame's saved registers lie just below its return address. */
	start = address - walk->at.sp < 128 ? walk->at.sp : address;
	bytes = BLIND_BYTES;
	if (bpf_probe_read_user(walk->memo.window.words, BLIND_BYTES, (void *)start)) {
		/* The next page may be beyond the stack, or never touched. */
		start = address;
		bytes = (~start & (BLIND_BYTES - 1)) + 1;
		if (bpf_probe_read_user(walk->memo.window.words, bytes, (void *)start))
			bytes = 0;
	}
	if (!bytes || address & 7)
		walk->end = END_UNREADABLE;
	walk->memo.window.start = start;
	walk->memo.window.bytes = bytes;
	return 0;
}

static __always_inline u64 word_at(struct walk *walk, u64 address)
{
	struct window *window = &walk->memo.window;

	if (address - window->start >= window->bytes)
		move_window(walk, address);
	return window_word(window, address - window->start);
}

/* Reads a word on which the rest of the walk depends, and which is therefore part of the stack's shape. */
static __always_inline u64 deciding_word(struct walk *walk, u64 address)
{
	if (walk->purpose == TO_LEARN)
		note_word(&walk->memo, address);
	return word_at(walk, address);
}

/*
 * The frame pointer, for a rule that is about to use it. Most code keeps ordinary data there, which
 * differs from one event to the next. So the word that it was restored from joins the shape only here,
 * once it is known to matter.
 */
__noinline u64 deciding_bp(struct walk *walk)
{
	if (!walk)
		return 0;
	if (walk->purpose == TO_LEARN && walk->bp_slot)
		note_word(&walk->memo, walk->bp_slot);
	else if (walk->purpose == TO_LEARN)
		walk->memo.draft.shape.bp_mask = -1;
	return walk->at.bp;
}

/* Gives one of the cursor's registers the value that it had in the caller. */
static __always_inline void restore(struct walk *walk, u64 *value, u64 origin, s8 slot)
{
	if (slot == SLOT_LOST)
		*value = 0;
	else if (slot != SLOT_UNCHANGED)
		*value = word_at(walk, origin + 8 * slot);
}

static __always_inline void restore_bp(struct walk *walk, u64 origin, s8 slot)
{
	restore(walk, &walk->at.bp, origin, slot);
	if (slot != SLOT_UNCHANGED && slot != SLOT_LOST)
		walk->bp_slot = origin + 8 * slot;
}

/* What tells the call that led to a cursor from others: where it pushed its return address, if it did. */
static __always_inline u64 return_address_slot(const struct cursor *caller)
{
	return caller->sp - CALL_PUSHES;
}

/*
 * The architecture's part. It reads the stack with word_at and deciding_word, and defines:
 *
 *   is_common_rule               whether a rule is of the kind that most frames have
 *   step_commonly, step_rarely   move walk->at to the caller, by that rule or another, or set walk->end
 *   struct frame_layout, lay_out_frame, leaves_window, restore_from_window, return_address_in_window
 *                                the common step in pieces, for step_fast
 *   is_past_outermost            whether a cursor shows that the last frame had no caller
 *   RED_ZONE_BYTES               how much of a frame can lie below the stack pointer
 *
 * Of a cursor, the rest of the unwinder knows only `ip`, `sp` and `bp`, and of a rule only `kind`.
 */
#include "step.h"
#include "generated.h"

/* The address that another tracer's pending return probe took from `slot`, or 0. */
__noinline u64 displaced_return(u64 slot, u64 found)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct return_instance *pending = BPF_CORE_READ(task, utask, return_instances);

	if (!pending || found != BPF_CORE_READ(task, mm, uprobes_state.xol_area, vaddr))
		return 0;
	for (int i = 0; i < 64 && pending; i++) {
		if (BPF_CORE_READ(pending, stack) == slot)
			return BPF_CORE_READ(pending, orig_ret_vaddr);
		pending = BPF_CORE_READ(pending, next);
	}
	return 0;
}

/* The slow path: fills walk->lookup.code, and returns END_WALKING or why the stack ends. */
__noinline int resolve(struct walk *walk)
{
	u64 address, original, key;
	volatile struct cached *entry;
	int end;

	if (!walk)
		return END_NOT_CODE;
	if (is_past_outermost(&walk->at))
		return END_COMPLETE;
	original = walk->depth ? displaced_return(return_address_slot(&walk->at), walk->at.ip) : 0;
	if (original) {
		walk->at.ip = original;
		walk->memo.draft.unusable = true;
		if (walk->depth == 1)
			walk->first_return = original;
	}
	address = walk->at.ip - !(walk->flags & STACK_EXACT);
	end = look_up_code(&walk->lookup, address);
	if (end != END_WALKING)
		return end;
	key = address ^ walk->salt;
	entry = cache_entry(key);
	entry->place = walk->lookup.code.place;
	entry->rule_bits = walk->lookup.code.rule_bits;
	entry->check = cache_check(key, walk->lookup.code.place, walk->lookup.code.rule_bits);
	return END_WALKING;
}

static __always_inline void flush_frames(struct walk *walk)
{
	u64 frames = walk->out.count;
	u64 size = offsetof(struct frames_record, frames) + ((frames - 1) % CHUNK_FRAMES + 1) * sizeof(struct frame);

	if (frames && !try_send(&walk->out, size))
		walk->failed = true;
	walk->out.first += frames;
	walk->out.count = 0;
}

__noinline int record_frame(struct walk *walk, u64 place)
{
	struct code code = { .place = place };

	if (!walk)
		return 0;
	if (walk->flags & STACK_EXACT)
		code.offset |= FRAME_EXACT;
	/* The last frame stays in the buffer, where step_generated may mark it. */
	if (walk->out.count == CHUNK_FRAMES)
		flush_frames(walk);
	walk->out.frames[walk->out.count++ % CHUNK_FRAMES] = (struct frame){ walk->at.ip, walk->at.sp, code.file, code.offset };
	return 0;
}

/*
 * The frame just left was in an allocator's code. Other callers may share that code, so
 * it must also be the frame of the call that was last seen.
 */
__noinline int note_marks(struct walk *walk, u32 kind)
{
	if (!walk || walk->depth == 1 || walk->flags & STACK_PAST_SIGNAL)
		return 0;
	if (walk->purpose == TO_LEARN) {
		struct outcome *outcome = &walk->memo.outcome;

		walk->memo.draft.unusable |= outcome->marks;
		outcome->marked_return = walk->at.ip;
		outcome->marked_offset = walk->at.sp - walk->from.sp;
		outcome->marked_depth = walk->depth;
		outcome->marks = kind;
	}
	/* BPF sees few of a stub's calls, so there is no last call to compare with. */
	if (walk->from.flags & STACK_UNDER_STUB && kind & MARK_ALLOCATOR)
		walk->flags |= STACK_NESTED;
	if (return_address_slot(&walk->at) != walk->outer_slot)
		return 0;
	if (walk->at.ip != walk->outer_return && displaced_return(walk->outer_slot, walk->at.ip) != walk->outer_return)
		return 0;
	if (kind & MARK_ALLOCATOR)
		walk->flags |= STACK_NESTED;
	else if (walk->depth == 2)
		walk->flags |= STACK_FORWARDED;
	return 0;
}

#define FAST_FRAMES 24

/*
 * Most frames have a cached rule of the common kind, and lie in the window. This steps through
 * several such frames with the cursor in BPF's registers, and leaves the first other frame to `step`.
 */
__noinline int step_fast(struct walk *walk)
{
	struct stack_key hash;
	u64 ip, sp;
	int frames;

	if (!walk)
		return 0;
	ip = walk->at.ip, sp = walk->at.sp, hash = walk->key;
#pragma nounroll
	for (frames = 0; frames < FAST_FRAMES; frames++) {
		u64 key = (ip - 1) ^ walk->salt;
		volatile struct cached *entry = cache_entry(key);
		struct code code = { .place = entry->place, .rule_bits = entry->rule_bits };
		struct frame_layout frame;

		if (entry->check != cache_check(key, code.place, code.rule_bits) ||
		    !is_common_rule(code.rule.kind, &code.rule))
			break;
		frame = lay_out_frame(walk, &code.rule, sp);
		if (leaves_window(walk, &code.rule, &frame))
			break;
		restore_from_window(walk, &frame);
		add_to_hash(&hash, ip, code.place);
		ip = return_address_in_window(walk, &frame), sp = frame.cfa;
	}
	walk->at.ip = ip, walk->at.sp = sp, walk->key = hash;
	walk->depth += frames;
	return 0;
}

static long step(u32 index, struct walk **context)
{
	struct walk *walk = *context;
	u64 key = (walk->at.ip - !(walk->flags & STACK_EXACT)) ^ walk->salt;
	volatile struct cached *entry = cache_entry(key);
	struct code code = { .place = entry->place, .rule_bits = entry->rule_bits };

	if (entry->check != cache_check(key, code.place, code.rule_bits)) {
		walk->end = resolve(walk);
		if (walk->end != END_WALKING)
			return 1;
		code = walk->lookup.code;
	}
	if (walk->purpose == TO_RECORD)
		record_frame(walk, code.place);
	walk->generated.is_exact = walk->flags & STACK_EXACT;
	walk->flags &= ~STACK_EXACT;
	walk->depth++;

	if (is_common_rule(code.rule.kind & ~MARK_MASK, &code.rule)) {
		add_to_hash(&walk->key, walk->at.ip, code.place);
		step_commonly(walk, &code.rule);
	} else if (code.rule.kind != RULE_NONE || !gate.generating_runtimes || !step_generated(walk, &code)) {
		add_to_hash(&walk->key, walk->at.ip, code.place);
		step_rarely(walk, code.rule_bits);
		walk->flags |= ((code.rule.kind & (RULE_KIND_MASK | RETURN_UNDEFINED)) == RULE_NONE) * STACK_GUESSED;
	}
	if (walk->depth == 1)
		walk->first_return = walk->at.ip;
	if (code.rule.kind & MARK_MASK)
		note_marks(walk, code.rule.kind);
	if (walk->end != END_WALKING)
		return 1;
	if (walk->purpose == TO_HASH && !(walk->flags & STACK_EXACT) && walk->depth + FAST_FRAMES < settings.max_depth)
		step_fast(walk);
	return walk->depth >= settings.max_depth;
}

/* Hashes the stack from walk->from and walk->registers. */
__noinline int walk_stack(struct walk *walk, u32 purpose)
{
	struct walk *context;

	if (!walk)
		return 0;
	context = walk;
	walk->at = first_cursor(walk->from.ip, walk->from.sp, walk->registers);
	walk->salt = walk->from.epoch * 0x9e3779b97f4a7c15;
	walk->first_return = walk->bp_slot = 0;
	walk->depth = walk->failed = 0;
	walk->end = walk->from.end;
	walk->flags = walk->from.flags | STACK_EXACT;
	walk->purpose = purpose;
	walk->out.first = walk->out.count = walk->generated.records = walk->generated.steps = walk->generated.method_depth = 0;
	start_hash(&walk->key, (u64)walk->from.round << 32 | walk->lookup.space);
	if (walk->end == END_WALKING)
		bpf_loop(settings.max_depth, step, &context, 0);
	if (walk->end == END_WALKING)
		walk->end = END_TOO_DEEP;
	add_to_hash(&walk->key, walk->end, 0);
	if (purpose == TO_RECORD)
		flush_frames(walk);
	return 0;
}
