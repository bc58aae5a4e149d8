/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Kernel stacks: from the kernel's unwinder, or from the memo once they are known. */
#pragma once

#include "arch.h"
#include "memo.h"
#include "stacks.h"

/* Under a tracepoint: the program, and the function that ran it, which has several places to do so. */
#define OWN_FRAMES 2

/* A stack that is larger is always unwound. */
#define SCAN_WORDS 1024

/* A bit for each word of a stack that has held one of its frames every time that it was scanned. */
struct places {
	u64 check;
	u64 bits[SCAN_WORDS / 64];
} places[1024];

struct kernel_stack {
	struct stack_record record;
	u64 frames[KERNEL_DEPTH + 1];
	u64 depth;
	struct memo memo;
	u64 words;		/* up to the registers saved on entry to the kernel */
	u64 filter;		/* a bit for each frame's value, to spare most words the search */
	u64 found;		/* a bit for each frame that the scan has met */
	struct places before, after;
};

/* One slot for each program: the kernel never lets a tracepoint or perf program nest in itself. */
MAP(kernel_stacks, PERCPU_ARRAY, u32, struct kernel_stack, 2, 0);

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

__noinline int hash_kernel_frames(struct kernel_stack *stack, u64 first, struct stack_key *key)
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
	return 1ull << (stir(word, 0) >> 58);
}

/* A bit for each frame with this value. */
__noinline u64 frames_like(struct kernel_stack *stack, u64 word)
{
	u64 frames = 0;

	if (!stack)
		return 0;
#pragma nounroll
	for (u64 i = OWN_FRAMES; i < 64 && stack->frames[i]; i++) {
		u64 difference = stack->frames[i] ^ word;

		/* Without a branch, which would double the verifier's work at each turn. */
		difference |= -difference;
		barrier_var(difference);
		frames |= ~difference >> 63 << i;
	}
	return frames;
}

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
	frames = frames_like(stack, word);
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
		name = stir(name, of->bits[i]);
	return name;
}

/*
 * The unwinder does not say where it found the frames, and the stack has stale copies of them.
 * So the shape is every word that holds one in each of several events. That takes in the true
 * places, as frames have fixed sizes: all but the outermost, to which a system call adds a
 * random gap, and beyond which there is only the entry code. If another varies, as when an
 * exception aligns the stack, some frame is left with no place, and the stack is not learnt.
 */
__noinline int learn_kernel_stack(struct kernel_stack *stack)
{
	struct kernel_stack *context;
	struct places *entry;
	u64 name, needed;
	bool seen_before;

	if (!stack || stack->depth < OWN_FRAMES + 2 || stack->depth >= 64)
		return 0;
	context = stack;
	name = stir(stack->memo.start, stack->memo.outcome.key.hash[1]);
	entry = &places[name >> 54];
	stack->before = *entry;
	barrier();
	seen_before = stack->before.check == places_check(name, &stack->before);
	if (!seen_before)
		__builtin_memset(&stack->before, 0xff, sizeof(stack->before));
	__builtin_memset(&stack->after, 0, sizeof(stack->after));
	stack->filter = stack->found = 0;
	for (u32 i = OWN_FRAMES; i < 64 && stack->frames[i]; i++)
		stack->filter |= filter_bit(stack->frames[i]);
	bpf_loop(stack->words, scan_word, &context, 0);

	/* One more of the tracing's frames can lie below the arguments. */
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

/* A stack in an interrupt is elsewhere, and seems to be of any size. */
static __always_inline bool suits_memo(const struct kernel_stack *stack)
{
	return stack->words <= SCAN_WORDS && !memo_distrusted;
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
	/* Outside a system call there is no gap, so the size tells stacks apart. */
	memo->start = stir(stir(settings.seed[0], caller), number < 0 ? -stack->words : number);
	return suits_memo(stack) && recall(memo, true);
}

/* The id of the current kernel stack, which belongs to no process. A tracepoint's `ctx` lies on it. */
static __always_inline u32 kernel_stack_id(void *ctx, u32 slot, u64 caller, const struct weight *weight)
{
	struct kernel_stack *stack = kernel_scratch(slot);
	struct stack_key key;
	bool recalled;
	u32 id;

	if (!stack)
		return overflow(weight);
	stack->memo.base = (u64)ctx;
	recalled = recall_kernel_stack(stack, caller);
	key = stack->memo.outcome.key;
	/* The memo rests on how kernels are built, so it is checked now and then. */
	if (recalled && !one_in(&stack->memo, 256) && (id = known_stack(&key, weight)))
		return id;

	unwind_kernel(ctx, stack);
	start_hash(&key, 0);
	/* Older kernels give the first frame twice. */
	hash_kernel_frames(stack, OWN_FRAMES + (stack->frames[0] == stack->frames[1]), &key);
	if (recalled && key.hash[0] != stack->memo.outcome.key.hash[0] && stack->depth) {
		memo_distrusted = true;
		count(LOST_AUDIT, 1);
	} else if (!recalled && suits_memo(stack) && begin_draft(&stack->memo)) {
		stack->memo.outcome.key = key;
		learn_kernel_stack(stack);
	}
	id = known_stack(&key, weight);
	if (id)
		return id;
	if (gate.stacks_full)
		return overflow(weight);
	stack->record = (struct stack_record){ .key = key, .end = stack->depth ? END_COMPLETE : END_UNREADABLE };
	return send_with_kernel_frames(stack, weight);
}
