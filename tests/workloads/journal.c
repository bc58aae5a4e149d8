/* Programs whose pace changes, and ones that make it hard for the stub to recognise a stack. */
#include "work.h"
#include <alloca.h>
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/prctl.h>

#define CACHED 300
#define WORKERS 3

static atomic_bool is_over;
static void *cache[CACHED];

FRAME static void *fill_cache(void) { return KEEP(malloc(2000)); }
FRAME static void leak_while_quiet(void) { KEEP(malloc(1000000)); }
FRAME static void leak_while_busy(void) { KEEP(malloc(1000)); }
FRAME static void leak_afterwards(void) { KEEP(malloc(3000000)); }

FRAME static void serve_request(void)
{
	char *request = memset(KEEP(malloc(40)), 7, 40);

	request = KEEP(realloc(request, 200));
	CHECK(request[39] == 7);
	free(request);
}

static void *serve(void *unused)
{
	while (!is_over)
		serve_request();
	return unused;
}

/* LEAKS: it is quiet, then busy until the second step ends and so many blocks have leaked, and then quiet. */
static void changes_pace(void)
{
	pthread_t workers[WORKERS];

	for (int i = 0; i < CACHED; i++)
		cache[i] = fill_cache();
	leak_while_quiet();
	step();
	for (int i = 0; i < WORKERS; i++)
		CHECK(!pthread_create(&workers[i], NULL, serve, NULL));
	step();
	for (long i = 0; i < NUMBER(0); i++)
		leak_while_busy();
	is_over = true;
	for (int i = 0; i < WORKERS; i++)
		pthread_join(workers[i], NULL);
	for (int i = 0; i < CACHED; i++)
		free(cache[i]);
	leak_afterwards();
}

FRAME static void keep_many(long blocks)
{
	while (blocks--)
		KEEP(malloc(8));
}

/* FIRST SECOND: allocates so many blocks before its step, and after it, from one stack. */
static void keeps_twice(void)
{
	for (int round = 0; round < KEEP(2); round++) {
		keep_many(NUMBER(round));
		if (!round)
			step();
	}
}

#ifndef STATIC
/* FIRST SECOND: loads and calls two plugins in turn, at one address, with a step in between. */
static void swaps_plugins(void)
{
	void *addresses[2];

	for (int round = 0; round < KEEP(2); round++) {
		void *plugin = dlopen(args[round], RTLD_NOW);
		void (*allocate)(void) = dlsym(plugin, round ? "from_b" : "from_a");

		CHECK(allocate);
		addresses[round] = allocate;
		for (int i = 0; i < 99; i++)
			allocate();
		if (!round)
			step();
		if (!round)
			CHECK(!dlclose(plugin));
	}
	CHECK(addresses[0] == addresses[1]);
}
#else
static void swaps_plugins(void) { CHECK(false); }
#endif

/* The caller's frame pointer leads to where nothing is mapped, as it may in a stack that a coroutine library has copied. */
FRAME static void allocate_under(uintptr_t frame_pointer)
{
	volatile uintptr_t *saved = __builtin_frame_address(0);
	uintptr_t real = *saved;

	*saved = frame_pointer ?: real;
	KEEP(malloc(10));
	*saved = real;
}

FRAME static void call_under(uintptr_t frame_pointer)
{
	/* This makes the function find its frame by the frame pointer, on any processor. */
	KEEP((char *)alloca(KEEP(16)));
	allocate_under(frame_pointer);
	NO_TAIL();
}

static void damages_its_frames(void)
{
	uintptr_t here = (uintptr_t)__builtin_frame_address(0);
	uintptr_t pointers[] = { 0, 0, 8, here + (1 << 22), here - (1 << 24), here + 3, -8ul };

	for (int i = 0; i < KEEP(7); i++) {
		call_under(pointers[i]);
		if (!i)
			step();
	}
}

#ifndef STATIC
/* PLUGIN ROUNDS: loads and unloads it, and keeps a block from one stack each time. */
static void reloads(void)
{
	for (long round = 0; round < NUMBER(1); round++) {
		CHECK(!dlclose(dlopen(args[0], RTLD_NOW)));
		keep_many(1);
		usleep(1000);
	}
}
#else
static void reloads(void) { CHECK(false); }
#endif

/* On x86-64, it dies if anything reads the processor's clock. */
static void forbids_the_clock(void)
{
	/* glibc's first call reads it, if the kernel has no random numbers yet. */
	free(KEEP(malloc(1)));
#ifdef __x86_64__
	CHECK(!prctl(PR_SET_TSC, PR_TSC_SIGSEGV));
#endif
	keep_many(1000);
}

SCENARIOS(S(changes_pace), S(keeps_twice), S(swaps_plugins), S(damages_its_frames), S(reloads), S(forbids_the_clock))
