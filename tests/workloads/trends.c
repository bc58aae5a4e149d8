/* Heaps that grow, or do not, at known rates. They go by the clock, so a busy machine does not change the rates. */
#include "work.h"
#include <time.h>

#define BYTES_A_SECOND 1000000

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* Calls `catch_up` every few milliseconds, for as many seconds as the first argument says. */
static void by_the_clock(void (*catch_up)(size_t bytes_due))
{
	double start = now();

	for (double passed = 0; passed < NUMBER(0); passed = now() - start) {
		catch_up(1 + passed * BYTES_A_SECOND);
		usleep(5000);
	}
}

/* A small leak, which a buffer that grows has to rank above. */
FRAME static void take_notes(size_t bytes_due)
{
	static size_t taken;

	for (; taken < bytes_due / 200; taken += 50)
		KEEP(malloc(50));
}

static char *buffer;

FRAME static void append(size_t bytes_due)
{
	take_notes(bytes_due);
	buffer = KEEP(realloc(buffer, bytes_due));
}

FRAME static void double_when_full(size_t bytes_due)
{
	static size_t capacity = 1024;

	take_notes(bytes_due);
	while (capacity < bytes_due) {
		capacity *= 2;
		buffer = KEEP(realloc(buffer, capacity));
	}
}

FRAME static void leak(size_t bytes_due)
{
	static size_t leaked;

	for (; leaked < bytes_due; leaked += 100)
		KEEP(malloc(100));
}

/* It holds a megabyte from the start, and replaces a tenth of that each time. */
FRAME static void refresh_cache(void)
{
	static void *entries[1000];
	static size_t next;

	do {
		free(entries[next % 1000]);
		entries[next++ % 1000] = KEEP(malloc(1000));
	} while (next < 1000 || next % 100);
}

FRAME static void serve(size_t bytes_due)
{
	leak(bytes_due);
	refresh_cache();
	NO_TAIL();
}

static void appends(void) { by_the_clock(append); }
static void doubles(void) { by_the_clock(double_when_full); }
static void leaks_beside_a_cache(void) { by_the_clock(serve); }

/* Holds 10,000,000 bytes, and replaces them all as many times as the first argument says. */
FRAME static void stays_flat(void)
{
	static void *blocks[20000];

	for (long i = 0; i < NUMBER(0) * 20000; i++) {
		free(blocks[i % 20000]);
		blocks[i % 20000] = KEEP(malloc(500));
	}
}

/* It allocates enough to be sampled sparsely, and then leaks too little for that. */
static void leaks_a_little(void)
{
	for (long i = 0; i < 1000000; i++)
		free(KEEP(malloc(1000)));
	KEEP(malloc(1));
}

FRAME static void churn(void)
{
	for (int i = 0; i < 4000; i++)
		free(KEEP(malloc(16 + i % 200 * 5)));
}

/* It fills to 8 MB in two seconds, and is then emptied. */
FRAME static void fill_and_flush(size_t bytes_due)
{
	static void *entries[40000];
	static size_t count;
	size_t due = bytes_due % (2 * BYTES_A_SECOND) / 50;

	if (due < count) {
		while (count)
			free(entries[--count]);
	}
	while (count < due)
		entries[count++] = KEEP(malloc(200));
}

/* It holds 10 MB for a fifth of a second, every 1.7 seconds. */
FRAME static void burst(size_t bytes_due)
{
	static void *entries[20000];
	static size_t count;
	size_t due = bytes_due / (BYTES_A_SECOND / 10) % 17 < 2 ? 20000 : 0;

	while (count > due)
		free(entries[--count]);
	while (count < due)
		entries[count++] = KEEP(malloc(500));
}

static void serve_busily(size_t bytes_due)
{
	churn();
	refresh_cache();
	fill_and_flush(bytes_due);
	burst(bytes_due);
	leak(bytes_due / 100);
	NO_TAIL();
}

/* It leaks 10 kB a second, beside hundreds of megabytes a second that come and go. */
static void leaks_slowly_in_a_crowd(void) { by_the_clock(serve_busily); }

SCENARIOS(S(appends), S(doubles), S(leaks_beside_a_cache), S(stays_flat), S(leaks_a_little),
	  S(leaks_slowly_in_a_crowd))
