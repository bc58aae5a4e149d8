/* Heaps whose figures are known by construction. It is linked with an old glibc, and so runs on every later one. */
#include "work.h"
#include <sys/prctl.h>

#define MIB (1ul << 20)
#define THREADS 4

static pthread_barrier_t all_are_done;

static void *filled(size_t size)
{
	void *block = malloc(size);

	CHECK(block);
	return KEEP(memset(block, 1, size));
}

/* Runs the work here and in each thread. The threads then wait for good. */
static void in_each_thread(void *(*work)(void *), long threads)
{
	pthread_t thread;

	pthread_barrier_init(&all_are_done, NULL, threads + 1);
	for (long i = 0; i < threads; i++)
		CHECK(!pthread_create(&thread, NULL, work, (void *)(i + 1)));
	work(NULL);
}

static void *wait_unless_main(void *number)
{
	pthread_barrier_wait(&all_are_done);
	while (number)
		pause();
	return NULL;
}

static void *fill_cache(void *number)
{
	void *blocks[64][16];

	for (int size = 0; size < 64; size++)
		for (int i = 0; i < 16; i++)
			blocks[size][i] = filled(24 + 16 * size);
	filled(24);
	for (int size = 0; size < 64; size++)
		for (int i = 0; i < 16; i++)
			free(blocks[size][i]);
	return wait_unless_main(number);
}

/* In use: 20,000 blocks of 1,008 bytes, and 16 MiB in large ones. As many small ones are free, and the caches are full. */
FRAME void mixed(void)
{
	static void *blocks[40000];
	void *growing = filled(MIB);

	/* A huge page would make the padding of an aligned block resident. */
	CHECK(!prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	for (int i = 0; i < 40000; i++)
		blocks[i] = filled(1008);
	for (int i = 0; i < 40000; i += 2)
		free(blocks[i]);
	for (int i = 0; i < 6; i++)
		filled(MIB + 12345);
	KEEP(memset(realloc(aligned_alloc(64 << 10, MIB), 2 * MIB), 1, 2 * MIB));
	for (size_t alignment = 32; alignment <= 8192; alignment *= 16)
		KEEP(memset(aligned_alloc(alignment, MIB), 1, MIB));
	/* Enough calls of mremap for 16 bytes each to add up to a page. */
	for (int i = 1; i <= 512; i++)
		growing = realloc(growing, MIB + i * 8192);
	KEEP(memset(growing, 1, 5 * MIB));
	in_each_thread(fill_cache, THREADS);
}

/* A thousand blocks of this size are freed. Before any small block is, a split makes glibc 2.43 create the cache. */
FRAME void cached(void)
{
	static void *blocks[1000];
	void *first = filled(2000);

	filled(24);
	free(first);
	filled(1500);
	filled(2000);
	filled(488);
	for (int i = 0; i < 1000; i++)
		blocks[i] = filled(NUMBER(0));
	for (int i = 0; i < 1000; i++)
		free(blocks[i]);
}

/* Three blocks of 1 MiB lie amid the program's own pages, each of which begins as a mapped chunk does. */
FRAME void decoys(void)
{
	for (int round = 0; round < 4; round++) {
		size_t *pages = mmap(NULL, 64 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		/* Some reach over the block above, and every other one has the size of glibc 2.43. */
		for (size_t i = 0; i < 64; i++)
			pages[i * PAGE / 8 + 1] = (3 + 5 * i) * PAGE - i % 2 * 16 + 2;
		if (round < 3)
			filled(MIB);
	}
}

static void *end_at_once(void *unused) { return NULL; }

static void *dig(void *number)
{
	memset(KEEP(__builtin_alloca(MIB)), 1, MIB);
	return wait_unless_main(number);
}

/* Four threads and the first have used 1 MiB of stack each. This many more have ended, and were never joined. */
FRAME void unjoined(void)
{
	pthread_attr_t attributes;
	pthread_t thread;

	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, 256 << 10);
	for (int i = 0; i < NUMBER(0); i++)
		CHECK(!pthread_create(&thread, &attributes, end_at_once, NULL));
	in_each_thread(dig, THREADS);
}

/* A thread has used 1 MiB of a stack that is in one mapping with the 8 MiB of data above it. */
FRAME void merged(void)
{
	char *memory = map_pages(10 * MIB / PAGE, PROT_READ | PROT_WRITE);
	pthread_attr_t attributes;
	pthread_t thread;

	memset(memory + 2 * MIB, 1, 8 * MIB);
	pthread_attr_init(&attributes);
	pthread_attr_setstack(&attributes, memory, 2 * MIB);
	pthread_barrier_init(&all_are_done, NULL, 2);
	CHECK(!pthread_create(&thread, &attributes, dig, memory));
	wait_unless_main(NULL);
}

FRAME void idle_threads(void) { in_each_thread(wait_unless_main, 40); }

FRAME void lose(size_t size) { filled(size); NO_TAIL(); }
FRAME void keep(void **place, size_t size) { *place = filled(size); }

FRAME void wipe_stack(void)
{
	char frames[16384];

	memset(KEEP((char *)frames), 0, sizeof(frames));
	NO_TAIL();
}

static void *lose_and_keep(void *number)
{
	static void *kept[2][210];
	void **places = kept[(long)number];

	for (int i = 0; i < 210; i++) {
		size_t size = i < 200 ? 24 + 8 * (i % 60) : 300000;

		lose(size);
		keep(&places[i], size);
		free(filled(size));
	}
	wipe_stack();
	return wait_unless_main(number);
}

/* Two threads lose 210 blocks each, and keep as many. */
FRAME void lost_and_kept(void)
{
	in_each_thread(lose_and_keep, 1);
	step();
}

/* The block has args[0] MiB, and is never touched. It is larger than what one leaf of jemalloc's map of pages covers. */
FRAME void lost_huge(void)
{
	CHECK(KEEP(malloc(NUMBER(0) * MIB)));
	wipe_stack();
	CLEAR_REGISTERS();
}

/* Each block is the first of its slab, or has one to itself. */
FRAME void lost_firsts(void)
{
	for (size_t size = 2048; size <= 16 * MIB; size *= 2)
		lose(size);
	wipe_stack();
	CLEAR_REGISTERS();
}

/* Nothing is lost, but the only pointers to 100 blocks are in a page that is protected. */
FRAME void guarded(void)
{
	static void **volatile table;

	table = aligned_alloc(PAGE, 2 * PAGE);
	for (int i = 0; i < 100; i++)
		keep(&table[i], 1000);
	CHECK(!mprotect(table, PAGE, PROT_NONE));
}

/* The only pointer to a block is in a page that not even a debugger may read. */
FRAME void secret(void)
{
	int file = syscall(447 /* memfd_secret */, 0);

	CHECK(file >= 0 && !ftruncate(file, PAGE));
	keep(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), 1000);
}

SCENARIOS(S(mixed), S(cached), S(decoys), S(unjoined), S(merged), S(idle_threads), S(lost_and_kept),
	  S(lost_huge), S(lost_firsts), S(guarded), S(secret))
