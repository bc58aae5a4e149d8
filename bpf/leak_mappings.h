/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* mem-leak: the ranges that a process maps and unmaps. */
#pragma once

#include "code_changes.h"
#include "user_stacks.h"

static __always_inline void send_range(enum range_event event, struct process *process, u64 address, u64 size,
				       u32 stack, bool in_allocator)
{
	struct range_record record = {
		RECORD_RANGE, event, in_allocator, process->space, address, size, stack, bpf_get_current_pid_tgid(),
	};

	send_stamp(process);
	send(&record, sizeof(record));
}

HOOK_WITH_SPARE("?tp_btf/mmap_lock_acquire_returned", SKIP_OWN_EVENT,
		on_lock, struct mm_struct *mm)
{
	struct process *process = lock_is_for_writing(ctx) ? current_target() : NULL;
	struct thread *thread;
	struct syscall call;

	if (!process || mm != bpf_get_current_task_btf()->mm)
		return 0;
	current_syscall(&call);
	if (call.number == SYS_munmap || call.number == SYS_mremap)
		send_range(RANGE_LEAVING, process, call.arg[0], page_round_up(call.arg[1]), 0, 0);
	else if (call.number == SYS_brk && (thread = current_thread()))
		thread->old_break = mm->brk;
	return 0;
}

/* Global, so that its locals are not on the stack under the walk. */
__noinline int is_shared_memory(u64 address)
{
	struct mapping mapping = {};

	return find_mapping(address, &mapping) && is_nameless_shared(&mapping);
}

HOOK_WITH_SPARE("?tp_btf/sys_exit", SKIP_OWN_EVENT,
		on_syscall_exit, struct pt_regs *regs, long result)
{
	const u64 MREMAP_DONTUNMAP = 4;
	bool failed = (u64)result >= -4095ull;
	struct weight weight = { 1 };
	enum range_event event = RANGE_MAPPED;
	struct process *process;
	struct thread *thread;
	struct syscall call;
	u64 start = result, size;
	bool nested;

	current_syscall(&call);
	if (call.number != SYS_mmap && call.number != SYS_munmap && call.number != SYS_mremap &&
	    call.number != SYS_brk)
		return 0;
	if (!(process = current_target()) || !(thread = current_thread()))
		return 0;
	size = page_round_up(call.arg[1]);

	if (call.number == SYS_munmap || (call.number == SYS_mremap && failed)) {
		send_range(failed ? RANGE_KEPT : RANGE_LEFT, process, call.arg[0], size, 0, 0);
		return 0;
	}
	if (failed)
		return 0;
	if (call.number == SYS_mremap) {
		event = call.arg[3] & MREMAP_DONTUNMAP ? RANGE_COPIED : RANGE_MOVED;
		size = page_round_up(call.arg[2]);
	} else if (call.number == SYS_brk) {
		if (!thread->old_break || (u64)result <= thread->old_break)
			return 0;
		start = thread->old_break;
		size = result - start;
		event = RANGE_BREAK;
		thread->old_break = 0;
	} else if (!(call.arg[3] & MAP_ANONYMOUS) && !(call.arg[3] & MAP_SHARED && is_shared_memory(start))) {
		send_range(RANGE_REPLACED, process, start, size, 0, 0);
		return 0;
	}
	walk_from_kernel(&thread->walk, process);
	nested = thread->walk.flags & STACK_NESTED;
	send_range(event, process, start, size, user_stack_id(process, &thread->walk, &weight), nested);
	return 0;
}
