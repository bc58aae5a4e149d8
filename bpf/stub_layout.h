/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What the stub (src/source/stub/code) shares with BPF, with its own assembly and with Rust. */
#pragma once

#include "stub_frame.h"

#define STUB_COUNTER_BITS 10
#define STUB_COUNTER_SHIFT 6		/* each has a cache line to itself */
#define STUB_FILTER_BITS 18
#define STUB_FILTER_OFFSET (1 << (STUB_COUNTER_BITS + STUB_COUNTER_SHIFT))
#define STUB_BUCKET_BITS 13
#define STUB_BUCKET_ENTRIES 16
#define STUB_CLOCK_BITS 13
#define STUB_CONTROL_OFFSET \
	(STUB_FILTER_OFFSET + (1 << STUB_FILTER_BITS) + (8 * STUB_BUCKET_ENTRIES << STUB_BUCKET_BITS) + (8 << STUB_CLOCK_BITS))
/* The journal begins this far into the data, which suits any size of page. */
#define STUB_JOURNAL_OFFSET (STUB_CONTROL_OFFSET + (64 << 10))
#define STUB_SHORT_HASH 0x61c88647
#define STUB_ADDRESS_HASH 0x9e3779b97f4a7c15

/* Offsets in struct stub_header, struct stub_control and struct stub_call, for the assembly. stub.c checks them. */
#define STUB_HEADER_DATA 16
#define STUB_HEADER_FRAME_BYTES (40 + 56 * 256)
#define STUB_HEADER_LOADER (STUB_HEADER_FRAME_BYTES + 56)
#define STUB_CONTROL_EVERY_RELEASE 0
#define STUB_CONTROL_WIPES_STACK 8
#define STUB_FRAME_WORDS 32		/* room for the largest frame that can be borrowed, and two words more */
#define STUB_CALL_BYTES (8 * (STUB_REGISTER_WORDS + STUB_FRAME_WORDS))
/* The most of a thread's stack that the stub uses. */
#define STUB_STACK_WORDS (STUB_CALL_BYTES / 8 + 64)

#ifndef __ASSEMBLER__

typedef unsigned long long stub_word;

#include "journal_layout.h"

enum stub_role {
	STUB_RELEASE,
	STUB_RELEASE_CHAIN,
	STUB_RELEASE_ALL,
	STUB_UNREADABLE,
	STUB_ALLOCATE,
	STUB_ALLOCATE_INTO,
	STUB_MEASURE,
	STUB_RESIZE,
	STUB_RESIZE_OR_FREE,
	STUB_RESIZE_IN_PLACE,
	STUB_RESIZE_INTO,
};

/* How a request's size follows from its arguments, as src/objects/allocators/signature.rs describes. */
enum sizing { SIZING_BYTES, SIZING_WORDS, SIZING_STRING };

enum stub_limit {
	STUB_FUNCTIONS = 256,
	STUB_SAVED_REGISTERS = 12,
	STUB_STATE_WORDS = 5,
	STUB_NO_REGISTER = 255,
	STUB_LEVELS = 64,
	STUB_HIGHEST_FLOOR = 32,
	STUB_GENERATIONS = 1023,
	STUB_KEY_BITS = 48,		/* of an address in the table of samples */
	STUB_DATA_BYTES = STUB_JOURNAL_OFFSET,
};

/*
 * One jump to the stub, and the function that it is in. Any later release must be able to undo the patch, so the
 * size of this and the places of `patch`, `jump`, `original`, `entry`, `jump_bytes` and `is_swap` never change.
 */
struct stub_function {
	stub_word patch;		/* the address of the jump */
	unsigned char jump[8], original[8];
	stub_word entry;
	stub_word resume;		/* code that runs the function as it was */
	stub_word is_uninitialised;	/* its blocks may be wiped */
	unsigned char role;
	unsigned char size, count, pointer;	/* DWARF register numbers */
	unsigned char tail_calls;		/* it may jump to another of these functions */
	unsigned char sizing;
	unsigned char jump_bytes;		/* 0 stands for the processor's usual jump */
	unsigned char is_swap;			/* a pointer to the stub, or a branch that closes a free list */
};

/*
 * The frame under which the stub calls a function. src/objects/unwind/borrowed.rs says why it is borrowed.
 * A `slot` counts words down from the canonical frame address (CFA).
 */
struct stub_frame {
	stub_word bytes;		/* from the stack pointer up to the CFA */
	stub_word return_address;	/* of an instruction that calls what `link` points to */
	unsigned char link;
	unsigned char base, base_slot;	/* the register by which an unwinder finds the CFA, and where it points */
	unsigned char is_signed;	/* on arm64: the caller's return address is kept with a signature */
	/* A slot of 0 ends these. */
	struct stub_place { unsigned char slot, number; } saved[STUB_SAVED_REGISTERS + 1];
	/* Where the stub keeps its state during the call: in a free slot, or if that is 0, in a saved register. */
	struct stub_place homes[STUB_STATE_WORDS];
};

/* In the stub's code, at a fixed offset, and never changed once it is written. */
struct stub_header {
	stub_word magic;
	stub_word version;		/* a hash of the stub's code */
	stub_word data;			/* the address of the struct stub_data */
	stub_word trap;			/* the address of the instruction that is probed */
	stub_word function_count;
	struct stub_function functions[STUB_FUNCTIONS];
	struct stub_frame frame;
	stub_word loader, loader_bytes;	/* the code of the dynamic loader, if that can unload a library */
};

enum stub_mode {
	STUB_OFF,			/* as in a child, whose data the kernel has wiped */
	STUB_CALLS,
	STUB_BLOCKS,
};

struct stub_control {
	/* Written by the tool. */
	stub_word tells_every_release;	/* and not only those of the table's blocks; no call goes straight on */
	stub_word wipes_stack;		/* so that no copy of a pointer stays there */
	stub_word wipes_blocks;		/* the same, for new blocks */
	stub_word is_exact;		/* every call is told, and there is no table */
	stub_word max_depth, code_address_mask, stack_seed;
	stub_word clock_gettime;	/* the address of the vDSO's, or 0 */
	stub_word trap_cost;		/* in samples that need none */
	stub_word mode;
	stub_word generation;		/* from 1; samples of another are left from an earlier trace */
	stub_word min_size, max_size;
	stub_word allowed;		/* once `taken` passes this, the stub raises `interval` by itself */
	/* Written by both. */
	stub_word floor;		/* samples below this level have been thinned out */
	stub_word interval;		/* the mean number of bytes between samples; 1 takes every allocation */
	stub_word random;
	/* Written by the stub. */
	stub_word taken;
	int live[STUB_LEVELS];		/* samples in the table, by level */
};

/* Why the stub traps. */
enum stub_trap_kind {
	STUB_NEW_STACK,
	STUB_NEW_TOP,			/* the same, and it does not know how far that stack can be read */
	STUB_UNREAD,			/* a call whose result it cannot see */
	STUB_WAKE,
	STUB_TABLE_FULL,
	STUB_FREED_ALL,
};

/* Only the first three kinds have more than the first three fields. */
struct stub_trap {
	stub_word kind;
	stub_word controls;		/* the address of the journal's */
	stub_word ticket, round;
	stub_word entry;		/* of the function that was called */
	stub_word sp;			/* as it was there */
	stub_word registers;		/* the address of all the registers, as they were there */
};

/* Private memory, shared by all of a process's stubs. Pages are touched only as they are needed. */
struct stub_data {
	struct stub_counter {
		stub_word bytes;	/* until the next sample */
		stub_word interval;	/* that `bytes` was drawn with; 0 if it has yet to be drawn */
		stub_word hops;		/* from one lane of the journal to the next */
		stub_word padding[5];
	} counters[1 << STUB_COUNTER_BITS];
	unsigned char filter[1 << STUB_FILTER_BITS];	/* how many entries have each hash */
	stub_word table[1 << STUB_BUCKET_BITS][STUB_BUCKET_ENTRIES];
	stub_word clocks[1 << STUB_CLOCK_BITS];		/* the latest stamp of the addresses with each hash */
	struct stub_control control;
};

#endif
