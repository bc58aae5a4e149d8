/* Heaps whose blocks in use are known, for tests/trace/explain/slabs.rs. They suit any allocator. */
#include "work.h"
#include <stdio.h>

#define MIB ((size_t)1 << 20)
#define THREADS 4
#define EACH 24000

static const size_t sizes[] = { 16, 48, 48, 112, 112, 250, 250, 1000, 1000, 3000, 24, 500, 80 };

/* Every block that the scenario has. */
void *g_blocks[THREADS + 1][EACH];
static pthread_barrier_t barrier;

/* No byte of it looks like a pointer, and all of it is resident. */
static void *filled(void *block)
{
	CHECK(block);
	return memset(block, 0xa5, malloc_usable_size(block));
}

/* Frees one of every four. */
static void thin_out(long row, int first)
{
	for (int i = first; i < EACH; i += 4) {
		free(g_blocks[row][i]);
		g_blocks[row][i] = NULL;
	}
}

static void start_thread(void *(*work)(void *), long index, pthread_t *thread)
{
	CHECK(!pthread_create(thread, NULL, work, (void *)index));
}

/* Half of these threads end. The others stay, with their caches full. */
static void *scatter(void *argument)
{
	long row = (long)argument;

	for (int i = 0; i < EACH; i++)
		g_blocks[row][i] = filled(malloc(i % 1000 == 3 ? 20000 : sizes[i % (sizeof(sizes) / sizeof(*sizes))]));
	pthread_barrier_wait(&barrier);
	thin_out(row, 0);
	pthread_barrier_wait(&barrier);
	thin_out((row + 1) % THREADS, 1);
	pthread_barrier_wait(&barrier);
	while (row % 2)
		pause();
	return NULL;
}

static FRAME void add_large_and_aligned(void)
{
	static const size_t large[] = { 100000, 300000, 3 * MIB, 40 * MIB };
	static const size_t alignments[] = { 64, 4096, 2 * MIB, 32 * MIB };
	void **next = g_blocks[THREADS];

	for (int i = 0; i < 4; i++) {
		void *gone = filled(malloc(large[i] / 8));

		*next++ = filled(malloc(large[i]));
		*next++ = filled(memalign(alignments[i], 4096));
		free(gone);
	}
}

/* Says on stderr how many blocks it has, and how many bytes it may use of them. */
static FRAME void report(void)
{
	size_t count = 0, bytes = 0;
	char line[64];

	for (int row = 0; row <= THREADS; row++) {
		for (int i = 0; i < EACH; i++) {
			count += g_blocks[row][i] != NULL;
			bytes += g_blocks[row][i] ? malloc_usable_size(g_blocks[row][i]) : 0;
		}
	}
	snprintf(line, sizeof(line), "%zu %zu\n", count, bytes);
	say(line);
}

/* A quarter of the small blocks are kept. Of the others, a third each are freed by their own thread, by
 * another, and by the main thread once some of their own have ended. */
static void scattered(void)
{
	pthread_t threads[THREADS];

	pthread_barrier_init(&barrier, NULL, THREADS + 1);
	for (long row = 0; row < THREADS; row++)
		start_thread(scatter, row, &threads[row]);
	for (int i = 0; i < 3; i++)
		pthread_barrier_wait(&barrier);
	for (long row = 0; row < THREADS; row += 2)
		pthread_join(threads[row], NULL);
	add_large_and_aligned();
	for (long row = 0; row < THREADS; row++)
		thin_out(row, 2);
	report();
}

/* The places through which the busy threads pass blocks to one another. */
void *g_passing[4096];

static void *churn(void *argument)
{
	unsigned seed = (long)argument;

	for (;;) {
		size_t size = rand_r(&seed) % 512 ? 16 + rand_r(&seed) % 600 : 20000 + rand_r(&seed) % 300000;
		void *block = memset(malloc(size), 0xa5, 16);

		free(__atomic_exchange_n(&g_passing[rand_r(&seed) % 4096], block, __ATOMIC_ACQ_REL));
	}
	return NULL;
}

/* The same, and then two threads allocate and free without rest. */
static void busy(void)
{
	pthread_t thread;

	scattered();
	for (long i = 0; i < 2; i++)
		start_thread(churn, i, &thread);
	step();
	/* An allocator's destructor need not expect threads that still allocate. */
	_exit(0);
}

/* Of so many blocks of 100 bytes, in a list, every third is freed. */
void **g_list;

static void many(void)
{
	for (long i = 0; i < NUMBER(0); i++) {
		void **block = malloc(100);

		*block = g_list;
		g_list = block;
	}
	for (void **block = g_list; block && *block && *(void **)*block; block = *(void **)*block) {
		void **gone = *block;

		*block = *gone;
		free(gone);
	}
}

/* jemalloc's caches that belong to no thread. Each is left with blocks in it. */
extern int mallctl(const char *, void *, size_t *, void *, size_t) __attribute__((weak));
extern void *mallocx(size_t, int) __attribute__((weak));
extern void dallocx(void *, int) __attribute__((weak));

static void explicit_caches(void)
{
	for (int i = 0; i < 32; i++) {
		unsigned cache;
		size_t length = sizeof(cache);
		void *blocks[16];

		CHECK(!mallctl("tcache.create", &cache, &length, NULL, 0));
		for (int k = 0; k < 16; k++)
			blocks[k] = filled(mallocx(8192, (cache + 2) << 8));
		for (int k = 0; k < 16; k++)
			dallocx(blocks[k], (cache + 2) << 8);
	}
}

SCENARIOS(S(scattered), S(busy), S(many), S(explicit_caches))
