/* Processes that fork, exec and are reborn, and programs that a tracer could harm. */
#include "work.h"
#include <poll.h>
#include <linux/filter.h>
#include <linux/sched.h>
#include <linux/seccomp.h>
#include <semaphore.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <time.h>
#include <ucontext.h>

FRAME void worker(void *inherited) { free(inherited); KEEP(malloc(300)); }

/* The parent keeps 1,000 bytes, and each child 300. */
FRAME void forks(void)
{
	void *block = KEEP(malloc(1000));

	for (long i = 0; i < NUMBER(0); i++) {
		pid_t child = fork();

		if (!child) {
			worker(block);
			_exit(0);
		}
		reap(child);
	}
}

/* Its children allocate nothing, until it is told to go on. Then it is like `forks`. */
FRAME void keeps_forking(void)
{
	while (!poll(&(struct pollfd){ 0, POLLIN }, 1, 10)) {
		pid_t child = fork();

		if (!child)
			_exit(0);
		reap(child);
	}
	forks();
}

static void become(char *scenario)
{
	execl("/proc/self/exe", "family", scenario, NULL);
	_exit(95);
}

FRAME void reborn(void) { KEEP(malloc(42)); }
FRAME void execs(void) { KEEP(malloc(9999)); become("reborn"); }
FRAME void *exec_here(void *unused) { execs(); return unused; }
FRAME void thread_execs(void) { in_threads(1, exec_here); }

/* The child's 5 bytes are in the parent's heap, and stay there when it calls exec. */
FRAME void vforks(void)
{
	pid_t child = vfork();

	if (!child) {
		KEEP(malloc(5));
		become("reborn");
	}
	reap(child);
	KEEP(malloc(60));
}

/* Two children with one PID, leaking 10 and 20 bytes. Needs a PID namespace of its own. */
FRAME void reuses_pid(void)
{
	for (int i = 1; i <= 2; i++) {
		pid_t wanted = 5000;
		struct clone_args how = { .exit_signal = SIGCHLD, .set_tid = (uintptr_t)&wanted, .set_tid_size = 1 };
		pid_t child = syscall(SYS_clone3, &how, sizeof(how));

		if (!child)
			_exit(!KEEP(malloc(10 * i)));
		CHECK(child == wanted);
		reap(child);
	}
}

FRAME void renames(void) { prctl(PR_SET_NAME, args[0]); step(); reborn(); NO_TAIL(); }

FRAME void confined(void)
{
#define ALLOW(name) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##name, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), ALLOW(read), ALLOW(write), ALLOW(brk), ALLOW(getrandom),
		ALLOW(clock_gettime), ALLOW(exit_group), BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
	};
	struct sock_fprog program = { sizeof(filter) / sizeof(*filter), filter };

	CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
	step();
	reborn();
	NO_TAIL();
}

static ucontext_t fiber, host;

FRAME void on_fiber(void)
{
	for (;;) {
		KEEP(malloc(25));
		swapcontext(&fiber, &host);
	}
}

FRAME void *resume_fiber(void *unused) { swapcontext(&host, &fiber); return unused; }

FRAME void fibers(void)
{
	getcontext(&fiber);
	fiber.uc_stack = (stack_t){ .ss_sp = map_pages(16, PROT_READ | PROT_WRITE), .ss_size = 16 * PAGE };
	makecontext(&fiber, on_fiber, 0);
	for (int i = 0; i < 4; i++)
		in_threads(1, resume_fiber);
}

static sem_t signals;
static void count_signal(int number) { sem_post(&signals); }

/* Waits for stdin in epoll, which must never see EINTR, while another thread takes queued signals. */
FRAME void *take_signals(void *unused)
{
	sigset_t none;

	sigemptyset(&none);
	pthread_sigmask(SIG_SETMASK, &none, NULL);
	for (;;)
		pause();
	return unused;
}

FRAME void waits(void)
{
	struct epoll_event event = { EPOLLIN, { .ptr = malloc(123) } };
	int poller = epoll_create1(0);
	pthread_t thread;
	sigset_t counted;
	struct timespec deadline;

	sem_init(&signals, 0, 0);
	signal(SIGRTMIN, count_signal);
	sigemptyset(&counted);
	sigaddset(&counted, SIGRTMIN);
	pthread_sigmask(SIG_BLOCK, &counted, NULL);
	CHECK(!pthread_create(&thread, NULL, take_signals, NULL) && !epoll_ctl(poller, EPOLL_CTL_ADD, 0, &event));
	event.data.ptr = NULL;
	CHECK(write(1, "\n", 1) == 1 && epoll_wait(poller, &event, 1, -1) == 1);
	/* Every signal arrives, and none twice. */
	deadline = (struct timespec){ .tv_sec = time(NULL) + 30 };
	for (long i = 0; i < NUMBER(0); i++)
		CHECK(!sem_timedwait(&signals, &deadline));
	CHECK(sem_trywait(&signals));
}

FRAME void times_out(void)
{
	struct epoll_event event;

	CHECK(epoll_wait(epoll_create1(0), &event, 1, 1000) == 0);
}

SCENARIOS(S(forks), S(keeps_forking), S(reborn), S(execs), S(thread_execs), S(vforks), S(reuses_pid), S(renames), S(confined), S(fibers),
	  S(waits), S(times_out))
