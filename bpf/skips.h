/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Makes good the events that the kernel skips, and tells whose the rest were. Its twin is src/bpf/skips.rs.
 *
 * The kernel never runs a program twice at once on one CPU. It skips the second run, and counts only that it did.
 * That happens when an interrupt reaches the tracepoint whose program it has interrupted. From Linux 7.0 it also
 * happens when a thread is preempted inside the program, and then every other thread on that CPU is skipped until the
 * first goes on, which can take milliseconds.
 *
 * Spares. On such a kernel, a hook that one event can spoil a trace for is attached twice. The first program does the
 * work and leaves a mark. The spare runs next, and does the work only if it finds no mark. So an event is lost only if
 * two threads have been preempted on one CPU, one in each program. The mark is per-CPU, which makes it cheap, and
 * on_switch carries it along with a thread that is preempted between the two.
 *
 * Whose they were. on_switch also reads the kernel's counts of this CPU's skips. Whatever they have risen by since the
 * last switch happened to the thread that is leaving.
 */
#pragma once

#include "per_cpu.h"

/* target.h defines it. */
static __always_inline bool is_selected(u32 tgid);

MAP(skips, PERCPU_ARRAY, u32, struct skips, 1, 0);

static __always_inline struct skips *skips_of_this_cpu(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(&skips, &zero);
}

static __always_inline void leave_mark(u32 mark)
{
	struct skips *mine = settings.has_spares ? skips_of_this_cpu() : NULL;

	if (mine)
		mine->mark = mark;
}

__noinline int must_stand_in(u32 mark, u32 kind)
{
	struct skips *mine = skips_of_this_cpu();
	bool is_done;

	if (!mine || kind >= SKIP_KINDS)
		return false;
	is_done = mine->mark == mark;
	mine->mark = 0;
	if (!is_done && (kind < SKIP_OWN_EVENT || is_selected(bpf_get_current_pid_tgid() >> 32)))
		__sync_fetch_and_add(&mine->made_good[kind & (SKIP_KINDS - 1)], 1);
	return !is_done;
}

/* Like SEC and BPF_PROG, for a tracepoint that no interrupt reaches. The body also gets `is_spare`. */
#define HOOK_WITH_SPARE(section, kind, name, args...)                          \
	static __always_inline int name##_work(bool is_spare, u64 *ctx, args); \
	_Pragma("GCC diagnostic push")                                         \
	_Pragma("GCC diagnostic ignored \"-Wint-conversion\"")                 \
	SEC(section) int name(u64 *ctx)                                        \
	{                                                                      \
		name##_work(false, ___bpf_ctx_cast(args));                     \
		leave_mark(__LINE__);                                          \
		return 0;                                                      \
	}                                                                      \
	SEC(section) int name##_spare(u64 *ctx)                                \
	{                                                                      \
		if (must_stand_in(__LINE__, kind))                             \
			name##_work(true, ___bpf_ctx_cast(args));              \
		return 0;                                                      \
	}                                                                      \
	_Pragma("GCC diagnostic pop")                                          \
	static __always_inline int name##_work(bool is_spare, u64 *ctx, args)

/* The programs whose skips matter only if they were a target's. */
struct watched {
	u64 misses;		/* the kernel's per-CPU count */
	u64 kind;
} watched[MOST_WATCHED];

/* The tool runs this once for each, with an index, the program's descriptor, and its kind. */
SEC("?raw_tp")
int watch_program(u64 *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct watched *entry = &watched[ctx[0] % MOST_WATCHED];
	struct bpf_prog *program;
	struct file *file = NULL;

	bpf_probe_read_kernel(&file, sizeof(file), BPF_CORE_READ(task, files, fdt, fd) + (u32)ctx[1]);
	program = BPF_CORE_READ(file, private_data);
	entry->kind = ctx[2];
	barrier();
	entry->misses = (u64)BPF_CORE_READ(program, stats) + bpf_core_field_offset(struct bpf_prog_stats, misses);
	return 0;
}

/* Charges this CPU's new skips to the current thread. Interrupts are off. */
static __always_inline void charge_skips(struct skips *mine)
{
	u64 distance = watched[0].misses ? on_this_cpu(0) : 0;

	for (u32 i = 0; i < MOST_WATCHED && watched[i].misses; i++) {
		u32 kind = watched[i].kind & (SKIP_KINDS - 1);
		u64 misses;

		if (bpf_probe_read_kernel(&misses, sizeof(misses), (void *)(watched[i].misses + distance)) ||
		    misses == mine->charged[i])
			continue;
		if (is_selected(bpf_get_current_pid_tgid() >> 32))
			mine->of_targets[kind] += misses - mine->charged[i];
		else
			mine->of_others[kind] += misses - mine->charged[i];
		mine->charged[i] = misses;
	}
}

/* The tool runs this on each CPU before it reads the counts, since a thread may keep its CPU for ever. */
SEC("?raw_tp")
int settle_skips(u64 *ctx)
{
	struct skips *mine = skips_of_this_cpu();

	if (mine)
		charge_skips(mine);
	return 0;
}

/* By task. There are seldom any, so their number saves a lookup at each switch. */
MAP(carried_marks, HASH, u64, u32, 1024, 0);
u64 marks_carried;

static __always_inline void carry_mark(struct skips *mine, bool is_preempted, u64 leaving, u64 coming)
{
	u32 mark = mine->mark, *carried;

	mine->mark = 0;
	/* Nothing sleeps between a program and its spare, so a sleeper's mark is one whose spare was skipped. */
	if (mark && is_preempted && !bpf_map_update_elem(&carried_marks, &leaving, &mark, BPF_NOEXIST))
		__sync_fetch_and_add(&marks_carried, 1);
	carried = marks_carried ? bpf_map_lookup_elem(&carried_marks, &coming) : NULL;
	if (!carried)
		return;
	mine->mark = *carried;
	bpf_map_delete_elem(&carried_marks, &coming);
	__sync_fetch_and_add(&marks_carried, -1);
}

/* It runs with interrupts off, so it is never skipped itself. */
SEC("?raw_tp/sched_switch")
int on_switch(u64 *ctx)
{
	struct skips *mine = skips_of_this_cpu();

	if (!mine)
		return 0;
	charge_skips(mine);
	if (settings.has_spares)
		carry_mark(mine, (u8)ctx[0], ctx[1], ctx[2]);
	return 0;
}
