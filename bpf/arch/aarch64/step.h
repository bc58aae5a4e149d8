/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The step from a frame to its caller on arm64. `Cursor::step` in src/arch/aarch64/rule.rs is the same
 * step in user space, and tests/unwinders.rs holds the two to the same answers.
 *
 * This is a part of unwind.h, which includes it, and lists what it has to define.
 */
#pragma once

#include "arch.h"
#include "rule.h"
#include "switched.h"

/* Go keeps its frame pointer below the stack pointer. */
#define RED_ZONE_BYTES 16

/* A program's entry clears both, and then may jump to a function, which saves them as any others. */
static __always_inline bool is_past_outermost(const struct cursor *at)
{
	return !at->ip && !at->bp;
}

/* The two numbers differ only in one bit, so a single comparison does for both, with SLOTS_FROM_BASE or without. */
static __always_inline bool is_sp_or_bp(u8 base)
{
	_Static_assert((REG_BP | 2) == REG_SP, "the two numbers must differ only in that bit");
	return (base | 2 | SLOTS_FROM_BASE) == (REG_SP | SLOTS_FROM_BASE);
}

/* Moves the cursor to the caller, but for its `ip`. Returns the address that the rule's slots count from. */
static __always_inline u64 leave_frame(struct walk *walk, const struct rule *rule, u64 base)
{
	u64 cfa = base + rule->offset, origin = rule->base & SLOTS_FROM_BASE ? base : cfa;

	restore_bp(walk, origin, rule->bp);
	walk->at.sp = cfa;
	walk->at.lr = 0;
	return origin;
}

static __always_inline void step_out(struct walk *walk, const struct rule *rule, u64 base)
{
	u64 origin = leave_frame(walk, rule, base);

	walk->at.ip = without_signature(deciding_word(walk, origin + 8 * rule->lr));
}

/* 0 if it is not known. All registers are known in the innermost frame, but only the cursor's beyond it. */
__noinline u64 register_value(struct walk *walk, u32 number)
{
	if (!walk)
		return 0;
	if (number == REG_SP)
		return walk->at.sp;
	if (number == REG_BP)
		return deciding_bp(walk);
	if (number == REG_LINK)
		return walk->at.lr;
	/* A fingerprint covers no other register, so this walk cannot be remembered. */
	walk->memo.draft.unusable = true;
	return walk->depth == 1 ? walk->registers[number % REG_COUNT] : 0;
}

/* Steps by any rule but the common one, which has the return address on the stack, and sp or x29 for its base. */
__noinline int step_rarely(struct walk *walk, u64 rule_bits)
{
	struct rule rule = (struct code){ .rule_bits = rule_bits }.rule;
	u8 kind = rule.kind & RULE_KIND_MASK;
	u64 base, sp, link;

	if (!walk)
		return 0;
	if (rule.kind & RETURN_UNDEFINED) {
		walk->end = END_COMPLETE;
		return 0;
	}
	sp = walk->at.sp;
	if (kind == RULE_SIGNAL) {
		/* It may lead to another stack. */
		walk->memo.draft.unusable = true;
		walk->at.bp = word_at(walk, sp + SIGNAL_BP);
		walk->at.lr = word_at(walk, sp + SIGNAL_LINK);
		walk->at.sp = word_at(walk, sp + SIGNAL_SP);
		walk->at.ip = word_at(walk, sp + SIGNAL_IP);
		walk->flags |= STACK_EXACT | STACK_PAST_SIGNAL;
		return 0;
	}
	if (kind == RULE_NONE) {
		/* JITs put the saved pair at the top of the frame. No frame is over 8 MiB. */
		base = deciding_bp(walk);
		if (base < sp || base & 7 || base + 16 - sp > 1 << 23)
			walk->end = END_NO_RULE;
		else
			step_out(walk, &(struct rule){ .offset = 16, .bp = -2, .lr = -1 }, base);
		return 0;
	}
	base = kind == RULE_OFFSET || kind == RULE_SWITCHED ? register_value(walk, rule.base % REG_COUNT) : 0;
	if (kind == RULE_SWITCHED && base) {
		walk->memo.draft.unusable = true;
		base = left_stack_pointer(walk, base, base + 8);
	}
	if (!base) {
		walk->end = END_UNSUPPORTED_RULE;
	} else if (rule.kind & RETURN_IN_REGISTER) {
		link = register_value(walk, (u8)rule.lr);
		leave_frame(walk, &rule, base);
		walk->at.ip = without_signature(link);
		if (!link && walk->at.bp)
			walk->end = END_UNSUPPORTED_RULE;
	} else {
		step_out(walk, &rule, base);
	}
	return 0;
}

/* `kind` is the rule's, with or without its marks. */
static __always_inline bool is_common_rule(u8 kind, const struct rule *rule)
{
	return kind == RULE_OFFSET && is_sp_or_bp(rule->base);
}

static __always_inline void step_commonly(struct walk *walk, const struct rule *rule)
{
	step_out(walk, rule, rule->base % REG_COUNT == REG_SP ? walk->at.sp : deciding_bp(walk));
}

/* A frame with the common rule, for step_fast. */
struct frame_layout {
	u64 cfa;
	u64 lr, bp;		/* the offsets in the window of the saved x30 and x29 */
	u64 saves_bp;		/* all ones, or 0 */
};

/*
 * `sp` stands in for the cursor's own, which step_fast does not keep up to date. This chooses by masks, since each
 * branch would double the paths that the verifier follows through step_fast's loop.
 */
static __always_inline struct frame_layout lay_out_frame(struct walk *walk, const struct rule *rule, u64 sp)
{
	u64 is_sp = -(u64)(rule->base >> 1 & 1), from_cfa = (u64)(rule->base >> 7) - 1;
	u64 saves_bp = (s64)(rule->bp - SLOT_UNCHANGED) >> 63, base, origin;

	barrier_var(is_sp);
	barrier_var(from_cfa);
	barrier_var(saves_bp);
	base = (sp & is_sp) | (walk->at.bp & ~is_sp);
	origin = base + (rule->offset & from_cfa) - walk->memo.window.start;
	return (struct frame_layout){
		base + rule->offset, origin + 8ll * rule->lr, (origin + 8ll * rule->bp) & saves_bp, saves_bp,
	};
}

/* A register that was saved before the window's start wraps round to a huge offset. */
static __always_inline bool leaves_window(struct walk *walk, const struct rule *rule, const struct frame_layout *frame)
{
	return frame->lr >= walk->memo.window.bytes || frame->bp >= walk->memo.window.bytes || rule->bp == SLOT_LOST;
}

static __always_inline void restore_from_window(struct walk *walk, const struct frame_layout *frame)
{
	walk->at.bp = (window_word(&walk->memo.window, frame->bp) & frame->saves_bp) | (walk->at.bp & ~frame->saves_bp);
}

static __always_inline u64 return_address_in_window(struct walk *walk, const struct frame_layout *frame)
{
	return without_signature(window_word(&walk->memo.window, frame->lr));
}
