/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The traps of the stub in a target. Nearly all are for a stack that it does not recognise. */
#pragma once

#include "journals.h"
#include "user_stacks.h"

/* Until the tool has taught the stub a stack, each of its calls traps. So a run of traps wakes the tool. */
#define TRAPS_TO_WAKE 64

/* A signal frame, a guess, or the end of a fiber that has no outermost frame may lead to memory that is freed sooner. */
static __always_inline bool has_kept_to_its_stack(const struct walk *walk)
{
	return walk->end <= END_TOO_DEEP && !(walk->flags & (STACK_PAST_SIGNAL | STACK_GUESSED));
}

/* This is apart, to keep its record off BPF's small stack while the target's is walked. */
static __noinline void send_ticket(const struct stub_trap *trap, struct walk *walk, u32 stack)
{
	struct ticket_record record = {
		RECORD_TICKET, !!(walk->flags & STACK_NESTED), 0, walk->lookup.space, trap->ticket, stack, trap->sp,
	};
	struct mapping *mapping = &walk->lookup.mapping;

	if (trap->kind == STUB_NEW_TOP && has_kept_to_its_stack(walk) && find_mapping(trap->sp, mapping))
		record.top = walk->at.sp < mapping->end ? walk->at.sp : mapping->end;
	send(&record, sizeof(record));
	/* Nothing can be taught of a stack with interpreted or generated frames. */
	if (trap->ticket % TRAPS_TO_WAKE == 0 && !walk->python.frames && !walk->generated.steps)
		wake_tool();
}

/* The stack is walked as if from the entry of the function that was called. */
static __always_inline void take_stack(struct process *process, const struct stub_trap *trap)
{
	struct thread *thread = current_thread();
	struct weight nothing = {};
	struct walk *walk;

	if (!thread)
		return;
	walk = &thread->walk;
	if (bpf_probe_read_user(walk->registers, sizeof(walk->registers), (void *)trap->registers)) {
		count(LOST_RESULT, 1);
		return;
	}
	start_at(walk, process, trap->entry, trap->sp, STACK_ENTRY | STACK_FOR_STUB);
	/* In each round the tool needs the frames again, to teach from. */
	walk->from.round = trap->round;
	/* To recognise a stack does not show where it ends. */
	if (trap->kind == STUB_NEW_TOP) {
		walk->memo.window.bytes = 0;
		walk_stack(walk, TO_HASH);
	} else {
		hash_stack(walk);
	}
	if (trap->kind == STUB_UNREAD) {
		count(LOST_RESULT, !(walk->flags & STACK_NESTED));
		return;
	}
	if (!walk->first_return && walk->end == END_UNREADABLE)
		count(LOST_CALLER, 1);
	send_ticket(trap, walk, user_stack_id(process, walk, &nothing));
}

/* The cookie is what a trap costs the target, in nanoseconds. */
SEC("?uprobe")
int on_stub(struct pt_regs *ctx)
{
	struct process *process;
	struct stub_trap trap;

	keep_thread_stack(ctx);
	process = current_target();
	if (!process)
		return 0;
	count(COUNT_PROBE_NS, bpf_get_attach_cookie(ctx));
	if (bpf_probe_read_user(&trap, sizeof(trap), (void *)first_argument(ctx))) {
		count(LOST_RESULT, 1);
		return 0;
	}
	process->journal = trap.controls;
	if (trap.kind <= STUB_UNREAD)
		take_stack(process, &trap);
	else if (trap.kind == STUB_WAKE)
		wake_tool();
	else
		count(trap.kind == STUB_FREED_ALL ? COUNT_RELEASE_ALL : LOST_SAMPLE, 1);
	return 0;
}
