/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Recognises a stack without walking it. A walk is decided by where it starts and by the few
 * words that it reads. Their places are the stack's shape, and a keyed hash of the start, the
 * shape and the words is its fingerprint, under which the walk's outcome is kept.
 *
 * Shapes are only guesses, and the tables have no locks: a wrong or torn entry makes a
 * fingerprint that no walk has left.
 */
#pragma once

#include "base.h"

/* The most that is read at a time. To begin a read costs as much as to copy several KiB. */
#define WINDOW_BYTES 2048

struct window {
	u64 start, bytes;
	u64 words[WINDOW_BYTES / 8];
};

static __always_inline u64 window_word(struct window *window, u64 offset)
{
	return *(u64 *)((void *)window->words + (offset & (WINDOW_BYTES - 8)));
}

/* Up to eight words of one window. The last is repeated to fill the run. */
struct run {
	u64 extent;		/* the window's offset in the stack, and in the top half its bytes; 0 ends a shape */
	u64 picks;		/* a byte for each word: its index in the window */
};

#define RUNS 15

struct shape {
	u64 bp_mask;		/* all ones if the walk used the frame pointer that it began with */
	u64 unused;
	struct run runs[RUNS];
};

struct outcome {
	struct stack_key key;
	u64 first_return;
	u64 marked_return;	/* out of an allocator's frame, if there is one beyond the first */
	union {
		struct { u32 marked_offset; u16 marked_depth, marks; };
		u64 mark;
	};
};

#define WAYS 2			/* shapes tried for one start */
#define SHAPE_BITS 11
#define OUTCOME_BITS 13

u16 shape_tags[(1 << SHAPE_BITS) + WAYS];
struct shape shapes[(1 << SHAPE_BITS) + WAYS] __attribute__((aligned(64)));
struct remembered {
	u64 check;
	struct outcome outcome;
	u64 unused[2];
} outcomes[1 << OUTCOME_BITS] __attribute__((aligned(64)));

/* Scratch space, of a thread or a CPU. */
struct memo {
	struct window window;
	u64 base, bp;		/* the stack pointer and the frame pointer */
	u64 start;		/* a hash of all else that decides the walk; it also picks the shapes to try */
	u64 tried[WAYS];	/* fingerprints with no outcome */
	struct outcome outcome;
	u64 chance;
	struct {
		u32 runs, picks;
		u32 first_run;	/* of the current window, whose read it makes */
		u32 spoiled;
		struct shape shape;
	} draft;
};

static __always_inline u64 stir(u64 hash, u64 word)
{
	hash = (hash ^ word) * 0x9e3779b97f4a7c15;
	return hash ^ hash >> 32;
}

/* 0 if the stack cannot be read. */
static __always_inline u64 fingerprint(struct memo *memo, const volatile struct shape *shape, bool in_kernel)
{
	struct window *window = &memo->window;
	u64 hash = memo->start + (memo->bp & shape->bp_mask) * settings.odd[0];

#pragma nounroll
	for (int i = 0; i < RUNS; i++) {
		volatile union { u64 all; u8 each[8]; } picks = { shape->runs[i].picks };
		u64 extent = shape->runs[i].extent;
		u64 start = memo->base + (u32)extent, bytes = extent >> 32;

		if (!extent)
			break;
		if (start != window->start || bytes > window->bytes) {
			window->bytes = 0;
			barrier_var(bytes);
			if (bytes > WINDOW_BYTES || (in_kernel ? bpf_probe_read_kernel(window->words, bytes, (void *)start) :
								 bpf_probe_read_user(window->words, bytes, (void *)start)))
				return 0;
			window->start = start, window->bytes = bytes;
		}
		hash = stir(hash + extent * settings.odd[4], picks.all);
#pragma unroll
		for (int pick = 0; pick < 8; pick++)
			hash += window->words[picks.each[pick]] * settings.odd[pick];
	}
	return stir(hash, 0) ?: 1;
}

static __always_inline u64 outcome_check(u64 print, const struct outcome *outcome)
{
	return print ^ (outcome->key.hash[0] + outcome->key.hash[1] * settings.odd[0] +
			outcome->first_return * settings.odd[1] + outcome->marked_return * settings.odd[2] +
			outcome->mark * settings.odd[3]);
}

static __always_inline u64 first_way(const struct memo *memo)
{
	return memo->start >> (64 - SHAPE_BITS);
}

static __always_inline u16 tag_of(const struct memo *memo)
{
	return memo->start >> 32 | 1;
}

/* Fills memo->outcome, if the stack is a known one. */
static __always_inline bool recall(struct memo *memo, bool in_kernel)
{
	u64 first = first_way(memo);

#pragma unroll
	for (int way = 0; way < WAYS; way++) {
		volatile struct remembered *entry;
		u64 print;

		memo->tried[way] = 0;
		if (shape_tags[first + way] != tag_of(memo))
			continue;
		print = fingerprint(memo, &shapes[first + way], in_kernel);
		entry = &outcomes[print >> (64 - OUTCOME_BITS)];
		memo->outcome = entry->outcome;
		barrier();
		if (print && entry->check == outcome_check(print, &memo->outcome))
			return true;
		memo->tried[way] = print;
	}
	return false;
}

static __always_inline bool one_in(struct memo *memo, u64 odds)
{
	memo->chance = memo->chance * 6364136223846793005 + 1;
	return memo->chance <= -1ull / odds;
}

/* Whether to learn the stack that was missed. Few are, so that the tables fill with the frequent ones. */
static __always_inline bool begin_draft(struct memo *memo)
{
	memo->chance += memo->start;
	if (!one_in(memo, 16))
		return false;
	memo->draft.runs = memo->draft.spoiled = 0;
	memo->draft.shape.bp_mask = 0;
	memo->outcome = (struct outcome){};
	return true;
}

/* Adds a word to the draft. */
__noinline int note_word(struct memo *memo, u64 address)
{
	struct run *runs, *first;
	u64 offset, within, last, first_run;

	if (!memo)
		return 0;
	runs = memo->draft.shape.runs;
	offset = address - memo->base;
	last = memo->draft.runs - 1, first_run = memo->draft.first_run;
	barrier_var(first_run);
	if (first_run >= RUNS)
		return 0;
	within = offset - (u32)runs[first_run].extent;
	if (!memo->draft.runs || within >= WINDOW_BYTES) {
		/* A frame pointer that is noted later lies just below a return address. */
		within = offset < 64 ? offset : 64;
		first_run = memo->draft.runs;
		memo->draft.picks = 8;
	}
	if (memo->draft.picks == 8)
		last = memo->draft.runs;
	barrier_var(last);
	barrier_var(first_run);
	if (last >= RUNS || first_run >= RUNS || offset >> 31 || offset & 7) {
		memo->draft.spoiled = true;
		return 0;
	}
	if (memo->draft.picks == 8) {
		runs[last] = (struct run){ 8ull << 32 | (offset - within) };
		memo->draft.runs++, memo->draft.picks = 0, memo->draft.first_run = first_run;
	}
	runs[last].picks &= ~(-1ull << 8 * memo->draft.picks);
	runs[last].picks |= within / 8 * 0x0101010101010101 << 8 * memo->draft.picks++;
	first = &runs[first_run];
	if (first->extent >> 32 <= within)
		first->extent = (within + 8) << 32 | (u32)first->extent;
	return 0;
}

/* Keeps the draft, and memo->outcome for the stack as it now is. */
static __always_inline void learn(struct memo *memo, bool in_kernel)
{
	u64 runs = memo->draft.runs, way = memo->chance >> 32 & (WAYS - 1), print;
	struct remembered *entry;

	if (memo->draft.spoiled)
		return;
	barrier_var(runs);
	if (runs < RUNS)
		memo->draft.shape.runs[runs].extent = 0;
	print = fingerprint(memo, &memo->draft.shape, in_kernel);
	if (!print)
		return;
	entry = &outcomes[print >> (64 - OUTCOME_BITS)];
	entry->outcome = memo->outcome;
	entry->check = outcome_check(print, &memo->outcome);
	for (int i = 0; i < WAYS; i++) {
		if (memo->tried[i] == print)
			return;
	}
	shapes[first_way(memo) + way] = memo->draft.shape;
	shape_tags[first_way(memo) + way] = tag_of(memo);
}
