/* A program with allocators of its own: malloc and free under several names, and a pool. */
#include "work.h"
#include <setjmp.h>

static char arena[1 << 20];
static size_t used;

FRAME void *malloc(size_t size) { return arena + (used += (size + 31) & ~15ul) - ((size + 31) & ~15ul); }
FRAME void free(void *block) { *(volatile size_t *)&used += !block; }
void *valloc(size_t size) __attribute__((alias("malloc"), copy(malloc)));
void cfree(void *block) __attribute__((alias("free"), copy(free)));

FRAME void minimal(void)
{
	KEEP(malloc(10));
	KEEP(valloc(20));
	cfree(KEEP(malloc(40)));
}

static jmp_buf out_of_memory;

FRAME void *pool_get(char **pool, size_t size)
{
	if (size > 1000)
		longjmp(out_of_memory, 1);
	if (!*pool)
		*pool = KEEP(malloc(4096));
	return (*pool += size) - size;
}

FRAME void pool_put(char **pool, void *block) { KEEP(pool), KEEP(block); }

/* 2 blocks from the pool, 112 bytes, and one of 7 from malloc. */
FRAME void pooled(void)
{
	static char *pool;

	KEEP(pool_get(&pool, 48));
	pool_put(&pool, pool_get(&pool, 16));
	if (!setjmp(out_of_memory))
		KEEP(pool_get(&pool, 5000));
	KEEP(malloc(7));
	KEEP(pool_get(&pool, 64));
}

void *(*hook)(size_t) = malloc;
FRAME void *through_hook(size_t size) { return hook(size); }

FRAME void *pvalloc(size_t size)
{
	raise(SIGUSR1);
	return arena + sizeof(arena) - size;
}

FRAME void in_handler(int number) { KEEP(malloc(5)); }

static char *high_stack;

FRAME void *below_its_signal_stack(void *unused)
{
	CHECK(!sigaltstack(&(stack_t){ high_stack, 0, 1 << 16 }, NULL));
	KEEP(pvalloc(48));
	return unused;
}

/* A handler allocates while its thread is inside an allocator, on a stack that lies above the thread's. */
FRAME void interrupted(void)
{
	char stack[1 << 16];

	high_stack = stack;
	CHECK(!sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = in_handler, .sa_flags = SA_ONSTACK }, NULL));
	in_threads(1, below_its_signal_stack);
	high_stack = NULL;
}

/* It jumps back into the bytes that a patch would replace. */
__asm__(".text; .globl loops_at_once; .type loops_at_once, @function; loops_at_once: .cfi_startproc\n"
#ifdef __aarch64__
	"bti c; 1: sub x0, x0, 1; cbnz x0, 1b; ret\n"
#else
	"xor %eax, %eax; 1: inc %eax; cmp $9, %eax; jne 1b; ret\n"
#endif
	".cfi_endproc; .size loops_at_once, . - loops_at_once");

/* arm64 ignores a pointer's top byte. The block of 11 bytes is freed under another tag, and only that of 33 is kept. */
static void *volatile kept_tagged;
FRAME void *tagged_get(size_t size) { return (void *)((uintptr_t)map_pages(1, PROT_READ) | 0x5aul << 56); }
FRAME void tagged_put(void *block) { KEEP(block); }

FRAME void tagged(void)
{
	tagged_put((char *)tagged_get(11) + (1ul << 56));
	KEEP(tagged_get(22));
	kept_tagged = tagged_get(33);
	CLEAR_REGISTERS();
}

SCENARIOS(S(minimal), S(tagged), S(pooled), S(interrupted))
