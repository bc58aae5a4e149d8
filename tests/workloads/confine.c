/*
 * usage: confine PROFILE COMMAND...
 * Runs the command as nobody. The profile `docker` forbids what Docker's default one does to a container with no added
 * capability, `strict` also kills a process that maps a memfd as the stub's routine does, and `none` adds no filter.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define ON(value, action) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1), BPF_STMT(BPF_RET, action)
#define DENY(name) ON(SYS_##name, SECCOMP_RET_ERRNO | EPERM)

static int add_filter(int is_strict)
{
	struct sock_filter steps[] = {
		LOAD(nr),
		DENY(bpf),
		DENY(perf_event_open),
		DENY(kcmp),
		DENY(pidfd_getfd),
		DENY(process_madvise),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mmap, 0, 3),
		LOAD(args[3]),
		ON(MAP_PRIVATE | MAP_FIXED_NOREPLACE, is_strict ? SECCOMP_RET_KILL_PROCESS : SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};

	return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ sizeof(steps) / sizeof(*steps), steps });
}

int main(int argc, char **argv)
{
	const int NOBODY = 65534;

	if (argc < 3 || (strcmp(argv[1], "none") && add_filter(!strcmp(argv[1], "strict"))))
		return 90;
	if (setgroups(0, NULL) || setgid(NOBODY) || setuid(NOBODY))
		return 91;
	execvp(argv[2], argv + 2);
	perror(argv[2]);
	return 92;
}
