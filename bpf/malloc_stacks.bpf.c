// SPDX-License-Identifier: MIT OR Apache-2.0
/* malloc-stacks: weighs stacks by system calls, by allocator calls or by page faults. */
#include "calls.h"
#include "code_changes.h"
#include "kernel_stacks.h"
#include "populated.h"
#include "samples.h"

/* `weight` is that of the event, before any sampling. */
static __always_inline void add_whole_stack(void *ctx, u32 slot, struct process *process,
					    struct thread *thread, struct weight *weight)
{
	struct walk *walk = &thread->walk;
	struct kernel_stack *kernel;
	struct weight sampled;

	count(COUNT_EVENTS, 1);
	if (!weigh(weight->bytes, &sampled))
		return;
	weight->bytes = sampled.bytes;
	weight->count *= sampled.count;
	weight->time_ns *= sampled.count;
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

/* --source syscalls */

struct writable {
	u64 address, end, bytes;
	bool files_too;
};

static long add_if_writable(u32 index, struct writable *sum)
{
	struct mapping mapping = {};
	bool mapped = mapping_or_gap(sum->address, &mapping);
	u64 end = mapping.end > sum->address && mapping.end < sum->end ? mapping.end : sum->end;

	if (mapped && mapping.flags & VM_WRITE && (sum->files_too || is_anonymous(&mapping)))
		sum->bytes += end - sum->address;
	sum->address = end;
	return end == sum->end;
}

__noinline u64 writable_bytes(u64 start, u64 length, u32 files_too)
{
	struct writable sum = { start, start + page_round_up(length), 0, files_too };

	if (sum.end > start)
		bpf_loop(1 << 17, add_if_writable, &sum, 0);
	return sum.bytes;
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

/* --source faults */

static __always_inline void start_fault(u64 address, u64 error_code)
{
	/* Not gated, so that a fault under way when tracing begins has its start. */
	struct process *process = find_process(bpf_get_current_pid_tgid() >> 32);
	struct thread *thread = process && process->state != PROCESS_LEFT ? current_thread() : NULL;

	if (!thread)
		return;
	if (thread->fault.start_ns)
		take_back_if_unserviced(thread->fault.counted, thread->fault.serviced_before);
	/* Starts are counted so that the targets' share of the faults that the kernel skips can be told. */
	thread->fault.counted = gate.tracing && process->state == PROCESS_TRACED;
	if (thread->fault.counted)
		count(COUNT_FAULT_STARTS, 1);
	thread->fault.address = address;
	thread->fault.serviced_before = faults_serviced();
	thread->fault.may_copy = error_code & FAULT_PRESENT && error_code & FAULT_WRITE;
	start_counting_pages(&thread->mapped, process->space);
	/* To read the clock costs a little, and otherwise only whether there is a start matters. */
	thread->fault.start_ns = settings.times_faults ? bpf_ktime_get_ns() : 1;
}

static __always_inline void add_fault(struct bpf_perf_event_data *ctx, struct process *process, struct thread *thread,
				      bool major)
{
	bool has_start = thread->fault.start_ns && thread->fault.address == ctx->addr;
	u64 elapsed_ns = settings.times_faults ? bpf_ktime_get_ns() - thread->fault.start_ns : 0;

	if (has_start)
		count(COUNT_FAULT_ENDS, thread->fault.counted);
	if (!has_start && settings.times_faults)
		count(LOST_FAULT_START, 1);
	else if (elapsed_ns < settings.slower_ns || (settings.major_only && !major))
		count(COUNT_EVENTS, 1);
	else
		add_whole_stack(ctx, 1, process, thread,
				&(struct weight){ 1, has_start ? bytes_of_fault(thread) : PAGE_SIZE, elapsed_ns });
}

static __always_inline int end_fault(struct bpf_perf_event_data *ctx, bool major)
{
	struct process *process = current_target();
	struct thread *thread = process ? current_thread() : known_thread(bpf_get_current_pid_tgid());

	count(COUNT_PERF_RUNS, 1);
	if (!thread)
		return 0;
	if (process)
		add_fault(ctx, process, thread, major);
	thread->fault.start_ns = 0;
	pass_over_faults(thread);
	forget_if_exiting();
	return 0;
}

SEC("?perf_event")
int on_fault(struct bpf_perf_event_data *ctx)
{
	return end_fault(ctx, false);
}

/* With --major, --slower and --weight time, these two take the place of on_fault. */

SEC("?perf_event")
int on_minor(struct bpf_perf_event_data *ctx)
{
	return end_fault(ctx, false);
}

SEC("?perf_event")
int on_major(struct bpf_perf_event_data *ctx)
{
	return end_fault(ctx, true);
}

/* --source calls */

#define LARGEST_REQUEST (1ull << 47)

static __always_inline u64 size_at_entry(const u64 *registers, const struct site *site)
{
	if (site->sizing != SIZING_STRING)
		return requested_size(registers, site);
	if (!makes_string(registers, site))
		return 0;
	return string_size(argument(registers, site->size, 0), argument(registers, site->count, -1));
}

SEC("?uprobe")
int on_call(struct pt_regs *ctx)
{
	struct thread *thread;
	struct weight weight;
	struct walk *walk;
	struct hit hit;
	bool jumped_here, taken;
	u64 size;

	keep_thread_stack(ctx);
	if (!identify(ctx, &hit) || (hit.process->journal && stub_has_taken_over(hit.process)) ||
	    !(thread = current_thread()))
		return 0;
	walk = &thread->walk;
	copy_registers(walk->registers, ctx);
	if (hit.site->role == ROLE_UNREADABLE) {
		count(LOST_RESULT, 1);
		return 0;
	}
	size = size_at_entry(walk->registers, hit.site);
	if (!size && hit.site->sizing == SIZING_STRING)
		return 0;
	taken = weigh(size, &weight);
	if (!taken && !hit.site->tail_calls && hit.site->role != ROLE_FORWARD) {
		thread->last.tail_calls = false;
		remember_call(thread, return_slot(ctx, hit.site), size, false);
		count(COUNT_EVENTS, 1);
		return 0;
	}
	walk_from_entry(walk, ctx, &hit);
	if (walk->flags & (STACK_NESTED | STACK_FORWARDED)) {
		/* The nothrow operator new calls the plain one, which calls malloc. */
		if (!(walk->flags & STACK_NESTED) && hit.site->role == ROLE_FORWARD)
			remember_call(thread, walk->from.sp, size, true);
		return 0;
	}

	/* A tail call, as from realloc(NULL, n) to malloc, leaves no frame to be recognised. */
	jumped_here = thread->last.tail_calls && walk->outer_slot == walk->from.sp && thread->last.size == size &&
		      walk->outer_return == walk->first_return && thread->last.site != hit.site_index;
	thread->last.tail_calls = hit.site->tail_calls;
	if (jumped_here)
		return 0;
	remember_call(thread, walk->from.sp, size, true);
	thread->last.site = hit.site_index;

	count(COUNT_EVENTS, 1);
	if (size > LARGEST_REQUEST)
		weight.bytes = 0;
	if (taken)
		user_stack_id(hit.process, walk, &weight);
	return 0;
}
