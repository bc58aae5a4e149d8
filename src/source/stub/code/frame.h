/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * How the stub calls a function and gets control back. No unwinder in the target knows the stub's code, so an
 * exception or a thread's cancellation could not pass a frame of the stub's own. It builds a frame that looks
 * just like one of the target's functions instead, which struct stub_frame describes.
 */
#pragma once

#include "stub_layout.h"
#include <stdbool.h>
#include <stddef.h>

typedef stub_word u64;

/* What the stub has to know of a call when it returns. */
union stub_state {
	struct {
		u64 size, pointer;
		u64 place;		/* where the function stores the address, if it does not return it */
		u64 old_entry;		/* the table's entry for the block that is being resized, or 0 */
		u64 interval : 48;	/* 0 unless it is a sample */
		u64 level : 6, is_taken : 1;
		u64 index : 9;		/* of the function */
	};
	u64 words[STUB_STATE_WORDS];
};

/* On the stack of the calling thread. The assembly fills in the registers, and loads them again afterwards. */
struct stub_call {
	u64 registers[STUB_REGISTER_WORDS];	/* in DWARF's order */
	u64 frame[STUB_FRAME_WORDS];
	u64 above[];				/* where the stack pointer was at the function's entry */
};

_Static_assert(sizeof(union stub_state) == sizeof(u64[STUB_STATE_WORDS]), "");
_Static_assert(sizeof(struct stub_call) == STUB_CALL_BYTES, "");
_Static_assert(offsetof(struct stub_header, frame.bytes) == STUB_HEADER_FRAME_BYTES, "");

#pragma GCC visibility push(hidden)

/* The tool fills this in before the stub is used. */
extern const struct stub_header memtap_header;

/* In assembly. It is where the borrowed function's call leads, and it calls memtap_after. */
void memtap_returned(void);

static u64 *slot_of(struct stub_call *call, unsigned slot)
{
	return call->above + STUB_CALL_PUSHES - slot;
}

static u64 *home_of(struct stub_call *call, int word)
{
	const struct stub_place *home = &memtap_header.frame.homes[word];

	return home->slot ? slot_of(call, home->slot) : &call->registers[home->number];
}

/* Has the assembly go to `target`, with this stack pointer. */
static void go_on(struct stub_call *call, u64 target, u64 *sp)
{
	call->registers[STUB_SP] = (u64)sp;
	sp[-1] = target;
}

#ifdef __aarch64__
/* These are pacia1716 and autia1716, which do nothing on a processor that cannot sign. */
#define WITH_SIGNATURE(call, hint)                                                    \
	do {                                                                          \
		register u64 address __asm__("x17") = (call)->registers[STUB_LINK_REGISTER]; \
		register u64 *cfa __asm__("x16") = (call)->above;                     \
                                                                                      \
		if (memtap_header.frame.is_signed)                                    \
			__asm__(hint : "+r"(address) : "r"(cfa));                     \
		(call)->registers[STUB_LINK_REGISTER] = address;                      \
	} while (0)

static void sign_return_address(struct stub_call *call) { WITH_SIGNATURE(call, "hint 8"); }
static void check_return_address(struct stub_call *call) { WITH_SIGNATURE(call, "hint 12"); }
static void set_return_address(struct stub_call *call, u64 *sp, u64 address) { call->registers[STUB_LINK_REGISTER] = address; }
#else
static void sign_return_address(struct stub_call *call) {}
static void check_return_address(struct stub_call *call) {}
static void set_return_address(struct stub_call *call, u64 *sp, u64 address) { *sp = address; }
#endif

/* Has the assembly call `target` from the borrowed frame. */
static void enter_frame(struct stub_call *call, const union stub_state *state, u64 target)
{
	const struct stub_frame *frame = &memtap_header.frame;
	u64 *sp = slot_of(call, frame->bytes / sizeof(u64)) - STUB_CALL_PUSHES;

	sign_return_address(call);
	for (const struct stub_place *saved = frame->saved; saved->slot; saved++)
		*slot_of(call, saved->slot) = call->registers[saved->number];
	for (int word = 0; word < STUB_STATE_WORDS; word++)
		*home_of(call, word) = state->words[word];
	call->registers[frame->base] = (u64)slot_of(call, frame->base_slot);
	call->registers[frame->link] = (u64)memtap_returned;
	set_return_address(call, sp, frame->return_address);
	go_on(call, target, sp);
}

/* Gives the caller its registers back, and gets the state. */
static void leave_frame(struct stub_call *call, union stub_state *state)
{
	for (int word = 0; word < STUB_STATE_WORDS; word++)
		state->words[word] = *home_of(call, word);
	for (const struct stub_place *saved = memtap_header.frame.saved; saved->slot; saved++)
		call->registers[saved->number] = *slot_of(call, saved->slot);
	check_return_address(call);
}
