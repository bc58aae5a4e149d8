/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The unwinder's cursor and rule on x86-64, as they cross between BPF and Rust. */
#pragma once

#include "vmlinux.h"

/* DWARF's register numbers. */
enum { REG_RESULT = 0, REG_BX = 3, REG_FIRST_ARGUMENT = 5, REG_BP = 6, REG_SP = 7, REG_COUNT = 16 };

/* The registers that are followed from frame to frame. Real code bases its frames on no others. */
struct cursor { u64 ip, sp, bp, bx; };

/* The CFA (canonical frame address) is the stack pointer as it was in the caller, before the call. */
enum rule_kind {
	RULE_NONE,		/* follow the frame pointer */
	RULE_OFFSET,		/* CFA = base + offset */
	RULE_REALIGNED,		/* CFA = *(base + offset); saved registers are relative to base */
	RULE_SAVED_SP,		/* CFA = *(base + offset) + 8 */
	RULE_PLT,
	RULE_SIGNAL,
	RULE_SWITCHED,		/* the caller is on a stack that can move; see Cfa::Switched */
	RULE_UNSUPPORTED,
	RULE_KIND_MASK = 15,

	MARK_ALLOCATOR = 16,	/* calls made from here are the allocator's own */
	MARK_FORWARDER = 32,	/* an operator new that hands the request on */
	MARK_MASK = MARK_ALLOCATOR | MARK_FORWARDER,

	/* With neither of these, the return address is in the word below the CFA. */
	RETURN_IN_REGISTER = 64,	/* as in vfork */
	RETURN_UNDEFINED = 128,		/* the outermost frame */
};

enum saved_slot { SLOT_LOST = 126, SLOT_UNCHANGED = 127 };

/* How to get from a frame to its caller. It is one word, so that the rule cache can check it cheaply. */
struct rule {
	s32 offset;
	u8 kind;
	u8 registers;		/* low four bits: the base; high four: the register of RETURN_IN_REGISTER */
	s8 bp, bx;		/* where the caller's values are saved, in words from the CFA */
};
