/* Blocks that are lost, and blocks that only look it. Each size occurs once. */
#include "work.h"

struct node { struct node *next; char *member; };

void *global;
static __thread void *volatile local;
static volatile int parked;

/* The allocator leaves copies of a pointer on the stack and in registers. */
FRAME void scrub(void)
{
	explicit_bzero(KEEP(__builtin_alloca(32768)), 32768);
	CLEAR_REGISTERS();
}

static struct node *node(size_t size, struct node *next)
{
	struct node *made = KEEP(calloc(1, size));

	made->next = next;
	return KEEP(made);
}

/* Directly lost: 101, 104, 105 and 24. Indirectly: 102, 103, 106 and 107. */
FRAME void lose(void)
{
	struct node *owner = node(64, NULL), *cycle = node(106, NULL), *own_loop = node(105, NULL);

	node(101, node(102, node(103, NULL)));
	owner->member = KEEP(malloc(104));
	free(KEEP(owner));
	own_loop->next = own_loop;
	cycle->next = node(107, cycle);
	KEEP(malloc(24));
}

FRAME void hold_in_memory(void)
{
	static char *volatile interior;

	global = node(201, node(202, NULL));
	interior = (char *)malloc(203) + 150;
	local = malloc(204);
	*(void **)map_pages(1, PROT_READ | PROT_WRITE) = malloc(205);
	KEEP(interior);
}

FRAME uintptr_t hidden(size_t size) { return ~(uintptr_t)malloc(size); }

FRAME void *hold_in_thread(void *unused)
{
	void *volatile on_stack = malloc(206);
#ifdef __aarch64__
	register uintptr_t in_register __asm__("x19");
#else
	register uintptr_t in_register __asm__("r12");
#endif

	local = malloc(207);
	in_register = hidden(208);
	scrub();
#ifdef __aarch64__
	__asm__ volatile("mvn %0, %0; mov w0, 1; str w0, %1; 1: mov x0, 0; mov x1, 0; mov x2, 0; mov x3, 0; mov x8, 73; svc 0; b 1b"
			 : "+r"(in_register), "=Q"(parked) :: "x0", "x1", "x2", "x3", "x8", "memory");
#else
	__asm__ volatile("not %0; movl $1, %1; 1: mov $34, %%eax; syscall; jmp 1b"
			 : "+r"(in_register), "=m"(parked) :: "rax", "rcx", "r11", "memory");
#endif
	return on_stack;
}

FRAME void verdicts(void)
{
	pthread_t thread;

	CHECK(!pthread_create(&thread, NULL, hold_in_thread, NULL));
	while (!parked)
		sched_yield();
	hold_in_memory();
	lose();
	scrub();
}

/* The only pointer to a new block is in a block from before tracing. */
FRAME void held_by_older(void)
{
	struct node *old = global = node(64, NULL);

	step();
	old->member = malloc(301);
	KEEP(malloc(302));
	scrub();
}

/* The only pointer is beyond the size that was asked for. */
FRAME void in_slack(void)
{
	void **block = global = malloc(8);

	CHECK(malloc_usable_size(block) >= 16);
	KEEP(block)[1] = malloc(303);
	scrub();
}

FRAME void *lose_in_thread(void *unused) { void *volatile block = malloc(304); return block ? unused : NULL; }

/* No scrubbing: the stale copies are in the stacks of a dead thread and of exit. */
FRAME void stale(void)
{
	in_threads(1, lose_in_thread);
	lose_in_thread(NULL);
	NO_TAIL();
}

/* Grows by 64 MiB that no allocator sees. */
FRAME void outside(void) { memset(map_pages(16384, PROT_READ | PROT_WRITE), 1, 16384 * PAGE); }

SCENARIOS(S(verdicts), S(held_by_older), S(in_slack), S(stale), S(outside))
