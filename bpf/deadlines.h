/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What BPF does for the ptracer, the process that has targets under ptrace (src/target/ptracer). */
#pragma once

#include "target.h"

/*
 * Under our ptrace, any signal stops the thread. This sends one that the target ignores,
 * so nothing comes of it if the ptracer dies first. It is none of those in `awaited`.
 */
static __always_inline bool stop_current_without(u64 awaited)
{
	enum { SIGURG = 23, SIGWINCH = 28 };
	struct task_struct *task = bpf_get_current_task_btf();
	struct sighand_struct *handlers = task->sighand;
	u64 blocked = task->blocked.sig[0] | awaited;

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

static __always_inline bool stop_current(void)
{
	return stop_current_without(0);
}

/* The stop that is expected does not come if another thread takes the signal, so this may be of an earlier call. */
struct deadline {
	u64 ns;
	s64 syscall;
};

/*
 * When a held thread's wait would have timed out, on the monotonic clock. The ptracer restarts a wait that
 * a stop has broken, and nothing in /proc tells it how much time was left. But a thread that wakes early
 * cancels the timer on its own stack, and that has the deadline.
 */
MAP(deadlines, HASH, u32, struct deadline, 4096, BPF_F_NO_PREALLOC);

static __always_inline bool is_timer_of_held_thread(u64 timer)
{
	struct task_struct *task = bpf_get_current_task_btf();

	return is_held(task) && timer - (u64)BPF_CORE_READ(task, stack) < KERNEL_STACK_BYTES;
}

/*
 * The ptracer takes a deadline at the thread's next stop, so none is noted without one. `shared` are the signals that
 * the thread may take besides its own.
 */
static __always_inline bool has_stop_ahead(u64 shared)
{
	const u64 JOBCTL_TRAP_STOP = 1 << 19;
	struct task_struct *task = bpf_get_current_task_btf();

	return (task->pending.signal.sig[0] | shared) & ~task->blocked.sig[0] || task->jobctl & JOBCTL_TRAP_STOP;
}

static __always_inline u64 signals_for_any_thread(void)
{
	return bpf_get_current_task_btf()->signal->shared_pending.signal.sig[0];
}

/*
 * A signal that the process ignores is queued only because the process is held. It wakes every thread that begins a
 * sigtimedwait meanwhile, and only the one that takes it stops. The others would fail with EINTR, so this stops them
 * too, for the ptracer to restart their calls. Returns whether a stop follows.
 */
static __always_inline bool stop_wait_for_signals(const struct syscall *call)
{
	u64 pending = bpf_get_current_task_btf()->pending.signal.sig[0] | signals_for_any_thread();
	u64 awaited;

	if (bpf_probe_read_user(&awaited, sizeof(awaited), (void *)call->arg[0]))
		return has_stop_ahead(signals_for_any_thread());
	/* The call itself takes such a signal, with no stop. */
	if (pending & awaited)
		return false;
	return has_stop_ahead(0) || stop_current_without(awaited) || has_stop_ahead(signals_for_any_thread());
}

static __always_inline void note_if_broken(u64 deadline_ns)
{
	u32 tid = pid_in_own_namespace(bpf_get_current_task_btf());
	struct syscall call;

	current_syscall(&call);
	if (call.number == SYS_rt_sigtimedwait ? stop_wait_for_signals(&call) : has_stop_ahead(signals_for_any_thread()))
		bpf_map_update_elem(&deadlines, &tid, &(struct deadline){ deadline_ns, call.number }, BPF_ANY);
}

SEC("?raw_tp/hrtimer_cancel")
int on_precise_timer(u64 *ctx)
{
	struct hrtimer *timer = (void *)ctx[0];

	if (is_timer_of_held_thread(ctx[0]))
		note_if_broken(BPF_CORE_READ(timer, _softexpires));
	return 0;
}

SEC("?raw_tp/timer_cancel")
int on_coarse_timer(u64 *ctx)
{
	struct timer_list *timer = (void *)ctx[0];

	if (is_timer_of_held_thread(ctx[0]))
		note_if_broken(bpf_ktime_get_ns() + (BPF_CORE_READ(timer, expires) - bpf_jiffies64()) * settings.tick_ns);
	return 0;
}
