/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The step from a frame to its caller on x86-64. `Cursor::step` in src/arch/x86_64/rule.rs is the same
 * step in user space, and tests/unwinders.rs holds the two to the same answers.
 *
 * This is a part of unwind.h, which includes it, and lists what it has to define.
 */
#pragma once

#include "arch.h"
#include "rule.h"
#include "switched.h"

/* A function may keep data, such as saved registers, this far below the stack pointer. */
#define RED_ZONE_BYTES 128

/* Here only a rule says that. */
static __always_inline bool is_past_outermost(const struct cursor *at)
{
	return false;
}

/*
 * Whether a rule's `registers` names rsp or rbp as the base, and nothing else.
 *
 * DWARF numbers rbp 6 and rsp 7, which differ only in the lowest bit. Setting that bit turns both into 7,
 * and no other number, so one comparison does for two. That saves a branch in every frame, and a path for
 * the verifier. The whole byte is compared, so its high four bits, the return address's register, must be 0.
 */
static __always_inline bool uses_only_sp_or_bp(u8 registers)
{
	_Static_assert(REG_BP == 6 && REG_SP == 7, "the two numbers must differ only in the lowest bit");
	return (registers | 1) == REG_SP;
}

/* Moves the cursor to the caller, given the CFA. The slots `bp` and `bx` count words from `origin`. */
static __always_inline void step_out(struct walk *walk, u64 cfa, u64 origin, s8 bp, s8 bx)
{
	restore(walk, &walk->at.bx, origin, bx);
	restore_bp(walk, origin, bp);
	walk->at.ip = deciding_word(walk, cfa - 8);
	walk->at.sp = cfa;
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
	if (number == REG_BX)
		return walk->at.bx;
	return walk->depth == 1 ? walk->registers[number % REG_COUNT] : 0;
}

/* Steps by any rule but the common one, which is a CFA at an offset from rsp or rbp. */
__noinline int step_rarely(struct walk *walk, u64 rule_bits)
{
	struct rule rule = (struct code){ .rule_bits = rule_bits }.rule;
	u8 kind = rule.kind & RULE_KIND_MASK;
	u64 base, cfa, sp;

	if (!walk)
		return 0;
	if (rule.kind & RETURN_UNDEFINED) {
		walk->end = END_COMPLETE;
		return 0;
	}
	sp = walk->at.sp;
	/*
	 * A fingerprint covers no registers but rsp and rbp, and some frames lead to another stack.
	 * A walk that depends on more than that cannot be remembered.
	 */
	if (kind == RULE_SIGNAL || kind == RULE_SWITCHED || (kind != RULE_NONE && !uses_only_sp_or_bp(rule.registers)) ||
	    rule.kind & RETURN_IN_REGISTER)
		walk->memo.draft.unusable = true;
	base = register_value(walk, rule.registers & 15);

	switch (kind) {
	case RULE_NONE:
		/* rbp should point at the caller's rbp, below the return address. No frame is over 8 MiB. */
		cfa = deciding_bp(walk) + 16;
		if (cfa < sp + 16 || cfa & 7 || cfa - sp > 1 << 23)
			walk->end = END_NO_RULE;
		else
			step_out(walk, cfa, cfa, -2, SLOT_LOST);
		return 0;
	case RULE_SIGNAL:
		walk->at.bp = word_at(walk, sp + SIGNAL_BP);
		walk->at.bx = word_at(walk, sp + SIGNAL_BX);
		walk->at.sp = word_at(walk, sp + SIGNAL_SP);
		walk->at.ip = word_at(walk, sp + SIGNAL_IP);
		walk->flags |= STACK_EXACT | STACK_PAST_SIGNAL;
		return 0;
	case RULE_PLT:
		cfa = sp + plt_frame_size(walk->at.ip);
		break;
	case RULE_OFFSET:
		cfa = base + rule.offset;
		break;
	case RULE_REALIGNED:
		cfa = deciding_word(walk, base + rule.offset);
		break;
	case RULE_SAVED_SP:
		cfa = deciding_word(walk, base + rule.offset) + 8;
		break;
	case RULE_SWITCHED:
		cfa = left_stack_pointer(walk, base + rule.offset + 8, base + rule.offset);
		cfa += rule.bp == SLOT_UNCHANGED ? 8 : 16;
		break;
	default:
		base = cfa = 0;
	}
	if (!base) {
		walk->end = END_UNSUPPORTED_RULE;
	} else if (rule.kind & RETURN_IN_REGISTER) {
		walk->at.ip = register_value(walk, rule.registers >> 4);
		walk->at.sp = cfa;
	} else {
		step_out(walk, cfa, kind == RULE_REALIGNED ? base : cfa, rule.bp, rule.bx);
	}
	return 0;
}

/* The common rule puts the CFA at an offset from rsp or rbp. `kind` is the rule's, with or without its marks. */
static __always_inline bool is_common_rule(u8 kind, const struct rule *rule)
{
	return kind == RULE_OFFSET && uses_only_sp_or_bp(rule->registers);
}

static __always_inline void step_commonly(struct walk *walk, const struct rule *rule)
{
	u64 cfa = (rule->registers == REG_SP ? walk->at.sp : deciding_bp(walk)) + rule->offset;

	step_out(walk, cfa, cfa, rule->bp, rule->bx);
}

/* A frame with the common rule, for step_fast. */
struct frame_layout {
	u64 cfa;
	u64 top, bp, bx;	/* the offsets in the window of the CFA, and of the saved rbp and rbx */
};

/* `sp` stands in for the cursor's own, which step_fast does not keep up to date. */
static __always_inline struct frame_layout lay_out_frame(struct walk *walk, const struct rule *rule, u64 sp)
{
	u64 cfa = (rule->registers == REG_SP ? sp : walk->at.bp) + rule->offset;
	u64 top = cfa - walk->memo.window.start;

	return (struct frame_layout){ cfa, top, top + 8ll * rule->bp, top + 8ll * rule->bx };
}

/*
 * A register that was saved within the window has an offset below `top`. One that was saved before the
 * window's start wraps round to a huge offset, and SLOT_LOST and SLOT_UNCHANGED give offsets above `top`
 * too. Of those three cases, only SLOT_UNCHANGED needs no further work.
 */
static __always_inline bool leaves_window(struct walk *walk, const struct rule *rule, const struct frame_layout *frame)
{
	return frame->top - 8 >= walk->memo.window.bytes || (rule->bp != SLOT_UNCHANGED && frame->bp >= frame->top) ||
	       (rule->bx != SLOT_UNCHANGED && frame->bx >= frame->top);
}

static __always_inline void restore_from_window(struct walk *walk, const struct frame_layout *frame)
{
	if (frame->bp < frame->top)
		walk->at.bp = window_word(&walk->memo.window, frame->bp);
	if (frame->bx < frame->top)
		walk->at.bx = window_word(&walk->memo.window, frame->bx);
}

static __always_inline u64 return_address_in_window(struct walk *walk, const struct frame_layout *frame)
{
	return window_word(&walk->memo.window, frame->top - 8);
}
