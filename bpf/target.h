/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Which processes are traced. Membership is decided when a process is born, calls exec,
 * is renamed or changes cgroup, so that an event costs one lookup.
 */
#pragma once

#include "arch.h"
#include "compat.h"
#include "skips.h"

/* Each tool defines this, to drop what it keeps for the thread. */
static __always_inline void forget_thread(u32 tid);

static __always_inline bool is_exiting(void)
{
	const u32 PF_EXITING = 4;

	return FIELD(bpf_get_current_task_btf(), flags) & PF_EXITING;
}

/* A thread can still fault after the tracepoint of its exit, and nothing later would forget it. */
static __always_inline void forget_if_exiting(void)
{
	if (is_exiting())
		forget_thread(bpf_get_current_pid_tgid());
}

MAP(processes, HASH, u32, struct process, 16384, 0);		/* by global tgid */
MAP(wanted, HASH, u32, u32, 1, 0);				/* PID to process_state, for seed */
MAP(untraced, HASH, u32, u32, 8, 0);				/* the first children that were not followed: PID to parent's */

/* The tool itself, as seed finds it. */
u32 own_tgid, own_level;
u64 own_namespace, own_files;
u32 ptracer_tgid;

/* For a program that the tool runs in one of its own threads. */
static __always_inline void identify_tool(void)
{
	struct task_struct *own = bpf_get_current_task_btf();

	if (!own_tgid) {
		struct pid *own_pid = BPF_CORE_READ(own, thread_pid);
		u32 level = BPF_CORE_READ(own_pid, level);
		struct upid *entry = (void *)own_pid + bpf_core_field_offset(struct pid, numbers) +
				     level * bpf_core_type_size(struct upid);

		own_namespace = (u64)BPF_CORE_READ(entry, ns);
		own_level = level;
		own_files = (u64)BPF_CORE_READ(own, files);
		own_tgid = FIELD(own, tgid);
	}
}

static __always_inline bool is_held(struct task_struct *task)
{
	return FIELD(task, ptrace) && FIELD(task, parent, tgid) == ptracer_tgid;
}

static __always_inline u32 pid_in_own_namespace(struct task_struct *task)
{
	struct pid *pid;
	struct upid *entry;

	if (!own_level)
		return BPF_CORE_READ(task, pid);
	pid = BPF_CORE_READ(task, thread_pid);
	if (BPF_CORE_READ(pid, level) < own_level)
		return 0;
	entry = (void *)pid + bpf_core_field_offset(struct pid, numbers) +
		own_level * bpf_core_type_size(struct upid);
	return (u64)BPF_CORE_READ(entry, ns) == own_namespace ? BPF_CORE_READ(entry, nr) : 0;
}

static __always_inline struct process *find_process(u32 tgid)
{
	return bpf_map_lookup_elem(&processes, &tgid);
}

/* Whether it is, has been or is about to be traced. */
static __always_inline bool is_selected(u32 tgid)
{
	return settings.selection == SELECT_ALL ? tgid != own_tgid : !!find_process(tgid);
}

static __always_inline struct process *traced_process(u32 tgid)
{
	struct process *process = gate.tracing ? find_process(tgid) : NULL;

	return process && process->state == PROCESS_TRACED ? process : NULL;
}

static __always_inline struct process *current_target(void)
{
	return traced_process(bpf_get_current_pid_tgid() >> 32);
}

/* For tools that need no more than a yes or no. */
static __always_inline bool current_is_traced(void)
{
	if (settings.selection == SELECT_ALL)
		return gate.tracing && bpf_get_current_pid_tgid() >> 32 != own_tgid;
	return current_target();
}

/* `record` has the change, and whatever else that kind of change needs. */
static __always_inline void announce(struct process *process, struct process_record *record)
{
	/* A process that runs on needs its probes now. One that is held wakes the tool by stopping. */
	bool needs_probes = record->change <= CHANGE_EXEC || record->change == CHANGE_CODE_MAPPED ||
			    (record->change == CHANGE_THREAD_EXIT && record->exited_tid == process->pid);

	record->kind = RECORD_PROCESS;
	record->process = *process;
	send_notice(record, sizeof(*record), needs_probes && !is_held(bpf_get_current_task_btf()));
}

#define ANNOUNCE(process, ...) announce(process, &(struct process_record){ .change = __VA_ARGS__ })

static __always_inline struct process *add_process(struct task_struct *task, u32 space, u32 state)
{
	struct task_struct *leader = BPF_CORE_READ(task, group_leader);
	u32 tgid = BPF_CORE_READ(task, tgid), id = new_id();
	struct process process = {
		.serial = id,
		.pid = pid_in_own_namespace(leader),
		.space = space ?: id,
		.epoch = id,
		.state = state,
		.code_pages = BPF_CORE_READ(task, mm, exec_vm),
	};
	long error;

	/* A child that shares the tool's descriptors only makes a few system calls for it. */
	if (tgid == own_tgid || tgid == ptracer_tgid || (own_files && (u64)BPF_CORE_READ(task, files) == own_files))
		return NULL;
	bpf_core_read(process.comm, sizeof(process.comm), &leader->comm);
	error = bpf_map_update_elem(&processes, &tgid, &process, BPF_NOEXIST);
	if (error && error != -17 /* EEXIST */)
		count(LOST_PROCESS, 1);
	return error ? NULL : find_process(tgid);
}

static __always_inline void join(struct task_struct *task, u32 state)
{
	struct process *process = find_process(BPF_CORE_READ(task, tgid));

	if (!process) {
		process = add_process(task, 0, state);
	} else if (process->state == PROCESS_LEFT) {
		/* Nobody watched its code while it was away. */
		process->code_pages = BPF_CORE_READ(task, mm, exec_vm);
		process->epoch = new_id();
		process->state = state;
	} else {
		return;
	}
	if (process && state == PROCESS_TRACED)
		ANNOUNCE(process, CHANGE_JOIN);
}

static __always_inline void leave(struct process *process)
{
	if (!process || process->state != PROCESS_TRACED)
		return;
	process->state = PROCESS_LEFT;
	ANNOUNCE(process, CHANGE_LEAVE);
}

static __always_inline bool in_cgroup(struct task_struct *task)
{
	struct cgroup *group = BPF_CORE_READ(task, cgroups, dfl_cgrp);

	for (int level = 0; level < 32 && group; level++) {
		if (BPF_CORE_READ(group, kn, id) == settings.cgroup)
			return true;
		group = BPF_CORE_READ(group, self.parent, cgroup);
	}
	return false;
}

struct comparison {
	const char *text;
	bool equal;
};

static long compare_byte(u32 index, struct comparison *c)
{
	u8 byte = 0;

	bpf_probe_read_kernel(&byte, 1, c->text + index);
	c->equal = byte == settings.name[index & 255];
	return byte != settings.name[index & 255];
}

static __always_inline bool is_the_name(const char *text)
{
	struct comparison c = { text };

	bpf_loop(settings.name_length + 1, compare_byte, &c, 0);
	return c.equal;
}

struct basename {
	const char *path, *start;
};

static long find_basename(u32 index, struct basename *b)
{
	char byte = 0;

	bpf_probe_read_kernel(&byte, 1, b->path + index);
	if (byte == '/')
		b->start = b->path + index + 1;
	return !byte;
}

/* The kernel keeps 15 bytes of a name, so a longer one is compared with the file's. */
static __always_inline bool runs_the_name(struct task_struct *task, struct linux_binprm *binary)
{
	struct basename b = { BPF_CORE_READ(binary, filename) };

	if (settings.name_length < 15)
		return is_the_name(task->comm);
	b.start = b.path;
	bpf_loop(4096, find_basename, &b, 0);
	return is_the_name(b.start);
}

/* Run once, by the tool, to enter the processes that already exist. */
SEC("iter/task")
int seed(struct bpf_iter__task *ctx)
{
	struct task_struct *task = ctx->task;
	u32 pid, *state;

	identify_tool();
	if (!task || task->pid != task->tgid || !task->signal->live.counter)
		return 0;
	pid = pid_in_own_namespace(task);
	state = bpf_map_lookup_elem(&wanted, &pid);
	if (state)
		join(task, *state);
	else if (settings.selection == SELECT_CGROUP && in_cgroup(task))
		join(task, PROCESS_TRACED);
	return 0;
}

static __always_inline void reap(u32 tgid, struct process *process)
{
	ANNOUNCE(process, CHANGE_REAPED);
	bpf_map_delete_elem(&processes, &tgid);
}

HOOK_WITH_SPARE("tp_btf/sched_process_fork", SKIP_ANYONES_EVENT,
		on_fork, struct task_struct *parent, struct task_struct *child)
{
	struct process *from = find_process(parent->tgid), *process;
	bool inherits = from && from->state == PROCESS_TRACED;
	u32 tgid = child->tgid;

	if (tgid == parent->tgid)
		return 0;
	if (parent->tgid == own_tgid && gate.forking_ptracer && gate.forking_ptracer == pid_in_own_namespace(parent))
		ptracer_tgid = tgid;
	/* A PID can be reused before its last owner's task is freed. */
	process = find_process(tgid);
	if (process)
		reap(tgid, process);

	if (settings.selection == SELECT_CGROUP)
		inherits = in_cgroup(child);
	if (inherits && settings.selection == SELECT_PIDS && gate.tracing) {
		u32 pid = pid_in_own_namespace(child), parent_pid = from->pid;

		bpf_map_update_elem(&untraced, &pid, &parent_pid, BPF_ANY);
		count(COUNT_UNTRACED_CHILDREN, 1);
	}
	if (!inherits || settings.selection == SELECT_PIDS)
		return 0;
	/* After vfork, the child allocates from its parent's heap. */
	process = add_process(child, from && child->mm == parent->mm ? from->space : 0, PROCESS_TRACED);
	if (process)
		ANNOUNCE(process, CHANGE_FORK, .old_space = from ? from->space : 0, .held = is_held(child));
	return 0;
}

HOOK_WITH_SPARE("tp_btf/sched_process_exec", SKIP_ANYONES_EVENT,
		on_exec, struct task_struct *task, int old_tid, struct linux_binprm *binary)
{
	struct process *process = find_process(task->tgid);
	bool named = settings.selection == SELECT_NAME && runs_the_name(task, binary);
	u32 old_space;

	forget_thread(old_tid);
	if (!process) {
		if (named)
			join(task, PROCESS_TRACED);
		return 0;
	}
	old_space = process->space;
	process->space = process->epoch = new_id();
	process->journal = 0;
	process->code_pages = BPF_CORE_READ(task, mm, exec_vm);
	bpf_core_read(process->comm, sizeof(process->comm), &task->comm);
	if (named || process->state == PROCESS_ARMED)
		process->state = PROCESS_TRACED;
	if (process->state == PROCESS_TRACED)
		ANNOUNCE(process, CHANGE_EXEC, .old_space = old_space, .by_other_thread = old_tid != task->pid,
			 .held = is_held(task));
	if (settings.selection == SELECT_NAME && !named)
		leave(process);
	return 0;
}

HOOK_WITH_SPARE("tp_btf/task_rename", SKIP_ANYONES_NAME,
		on_rename, struct task_struct *task, const char *name)
{
	struct process *process;

	if (task->pid != task->tgid || BPF_CORE_READ_BITFIELD_PROBED(task, in_execve))
		return 0;
	if (settings.selection == SELECT_NAME && is_the_name(name))
		join(task, PROCESS_TRACED);
	process = find_process(task->tgid);
	if (!process || process->state != PROCESS_TRACED)
		return 0;
	bpf_probe_read_kernel_str(process->comm, sizeof(process->comm), name);
	ANNOUNCE(process, CHANGE_RENAME);
	return 0;
}

HOOK_WITH_SPARE("?tp_btf/cgroup_attach_task", SKIP_ANYONES_EVENT,
		on_cgroup_move, struct cgroup *to, const char *path, struct task_struct *task)
{
	if (in_cgroup(task))
		join(task, PROCESS_TRACED);
	else if (task->pid == task->tgid)
		leave(find_process(task->tgid));
	return 0;
}

HOOK_WITH_SPARE("tp_btf/sched_process_exit", SKIP_ANYONES_EVENT,
		on_exit, struct task_struct *task)
{
	const u32 SIGNAL_GROUP_EXIT = 4;
	struct process *process = find_process(task->tgid);
	bool together = task->signal->flags & SIGNAL_GROUP_EXIT;
	bool alone = !together && !is_in_exec(task->signal);

	forget_thread(task->pid);
	if (!process)
		return 0;
	if (!task->signal->live.counter) {
		process->exited = true;
		ANNOUNCE(process, CHANGE_EXIT, .is_oom_victim = !!BPF_CORE_READ(task, signal, oom_mm),
			 .exit_code = together ? task->signal->group_exit_code : task->exit_code);
	} else if (alone && settings.selection != SELECT_ALL) {
		ANNOUNCE(process, CHANGE_THREAD_EXIT, .exited_tid = pid_in_own_namespace(task));
	}
	return 0;
}

/* The entry outlives the exit, because newer kernels free the memory after that tracepoint. */
SEC("tp_btf/sched_process_free")
int BPF_PROG(on_reaped, struct task_struct *task)
{
	struct process *process = task->pid == task->tgid ? find_process(task->tgid) : NULL;

	if (process && process->exited)
		reap(task->tgid, process);
	return 0;
}
