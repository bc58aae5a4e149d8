/* Heaps of jemalloc. Each scenario writes jemalloc's own count of allocated bytes to a file, and waits at a step. */
#include "work.h"
#include <stdio.h>

#define THREADS 16
#define MEBIBYTE (1ul << 20)

int mallctl(const char *name, void *old, size_t *old_size, void *new, size_t new_size);

static pthread_barrier_t barrier, all_have_filled;

static void *filled(size_t size)
{
	void *block = malloc(size);

	CHECK(block);
	return KEEP(memset(block, 1, malloc_usable_size(block)));
}

/* The file, which is the first argument, gets the PID and the count. */
static void report(void)
{
	uint64_t epoch = 1;
	size_t allocated = 0, internal = 0, size = sizeof(allocated);
	char line[64];
	int file = open(args[0], O_WRONLY | O_CREAT | O_TRUNC, 0644);

	CHECK(!mallctl("epoch", NULL, NULL, &epoch, sizeof(epoch)));
	/* A build with no statistics leaves it at zero. */
	mallctl("stats.allocated", &allocated, &size, NULL, 0);
	/* That count includes jemalloc's own blocks, such as the stacks of the caches. 4096 stands for all arenas. */
	mallctl("stats.arenas.4096.internal", &internal, &size, NULL, 0);
	CHECK(write(file, line, snprintf(line, sizeof(line), "%d %zu", getpid(), allocated - internal)) > 0);
	close(file);
	step();
}

/* Fills some MiB with a list of blocks of many sizes. */
static void **fill(size_t mebibytes)
{
	unsigned seed = 1;
	void **all = NULL;

	for (size_t bytes = 0, i = 0; bytes < mebibytes * MEBIBYTE; i++) {
		size_t size = 8 + rand_r(&seed) % (i % 499 ? 600 : 100000);
		void **block = filled(size);

		*block = all;
		all = block;
		bytes += size;
	}
	return all;
}

/* Frees three of every four. */
static void thin_out(void **all)
{
	for (size_t i = 0; all; i++) {
		void **next = *all;

		if (i % 4)
			free(all);
		all = next;
	}
}

static void wait_for_report(void)
{
	pthread_barrier_wait(&barrier);
	pthread_barrier_wait(&barrier);
}

/* The threads stay alive during the report, and so do their caches. */
static void report_on_threads(void *(*work)(void *))
{
	pthread_t threads[THREADS];

	pthread_barrier_init(&barrier, NULL, THREADS + 1);
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&threads[i], NULL, work, NULL));
	pthread_barrier_wait(&barrier);
	report();
	pthread_barrier_wait(&barrier);
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
}

static void *fragment_and_flush(void *unused)
{
	void **all = fill(NUMBER(1) / THREADS);

	/* Where threads share an arena, a late one would fill the holes that an early one has made. */
	pthread_barrier_wait(&all_have_filled);
	thin_out(all);
	/* jemalloc counts the blocks in a cache as allocated. This fails if there is no cache, which is as good. */
	mallctl("thread.tcache.flush", NULL, NULL, NULL, 0);
	wait_for_report();
	return NULL;
}

static void fragmented(void)
{
	pthread_barrier_init(&all_have_filled, NULL, THREADS);
	report_on_threads(fragment_and_flush);
}

static void *fill_cache(void *unused)
{
	void *blocks[16];

	for (size_t size = 4096; size <= 32768; size *= 2) {
		for (int i = 0; i < 16; i++)
			blocks[i] = filled(size);
		for (int i = 0; i < 16; i++)
			free(blocks[i]);
	}
	wait_for_report();
	return NULL;
}

/* Every block is freed, and most stay in the caches. */
static void cached(void)
{
	report_on_threads(fill_cache);
}

static void forked(void)
{
	pid_t child;

	thin_out(fill(NUMBER(1)));
	child = fork();
	if (child) {
		reap(child);
		return;
	}
	thin_out(fill(NUMBER(1)));
	mallctl("thread.tcache.flush", NULL, NULL, NULL, 0);
	report();
	_exit(0);
}

/* 32 MiB are in use, 64 MiB are free, and 256 MiB are allocated but never touched. */
static void free_large(void)
{
	void *blocks[96];

	for (int i = 0; i < 96; i++)
		blocks[i] = filled(MEBIBYTE);
	CHECK(KEEP(malloc(256 * MEBIBYTE)));
	for (int i = 0; i < 96; i++)
		if (i % 3)
			free(blocks[i]);
}

static void large(void)
{
	free_large();
	report();
}

/* The same, once 50 ms of decay have passed. */
static void decayed(void)
{
	free_large();
	for (int i = 0; i < 5; i++) {
		usleep(10000);
		CHECK(!mallctl("arena.0.decay", NULL, NULL, NULL, 0));
	}
	report();
}

SCENARIOS(S(fragmented), S(cached), S(forked), S(large), S(decayed))
