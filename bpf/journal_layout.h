/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The memory that a stub shares with the tool. The stub writes its events there, and the tool writes what the stub
 * needs to recognise a stack. src/source/stub/code/journal.h and recognition.h explain the two.
 *
 * This is a part of stub_layout.h. Zeros are a valid start for all of it.
 */
#pragma once

#define JOURNAL_HASH 0x9e3779b97f4a7c15

enum journal_limit {
	JOURNAL_LANES = 32,
	JOURNAL_SLOTS = 1024,		/* in each lane */
	JOURNAL_STRIDE = 256,		/* how far the clock moves at a time */
	JOURNAL_ADOPTEES = 24 << 10,
	JOURNAL_QUESTIONS = 64,
	JOURNAL_RULE_BITS = 15,
	JOURNAL_KNOWN_BITS = 16,
	JOURNAL_TOP_BITS = 14,
	JOURNAL_STACK_PAGE_SHIFT = 12,
	JOURNAL_HEIGHT_BITS = 28,
	JOURNAL_GENERATION_SHIFT = 22,	/* in a tag, above the lap */
};

enum journal_kind {
	JOURNAL_ALLOCATED = 1,
	JOURNAL_SAMPLED,
	JOURNAL_FREED,
	JOURNAL_RESIZING,
	JOURNAL_RESIZED,
	JOURNAL_KEPT,
	JOURNAL_MEASURED,
};

/* Any other value stands for a stack by its id. */
enum journal_stack {
	JOURNAL_UNKNOWN = 0,
	JOURNAL_NESTED = 1,		/* the allocator has made the call for another, which is what counts */
	JOURNAL_TICKET = 1u << 31,	/* the other bits are the number of the trap at which BPF took the stack */
};

struct journal_entry {
	stub_word stamp;		/* its place in the order of events */
	stub_word address, size;
	unsigned interval_less_one;	/* this and the next two are a sample's */
	unsigned char level, floor;
	unsigned short kind;
	unsigned stack;			/* of a resize: a number that tells the call from others */
	unsigned tag;			/* written last; it shows that the rest is of this lap and this trace */
};

/* A ring of entries. The positions only ever grow, and what each side writes is on cache lines of its own. */
struct journal_lane {
	stub_word head, lost;
	stub_word stub_padding[6];
	stub_word tail;
	stub_word tool_padding[7];
	stub_word holes[JOURNAL_SLOTS / 64];	/* slots that were taken in an earlier lap, and may yet be written */
};

enum journal_step {
	STEP_FROM_SP,
	STEP_FROM_BP,
	STEP_OUTERMOST,
	STEP_IN_ALLOCATOR,
	STEP_KIND_MASK = 7,
	STEP_SAVES_BP = 8,
	STEP_LOSES_BP = 16,
	STEP_COUNTS_FROM_BASE = 32,	/* and not from the CFA; only on arm64 */
};

/* How to get from the frame of one return address to its caller. */
struct journal_rule {
	stub_word key;			/* the address, then a byte of enum journal_step */
	int cfa_words;			/* from the base register */
	unsigned short likely_caller;	/* the index of its rule */
	signed char return_words, bp_words;
};

struct journal_known {
	stub_word check;		/* the stack's hash, plus its id times JOURNAL_HASH */
	stub_word id;
};

struct journal_controls {
	stub_word is_live;		/* the stub has taken over from any probes */
	stub_word clock;
	stub_word clock_padding[6];
	/* Every event reads these, and they are seldom written. */
	stub_word is_loose;		/* events at different addresses may be a little out of order */
	stub_word round;		/* how often the tool has begun to teach */
	stub_word loader_calls, loader_calls_seen;
	stub_word waiting_since;	/* 0 once the tool has made room, and all ones once the stub has given up */
	stub_word patience;		/* these two are in nanoseconds */
	stub_word is_drowsy;		/* the tool would like to be woken when a lane is full */
	stub_word adoptee_count;
	/* Written by the stub. */
	stub_word tickets;
	stub_word adoptees_taken, adoptees_done;
	stub_word questions_asked;
	/* src/source/stub/code/questions.h explains these. */
	stub_word has_clerk, is_clerk_away;
	stub_word padding[2];
};

struct stub_journal {
	/* These come first, so that the tool can empty them a page at a time. */
	struct journal_rule rules[1 << JOURNAL_RULE_BITS];
	struct journal_known known[1 << JOURNAL_KNOWN_BITS];
	/* For a page of some stack: its number, then how many words from its start on can be read. */
	stub_word tops[1 << JOURNAL_TOP_BITS];

	struct journal_controls controls;
	struct journal_lane lanes[JOURNAL_LANES];
	struct journal_entry entries[JOURNAL_LANES][JOURNAL_SLOTS];
	/* Blocks that probes have seen, for the stub's table: each an address, and a level above it. */
	stub_word adoptees[JOURNAL_ADOPTEES];
	/* Each is 0, or the address of a struct stub_trap with the low bits of its ticket above it. */
	stub_word questions[JOURNAL_QUESTIONS];
};
