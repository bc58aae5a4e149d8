/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Notices when a target maps, unmaps or moves code. */
#pragma once

#include "deadlines.h"
#include "journals.h"
#include "threads.h"

/* Fills lookup->mapping with as much as the mmap call tells. Only a fixed mapping's address is among that. */
__noinline int find_new_mapping(struct lookup *lookup)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct syscall call;
	u64 file = 0;

	if (!lookup)
		return false;
	current_syscall(&call);
	if (call.arg[3] & MAP_FIXED)
		return find_mapping(call.arg[0], &lookup->mapping) && lookup->mapping.flags & VM_EXEC;
	if (call.arg[3] & MAP_ANONYMOUS || (u32)call.arg[4] >= BPF_CORE_READ(task, files, fdt, max_fds))
		return false;
	bpf_probe_read_kernel(&file, sizeof(file), BPF_CORE_READ(task, files, fdt, fd) + (u32)call.arg[4]);
	lookup->mapping = (struct mapping){ .file = file };
	return file != 0;
}

/* A thread is stopped only for a file that the tool has yet to load, or has to act on. */
__noinline int announce_code(struct lookup *lookup)
{
	struct process *process = find_process(bpf_get_current_pid_tgid() >> 32);

	if (!lookup || !process)
		return 0;
	if (!lookup->entry.ready || lookup->entry.needs_tool || lookup->entry.id == FILE_UNKNOWN)
		ANNOUNCE(process, CHANGE_CODE_MAPPED, .file = lookup->entry.id, .held = stop_current());
	return 0;
}

/* Whether the call may have put other memory in the place of the program's own code. */
static __always_inline bool replaces_program(const struct syscall *call, struct mm_struct *mm)
{
	const u64 MREMAP_FIXED = 2;

	if (call->number == SYS_mremap && call->arg[3] & MREMAP_FIXED)
		return overlaps_program(mm, call->arg[4], call->arg[4] + call->arg[2]);
	return call->number == SYS_mmap && call->arg[3] & MAP_FIXED &&
	       overlaps_program(mm, call->arg[0], call->arg[0] + call->arg[1]);
}

__noinline int announce_move(void)
{
	struct process *process = find_process(bpf_get_current_pid_tgid() >> 32);

	if (process)
		ANNOUNCE(process, CHANGE_CODE_MOVED);
	return 0;
}

/* Whether an address that had code may have other code from now on. Call it before `code_pages` is renewed. */
static __always_inline bool has_lost_code(struct process *process, const struct syscall *call, u64 pages, bool maps_code)
{
	bool was_hidden = process->has_hidden_code;

	/* A JIT does this all the time, and mostly brings the same pages back. */
	if (call->number == SYS_mprotect) {
		process->has_hidden_code |= pages < process->code_pages;
		return false;
	}
	if (!maps_code)
		return pages < process->code_pages;
	process->has_hidden_code = false;
	return was_hidden || pages < process->code_pages + (page_round_up(call->arg[1]) >> PAGE_SHIFT);
}

/* A library that hooks a function does this first. The tool then gets to take a stub's jumps out of its way. */
__noinline int announce_writable_code(struct lookup *lookup, u64 address)
{
	if (!lookup || !find_mapping(address, &lookup->mapping) || !lookup->mapping.file)
		return 0;
	find_entry(lookup);
	return announce_code(lookup);
}

/* Starts a new epoch, which empties the rule cache, when code is mapped or unmapped. */
HOOK_WITH_SPARE("?tp_btf/mmap_lock_released", SKIP_OWN_CODE,
		on_code_change, struct mm_struct *mm)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct process *process;
	struct lookup *lookup;
	struct thread *thread;
	struct syscall call;
	bool writes, maps_code, unprotects, was_listed;

	current_syscall(&call);
	if (call.number < 0 || mm != task->mm)
		return 0;
	process = find_process(bpf_get_current_pid_tgid() >> 32);
	if (!process || process->state != PROCESS_TRACED)
		return 0;
	writes = lock_is_for_writing(ctx);
	maps_code = writes && call.number == SYS_mmap && call.arg[2] & PROT_EXEC;
	unprotects = call.number == SYS_mprotect && call.arg[2] & PROT_WRITE && mm->exec_vm < process->code_pages;
	was_listed = process->listed_epoch == process->epoch;
	/* A JIT that flips its pages with mprotect leaves each address in the same file. */
	if (maps_code || (mm->exec_vm < process->code_pages && call.number != SYS_mprotect))
		process->epoch = new_id();
	if (has_lost_code(process, &call, mm->exec_vm, maps_code))
		announce_lost_code(process);
	process->code_pages = mm->exec_vm;
	if (writes && replaces_program(&call, task->mm)) {
		announce_move();
		return 0;
	}
	if (!maps_code && !unprotects)
		return 0;

	thread = current_thread();
	if (!thread)
		return 0;
	lookup = &thread->walk.lookup;
	lookup->pid = process->pid;
	lookup->space = process->space;
	if (unprotects) {
		announce_writable_code(lookup, call.arg[0]);
	} else if (find_new_mapping(lookup)) {
		find_entry(lookup);
		/* To list all the code again after each library would be quadratic. */
		if (was_listed && lookup->mapping.vma && send_code(lookup))
			process->listed_epoch = process->epoch;
		announce_code(lookup);
	}
	/* A trace of the kernel's allocations has no other use for a thread's space, and little room for it. */
	if (settings.user_stacks)
		forget_thread(bpf_get_current_pid_tgid());
	return 0;
}
