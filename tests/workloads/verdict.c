/* Programs on which a leak check is easily wrong, one way or the other. */
#include "work.h"
#include <setjmp.h>

static void *volatile sink, *volatile held[8];

FRAME void scrub(void) { explicit_bzero(KEEP(__builtin_alloca(32768)), 32768); }

/* The command exits, and only then does its child lose 700 bytes. */
FRAME void outlived(void)
{
	pid_t parent = getpid();

	if (fork())
		return;
	while (getppid() == parent)
		usleep(1000);
	usleep(NUMBER(0) * 1000);
	sink = malloc(700);
	sink = NULL;
}

/* The one pointer to the lost block, of 1,512 bytes, is a link that glibc has left in a block that is in use. */
FRAME void old_link(void)
{
	void *lost = KEEP(malloc(1512)), *neighbour = KEEP(malloc(1512)), *other;

	held[0] = malloc(1);
	other = KEEP(malloc(2500));
	held[1] = malloc(1);
	free(other);
	free(neighbour);
	held[2] = strcpy(malloc(2500), "text");
	held[3] = calloc(1, 1512);
	KEEP(lost);
}

/* The only pointers are in pages that the process has never had in its page tables. */
FRAME void in_unmapped_pages(void)
{
	int file = memfd_create("table", 0);
	void *block = malloc(801);

	CHECK(!ftruncate(file, 1 << 30) && pwrite(file, &block, 8, 1 << 29) == 8);
	CHECK(mmap(NULL, 1 << 30, PROT_NONE, MAP_SHARED, file, 0) != MAP_FAILED);
	block = NULL;
	scrub();
}

static jmp_buf outer, inner;

FRAME void deep_coroutine(void)
{
	void *volatile mine = malloc(802);

	if (!setjmp(inner))
		longjmp(outer, 1);
	free(mine);
}

FRAME void carve(void) { KEEP(__builtin_alloca(1 << 17)); deep_coroutine(); NO_TAIL(); }

/* A coroutine is left far below the frames that run. */
FRAME void carved(void)
{
	if (!setjmp(outer))
		carve();
	scrub();
	step();
}

/* Switches stacks as fiber libraries do: the registers are pushed, and only the stack pointer is saved. */
void switch_to(void **save, void *top, void (*body)(void));
#ifdef __aarch64__
__asm__("switch_to: .cfi_startproc; .cfi_undefined x30; stp x19, x30, [sp, -16]!; mov x3, sp; str x3, [x0]; mov sp, x1;"
	"blr x2; udf 0; .cfi_endproc");
#else
__asm__("switch_to: .cfi_startproc; .cfi_undefined rip; push %rbx; mov %rsp, (%rdi); mov %rsi, %rsp; call *%rdx;"
	"ud2; .cfi_endproc");
#endif

static void fiber(void) { step(); _exit(0); }

FRAME void wait_for_fiber(char *top)
{
	static void *saved;
	void *volatile mine = malloc(803);

	scrub();
	switch_to(&saved, top, fiber);
	free(mine);
}

static void *host_fiber(void *unused)
{
	_Alignas(16) char stack[65536] = {};

	wait_for_fiber(stack + sizeof(stack));
	return KEEP(unused);
}

FRAME void fiber_in_main(void) { host_fiber(NULL); }
FRAME void fiber_in_thread(void) { in_threads(1, host_fiber); }

/* The stack of a joined thread is the program's own memory again. */
static void *nothing(void *unused) { return unused; }

FRAME void own_thread_stack(void)
{
	void **stack = (void **)map_pages(64, PROT_READ | PROT_WRITE);
	pthread_attr_t attributes;
	pthread_t thread;

	pthread_attr_init(&attributes);
	pthread_attr_setstack(&attributes, stack, 64 * PAGE);
	CHECK(!pthread_create(&thread, &attributes, nothing, NULL) && !pthread_join(thread, NULL));
	stack[100] = malloc(804);
}

static void *slots[20000];
static uint64_t state = 1;

static size_t below(size_t limit)
{
	state = state * 6364136223846793005ul + 1442695040888963407ul;
	return (state >> 33) % limit;
}

/* Sizes go up by a factor of eight from one class to the next. Its argument is the percentage that is written. */
static void *fresh(int class)
{
	size_t least = 8ul << 3 * class, size = least + below(7 * least);

	return KEEP(memset(malloc(size), '#', size * NUMBER(0) / 100 ?: 1));
}

FRAME void replace(int count)
{
	while (count--) {
		size_t slot = below(20000), roll = below(50);

		free(slots[slot]);
		slots[slot] = fresh((roll >= 30) + (roll >= 45) + (roll >= 49));
	}
}

FRAME void forget(int class) { fresh(class); NO_TAIL(); }

/* Loses 2,000 blocks in a heap that had been in use for long before the tool came. */
FRAME void in_old_heap(void)
{
	replace(2000000);
	step();
	for (int i = 0; i < 500; i++) {
		forget(0), forget(1), forget(2), forget(3);
		replace(100);
	}
	replace(1000);
}

struct record { long id, length; char *key, *value; } *volatile all_records[1000];

/* Each record has the shape of a free chunk: a size, and two pointers some multiple of 16 bytes into blocks. */
FRAME void records(void)
{
	replace(20000);
	for (int i = 0; i < 1000; i++) {
		char *key = malloc(100), *value = malloc(200);
		struct record *record = all_records[i] = malloc(sizeof(*record));

		*record = (struct record){ i, 33, key + 16, value + 32 + 16 * below(4) };
	}
}

struct owner { void *parts[2]; };

FRAME void *part(void) { return KEEP(calloc(1, 30)); }

FRAME void *known_owner(void) { return KEEP(calloc(1, 100)); }
FRAME void *new_owner(void) { return KEEP(calloc(1, 200)); }

/* Two owners are lost, each with two parts that come from one stack. */
FRAME void owners(void)
{
	for (volatile int i = 0; i < 2; i++) {
		struct owner *owner = i ? new_owner() : known_owner();

		for (volatile int n = 0; n < 2; n++)
			owner->parts[n] = part();
	}
}

FRAME uintptr_t hidden_block(void) { return ~(uintptr_t)calloc(1, 805); }

static void *spin_with_vector(void *unused)
{
	uintptr_t hidden = hidden_block();

	scrub();
	CLEAR_REGISTERS();
#ifdef __aarch64__
	__asm__ volatile("fmov d7, %0; mvn v7.8b, v7.8b; str %0, %1; 1: yield; b 1b" :: "r"(hidden), "Q"(sink) : "memory");
#else
	__asm__ volatile("movq %0, %%xmm7; pcmpeqd %%xmm6, %%xmm6; pxor %%xmm6, %%xmm7; mov %0, %1; 1: pause; jmp 1b"
			 :: "r"(hidden), "m"(sink) : "memory");
#endif
	return unused;
}

/* The only copy of a block's address is in a vector register of a thread that runs. */
FRAME void in_a_vector(void)
{
	pthread_t thread;

	CHECK(!pthread_create(&thread, NULL, spin_with_vector, NULL));
	while (!sink)
		usleep(1000);
}

/* Low enough for a processor with 39 bits of address. */
#define CHOSEN_PLACE 0x3123450000

/* The relocation of the first word makes the page count as written. */
static const struct { void *relocated; uint64_t number; } constants = { &args, 0x5500000000000000 | CHOSEN_PLACE };
extern uint64_t among_code;
__asm__(".pushsection .text; .p2align 3; among_code: .quad 0; .popsection");

FRAME void map_chosen_place(void)
{
	CHECK(mmap((void *)CHOSEN_PLACE, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) != MAP_FAILED);
}

/* A mapping is lost, and a number among the constants, and another among the instructions, looks like its address. */
FRAME void looks_like_constants(void)
{
	uint64_t number = KEEP(&constants)->number & 0xffffffffffff;
	void *page = (void *)((uintptr_t)&among_code & -PAGE);

	CHECK(!mprotect(page, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
	*KEEP(&among_code) = number;
	CHECK(!mprotect(page, PAGE, PROT_READ | PROT_EXEC));
	map_chosen_place();
	scrub();
	CLEAR_REGISTERS();
}

SCENARIOS(S(in_a_vector), S(looks_like_constants), S(outlived), S(old_link), S(in_unmapped_pages), S(carved), S(fiber_in_main), S(fiber_in_thread),
	  S(own_thread_stack), S(in_old_heap), S(records), S(owners))
