// SPDX-License-Identifier: MIT OR Apache-2.0
/* malloc-stacks: weighs stacks by system calls, by allocator calls or by page faults. */
#include "gains.h"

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
