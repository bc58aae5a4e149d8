/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Recognises a stack that has been seen before, so that it need not be walked again.
 *
 * A walk reads only a few words of the stack: the return addresses, and some saved frame pointers.
 * To read those words again and hash them is much cheaper than to look up a rule for each frame.
 *
 *   start         all that decides a walk, apart from the stack's contents. For a user stack this is the
 *                 instruction, the stack pointer, any link register, and the epoch, which stands for the
 *                 code that is mapped.
 *   shape         the places of the words that one walk read, as offsets from the stack pointer
 *   run           a part of a shape: up to eight places that are near enough to be fetched by one read
 *   fingerprint   a keyed hash of a start, a shape, and the words that are now in the shape's places
 *   outcome       what the walk found; above all, the key that stands for its frames
 *
 * An example. main calls f, and f calls malloc. The walk begins in malloc, and reads three words:
 *
 *   sp + 0        the return address into f
 *   sp + 32       the return address into main
 *   sp + 4000     the return address out of main, which has a large frame
 *
 * The shape is {0, 32, 4000}. It has two runs, since the last word is too far away to share a read with
 * the others. `learn` stores the shape in `shapes`, under the start, and the outcome in `outcomes`, under
 * the fingerprint. At the next event with that start, `recall` takes the fingerprint of the same three
 * places. If they hold the same words, it finds the outcome, and nothing is walked. If main has called g
 * this time, the word at sp + 0 differs, and so does the fingerprint. No outcome is found, and the stack
 * is walked. Once that is learnt too, the two stacks have an outcome each, and may share the shape.
 *
 * Why it is right. The start decides which word a walk reads first. That word is a return address, whose
 * rule decides which word is read next, and so on. So if the start is that of an earlier walk, and every
 * word that it read is unchanged, a new walk would take the same steps and reach the same outcome,
 * whatever the rest of the stack holds. A walk that depends on anything else, such as another register,
 * marks its draft as unusable, and is not learnt. (kernel_stacks.h has an argument of its own.)
 *
 * Why there are no locks, though all CPUs read and write both tables at once:
 *
 *  - A shape is only a guess at where to look. The fingerprint covers the very places that were used, as
 *    well as the words in them. A shape that is another stack's, or is half overwritten, therefore gives
 *    either a fingerprint that no walk has stored, or that of a walk which did read just those words.
 *  - An outcome is stored with a check word, made from the fingerprint and all of the outcome's fields.
 *    A reader copies the outcome, and then checks its copy. An entry that belongs to another fingerprint,
 *    or is half overwritten, fails the check.
 *
 * So a race costs one walk. A wrong answer needs two 64-bit hashes to collide, under keys that are drawn
 * at random for each trace.
 */
#pragma once

#include "base.h"

/* The most that is read at a time. To begin a read costs as much as to copy several KiB. */
#define WINDOW_BYTES 2048

/* A copy of a part of the stack. */
struct window {
	u64 start, bytes;
	u64 words[WINDOW_BYTES / 8];
};

static __always_inline u64 window_word(struct window *window, u64 offset)
{
	return *(u64 *)((void *)window->words + (offset & (WINDOW_BYTES - 8)));
}

/*
 * Up to eight words of one window. If there are fewer, the last is repeated, so that all runs are hashed
 * alike. The example's first run has a window of 40 bytes at offset 0, and the indices 0, 4, 4, 4, 4, 4, 4, 4.
 * A window with more than eight words has several runs in a row. The first has the size of the whole
 * window, and the others find it already read.
 */
struct run {
	u64 extent;		/* low half: the window's offset in the stack; high half: its bytes; 0 ends a shape */
	u64 indices;		/* a byte for each word: its index in the window */
};

#define MAX_RUNS 15

struct shape {
	u64 bp_mask;		/* all ones if the walk used the frame pointer that it began with */
	u64 unused;
	struct run runs[MAX_RUNS];
};

struct outcome {
	struct stack_key key;
	u64 first_return;	/* the innermost frame's return address */
	/*
	 * If a frame beyond the first is an allocator's, these are what note_marks needs to know of it: its
	 * return address, its caller's stack pointer as an offset from the start's, its depth, and its marks.
	 */
	u64 marked_return;
	union {
		struct { u32 marked_offset; u16 marked_depth, marks; };
		u64 mark;
	};
};

/*
 * How many shapes one start can have: they are neighbours in `shapes`. A user stack's start has its stack pointer, but
 * a kernel stack's does not, so paths of all depths to one allocation share it.
 */
#define MOST_WAYS 4
#define WAYS(in_kernel) ((in_kernel) ? MOST_WAYS : 2)
#define SHAPE_BITS 11
#define OUTCOME_BITS 13

/* A tag is a few bits of the start that a shape was stored for. It saves trying those of other starts. */
u16 shape_tags[(1 << SHAPE_BITS) + MOST_WAYS];
struct shape shapes[(1 << SHAPE_BITS) + MOST_WAYS] __attribute__((aligned(64)));
struct remembered {
	u64 check;
	struct outcome outcome;
	u64 unused[2];
} outcomes[1 << OUTCOME_BITS] __attribute__((aligned(64)));

/* Scratch space, of a thread or a CPU. */
struct memo {
	struct window window;
	u64 base, bp;		/* the stack pointer and the frame pointer */
	u64 start;		/* a hash of the start */
	u64 missed[MOST_WAYS];	/* the fingerprints for which `recall` found no outcome */
	struct outcome outcome;
	u64 random;		/* the state of one_in */
	/* The shape that is being noted. */
	struct {
		u32 runs;
		u32 words_in_run;	/* in the last one */
		u32 first_run;		/* the run that reads the current window */
		u32 unusable;		/* the walk depended on something that this shape does not cover */
		struct shape shape;
	} draft;
};

static __always_inline u64 mix(u64 hash, u64 word)
{
	hash = (hash ^ word) * 0x9e3779b97f4a7c15;
	return hash ^ hash >> 32;
}

/*
 * 0 if the stack cannot be read. Another CPU may be writing the shape, so each of its fields is read once,
 * and the same value both picks the words and goes into the hash.
 */
static __always_inline u64 take_fingerprint(struct memo *memo, const volatile struct shape *shape, bool in_kernel)
{
	struct window *window = &memo->window;
	u64 hash = memo->start + (memo->bp & shape->bp_mask) * settings.odd[0];

#pragma nounroll
	for (int i = 0; i < MAX_RUNS; i++) {
		volatile union { u64 all; u8 each[8]; } indices = { shape->runs[i].indices };
		u64 extent = shape->runs[i].extent;
		u64 start = memo->base + (u32)extent, bytes = extent >> 32;

		if (!extent)
			break;
		if (start != window->start || bytes > window->bytes) {
			window->bytes = 0;
			barrier_var(bytes);
			if (bytes > WINDOW_BYTES ||
			    (in_kernel ? bpf_probe_read_kernel(window->words, bytes, (void *)start) :
					 bpf_probe_read_user(window->words, bytes, (void *)start)))
				return 0;
			window->start = start, window->bytes = bytes;
		}
		hash = mix(hash + extent * settings.odd[4], indices.all);
#pragma unroll
		for (int slot = 0; slot < 8; slot++)
			hash += window->words[indices.each[slot]] * settings.odd[slot];
	}
	return mix(hash, 0) ?: 1;
}

static __always_inline u64 outcome_check(u64 fingerprint, const struct outcome *outcome)
{
	return fingerprint ^ (outcome->key.hash[0] + outcome->key.hash[1] * settings.odd[0] +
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

/* Tries each shape that is stored for memo->start. If it returns true, memo->outcome is the stack's. */
static __always_inline bool recall(struct memo *memo, bool in_kernel)
{
	u64 first = first_way(memo);

#pragma unroll
	for (int way = 0; way < MOST_WAYS; way++) {
		volatile struct remembered *entry;
		u64 fingerprint;

		/* The loop's own bound is a constant so that it is unrolled. Otherwise 6.1's verifier can refuse it. */
		if (way >= WAYS(in_kernel))
			continue;
		memo->missed[way] = 0;
		if (shape_tags[first + way] != tag_of(memo))
			continue;
		fingerprint = take_fingerprint(memo, &shapes[first + way], in_kernel);
		entry = &outcomes[fingerprint >> (64 - OUTCOME_BITS)];
		/* The copy is what gets checked, since the entry may change at any moment. */
		memo->outcome = entry->outcome;
		barrier();
		if (fingerprint && entry->check == outcome_check(fingerprint, &memo->outcome))
			return true;
		memo->missed[way] = fingerprint;
	}
	return false;
}

/* True at random, once in `odds` calls. It is cheaper than a call to the kernel's generator. */
static __always_inline bool one_in(struct memo *memo, u64 odds)
{
	memo->random = memo->random * 6364136223846793005 + 1;
	return memo->random <= -1ull / odds;
}

/*
 * Decides whether to learn a stack that was not recognised, and if so empties the draft. Only one in 16 is
 * learnt, so that the tables fill with the stacks that recur, and the others seldom pay for the attempt.
 */
static __always_inline bool begin_draft(struct memo *memo)
{
	memo->random += memo->start;
	if (!one_in(memo, 16))
		return false;
	memo->draft.runs = memo->draft.unusable = 0;
	memo->draft.shape.bp_mask = 0;
	memo->outcome = (struct outcome){};
	return true;
}

/* Adds a word's place to the draft, in a new run if the last is full or the word is outside its window. */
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
	if (first_run >= MAX_RUNS)
		return 0;
	within = offset - (u32)runs[first_run].extent;
	if (!memo->draft.runs || within >= WINDOW_BYTES) {
		/*
		 * A new window begins 64 bytes before the word. The frame pointer that is saved just below a
		 * return address is noted after it, and should fall in the same window.
		 */
		within = offset < 64 ? offset : 64;
		first_run = memo->draft.runs;
		memo->draft.words_in_run = 8;
	}
	if (memo->draft.words_in_run == 8)
		last = memo->draft.runs;
	barrier_var(last);
	barrier_var(first_run);
	if (last >= MAX_RUNS || first_run >= MAX_RUNS || offset >> 31 || offset & 7) {
		memo->draft.unusable = true;
		return 0;
	}
	if (memo->draft.words_in_run == 8) {
		runs[last] = (struct run){ 8ull << 32 | (offset - within) };
		memo->draft.runs++, memo->draft.words_in_run = 0, memo->draft.first_run = first_run;
	}
	/* The word's index goes in the next byte, and is repeated in all the bytes after that. */
	runs[last].indices &= ~(-1ull << 8 * memo->draft.words_in_run);
	runs[last].indices |= within / 8 * 0x0101010101010101 << 8 * memo->draft.words_in_run++;
	/* The window grows to take in the word. */
	first = &runs[first_run];
	if (first->extent >> 32 <= within)
		first->extent = (within + 8) << 32 | (u32)first->extent;
	return 0;
}

/* Stores the draft as a shape, and memo->outcome under the fingerprint that it gives for the stack. */
static __always_inline void learn(struct memo *memo, bool in_kernel)
{
	u64 runs = memo->draft.runs, way = memo->random >> 32 & (WAYS(in_kernel) - 1), fingerprint;
	struct remembered *entry;

	if (memo->draft.unusable)
		return;
	barrier_var(runs);
	if (runs < MAX_RUNS)
		memo->draft.shape.runs[runs].extent = 0;
	fingerprint = take_fingerprint(memo, &memo->draft.shape, in_kernel);
	if (!fingerprint)
		return;
	entry = &outcomes[fingerprint >> (64 - OUTCOME_BITS)];
	entry->outcome = memo->outcome;
	entry->check = outcome_check(fingerprint, &memo->outcome);
	/* If `recall` came to the same fingerprint, the shape is stored already, and only the outcome was new. */
	for (int i = 0; i < WAYS(in_kernel); i++) {
		if (memo->missed[i] == fingerprint)
			return;
	}
	/* No shape is put out while a way is unused. */
	for (int i = 0; i < WAYS(in_kernel); i++) {
		if (!shape_tags[first_way(memo) + i])
			way = i;
	}
	shapes[first_way(memo) + way] = memo->draft.shape;
	shape_tags[first_way(memo) + way] = tag_of(memo);
}
