/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What BPF does for the ptracer, the process that has targets under ptrace (src/target/ptracer). */
#pragma once

#include "target.h"

/*
 * Under our ptrace, any signal stops the thread. This sends one that the target ignores,
 * so nothing comes of it if the ptracer dies first.
 */
static __always_inline bool stop_current(void)
{
	enum { SIGURG = 23, SIGWINCH = 28 };
	struct task_struct *task = bpf_get_current_task_btf();
	struct sighand_struct *handlers = task->sighand;
	u64 blocked = task->blocked.sig[0];

	if (!is_held(task))
		return false;
	if (!(blocked >> (SIGURG - 1) & 1) &&
	    (u64)BPF_CORE_READ(handlers, action[SIGURG - 1].sa.sa_handler) <= 1)
		return !bpf_send_signal_thread(SIGURG);
	if (!(blocked >> (SIGWINCH - 1) & 1) &&
	    (u64)BPF_CORE_READ(handlers, action[SIGWINCH - 1].sa.sa_handler) <= 1)
		return !bpf_send_signal_thread(SIGWINCH);
	return false;
}

/*
 * When a held thread's wait would have timed out, on the monotonic clock. The ptracer restarts a wait that
 * a stop has broken, and nothing in /proc tells it how much time was left. But a thread that wakes early
 * cancels the timer on its own stack, and that has the deadline.
 */
MAP(deadlines, HASH, u32, u64, 4096, BPF_F_NO_PREALLOC);

static __always_inline bool is_broken_wait(u64 timer)
{
	const u64 JOBCTL_TRAP_STOP = 1 << 19;
	struct task_struct *task = bpf_get_current_task_btf();
	u64 pending;

	if (!is_held(task) || timer - (u64)BPF_CORE_READ(task, stack) >= KERNEL_STACK_BYTES)
		return false;
	/* Otherwise no stop follows, at which the ptracer would take the deadline. */
	pending = task->pending.signal.sig[0] | task->signal->shared_pending.signal.sig[0];
	return pending & ~task->blocked.sig[0] || task->jobctl & JOBCTL_TRAP_STOP;
}

static __always_inline void note_deadline(u64 deadline_ns)
{
	u32 tid = pid_in_own_namespace(bpf_get_current_task_btf());

	bpf_map_update_elem(&deadlines, &tid, &deadline_ns, BPF_ANY);
}

SEC("?raw_tp/hrtimer_cancel")
int on_precise_timer(u64 *ctx)
{
	struct hrtimer *timer = (void *)ctx[0];

	if (is_broken_wait(ctx[0]))
		note_deadline(BPF_CORE_READ(timer, _softexpires));
	return 0;
}

SEC("?raw_tp/timer_cancel")
int on_coarse_timer(u64 *ctx)
{
	struct timer_list *timer = (void *)ctx[0];

	if (is_broken_wait(ctx[0]))
		note_deadline(bpf_ktime_get_ns() + (BPF_CORE_READ(timer, expires) - bpf_jiffies64()) * settings.tick_ns);
	return 0;
}
