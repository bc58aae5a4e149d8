/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Kernel stacks: from the kernel's unwinder, or recognised by memo.h once they are known.
 *
 * To learn a stack, memo.h needs its shape: the places of its return addresses. The kernel's unwinder
 * gives only their values. So we search the stack for those values, and take every word that holds one.
 *
 * That finds the true places, but also stale copies, which earlier calls left in words that are now unused.
 * A stale copy in a shape gives no wrong answer, but it may be gone at the next event, and then the stack
 * is not recognised. So a stack is searched in at least two events, and only the places that held one of
 * its frames every time are kept. For example, with the frames A and B:
 *
 *   word             3    9    14   20
 *   first search     A    B    -    B     the places are 3, 9 and 20
 *   second search    A    -    A    B     3 and 20 remain, and become the shape
 *
 * The true places always remain, because a kernel function's frame has a fixed size, which puts each
 * return address at the same distance from the innermost frame every time. There are two exceptions.
 * A system call leaves a gap of random size before the outermost frame; only the entry code lies beyond
 * that, so this frame needs no place. And an exception may align the stack, which moves all the frames
 * beyond it; then some frame is left with no place, and the stack is not learnt.
 *
 * This rests on how kernels are built, and not on any promise of theirs. So identify_kernel_stack unwinds one
 * recognised stack in 256 all the same, and gives up recognition for good if the two answers differ.
 */
#pragma once

#include "arch.h"
#include "landmarks.h"
#include "memo.h"
#include "stacks.h"

/* Under a tracepoint: the program, and the function that ran it, which has several places to do so. */
#define OWN_FRAMES 2

/* A stack that is larger is always unwound. */
#define SCAN_WORDS 1024

/* The places that remain for one stack. As in memo.h there is no lock, and a check word stands in for one. */
struct places {
	u64 check;			/* of the bits, and of the stack that they belong to */
	u64 bits[SCAN_WORDS / 64];	/* one for each word, set if it held a frame in every search so far */
} places[1024];

struct kernel_stack {
	struct stack_record record;
	u64 frames[KERNEL_DEPTH + 1];
	u64 depth;		/* 0 if the stack was recognised, and not unwound */
	struct stack_key key;	/* of the kernel's frames */
	union meaning meaning;
	struct weight weight;	/* these three describe the allocation, for whole_stacks.h */
	u64 kind, cache;
	struct memo memo;
	u64 words;		/* the stack's size, up to the registers saved on entry to the kernel */
	u64 filter;		/* a Bloom filter of the frames, which rules out most words at once */
	u64 found;		/* a bit for each frame that this search has found a place for */
	struct places before;	/* what earlier searches left */
	struct places after;	/* those of them that hold a frame this time too */
};

/* One slot for each program: the kernel never lets a tracepoint or perf program nest in itself. */
MAP(kernel_stacks, PERCPU_ARRAY, u32, struct kernel_stack, 3, 0);

static __always_inline struct kernel_stack *kernel_scratch(u32 slot)
{
	return bpf_map_lookup_elem(&kernel_stacks, &slot);
}

static __always_inline void unwind_kernel(void *ctx, struct kernel_stack *stack)
{
	long bytes = bpf_get_stack(ctx, stack->frames, KERNEL_DEPTH * 8, 0);

	stack->depth = bytes > 0 ? bytes >> 3 : 0;
	count(COUNT_UNWINDS, bytes > 0);
}

TAKES_POINTERS int hash_kernel_frames(struct kernel_stack *stack, u64 first, struct stack_key *key)
{
	if (!stack || !key || first > OWN_FRAMES + 1)
		return 0;
	for (u64 i = first; i < KERNEL_DEPTH && stack->frames[i]; i++)
		add_to_hash(key, stack->frames[i], 0);
	return 0;
}

static __always_inline u32 send_with_kernel_frames(struct kernel_stack *stack, const struct weight *weight)
{
	return send_stack(&stack->record, sizeof(stack->record) + (stack->depth & KERNEL_DEPTH) * 8, weight);
}

static __always_inline u64 filter_bit(u64 word)
{
	return 1ull << (mix(word, 0) >> 58);
}

/* A bit for each frame with this value. Recursion can give several. */
__noinline u64 frames_equal_to(struct kernel_stack *stack, u64 word)
{
	u64 frames = 0;

	if (!stack)
		return 0;
#pragma nounroll
	for (u64 i = OWN_FRAMES; i < 64 && stack->frames[i]; i++) {
		u64 difference = stack->frames[i] ^ word;

		/*
		 * This sets bit i if the difference is 0, without a branch, which would double the verifier's
		 * work at each turn. Of any other number and its negative, at least one has the top bit set.
		 */
		difference |= -difference;
		barrier_var(difference);
		frames |= ~difference >> 63 << i;
	}
	return frames;
}

/* One turn of the search. It keeps the word's place if that has remained so far, and holds a frame now. */
static long scan_word(u32 index, struct kernel_stack **context)
{
	struct kernel_stack *stack = *context;
	struct window *window = &stack->memo.window;
	u64 address = stack->memo.base + 8 * index, row = index / 64 % (SCAN_WORDS / 64), bit = 1ull << index % 64;
	u64 word, frames;

	if (!(index % (WINDOW_BYTES / 8))) {
		u64 bytes = 8 * (stack->words - index);

		/* A failed read gives zeros, in which no frame is found. */
		barrier_var(bytes);
		bpf_probe_read_kernel(window->words, bytes < WINDOW_BYTES ? bytes : WINDOW_BYTES, (void *)address);
		window->bytes = 0;
	}
	word = window_word(window, 8 * index);
	if (!(stack->before.bits[row] & bit) || !(stack->filter & filter_bit(word)))
		return 0;
	frames = frames_equal_to(stack, word);
	if (frames) {
		stack->found |= frames;
		stack->after.bits[row] |= bit;
		note_word(&stack->memo, address);
	}
	return 0;
}

static __always_inline u64 places_check(u64 name, const struct places *of)
{
	for (int i = 0; i < SCAN_WORDS / 64; i++)
		name = mix(name, of->bits[i]);
	return name;
}

/* Searches the stack for the frames that were just unwound, and learns it if this is not its first search. */
__noinline int learn_kernel_stack(struct kernel_stack *stack)
{
	struct kernel_stack *context;
	struct places *entry;
	u64 name, needed;
	bool seen_before;

	if (!stack || stack->depth < OWN_FRAMES + 2 || stack->depth >= 64)
		return 0;
	context = stack;
	name = mix(stack->memo.start, stack->memo.outcome.key.hash[1]);
	entry = &places[name >> 54];
	stack->before = *entry;
	barrier();
	seen_before = stack->before.check == places_check(name, &stack->before);
	/* In a first search, any word may be a place. */
	if (!seen_before)
		__builtin_memset(&stack->before, 0xff, sizeof(stack->before));
	__builtin_memset(&stack->after, 0, sizeof(stack->after));
	stack->filter = stack->found = 0;
	for (u32 i = OWN_FRAMES; i < 64 && stack->frames[i]; i++)
		stack->filter |= filter_bit(stack->frames[i]);
	bpf_loop(stack->words, scan_word, &context, 0);

	/*
	 * Every frame needs a place, but for the outermost and the tracing's own. The search begins at the
	 * tracepoint's arguments, and one frame more than OWN_FRAMES can lie below those. If a place is missing,
	 * the next search starts afresh.
	 */
	needed = (1ull << (stack->depth - 1)) - (1 << (OWN_FRAMES + 1));
	if (needed & ~stack->found) {
		entry->check = 0;
		return 0;
	}
	stack->after.check = places_check(name, &stack->after);
	*entry = stack->after;
	if (seen_before)
		learn(&stack->memo, true);
	return 0;
}

/* Set when the unwinder has contradicted the memo. */
u32 memo_distrusted;

/* An interrupt runs on a stack of its own, far from the task's, so its `words` is huge and it is left out. */
static __always_inline bool suits_memo(const struct kernel_stack *stack)
{
	return RECOGNISES_KERNEL_STACKS && stack->words <= SCAN_WORDS && !memo_distrusted;
}

/* Given memo.base, fills memo.outcome if the stack is one that was learnt. */
__noinline int recall_kernel_stack(struct kernel_stack *stack, u64 caller)
{
	struct pt_regs *regs = user_registers();
	long number = syscall_number(regs);
	struct memo *memo;

	if (!stack)
		return false;
	memo = &stack->memo;
	memo->window.bytes = 0;
	/* Through memory, after which the verifier takes the pointer for a number. */
	stack->words = (u64)regs;
	barrier();
	stack->words = (stack->words - memo->base) / 8;
	/*
	 * The start is the function that asked for memory, and the system call. Outside a system call there is
	 * no random gap, so the stack's size is steady, and serves to tell stacks apart instead.
	 */
	memo->start = mix(mix(settings.seed[0], caller), number < 0 ? -stack->words : number);
	return suits_memo(stack) && recall(memo, true);
}

static long read_frame(u32 index, struct kernel_stack **context)
{
	struct kernel_stack *stack = *context;

	add_to_meaning(&stack->meaning, stack->frames[index & KERNEL_DEPTH]);
	return stack->meaning.context != 0;
}

__noinline int read_meaning(struct kernel_stack *stack)
{
	struct kernel_stack *context;

	if (!stack)
		return 0;
	context = stack;
	stack->meaning.bits = 0;
	bpf_loop(stack->depth, read_frame, &context, 0);
	return 0;
}

/* Sets stack->key and stack->meaning for the current kernel stack. A tracepoint's `ctx` lies on that stack. */
static __always_inline void identify_kernel_stack(void *ctx, struct kernel_stack *stack, u64 caller)
{
	struct outcome *outcome = &stack->memo.outcome;
	bool recalled;

	stack->memo.base = (u64)ctx;
	recalled = recall_kernel_stack(stack, caller);
	/* One recognised stack in 256 goes on to be unwound, as a spot check. */
	if (recalled && !one_in(&stack->memo, 256)) {
		stack->key = outcome->key;
		stack->meaning.bits = outcome->mark;
		stack->depth = 0;
		return;
	}
	unwind_kernel(ctx, stack);
	read_meaning(stack);
	start_hash(&stack->key, 0);
	/* Older kernels give the first frame twice. */
	hash_kernel_frames(stack, OWN_FRAMES + (stack->frames[0] == stack->frames[1]), &stack->key);
	if (recalled && stack->key.hash[0] != outcome->key.hash[0] && stack->depth) {
		memo_distrusted = true;
		count(LOST_AUDIT, 1);
	} else if (!recalled && suits_memo(stack) && begin_draft(&stack->memo)) {
		outcome->key = stack->key;
		outcome->mark = stack->meaning.bits;
		learn_kernel_stack(stack);
	}
}
