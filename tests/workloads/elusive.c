/* Programs that are hard to take hold of, or that a pause can disturb. */
#include "work.h"
#include <linux/aio_abi.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <time.h>

FRAME static void leaks(void)
{
	for (int i = 0; i < 3; i++)
		KEEP(malloc(1000));
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static void waits_then_leaks(void)
{
	step();
	leaks();
}

/* The parent sleeps where no stop reaches it, for as long as the child waits at its step. */
static void is_stuck_in_vfork(void)
{
	pid_t child = vfork();

	if (!child) {
		step();
		_exit(0);
	}
	reap(child);
	step();
	leaks();
}

static volatile double last_beat, longest_stall;

static void beat(int signal)
{
	double time = now();

	if (time - last_beat > longest_stall)
		longest_stall = time - last_beat;
	last_beat = time;
}

/* Takes a signal every 10 ms, at each of which a held process stops. It fails if it stood still for args[0] seconds. */
static void has_a_heartbeat(void)
{
	last_beat = now();
	signal(SIGALRM, beat);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 10000 }, { 0, 10000 } }, NULL);
	waits_then_leaks();
	CHECK(longest_stall < NUMBER(0));
}

enum { EPOLL, SIGNAL, RECEIVE, ACCEPT, DISK, KINDS_OF_WAIT };

/* None of these knows how much of its time-out was left when a stop broke it. */
static void *time_out(void *kind)
{
	long seconds = NUMBER(0);
	struct timespec limit = { seconds };
	struct timeval socket_limit = { seconds };
	int pair[2], listener = socket(AF_UNIX, SOCK_STREAM, 0);
	aio_context_t disk = 0;
	char result[64];
	sigset_t none;
	double start;

	sigemptyset(&none);
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair) && !syscall(SYS_io_setup, 1, &disk));
	CHECK(!bind(listener, &(struct sockaddr){ AF_UNIX }, sizeof(sa_family_t)) && !listen(listener, 1));
	CHECK(!setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &socket_limit, sizeof(socket_limit)));
	CHECK(!setsockopt(listener, SOL_SOCKET, SO_RCVTIMEO, &socket_limit, sizeof(socket_limit)));
	start = now();
	switch ((long)kind) {
	case EPOLL:
		CHECK(epoll_wait(epoll_create1(0), (void *)result, 1, 1000 * seconds) == 0);
		break;
	case SIGNAL:
		CHECK(sigtimedwait(&none, NULL, &limit) == -1 && errno == EAGAIN);
		break;
	case RECEIVE:
		CHECK(recv(pair[0], result, 1, 0) == -1 && errno == EAGAIN);
		break;
	case ACCEPT:
		CHECK(accept(listener, NULL, NULL) == -1 && errno == EAGAIN);
		break;
	case DISK:
		CHECK(syscall(SYS_io_getevents, disk, 1, 1, result, &limit) == 0);
	}
	CHECK(now() - start > seconds - 0.02);
	return NULL;
}

/* Each of five threads waits for args[0] seconds. */
static void times_out(void)
{
	in_threads(KINDS_OF_WAIT, time_out);
}

static void *poll_for_ever(void *unused)
{
	struct epoll_event event;
	int poller = epoll_create1(0);

	for (;;)
		CHECK(epoll_wait(poller, &event, 1, 1) == 0);
	return NULL;
}

/* At any moment, some of its threads are about to begin a wait. */
static void polls(void)
{
	pthread_t thread;

	for (int i = 0; i < NUMBER(0); i++)
		CHECK(!pthread_create(&thread, NULL, poll_for_ever, NULL));
}

static void *poll_for_signal(void *unused)
{
	sigset_t wanted;

	sigemptyset(&wanted);
	sigaddset(&wanted, SIGURG);
	CHECK(!pthread_sigmask(SIG_BLOCK, &wanted, NULL));
	for (;;)
		CHECK(sigtimedwait(&wanted, NULL, &(struct timespec){ 0, 1000000 }) == -1 && errno == EAGAIN);
	return NULL;
}

/*
 * Sends itself args[0] signals that it ignores, while other threads keep waiting for one that never comes. Each wakes
 * all the threads that begin a wait just then, and only one of them takes it.
 */
static void polls_amid_signals(void)
{
	pthread_t thread;

	for (int i = 0; i < 16; i++)
		CHECK(!pthread_create(&thread, NULL, poll_for_signal, NULL));
	for (long i = 0; i < NUMBER(0); i++) {
		CHECK(!kill(getpid(), SIGCHLD));
		usleep(100);
	}
}

static int wake_up[2];

static void *signal_twice(void *thread)
{
	usleep(50000);
	CHECK(!pthread_kill((pthread_t)thread, SIGUSR1));
	usleep(600000);
	CHECK(!pthread_kill((pthread_t)thread, SIGCHLD));
	usleep(100000);
	CHECK(write(wake_up[1], "", 1) == 1);
	return NULL;
}

/* A signal ends its first wait early. The second has no time-out, and is broken after the deadline of the first. */
static void waits_for_a_signal_then_for_ever(void)
{
	struct epoll_event event = { EPOLLIN };
	int poller = epoll_create1(0);
	pthread_t thread;
	sigset_t wanted;

	CHECK(!pipe(wake_up) && !epoll_ctl(poller, EPOLL_CTL_ADD, wake_up[0], &event));
	sigemptyset(&wanted);
	sigaddset(&wanted, SIGUSR1);
	CHECK(!pthread_sigmask(SIG_BLOCK, &wanted, NULL));
	CHECK(!pthread_create(&thread, NULL, signal_twice, (void *)pthread_self()));
	while (sigtimedwait(&wanted, NULL, &(struct timespec){ 0, 400000000 }) != SIGUSR1)
		CHECK(errno == EAGAIN);
	CHECK(epoll_wait(poller, &event, 1, -1) == 1);
}

static void *idle(void *unused)
{
	for (;;)
		pause();
	return NULL;
}

static int is_held(void)
{
	char text[4096] = "";
	int file = open("/proc/self/status", O_RDONLY);

	CHECK(read(file, text, sizeof(text) - 1) > 0 && !close(file));
	return !strstr(text, "TracerPid:\t0");
}

/* The first thread is seized first, and this one last. */
static void *exec_once_held(void *unused)
{
	/* It has to get a processor while the ptracer is at work. */
	setpriority(PRIO_PROCESS, 0, -20);
	step();
	while (!is_held())
		usleep(50);
	execl("/proc/self/exe", "elusive", "waits_then_leaks", NULL);
	_exit(95);
}

/* It has so many threads that the exec comes while they are being seized. */
static void calls_exec_once_held(void)
{
	pthread_attr_t small;
	pthread_t thread;

	CHECK(!pthread_attr_init(&small) && !pthread_attr_setstacksize(&small, 256 << 10));
	for (int left = 1000; left--;)
		CHECK(!pthread_create(&thread, &small, left ? idle : exec_once_held, NULL));
	idle(NULL);
}

static void *start_anew(void *unused)
{
	usleep(atol(args[1]));
	execle("/proc/self/exe", "elusive", "keeps_calling_exec", args[0], args[1], NULL, (char *[]){ NULL });
	_exit(95);
}

/* The last of args[0] threads calls exec after args[1] microseconds, and so on until the end of stdin. */
static void keeps_calling_exec(void)
{
	pthread_t thread;

	free(KEEP(malloc(1)));
	if (poll(&(struct pollfd){ 0, POLLIN }, 1, 0))
		return;
	for (long i = 1; i < NUMBER(0); i++)
		CHECK(!pthread_create(&thread, NULL, i + 1 < NUMBER(0) ? idle : start_anew, NULL));
	(NUMBER(0) > 1 ? idle : start_anew)(NULL);
}

SCENARIOS(S(waits_then_leaks), S(is_stuck_in_vfork), S(has_a_heartbeat), S(times_out), S(polls), S(keeps_calling_exec),
	  S(calls_exec_once_held), S(polls_amid_signals), S(waits_for_a_signal_then_for_ever))
