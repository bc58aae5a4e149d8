/*
 * killer N COMMAND...: kills the command and all its processes just before their Nth call that can change
 * another process: a write to memory, or a request of ptrace that does not only read. Exits with 0 if it did,
 * and with 3 if the command ended first.
 */
#include "work.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define IF(value, action) BPF_JUMP(BPF_JMP | BPF_JEQ, value, 0, 1), BPF_STMT(BPF_RET, action)
#define UNLESS(value, action) BPF_JUMP(BPF_JMP | BPF_JEQ, value, 1, 0), BPF_STMT(BPF_RET, action)

static void stop_at_each_change(void)
{
	struct sock_filter filter[] = {
		LOAD(nr),
		IF(SYS_pwrite64, SECCOMP_RET_TRACE),
		UNLESS(SYS_ptrace, SECCOMP_RET_ALLOW),
		LOAD(args[0]),
#ifdef __x86_64__
		IF(PTRACE_GETREGS, SECCOMP_RET_ALLOW),
#endif
		IF(PTRACE_PEEKDATA, SECCOMP_RET_ALLOW),
		IF(PTRACE_GET_SYSCALL_INFO, SECCOMP_RET_ALLOW),
		IF(PTRACE_GETSIGINFO, SECCOMP_RET_ALLOW),
		IF(PTRACE_GETSIGMASK, SECCOMP_RET_ALLOW),
		IF(PTRACE_GETEVENTMSG, SECCOMP_RET_ALLOW),
		IF(PTRACE_GETREGSET, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET, SECCOMP_RET_TRACE),
	};

	CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ sizeof(filter) / sizeof(*filter), filter }));
}

int main(int argc, char **argv)
{
	long changes_left = atol(argv[1]);
	pid_t task = fork();
	int status;

	if (!task) {
		raise(SIGSTOP);
		stop_at_each_change();
		execvp(argv[2], argv + 2);
		_exit(127);
	}
	CHECK(waitpid(task, &status, WUNTRACED) == task);
	CHECK(!ptrace(PTRACE_SEIZE, task, 0, PTRACE_O_EXITKILL | PTRACE_O_TRACESECCOMP | PTRACE_O_TRACEFORK | PTRACE_O_TRACECLONE));
	kill(task, SIGCONT);
	while ((task = waitpid(-1, &status, __WALL)) > 0) {
		int event = status >> 16;

		/* The kernel does the killing, since the tasks are traced with PTRACE_O_EXITKILL. */
		if (event == PTRACE_EVENT_SECCOMP && !--changes_left)
			return 0;
		if (WIFSTOPPED(status))
			ptrace(PTRACE_CONT, task, 0, event ? 0 : WSTOPSIG(status));
	}
	return 3;
}
