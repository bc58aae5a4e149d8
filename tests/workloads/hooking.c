/*
 * A program that hooks its own allocator as the libraries for that do: it copies a function's first instructions to a
 * trampoline, and writes a jump over them. The probes on pool_get and pool_put lie among those instructions.
 */
#include "work.h"
#include <dlfcn.h>

void *pool_get(size_t size);
/* Returns whether there was a block. */
long pool_put(void *block);
/* Its first LONG_JUMP bytes work anywhere. */
void *pool_take(size_t size);
char pool[64];

#define FUNCTION(name, code) \
	".text; .p2align 4; .globl " #name "; .type " #name ", %function\n" #name ": .cfi_startproc\n" code \
	"\n.cfi_endproc; .size " #name ", . - " #name "\n"

#ifdef __aarch64__
#define COPIED 12
#define SHORTEST_SAVED 8
__asm__(FUNCTION(pool_get, "mov x1, x0; mov x2, x0; mov x3, x0; adrp x0, pool; add x0, x0, :lo12:pool; ret")
	FUNCTION(pool_put, "cbz x0, 1f; mov x1, x0; mov x2, x0; mov x0, 1; ret; 1: mov x0, 0; ret")
	FUNCTION(pool_take, "mov x1, x0; mov x2, x0; mov x3, x0; mov x4, 2; adrp x0, pool; add x0, x0, :lo12:pool; add x0, x0, x4; ret"));

#define LONG_JUMP 16

/* ldr x17, 8; br x17 */
static void put_long_jump(char *at, void *to) { memcpy(at, (uint64_t[]){ 0xd61f022058000051, (uint64_t)to }, LONG_JUMP); }

static void adjust_jump(char *copy, char *original)
{
	uint32_t *word = (uint32_t *)copy;

	if (*word >> 26 == 5)
		*word = 0x14000000 | ((*word + (original - copy) / 4) & 0x3ffffff);
}

/* No copy can have half of a jump here, so the tool need not know a trampoline by it. */
static void lengthen_jump(char *copy) {}

static void put_jump(char *at, char *to)
{
	*(uint32_t *)at = 0x14000000 | ((to - at) / 4 & 0x3ffffff);
}

static void adjust_branch(char *copy, char *original)
{
	uint32_t *word = (uint32_t *)copy;

	if (*word >> 24 == 0xb4)
		*word = (*word & 0xff00001f) | (((*word >> 5) + (original - copy) / 4) & 0x7ffff) << 5;
}
#else
#define COPIED 9
#define SHORTEST_SAVED 5
__asm__(FUNCTION(pool_get, "push %rbx; .cfi_adjust_cfa_offset 8; mov %rdi, %rbx; mov $1, %ecx;"
			   "lea pool(%rip), %rax; pop %rbx; .cfi_adjust_cfa_offset -8; ret")
	FUNCTION(pool_put, "test %rdi, %rdi; .byte 0x0f, 0x84; .long 1f - . - 4; mov $1, %eax; ret; 1: xor %eax, %eax; ret")
	FUNCTION(pool_take, "push %rbx; .cfi_adjust_cfa_offset 8; mov %rdi, %rbx; mov $1, %ecx; mov $2, %edx;"
			    "lea pool(%rip), %rax; add %rdx, %rax; pop %rbx; .cfi_adjust_cfa_offset -8; ret"));

#define LONG_JUMP 14

static void put_long_jump(char *at, void *to)
{
	memcpy(at, "\xff\x25\0\0\0\0", 6);
	memcpy(at + 6, &to, 8);
}

/* A jump fits only in the place of pool_put's second instruction, or of the others' third. */
static void adjust_jump(char *copy, char *original)
{
	char *jump = copy + (original == (char *)pool_put ? 3 : 4);
	int distance;

	if (*jump != (char)0xe9)
		return;
	memcpy(&distance, jump + 1, 4);
	distance += original - copy;
	memcpy(jump + 1, &distance, 4);
}

static void lengthen_jump(char *copy)
{
	int distance;

	memcpy(&distance, copy + 5, 4);
	if (copy[4] == (char)0xe9)
		put_long_jump(copy + 4, copy + 9 + distance);
}

static void put_jump(char *at, char *to)
{
	int distance = to - (at + 5);

	at[0] = 0xe9;
	memcpy(at + 1, &distance, 4);
}

static void adjust_branch(char *copy, char *original)
{
	int distance;

	if (memcmp(copy + 3, "\x0f\x84", 2))
		return;
	memcpy(&distance, copy + 5, 4);
	distance += original - copy;
	memcpy(copy + 5, &distance, 4);
}
#endif

/* It is within a branch's reach of the functions. */
static char room[2 << 16];
static void *(*original_get)(size_t);
static long (*original_put)(void *);
static int hooked_calls;

static void *hook_of_get(size_t size) { return hooked_calls++, original_get(size); }

static long hook_of_put(void *block) { return hooked_calls++, original_put(block); }

static char *page_of(char *address) { return (char *)((uintptr_t)address & -PAGE); }

static void *make_trampoline(char *code, int index)
{
	char *trampoline = page_of(room + (1 << 16)) + 64 * index;

	CHECK(!mprotect(page_of(trampoline), PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
	memcpy(trampoline, code, COPIED);
	adjust_branch(trampoline, code);
	adjust_jump(trampoline, code);
	put_jump(trampoline + COPIED, code + COPIED);
	__builtin___clear_cache(trampoline, trampoline + 64);
	return trampoline;
}

/* With FORKS set, a child takes the step and does the rest. */
static void step_or_fork(void)
{
	pid_t child = 0;

	if (getenv("FORKS")) {
		/* To search this takes some milliseconds. */
		KEEP(memset(map_pages((32 << 20) / PAGE, PROT_READ | PROT_WRITE), 1, 32 << 20));
		child = fork();
	}
	if (child) {
		reap(child);
		_exit(0);
	}
	step();
}

/* Returns the trampoline. With an argument, it makes the function writable before it copies it. */
static void *hook(void *function, void *replacement, int index)
{
	char *code = KEEP((char *)function), *trampoline;

	if (args[0])
		CHECK(!mprotect(page_of(code), PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
	trampoline = make_trampoline(code, index);
	CHECK(!mprotect(page_of(code), PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
	put_jump(code, replacement);
	__builtin___clear_cache(code, code + COPIED);
	return trampoline;
}

/* It has a step once the hooks are in, and before they are first called. */
static void hooks(void)
{
	original_get = hook(pool_get, hook_of_get, 0);
	original_put = hook(pool_put, hook_of_put, 1);
	step_or_fork();
	for (int round = 0; round < 2; round++)
		CHECK(pool_get(10) == pool && pool_put(pool) == 1 && pool_put(NULL) == 0);
	CHECK(hooked_calls == 6);
}

/*
 * It copies first, and then writes over more than one instruction after the stub's jump. With an argument, it trusts
 * that the function begins as it does in the file, and so adjusts nothing. With a second one, it makes its copy
 * executable last of all.
 */
static void hooks_by_a_long_jump(void)
{
	char *code = KEEP((char *)pool_take);
	char *trampoline = page_of(room + (1 << 16));

	if (!args[0] || !args[1])
		CHECK(!mprotect(trampoline, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
	memcpy(trampoline, code, LONG_JUMP);
	if (!args[0])
		adjust_jump(trampoline, code);
	put_jump(trampoline + LONG_JUMP, code + LONG_JUMP);
	__builtin___clear_cache(trampoline, trampoline + 64);
	original_get = (void *)trampoline;

	CHECK(!mprotect(page_of(code), PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
	put_long_jump(code, hook_of_get);
	__builtin___clear_cache(code, code + LONG_JUMP);
	CHECK(!mprotect(trampoline, PAGE, PROT_READ | PROT_EXEC));
	CHECK(pool_take(10) == pool + 2 && hooked_calls == 1);
}

static void write_code(char *code, const char *bytes, size_t count)
{
	CHECK(!mprotect(page_of(code), PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
	memcpy(code, bytes, count);
	__builtin___clear_cache(code, code + count);
	CHECK(!mprotect(page_of(code), PAGE, PROT_READ | PROT_EXEC));
}

static void *no_block(size_t size) { return NULL; }

static long no_release(void *block) { return -1; }

/* Replaces the function, and keeps no more of it than its bytes. */
static void replace(void *function, void *replacement, char *saved, size_t count)
{
	char *code = KEEP((char *)function), jump[COPIED];

	memcpy(saved, code, count);
	memcpy(jump, code, count);
	put_jump(jump, jump + ((char *)replacement - code));
	write_code(code, jump, count);
}

/* It has a step while its hooks are in, and another once it has written back what they had replaced. */
static void unhooks(void)
{
	static char start_of_get[SHORTEST_SAVED] = "data";
	char *start_of_put = malloc(COPIED);

	replace(pool_get, no_block, start_of_get, SHORTEST_SAVED);
	replace(pool_put, no_release, start_of_put, COPIED);
	CHECK(!pool_get(10) && pool_put(pool) == -1);
	step_or_fork();
	write_code(KEEP((char *)pool_get), start_of_get, SHORTEST_SAVED);
	write_code(KEEP((char *)pool_put), start_of_put, COPIED);
	step();
	CHECK(pool_get(10) == pool && pool_put(pool) == 1 && pool_put(NULL) == 0);
}

/*
 * It has a step when its hook is ready. Only then does it set that, and remove it again. With an argument, it turns a
 * jump that it has copied into one through a pointer.
 */
static void prepares_a_hook(void)
{
	char *code = KEEP((char *)pool_get), *saved = calloc(1, SHORTEST_SAVED), jump[SHORTEST_SAVED];

	original_get = make_trampoline(code, 0);
	if (args[0])
		lengthen_jump((char *)original_get);
	memcpy(saved, code, SHORTEST_SAVED);
	step_or_fork();
	memcpy(jump, code, sizeof(jump));
	put_jump(jump, jump + ((char *)hook_of_get - code));
	write_code(code, jump, sizeof(jump));
	CHECK(pool_get(10) == pool && hooked_calls == 1);
	write_code(code, saved, SHORTEST_SAVED);
	CHECK(pool_get(10) == pool && hooked_calls == 1);
}

/* Cuts the mapping of the loader's code in two, as a hook there does. */
FRAME void unprotects_the_loader(void)
{
	char *code = dlsym(RTLD_DEFAULT, "_dl_debug_state");

	CHECK(code && !mprotect(page_of(code), PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
	CHECK(!mprotect(page_of(KEEP((char *)abort)), PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
	KEEP(malloc(77));
}

static void on_trap(int signal) { _exit(7); }

/* Its own breakpoint must still reach it. */
static void traps(void)
{
	signal(SIGTRAP, on_trap);
#ifdef __aarch64__
	__asm__ volatile("brk 5");
#else
	__asm__ volatile("int3");
#endif
}

SCENARIOS(S(hooks), S(hooks_by_a_long_jump), S(unhooks), S(prepares_a_hook), S(unprotects_the_loader), S(traps))
