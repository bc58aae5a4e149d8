/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * How the stub gets the tool's attention, mostly to have a new stack taken.
 *
 * With BPF it traps. Without, a trap would kill the process if the tool had died, and the stub cannot copy a stack
 * whose end it does not know. So it puts a question into the journal, and waits while the tool's clerk reads the stack
 * from outside (src/source/stub/clerk.rs). Once one thread has waited in vain, none waits until the clerk is back.
 */
#pragma once

#include "common.h"

/* Does nothing, at an instruction that carries a probe. */
void memtap_trap(const struct stub_trap *trap);

static bool is_overdue(u64 since)
{
	u64 now = coarse_time();

	return !now || now - since >= LOAD(journal()->controls.patience) || LOAD(journal()->controls.is_clerk_away);
}

/* NULL if no slot comes free in time. */
static u64 *post(u64 question, u64 first_slot)
{
	u64 since = coarse_time();

	for (u64 i = first_slot; !is_overdue(since); i++) {
		u64 *slot = &journal()->questions[i % JOURNAL_QUESTIONS];

		if (!LOAD(*slot) && replace(slot, 0, question)) {
			ADD(journal()->controls.questions_asked, 1);
			return slot;
		}
		pause_a_moment();
	}
	return NULL;
}

static bool await_answer(u64 *slot, u64 question)
{
	u64 since = coarse_time();

	while (ACQUIRE(*slot) == question) {
		/* Whichever side empties the slot decides whether the clerk's copy counts. */
		if (is_overdue(since) && replace(slot, question, 0))
			return false;
		pause_a_moment();
	}
	return true;
}

static __attribute__((noinline)) bool ask(const struct stub_trap *trap)
{
	/* The ticket tells this question from an earlier one at the same place on the stack. */
	u64 question = (u64)trap | trap->ticket << STUB_KEY_BITS, *slot;

	if (LOAD(journal()->controls.is_clerk_away))
		return false;
	slot = post(question, trap->ticket);
	if (slot && await_answer(slot, question))
		return true;
	STORE(journal()->controls.is_clerk_away, true);
	return false;
}

/* False if the tool has not heard. */
static bool reach_tool(const struct stub_trap *trap)
{
	if (LOAD(journal()->controls.has_clerk))
		return ask(trap);
	memtap_trap(trap);
	return true;
}

static bool trap(enum stub_trap_kind kind)
{
	struct stub_trap trap;

	trap.kind = kind;
	trap.controls = (u64)&journal()->controls;
	trap.ticket = 0;
	return reach_tool(&trap);
}
