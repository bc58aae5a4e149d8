/* Programs whose leak a trace does not get to see: it comes too late, or in another process. */
#include "work.h"

FRAME static void lose(void)
{
	KEEP(malloc(1000));
	CLEAR_REGISTERS();
}

static void late(void)
{
	say("waiting\n");
	sleep(600);
	lose();
}

static void exit_well(int signal)
{
	_exit(0);
}

/* As a server does, it takes a signal for a request to end. */
static void late_and_polite(void)
{
	signal(SIGINT, exit_well);
	signal(SIGTERM, exit_well);
	late();
}

static void killed(void)
{
	raise(SIGKILL);
	lose();
}

/* The signal is the program's own doing, and cuts nothing short. */
static void kills_its_child(void)
{
	pid_t child = fork();

	if (!child)
		raise(SIGKILL);
	CHECK(waitpid(child, NULL, 0) == child);
}

/* Writes the process's PID and a line break to stderr. */
static void say_pid(void)
{
	char text[16] = "", *start = text + 14;

	*start = '\n';
	for (pid_t rest = getpid(); rest; rest /= 10)
		*--start = '0' + rest % 10;
	say(start);
}

/* As many as the first argument says, one after another. */
static void workers(void)
{
	for (long i = 0; i < NUMBER(0); i++) {
		pid_t child = fork();

		if (!child) {
			say_pid();
			lose();
			_exit(0);
		}
		reap(child);
	}
}

static void daemonises(void)
{
	if (fork())
		_exit(0);
	say_pid();
	lose();
	_exit(0);
}

/* Its worker is there by the first step, and lasts until the second. */
static void has_a_worker(void)
{
	int ends[2];
	char byte;
	pid_t child;

	CHECK(!pipe(ends));
	child = fork();
	if (!child) {
		close(ends[1]);
		say_pid();
		_exit(read(ends[0], &byte, 1));
	}
	step();
	close(ends[1]);
	reap(child);
}

static void *idle(void *index)
{
	return index;
}

static void threads(void)
{
	in_threads(4, idle);
}

SCENARIOS(S(late), S(late_and_polite), S(killed), S(kills_its_child), S(workers), S(daemonises), S(has_a_worker),
	  S(threads))
