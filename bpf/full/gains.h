/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* malloc-stacks: the stack of an event, and the memory that a system call gains or brings in. */
#pragma once

#include "code_changes.h"
#include "counted_calls.h"
#include "kernel_stacks.h"
#include "populated.h"
#include "writable.h"

/* `weight` is that of the event, before any sampling. */
static __always_inline void add_whole_stack(void *ctx, u32 slot, struct process *process,
					    struct thread *thread, struct weight *weight)
{
	struct walk *walk = &thread->walk;
	struct kernel_stack *kernel;

	if (!is_sample(weight))
		return;
	kernel = kernel_scratch(slot);
	if (!kernel)
		return;
	unwind_kernel(ctx, kernel);
	walk_from_kernel(walk, process);
	add_python_frames(walk, false);
	hash_kernel_frames(kernel, 0, &walk->key);
	if (known_stack(&walk->key, weight))
		return;
	if (!record_stack(process, walk, &kernel->record)) {
		overflow(weight);
		return;
	}
	hash_kernel_frames(kernel, 0, &kernel->record.key);
	send_with_kernel_frames(kernel, weight);
}

#define NOT_COUNTED -1ull

/*
 * A figure that grows by the anonymous memory that the call makes writable. It is taken
 * twice under the mmap lock, so other threads cannot disturb it, a failed call changes
 * nothing, and no other system call pays for a hook.
 */
static __always_inline u64 measure(const struct syscall *call, struct mm_struct *mm)
{
	switch (call->number) {
	case SYS_brk:
	case SYS_mremap:
		return mm->data_vm << PAGE_SHIFT;
	case SYS_mmap:
		if (!(call->arg[2] & PROT_WRITE) || !(call->arg[3] & MAP_ANONYMOUS))
			return NOT_COUNTED;
		if (call->arg[3] & MAP_FIXED)
			return writable_bytes(call->arg[0], call->arg[1], true);
		return mm->total_vm << PAGE_SHIFT;
	case SYS_mprotect:
	case SYS_pkey_mprotect:
		return call->arg[2] & PROT_WRITE ? writable_bytes(call->arg[0], call->arg[1], false) : NOT_COUNTED;
	}
	return NOT_COUNTED;
}

HOOK_WITH_SPARE("?tp_btf/mmap_lock_acquire_returned", SKIP_OWN_EVENT,
		on_lock, struct mm_struct *mm)
{
	struct mapping mapping = {};
	struct process *process;
	struct thread *thread;
	struct syscall call;
	u64 before;

	/* Mappings change under the lock for writing, and are populated under that for reading. */
	if (lock_is_for_writing(ctx) == settings.weighs_faults || mm != bpf_get_current_task_btf()->mm)
		return 0;
	current_syscall(&call);
	process = call.number >= 0 ? current_target() : NULL;
	if (!process)
		return 0;
	if (settings.weighs_faults) {
		/* A thread takes the lock once more as it exits, when it has been forgotten already. */
		thread = is_exiting() ? NULL : current_thread();
		if (thread)
			start_populating(thread, process->space);
		return 0;
	}
	before = measure(&call, mm);
	if (call.number == SYS_mremap && !(find_mapping(call.arg[0], &mapping) && is_anonymous(&mapping)))
		before = NOT_COUNTED;
	thread = current_thread();
	if (thread) {
		thread->before_lock.bytes = before;
		thread->before_lock.is_set = before != NOT_COUNTED;
	}
	return 0;
}

/* False if the call has gained nothing. */
static __always_inline bool end_measuring(struct thread *thread, struct mm_struct *mm, struct weight *gain)
{
	struct syscall call;
	u64 after;

	if (!thread->before_lock.is_set)
		return false;
	thread->before_lock.is_set = false;
	current_syscall(&call);
	after = measure(&call, mm);
	*gain = (struct weight){ 1, after - thread->before_lock.bytes };
	return after != NOT_COUNTED && after > thread->before_lock.bytes;
}

HOOK_WITH_SPARE("?tp_btf/mmap_lock_released", SKIP_OWN_EVENT,
		on_unlock, struct mm_struct *mm)
{
	struct process *process = settings.weighs_faults || lock_is_for_writing(ctx) ? current_target() : NULL;
	struct thread *thread = process ? known_thread(bpf_get_current_pid_tgid()) : NULL;
	struct weight weight = {};

	if (!thread || mm != bpf_get_current_task_btf()->mm)
		return 0;
	if (settings.weighs_faults ? end_populating(thread, lock_is_for_writing(ctx), &weight) :
				     end_measuring(thread, mm, &weight))
		add_whole_stack(ctx, is_spare ? 2 : 0, process, thread, &weight);
	return 0;
}
