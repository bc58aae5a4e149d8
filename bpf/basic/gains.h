/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * malloc-stacks: the memory that a system call gains or brings in. The mmap lock has no tracepoints here, so the
 * hooks are at the two ends of every system call.
 */
#pragma once

#include "copied_stacks.h"
#include "populated.h"
#include "writable.h"

/* What was writable beforehand, of what the call may make so. False if it can gain nothing. */
static __always_inline bool measure_before(const struct syscall *call, u64 *bytes)
{
	const u64 MREMAP_DONTUNMAP = 4;
	struct mapping mapping = {};

	switch (call->number) {
	case SYS_brk:
		*bytes = page_round_up(FIELD(bpf_get_current_task_btf(), mm, brk));
		return call->arg[0];
	case SYS_mremap:
		*bytes = call->arg[3] & MREMAP_DONTUNMAP ? 0 : page_round_up(call->arg[1]);
		return find_mapping(call->arg[0], &mapping) && is_anonymous(&mapping) &&
		       (mapping.flags & (VM_WRITE | VM_SHARED)) == VM_WRITE;
	case SYS_mmap:
		if (!(call->arg[2] & PROT_WRITE) || !(call->arg[3] & MAP_ANONYMOUS))
			return false;
		*bytes = call->arg[3] & MAP_FIXED ? writable_bytes(call->arg[0], call->arg[1], true) : 0;
		return true;
	case SYS_mprotect:
	case SYS_pkey_mprotect:
		if (!(call->arg[2] & PROT_WRITE))
			return false;
		*bytes = writable_bytes(call->arg[0], call->arg[1], false);
		return true;
	}
	return false;
}

/* Other threads change the process's totals meanwhile, so this goes by the call's arguments. */
static __always_inline u64 measure_after(const struct syscall *call, u64 result)
{
	bool has_failed = result >= -4095ull;

	switch (call->number) {
	case SYS_brk:
		return page_round_up(result);
	case SYS_mremap:
		return has_failed ? 0 : page_round_up(call->arg[2]);
	case SYS_mmap:
		return has_failed ? 0 : page_round_up(call->arg[1]);
	}
	return writable_bytes(call->arg[0], call->arg[1], false);
}

SEC("?raw_tp/sys_enter")
int on_lock(u64 *ctx)
{
	struct process *process = current_target();
	struct thread *thread;
	struct syscall call;

	/* The tool's own next system call sets this, before tracing begins. */
	if (!registers_offset)
		registers_offset = ctx[0] - (u64)FIELD(bpf_get_current_task_btf(), stack);
	if (!process || !(thread = current_thread()))
		return 0;
	if (settings.weighs_faults) {
		start_populating(thread, process->space);
		return 0;
	}
	current_syscall(&call);
	thread->before_lock.is_set = measure_before(&call, &thread->before_lock.bytes);
	return 0;
}

static __always_inline bool end_measuring(struct thread *thread, u64 result, struct weight *gain)
{
	struct syscall call;
	u64 after;

	if (!thread->before_lock.is_set)
		return false;
	thread->before_lock.is_set = false;
	current_syscall(&call);
	after = measure_after(&call, result);
	*gain = (struct weight){ 1, after - thread->before_lock.bytes };
	return after > thread->before_lock.bytes;
}

SEC("?raw_tp/sys_exit")
int on_unlock(u64 *ctx)
{
	struct process *process = current_target();
	struct thread *thread = process ? known_thread(bpf_get_current_pid_tgid()) : NULL;
	struct weight weight = {};

	if (thread && (settings.weighs_faults ? end_populating(thread, false, &weight) :
						end_measuring(thread, ctx[1], &weight)))
		add_whole_stack(ctx, 0, process, thread, &weight);
	return 0;
}

/* Starts a new epoch, in which the code is listed again, when the process has more code or other code. */
SEC("?raw_tp/sys_exit")
int on_code_change(u64 *ctx)
{
	struct process *process = find_process(bpf_get_current_pid_tgid() >> 32);
	struct syscall call;
	u64 pages;

	if (!process || process->state != PROCESS_TRACED)
		return 0;
	current_syscall(&call);
	pages = FIELD(bpf_get_current_task_btf(), mm, exec_vm);
	/* A JIT that flips its pages with mprotect mostly brings the same ones back. */
	if (pages > process->code_pages || (call.number == SYS_mmap && call.arg[2] & PROT_EXEC)) {
		process->epoch = new_id();
		process->code_pages = pages;
	}
	return 0;
}
