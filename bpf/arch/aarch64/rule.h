/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The unwinder's cursor and rule on arm64, as they cross between BPF and Rust. */
#pragma once

#include "vmlinux.h"

/* DWARF's register numbers, which are the processor's own. */
enum { REG_RESULT = 0, REG_FIRST_ARGUMENT = 0, REG_BP = 29, REG_LINK = 30, REG_SP = 31, REG_COUNT = 32 };

/* The registers that are followed from frame to frame. `lr` is 0 in a frame that has made a call. */
struct cursor { u64 ip, sp, bp, lr; };

/* The CFA (canonical frame address) is the stack pointer as it was in the caller. */
enum rule_kind {
	RULE_NONE,		/* follow the frame pointer */
	RULE_OFFSET,		/* CFA = base + offset */
	RULE_SIGNAL,
	RULE_SWITCHED,		/* the caller is on a stack that can move; see Cfa::Switched */
	RULE_UNSUPPORTED,
	RULE_KIND_MASK = 15,

	MARK_ALLOCATOR = 16,	/* calls made from here are the allocator's own */
	MARK_FORWARDER = 32,	/* an operator new that hands the request on */
	MARK_MASK = MARK_ALLOCATOR | MARK_FORWARDER,

	RETURN_IN_REGISTER = 64,	/* `lr` is that register's number, and no slot */
	RETURN_UNDEFINED = 128,		/* the outermost frame */
};

enum saved_slot { SLOT_LOST = 126, SLOT_UNCHANGED = 127, SLOTS_FROM_BASE = 128 };

/* How to get from a frame to its caller. It is one word, so that the rule cache can check it cheaply. */
struct rule {
	s32 offset;
	u8 kind;
	u8 base;		/* a register's number, and perhaps SLOTS_FROM_BASE */
	s8 bp, lr;		/* where the caller's values are saved, in words from the CFA or the base */
};
