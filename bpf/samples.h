/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* --in-process: takes what the stub in a target has to tell. */
#pragma once

#include "user_stacks.h"

/* This and send_change are apart, to keep their records off BPF's small stack while the target's is walked. */
static __noinline void send_sample(const struct process *process, const struct stub_event *event, u32 stack)
{
	struct sample_record record = {
		RECORD_SAMPLE, event->level, event->floor, 0, process->space, event->address, event->size, event->interval,
		stack,
	};

	send(&record, sizeof(record));
}

static __noinline void send_change(const struct process *process, const struct stub_event *event)
{
	struct block_record record = { RECORD_BLOCK };

	record.space = process->space;
	record.tid = bpf_get_current_pid_tgid();
	switch (event->kind) {
	case STUB_FREED:
	case STUB_RESIZING:
		record.event = event->kind == STUB_FREED ? BLOCK_FREED : BLOCK_RESIZING;
		record.address = event->address;
		break;
	case STUB_RESIZED:
	case STUB_KEPT:
		record.event = event->kind == STUB_KEPT ? BLOCK_KEPT : BLOCK_RESIZED;
		record.old_address = event->address;
		record.stack = STACK_UNTRACKED;
		break;
	case STUB_FREED_ALL:
		count(COUNT_RELEASE_ALL, 1);
		return;
	default:
		count(LOST_SAMPLE, 1);
		return;
	}
	send(&record, sizeof(record));
}

/* The stack is walked as if from the entry of the function that was called. */
static __always_inline void take_sample(struct process *process, const struct stub_event *event)
{
	struct thread *thread = current_thread();
	struct weight nothing = {};
	struct walk *walk;

	if (!thread)
		return;
	walk = &thread->walk;
	if (bpf_probe_read_user(walk->registers, sizeof(walk->registers), (void *)event->registers)) {
		count(LOST_RESULT, 1);
		return;
	}
	start_at(walk, process, event->entry, event->sp, STACK_ENTRY);
	hash_stack(walk);
	/* The program's own call has had its chance of being sampled. */
	if (walk->flags & STACK_NESTED)
		return;
	if (event->kind == STUB_UNREAD) {
		count(LOST_RESULT, 1);
		return;
	}
	if (!walk->first_return && walk->end == END_UNREADABLE)
		count(LOST_CALLER, 1);
	count(COUNT_EVENTS, 1);
	send_sample(process, event, user_stack_id(process, walk, &nothing));
}

/* The cookie is what a trap costs the target, in nanoseconds. */
SEC("?uprobe")
int on_stub(struct pt_regs *ctx)
{
	struct process *process;
	struct stub_event event;

	keep_thread_stack(ctx);
	process = current_target();
	if (!process)
		return 0;
	count(COUNT_PROBE_NS, bpf_get_attach_cookie(ctx));
	if (bpf_probe_read_user(&event, sizeof(event), (void *)first_argument(ctx))) {
		count(LOST_RESULT, 1);
		return 0;
	}
	if (event.kind == STUB_SAMPLED || event.kind == STUB_UNREAD)
		take_sample(process, &event);
	else
		send_change(process, &event);
	return 0;
}
