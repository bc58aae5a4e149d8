/* Work for the benchmark and the stress tests. Timed scenarios print "ns N" for each operation. */
#include "work.h"
#include <dlfcn.h>
#include <stdio.h>
#include <time.h>

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

static void timed(long threads, void *(*work)(void *))
{
	double start = now();
	char line[64];

	threads > 1 ? in_threads(threads, work) : (void)work(NULL);
	sprintf(line, "ns %.2f\n", (now() - start) / NUMBER(1) / threads);
	say(line);
}

/* Keeps one block in a thousand, so that a tracer's answer can be checked. */
FRAME void pairs(void)
{
	for (long i = 0; i < NUMBER(1) / 1000; i++) {
		for (int j = 0; j < 999; j++)
			free(KEEP(malloc(64)));
		KEEP(malloc(64));
	}
}

FRAME void nest(int depth) { depth ? nest(depth - 1) : pairs(); NO_TAIL(); }
FRAME void *deep_pairs(void *unused) { nest(10); return unused; }

/* THREADS OPERATIONS: with malloc, main and the C library's start, the stack is 20 frames. */
FRAME void loop(void) { timed(NUMBER(0), deep_pairs); NO_TAIL(); }

/* THREADS OPERATIONS BLOCKS: the same, once that many blocks are outstanding. */
FRAME void loop_on_heap(void)
{
	for (long i = 0; i < NUMBER(2); i++)
		KEEP(malloc(8));
	step();
	loop();
}

/* The same 4,096 pages again and again, so that the host of a virtual machine takes no faults. */
FRAME void *touch_pages(void *unused)
{
	char *start = map_pages(4096, PROT_READ | PROT_WRITE);

	for (long i = 0; i < NUMBER(1); i++) {
		start[i % 4096 * PAGE] = 1;
		if (i % 4096 == 4095)
			madvise(start, 4096 * PAGE, MADV_DONTNEED);
	}
	return unused;
}

FRAME void touch(void) { timed(NUMBER(0), touch_pages); }

FRAME void *open_pipes(void *unused)
{
	int ends[2];

	for (long i = 0; i < NUMBER(1); i++)
		CHECK(!pipe(ends) && !close(ends[0]) && !close(ends[1]));
	return unused;
}

FRAME void pipes(void) { timed(NUMBER(0), open_pipes); }

/* Each page of shared memory is allocated by the write, and freed when the file is next emptied. */
FRAME void *spool_pages(void *unused)
{
	static char zeros[64 * 65536];
	int fd = memfd_create("spool", 0);

	for (long i = 0; i < NUMBER(1); i += 64)
		CHECK(!ftruncate(fd, 0) && pwrite(fd, zeros, 64 * PAGE, 0) == 64 * PAGE);
	return unused;
}

FRAME void spool(void) { timed(NUMBER(0), spool_pages); }

void *list;

/* BLOCKS: a list of 200-byte blocks, and one of 100 bytes that is lost. */
FRAME void big_heap(void)
{
	KEEP(malloc(100));
	for (long i = 0; i < NUMBER(0); i++) {
		void **node = memset(malloc(200), 1, 200);

		*node = list;
		list = node;
	}
}

/* Never ends: blocks, threads and processes come and go. */
FRAME void *brief(void *unused) { free(KEEP(malloc(100))); return unused; }

FRAME void churn(void)
{
	for (void *ring[1000] = {};;) {
		pid_t child = fork();

		if (!child)
			_exit(!!brief(NULL));
		reap(child);
		in_threads(2, brief);
		for (int i = 0; i < 1000; i++) {
			free(ring[i]);
			ring[i] = malloc(rand() % 4000);
		}
		usleep(10000); /* Sets the rate of churn. */
	}
}

/* 1 OPERATIONS WORKERS: the loop, while so many children sleep. */
FRAME void beside_workers(void)
{
	int gate[2];
	char byte;

	CHECK(!pipe(gate));
	for (long i = NUMBER(2); i; i--) {
		if (!fork())
			_exit(close(gate[1]) || read(gate[0], &byte, 1));
	}
	loop();
	close(gate[1]);
	while (wait(NULL) > 0)
		;
}

static void *sleep_for_ever(void *unused) { return pause(), unused; }

static void *start_threads(void *unused)
{
	pthread_t thread;

	for (long i = 0; i < NUMBER(1); i++)
		CHECK(!pthread_create(&thread, NULL, sleep_for_ever, NULL));
	return unused;
}

FRAME void idle_threads(void) { timed(1, start_threads); }

static void *open_libraries(void *unused)
{
	char path[4096];

	for (long i = 0; i < NUMBER(1); i++) {
		snprintf(path, sizeof(path), "%s/%ld.so", args[2], i);
		CHECK(dlopen(path, RTLD_NOW));
	}
	return unused;
}

/* 1 LIBRARIES FOLDER MAPPINGS: opens 0.so, 1.so and so on, once it has so many mappings. */
FRAME void libraries(void)
{
	for (long i = 0; i < NUMBER(3); i++)
		map_pages(1, i % 2 ? PROT_READ : PROT_NONE);
	timed(1, open_libraries);
}

static void *run_true(void *unused)
{
	for (long i = 0; i < NUMBER(1); i++) {
		pid_t child = fork();

		if (!child)
			_exit(execl("/bin/true", "true", NULL));
		reap(child);
	}
	return unused;
}

FRAME void spawn(void) { timed(1, run_true); }

SCENARIOS(S(loop), S(loop_on_heap), S(touch), S(pipes), S(spool), S(big_heap), S(churn), S(beside_workers), S(idle_threads),
	  S(libraries), S(spawn))
