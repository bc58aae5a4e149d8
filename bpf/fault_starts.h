/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The hooks at the start of a page fault. */
#pragma once

#include "arch.h"
#include "target.h"

/* Bits of a page fault's error code. */
enum { FAULT_PRESENT = 1, FAULT_WRITE = 2 };

/* The program that includes this defines it. */
static __always_inline void start_fault(u64 address, u64 error_code);

static __always_inline u64 faults_serviced(void)
{
	struct task_struct *task = bpf_get_current_task_btf();

	return FIELD(task, min_flt) + FIELD(task, maj_flt);
}

/*
 * A target's fault that has a start and no end was skipped by the kernel, unless it was never serviced, as when it
 * raised SIGSEGV. Call this at a thread's next start if the last one has had no end.
 */
static __always_inline void take_back_if_unserviced(bool was_counted, u64 serviced_before)
{
	if (was_counted && serviced_before == faults_serviced())
		count(COUNT_FAULT_STARTS, -1);
}

#if HAS_FAULT_TRACEPOINTS

SEC("?tp_btf/page_fault_user")
int BPF_PROG(on_user_fault, unsigned long address, struct pt_regs *regs, unsigned long error_code)
{
	start_fault(address, error_code);
	return 0;
}

SEC("?tp_btf/page_fault_kernel")
int BPF_PROG(on_kernel_fault, unsigned long address, struct pt_regs *regs, unsigned long error_code)
{
	/* Such a fault is never serviced, and may interrupt one that is. A helper that reads the count raises it meanwhile. */
	if (FIELD(bpf_get_current_task_btf(), pagefault_disabled) == IS_BASIC)
		start_fault(address, error_code);
	return 0;
}

#else

/* It cannot tell whether the page was present, and so says that it was. */
SEC("?perf_event")
int on_any_fault(struct bpf_perf_event_data *ctx)
{
	count(COUNT_PERF_RUNS, 1);
	if (settings.selection == SELECT_ALL || find_process(bpf_get_current_pid_tgid() >> 32))
		start_fault(ctx->addr, FAULT_PRESENT | (is_write_fault(ctx) ? FAULT_WRITE : 0));
	return 0;
}

#endif
