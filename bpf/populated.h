/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The pages that a system call has the kernel bring in, as MAP_POPULATE, mlock and direct I/O do.
 *
 * The processor takes no fault for them, so no hook on faults fires. But the kernel counts them among the thread's
 * faults, and holds the mmap lock for reading meanwhile. So they are what that count has risen by under the lock.
 */
#pragma once

#include "fault_sizes.h"
#include "fault_starts.h"

/* The faults so far have been dealt with. A real one can come under the lock too, so its end calls this. */
static __always_inline void pass_over_faults(struct thread *thread)
{
	thread->populating.serviced_before = faults_serviced();
	thread->populating.major_before = FIELD(bpf_get_current_task_btf(), maj_flt);
}

static __always_inline void start_populating(struct thread *thread, u32 space)
{
	pass_over_faults(thread);
	start_counting_pages(&thread->mapped, space);
	thread->populating.locked_ns = settings.times_faults ? bpf_ktime_get_ns() : 1;
}

/* Call it whenever the thread releases the lock. False if there is nothing to report. */
TAKES_POINTERS int end_populating(struct thread *thread, u32 was_for_writing, struct weight *total)
{
	u64 faults, major, start_ns, now_ns, call_hash;
	struct syscall call;

	if (!thread || !total)
		return false;
	current_syscall(&call);
	call_hash = mix(mix(call.number, call.arg[0]), call.arg[1]);
	faults = thread->populating.locked_ns ? faults_serviced() - thread->populating.serviced_before : 0;
	major = FIELD(bpf_get_current_task_btf(), maj_flt) - thread->populating.major_before;
	now_ns = settings.times_faults ? bpf_ktime_get_ns() : 1;
	/*
	 * A major fault lets go of the lock while it waits, and is counted once it has the lock again. mmap and mlock then
	 * start the fault afresh, so the kernel takes it for a minor one. But they change the mapping, and then let go of
	 * the lock only for such a wait and at the end. So each release after their second follows a wait.
	 */
	if (was_for_writing)
		thread->populating.releases = 1;
	else if (call_hash != thread->populating.call_hash)
		thread->populating.releases = 0;
	else if (thread->populating.releases && ++thread->populating.releases > 2 && !major)
		major = 1;
	start_ns = thread->populating.locked_ns;
	if (!IS_BASIC && major && call_hash == thread->populating.call_hash)
		start_ns = thread->populating.released_ns;
	thread->populating.locked_ns = 0;
	thread->populating.released_ns = now_ns;
	thread->populating.call_hash = call_hash;
	if (!faults)
		return false;
	*total = (struct weight){ faults, pages_mapped(&thread->mapped), now_ns - start_ns };
	/* The faults are not seen one by one. The major ones are given all the time, and their share of the pages. */
	if (settings.major_only) {
		total->count = major;
		total->bytes = total->bytes * major / faults;
	}
	total->bytes <<= PAGE_SHIFT;
	return total->count && total->time_ns / (major ?: faults) >= settings.slower_ns;
}
