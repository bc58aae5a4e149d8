/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Pairs the two ends of a page fault. fault_starts.h sees its start; the software perf
 * counters for minor and major faults fire once it has been serviced, retries included.
 */
#pragma once

#include "fault_starts.h"
#include "target.h"

struct fault {
	u64 start_ns;		/* 0 outside a fault */
	u64 address;
	u64 serviced_before;
	u32 error_code;
	u16 dropped_file_page;
	u16 counted;		/* in COUNT_FAULT_STARTS */
};

MAP(threads, HASH, u32, struct fault, 65536, BPF_F_NO_PREALLOC);

static __always_inline void forget_thread(u32 tid)
{
	bpf_map_delete_elem(&threads, &tid);
}

static __always_inline void start_fault(u64 address, u64 error_code)
{
	u64 ids = bpf_get_current_pid_tgid();
	struct fault started = { 0, address, faults_serviced(), error_code }, *fault;
	u32 tid = ids;

	/* Not gated, so that a fault under way when tracing begins has its start. */
	if (settings.selection != SELECT_ALL && !find_process(ids >> 32))
		return;
	started.counted = gate.tracing;
	if (started.counted)
		count(COUNT_FAULT_STARTS, 1);
	fault = bpf_map_lookup_elem(&threads, &tid);
	if (fault && fault->start_ns)
		take_back_if_unserviced(fault->counted, fault->serviced_before);
	started.start_ns = bpf_ktime_get_ns();
	if (fault)
		*fault = started;
	else if (bpf_map_update_elem(&threads, &tid, &started, BPF_NOEXIST))
		count(LOST_THREAD, 1);
}

static __always_inline struct fault *fault_under_way(void)
{
	u32 tid = bpf_get_current_pid_tgid();
	struct fault *fault = bpf_map_lookup_elem(&threads, &tid);

	return fault && fault->start_ns ? fault : NULL;
}

/* False if the fault is not to be reported. */
static __always_inline bool end_fault(struct bpf_perf_event_data *ctx, struct fault *ended)
{
	struct fault *fault = fault_under_way();

	count(COUNT_PERF_RUNS, 1);
	if (!fault || fault->address != ctx->addr) {
		if (current_is_traced())
			count(LOST_FAULT_START, 1);
		return false;
	}
	*ended = *fault;
	fault->start_ns = 0;
	count(COUNT_FAULT_ENDS, ended->counted);
	forget_if_exiting();
	return current_is_traced();
}
