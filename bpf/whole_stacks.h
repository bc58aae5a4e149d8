/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The stack of one of the kernel's allocations: its kernel frames, and on request those of the process beyond them.
 *
 * These hooks run inside the allocators, perhaps under their locks. So the scratch space is per CPU, where a thread's
 * own would first have to be allocated.
 */
#pragma once

#include "code_changes.h"
#include "kernel_stacks.h"
#include "slub.h"
#include "user_stacks.h"

/* It has the same slots as kernel_stacks. */
MAP(kernel_walks, PERCPU_ARRAY, u32, struct walk, 1, 0);

/* A process outside the tool's PID namespace has no number here, and its files cannot be found. */
__noinline int join_current(void)
{
	struct task_struct *task = bpf_get_current_task_btf();

	if (pid_in_own_namespace(task))
		join(task, PROCESS_TRACED);
	return 0;
}

/* NULL unless the stack goes on into a process. With no target, one that is not yet known is entered here. */
static __always_inline struct process *process_beyond(const struct kernel_stack *stack)
{
	const u32 PF_KTHREAD = 0x200000;
	struct task_struct *task = bpf_get_current_task_btf();

	if (!settings.user_stacks || stack->meaning.context == LANDMARK_NO_PROCESS || task->flags & PF_KTHREAD || is_exiting())
		return NULL;
	if (settings.selection == SELECT_ALL && !current_target())
		join_current();
	return current_target();
}

/* When the copies that have been sent would have been due, at their steady rate. */
u64 copies_due_ns;

/*
 * Until a file's table is loaded, each event from it sends a copy of the stack. The kernel can allocate a million
 * times a second, and so many copies would crowd the events themselves out of the buffer.
 */
__noinline int may_copy_stack(void)
{
	const u64 SECOND_NS = 1000000000, COPIES_A_SECOND = 2000;
	u64 now = bpf_ktime_get_ns(), due = copies_due_ns;

	if (due > now + SECOND_NS)
		return false;
	copies_due_ns = (due > now ? due : now) + SECOND_NS / COPIES_A_SECOND;
	return true;
}

/* Makes `key` stand for the kernel's frames and for the kind of memory too. One stack can serve several caches. */
static __always_inline void add_kernel_part(struct stack_key *key, const struct kernel_stack *stack)
{
	add_to_hash(key, stack->key.hash[0], stack->kind);
	add_to_hash(key, stack->key.hash[1], stack->cache);
}

__noinline int finish_record(struct kernel_stack *stack)
{
	struct kmem_cache___slub *cache;

	if (!stack)
		return 0;
	cache = (void *)stack->cache;
	add_kernel_part(&stack->record.key, stack);
	stack->record.memory = stack->kind;
	stack->record.cache[0] = 0;
	if (cache)
		bpf_probe_read_kernel_str(stack->record.cache, sizeof(stack->record.cache), BPF_CORE_READ(cache, name));
	return 0;
}

/* Call it after identify_kernel_stack, once the weight, the kind and the cache are filled in. */
static __always_inline u32 whole_stack_id(void *ctx, struct kernel_stack *stack, u32 slot)
{
	struct process *process = process_beyond(stack);
	struct walk *walk = process ? bpf_map_lookup_elem(&kernel_walks, &slot) : NULL;
	struct stack_key *key = &stack->record.key;
	u32 id;

	if (walk) {
		walk->end = END_COMPLETE;
		walk_from_kernel(walk, process);
		if (walk->end == END_DEFERRED && !may_copy_stack())
			walk = NULL;
	}
	if (walk) {
		add_python_frames(walk, false);
		*key = walk->key;
	} else {
		start_hash(key, process ? process->space : 0);
	}
	add_kernel_part(key, stack);
	id = known_stack(key, &stack->weight);
	if (id)
		return id;
	if (gate.stacks_full)
		return overflow(&stack->weight);

	/* A stack that was recognised has no frames yet. */
	if (!stack->depth)
		unwind_kernel(ctx, stack);
	if (!walk) {
		__builtin_memset(&stack->record, 0, sizeof(stack->record));
		stack->record.space = process ? process->space : 0;
		stack->record.end = process ? END_NO_TABLE : stack->depth ? END_COMPLETE : END_UNREADABLE;
		start_hash(key, stack->record.space);
	} else if (!record_stack(process, walk, &stack->record)) {
		return overflow(&stack->weight);
	}
	finish_record(stack);
	return send_with_kernel_frames(stack, &stack->weight);
}
