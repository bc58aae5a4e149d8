/* Programs that have put limits on themselves. Each waits at a step once the limit is in force, and then leaks. */
#include "work.h"
#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>

FRAME static void leaks(void)
{
	for (int i = 0; i < 3; i++)
		KEEP(malloc(1000));
}

static rlim_t bytes_in_status(const char *field)
{
	char text[4096] = "";
	int file = open("/proc/self/status", O_RDONLY);

	CHECK(read(file, text, sizeof(text) - 1) > 0 && !close(file) && strstr(text, field));
	return 1024 * atol(strstr(text, field) + strlen(field));
}

static void set_limit(int resource, rlim_t value)
{
	CHECK(!setrlimit(resource, &(struct rlimit){ value, value }));
}

/* Leaves itself args[0] KiB under the limit, and afterwards needs nearly all of that, or 4 MiB. */
static void live_within(int resource, const char *field)
{
	size_t room = 1024 * NUMBER(0), needed = room - (256 << 10);

	free(KEEP(malloc(1)));
	set_limit(resource, bytes_in_status(field) + room);
	step();
	leaks();
	map_pages((needed < 4 << 20 ? needed : 4 << 20) / PAGE, PROT_READ | PROT_WRITE);
}

static void has_little_address_space(void)
{
	live_within(RLIMIT_AS, "VmSize:");
}

static void has_little_data(void)
{
	live_within(RLIMIT_DATA, "VmData:");
}

static void locks_its_memory(void)
{
	/* The limit does not bind root. */
	CHECK(!setuid(65534) && !mlockall(MCL_FUTURE));
	live_within(RLIMIT_MEMLOCK, "VmLck:");
}

static void has_no_descriptor_left(void)
{
	set_limit(RLIMIT_NOFILE, 3);
	step();
}

#define LOAD(offset) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset)
#define ARGUMENT(index) offsetof(struct seccomp_data, args[index])
#define NUMBER_OF_CALL offsetof(struct seccomp_data, nr)
#define RETURN(action) BPF_STMT(BPF_RET, SECCOMP_RET_##action)
#define ADD_FILTER(...) do {                                                                                    \
	struct sock_filter steps[] = { __VA_ARGS__ };                                                           \
	CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));                                                         \
	CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ sizeof(steps) / sizeof(*steps), steps })); \
} while (0)

static void forbid(int call)
{
	ADD_FILTER(LOAD(NUMBER_OF_CALL), BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1), RETURN(KILL_PROCESS), RETURN(ALLOW));
}

static void locks_its_memory_for_good(void)
{
	forbid(SYS_munlock);
	locks_its_memory();
}

/* As under systemd's SystemCallFilter=~@memlock and MemoryDenyWriteExecute=. */
static void is_a_service(void)
{
	forbid(SYS_munlock);
	ADD_FILTER(LOAD(NUMBER_OF_CALL), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_mmap, 0, 4),
		   LOAD(ARGUMENT(2)), BPF_STMT(BPF_ALU | BPF_AND, PROT_WRITE | PROT_EXEC),
		   BPF_JUMP(BPF_JMP | BPF_JEQ, PROT_WRITE | PROT_EXEC, 0, 1), RETURN(ERRNO | EPERM), RETURN(ALLOW));
	step();
	leaks();
}

/* Not a target: it runs the command in args, which then cannot seal a file. */
static void runs_without_seals(void)
{
	ADD_FILTER(LOAD(NUMBER_OF_CALL), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_fcntl, 0, 3),
		   LOAD(ARGUMENT(1)), BPF_JUMP(BPF_JMP | BPF_JEQ, F_ADD_SEALS, 0, 1), RETURN(ERRNO | EPERM), RETURN(ALLOW));
	CHECK(!execvp(args[0], args));
}

/* With an allocator linked in, a stub can be mapped near that one, but not near the C library's. */
static void maps_nothing_near_its_libraries(void)
{
	uint32_t lowest = ((uintptr_t)getpid >> 32) - 1;

	ADD_FILTER(LOAD(NUMBER_OF_CALL), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_mmap, 0, 3),
		   LOAD(ARGUMENT(0) + 4), BPF_JUMP(BPF_JMP | BPF_JGE, lowest, 0, 1), RETURN(KILL_PROCESS), RETURN(ALLOW));
	step();
	leaks();
}

static volatile char selector, is_told_to_go_on;
static volatile int caught;

static void on_signal(int signal)
{
	selector = SYSCALL_DISPATCH_FILTER_ALLOW;
	caught += signal == SIGSYS;
	is_told_to_go_on |= signal == SIGUSR1;
}

static void dispatch_all_but(uintptr_t start, size_t bytes)
{
	signal(SIGSYS, on_signal);
	signal(SIGUSR1, on_signal);
	CHECK(!prctl(PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, start, bytes, &selector));
}

/* Its handler is still there, and has had no call but this one. */
static void check_dispatch(void)
{
	CHECK(!prctl(PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, 0, 0, &selector));
	selector = SYSCALL_DISPATCH_FILTER_BLOCK;
	syscall(SYS_getpid);
	CHECK(caught == 1);
}

static int exempt_if_libc(struct dl_phdr_info *file, size_t size, void *unused)
{
	for (int i = 0; i < file->dlpi_phnum && strstr(file->dlpi_name, "/libc."); i++) {
		const ElfW(Phdr) *segment = &file->dlpi_phdr[i];

		if (segment->p_type == PT_LOAD && segment->p_flags & PF_X) {
			dispatch_all_but(file->dlpi_addr + segment->p_vaddr, (segment->p_memsz + PAGE - 1) & -PAGE);
			return 1;
		}
	}
	return 0;
}

/* As Wine does, it has every system call from outside the C library go to a handler. */
static void catches_foreign_calls(void)
{
	/* Soon after boot, the first malloc reads the clock, and the vDSO may do that by a system call. */
	KEEP(malloc(1));
	CHECK(dl_iterate_phdr(exempt_if_libc, NULL));
	selector = SYSCALL_DISPATCH_FILTER_BLOCK;
	step();
	leaks();
	check_dispatch();
}

/* It cannot even wait by a system call, so it says that it is ready, and spins until SIGUSR1. */
static void catches_every_call(void)
{
	dispatch_all_but(0, 0);
	CHECK(write(1, "\n", 1) == 1);
	selector = SYSCALL_DISPATCH_FILTER_BLOCK;
	while (!is_told_to_go_on) {
	}
	check_dispatch();
}

SCENARIOS(S(has_little_address_space), S(has_little_data), S(locks_its_memory), S(locks_its_memory_for_good),
	  S(has_no_descriptor_left), S(is_a_service), S(maps_nothing_near_its_libraries), S(catches_foreign_calls),
	  S(catches_every_call), S(runs_without_seals))
