/* Allocations with known totals, for any C allocator. */
#include "work.h"

/* 7 blocks, 5,624 bytes, in 11 calls. */
FRAME void family(void)
{
	void *block;

	KEEP(malloc(100));
	KEEP(calloc(3, 200));
	KEEP(realloc(KEEP(malloc(10)), 3000));
	KEEP(realloc(KEEP((void *)NULL), 400));
	CHECK(!posix_memalign(&block, 64, 500));
	KEEP(aligned_alloc(256, 1024));
	free(KEEP(memalign(128, 77)));
	free(KEEP(malloc(1 << 20)));
	free(KEEP((void *)NULL));
	free(KEEP(calloc(1, 1)));
	KEEP(malloc(KEEP(0ul)));
}

#ifdef __GLIBC__
/* 4 blocks, 1,052,186 bytes, in 5 calls. */
FRAME void extensions(void)
{
	KEEP(valloc(10));
	KEEP(pvalloc(100));
	KEEP(reallocarray(KEEP(reallocarray(KEEP((void *)NULL), 5, 7)), 50, 70));
	KEEP(malloc(1 << 20));
}
#endif

/* 1 block of 50 bytes, in 8 calls. */
FRAME void failing(void)
{
	void *old = KEEP(malloc(50)), *block = old;

	CHECK(!KEEP(malloc(KEEP(SIZE_MAX))));
	CHECK(!KEEP(calloc(KEEP(1ul << 40), 1ul << 40)));
	CHECK(KEEP(posix_memalign(&block, KEEP(3), 10)) == EINVAL);
	CHECK(!KEEP(realloc(KEEP(old), KEEP(SIZE_MAX / 2))));
	CHECK(!KEEP(reallocarray(KEEP(old), KEEP(1ul << 32), 1ul << 32)));
	CHECK(!KEEP(realloc(KEEP(malloc(KEEP(1ul << 50))), KEEP(1ul << 50))));
}

/* Exits with 1 if the allocator returned a block. */
FRAME void to_zero(void)
{
	_exit(!!KEEP(realloc(KEEP(malloc(64)), KEEP(0ul))));
}

FRAME void inner(void) { KEEP(strdup(KEEP((const char *)"eleven long"))); }
FRAME void outer(void) { inner(); NO_TAIL(); }
FRAME void chain(void) { outer(); NO_TAIL(); }

FRAME void *descend(long depth, size_t size)
{
	return KEEP(depth ? descend(depth - 1, size) : malloc(size));
}

/* Thread n leaks blocks of n + 1 bytes, from n + 21 frames of descend. */
FRAME void *leak_own_size(void *index)
{
	for (long i = 0; i < NUMBER(1); i++) {
		free(descend(5, 40));
		descend(20 + (long)index, (long)index + 1);
	}
	return NULL;
}

FRAME void threads(void) { in_threads(NUMBER(0), leak_own_size); }

static void *slots[256];

/* Blocks change threads and addresses, and 256 of 2,000 bytes remain. */
FRAME void *swap_blocks(void *index)
{
	for (long i = 0; i < NUMBER(1); i++) {
		void **slot = &slots[(i * 7 + (long)index * 31) % 256];
		void *block = realloc(__atomic_exchange_n(slot, NULL, __ATOMIC_SEQ_CST), 1100 + i % 5 * 700);

		free(__atomic_exchange_n(slot, realloc(block, 2000), __ATOMIC_SEQ_CST));
	}
	return NULL;
}

FRAME void swapping(void)
{
	/* One arena, so that an address that realloc gives up goes straight to another thread. */
#ifdef M_ARENA_MAX
	mallopt(M_ARENA_MAX, 1);
#endif
	in_threads(NUMBER(0), swap_blocks);
}

static pthread_t first_thread;

FRAME void *outlive(void *unused)
{
	pthread_join(first_thread, NULL);
	step();
	for (int i = 0; i < 100; i++)
		KEEP(malloc(33));
	return unused;
}

FRAME void main_exits(void)
{
	pthread_t thread;

	first_thread = pthread_self();
	CHECK(!pthread_create(&thread, NULL, outlive, NULL));
	syscall(SYS_exit, 0);
}

FRAME void frees_older(void)
{
	void *old = KEEP(malloc(5000)), *moved = KEEP(malloc(10));

	step();
	free(old);
	KEEP(realloc(moved, 70));
}

/* 1,000 bytes, then 500 more at each step. */
FRAME void stages(void)
{
	KEEP(malloc(1000));
	for (int i = 0; i < 2; i++) {
		step();
		KEEP(malloc(500));
	}
}

FRAME void *left(long path, int bits);
FRAME void *right(long path, int bits);
#define BRANCH(path, bits) KEEP(!bits ? malloc(8) : path & 1 ? left(path >> 1, bits - 1) : right(path >> 1, bits - 1))
void *left(long path, int bits) { return BRANCH(path, bits); }
void *right(long path, int bits) { return BRANCH(path, bits); }

/* One block of 8 bytes on each of N distinct stacks. */
FRAME void paths(void)
{
	for (long path = 0; path < NUMBER(0); path++)
		left(path, 17);
}

FRAME void blocks(void)
{
	for (long i = 0; i < NUMBER(0); i++)
		KEEP(malloc(NUMBER(1)));
}

FRAME void forever(void)
{
	for (;;)
		free(descend(3, 64));
}

SCENARIOS(S(family), S(failing), S(to_zero), S(chain), S(threads), S(swapping), S(main_exits), S(frees_older),
	  S(stages), S(paths), S(blocks), S(forever),
#ifdef __GLIBC__
	  S(extensions)
#endif
)
