/* Stacks that are hard to walk. Built with -O2 and no frame pointers. */
#include "work.h"
#include <alloca.h>
#include <dlfcn.h>
#include <stdio.h>
#include <sys/time.h>
#include <time.h>

FRAME void leaf(void) { KEEP(malloc(77)); } /* LINE leaf */

static inline __attribute__((always_inline)) void folded_in(void)
{
	leaf(); /* LINE folded_in */
	NO_TAIL();
}

FRAME void inlining(void)
{
	folded_in(); /* LINE inlining */
	KEEP(getpid());
}

FRAME void with_alloca(size_t size) { memset(KEEP(alloca(size)), 0, size); leaf(); NO_TAIL(); }

FRAME void realigned(size_t size, long b, long c, long d, long e, long f, long on_stack)
{
	char aligned[64] __attribute__((aligned(64)));

	KEEP(&aligned[0]), KEEP(alloca(size));
	with_alloca(b + c + d + e + f + on_stack);
	KEEP(&aligned[on_stack]);
}

FRAME void huge_frame(void)
{
	char buffer[300000];

	KEEP(&buffer[0]);
	realigned(100, 1, 2, 3, 4, 5, 6);
	KEEP(&buffer[0]);
}

FRAME void awkward(void) { huge_frame(); NO_TAIL(); }
FRAME void recurse(long depth) { depth ? recurse(depth - 1) : leaf(); NO_TAIL(); }
FRAME void deep(void) { recurse(NUMBER(0)); NO_TAIL(); }
FRAME void handler(int number) { leaf(); NO_TAIL(); }
FRAME void signalled(void) { signal(SIGUSR2, handler); raise(SIGUSR2); NO_TAIL(); }

/* Stacks that a glance would confuse: they end at one address, and differ only far from it. */
FRAME void twin_a(void) { recurse(NUMBER(0)); NO_TAIL(); }
FRAME void twin_b(void) { recurse(NUMBER(0)); NO_TAIL(); }
FRAME void twins(void) { twin_a(); twin_b(); twin_b(); NO_TAIL(); }

#ifdef __aarch64__
/* gcc ignores a clobber of x29. */
void saves_bp(void);
__asm__(".text; .balign 4; .globl saves_bp; .type saves_bp, %function; saves_bp: .cfi_startproc; hint #34\n"
	"stp x29, x30, [sp, #-16]!; .cfi_def_cfa_offset 16; .cfi_offset x29, -16; .cfi_offset x30, -8\n"
	"mov x29, 0; bl leaf\n"
	"ldp x29, x30, [sp], #16; .cfi_def_cfa_offset 0; .cfi_restore x29; .cfi_restore x30\n"
	"ret; .cfi_endproc; .size saves_bp, . - saves_bp");
#else
FRAME void saves_bp(void)
{
	__asm__ volatile("xor %%ebp, %%ebp" ::: "rbp");
	leaf();
	NO_TAIL();
}
#endif

/* At any number of levels, `last` is called from `bottom`. Only the frame pointer shows how many there are. */
FRAME void stretch(long levels, char *bottom, void (*last)(void))
{
	char *here = __builtin_frame_address(0);

	KEEP(alloca(levels ? 64 : here - bottom));
	levels ? stretch(levels - 1, bottom, last) : last();
	NO_TAIL();
}

FRAME void stretched(void)
{
	char here = 0;

	for (long i = 0; i < KEEP(6); i++)
		stretch(i % 3, (char *)(((uintptr_t)KEEP(&here) - 2048) & -16), i < 3 ? leaf : saves_bp);
}

/* The handler runs inside posix_memalign, when that stores its result. */
static char *guarded;
FRAME void unguard(int number) { mprotect(guarded, PAGE, PROT_READ | PROT_WRITE); leaf(); NO_TAIL(); }

FRAME void interrupted(void)
{
	guarded = map_pages(1, PROT_NONE);
	signal(SIGSEGV, unguard);
	CHECK(!KEEP(posix_memalign((void **)guarded, 64, 1000)));
}

/* The vDSO faults on the page that it is to store the time in. */
FRAME void in_vdso(void) { KEEP(clock_gettime(CLOCK_REALTIME_COARSE, (void *)map_pages(1, PROT_READ | PROT_WRITE))); }

__attribute__((constructor)) FRAME static void before_main(void)
{
	if (getenv("EARLY")) {
		KEEP(malloc(55));
		_exit(0);
	}
}

FRAME void *open_plugin(const char *path)
{
	void *library = dlopen(path, RTLD_NOW);

	CHECK(library);
	return library;
}

FRAME void plugins(void)
{
	for (char **path = args; *path; path++)
		dlclose(open_plugin(*path));
}

/* Each is called twice: as it loads, and after a step. */
FRAME void plugins_in_steps(void)
{
	for (char **path = args; *path; path += 2) {
		void *library = open_plugin(path[0]);

		step();
		((void (*)(void))dlsym(library, path[1]))();
		step();
		dlclose(library);
	}
}

FRAME void late_allocator(void)
{
	void *(*allocate)(size_t) = dlsym(open_plugin("libmimalloc.so.2"), "mi_malloc");

	KEEP(allocate(4321));
}

/* Code with a frame pointer and no rules. One calls its argument, and the other the next link of a chain. */
#ifdef __aarch64__
/* stp x29, x30, [sp, -16]!; mov x29, sp; blr x0, or ldr x16, [x20], 8 and blr x16; ldp x29, x30, [sp], 16; ret */
static const uint32_t calls_argument[] = { 0xa9bf7bfd, 0x910003fd, 0xd63f0000, 0xa8c17bfd, 0xd65f03c0 };
static const uint32_t calls_link[] = { 0xa9bf7bfd, 0x910003fd, 0xf8408690, 0xd63f0200, 0xa8c17bfd, 0xd65f03c0 };
#else
/* push rbp; mov rbp, rsp; call rdi, or add r14, 8 and call [r14 - 8]; pop rbp; ret */
static const char calls_argument[] = "\x55\x48\x89\xe5\xff\xd7\x5d\xc3";
static const char calls_link[] = "\x55\x48\x89\xe5\x49\x83\xc6\x08\x41\xff\x56\xf8\x5d\xc3";
#endif

static char *compile(const void *instructions, size_t bytes)
{
	char *code = memcpy(map_pages(1, PROT_READ | PROT_WRITE | PROT_EXEC), instructions, bytes);

	__builtin___clear_cache(code, code + bytes);
	return code;
}

FRAME void jit(void)
{
	char *code = compile(calls_argument, sizeof(calls_argument)), text[64];
	int map;

	sprintf(text, "/tmp/perf-%d.map", getpid());
	map = open(text, O_WRONLY | O_CREAT | O_TRUNC, 0644);
	CHECK(write(map, text, sprintf(text, "%lx 20 JS:compiled\n", (long)code)) > 0);
	((void (*)(void (*)(void)))code)(leaf);
	NO_TAIL();
}

/* Enters malloc with a return address that is in no page table, as it is while the kernel moves a page. */
FRAME void paged_out(void)
{
#ifdef __x86_64__
	char *stack = mmap(NULL, 16 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	register void *(*allocate)(size_t) __asm__("r12") = malloc;
	long number = SYS_madvise, length = 16 * PAGE, advice = MADV_DONTNEED;

	__asm__ volatile("mov %%rsp, %%rbx; lea -8(%%rdi,%%rsi), %%rsp; lea 1f(%%rip), %%rcx; mov %%rcx, (%%rsp);"
			 "syscall; mov $66, %%edi; jmp *%%r12; 1: mov %%rbx, %%rsp"
			 : "+a"(number), "+D"(stack), "+S"(length), "+d"(advice)
			 : "r"(allocate)
			 : "rbx", "rcx", "r8", "r9", "r10", "r11", "memory");
#endif
}

/* Three equal rounds, with a step after each. A round opens each of the files as often as the first word says. */
FRAME void opens_in_steps(void)
{
	for (int round = 0; round < 3; round++) {
		for (long i = 0; i < NUMBER(0); i++) {
			for (char **path = args + 1; *path; path++)
				CHECK(!close(open(*path, O_RDONLY)));
		}
		step();
	}
}

FRAME void touch_stack(void) { memset(KEEP(alloca(256 * 1024)), 0, 256 * 1024); NO_TAIL(); }

/* Loads a library that tests/unwinders.rs made. After a step it runs its chains, on so many fresh pages. */
FRAME void generated(void)
{
	void (*run_chains)(char *pages, void *code) = dlsym(open_plugin(args[0]), "run_chains");
	char *code = compile(calls_link, sizeof(calls_link));

	touch_stack();
	step();
	run_chains(map_pages(NUMBER(1), PROT_READ | PROT_WRITE), code);
	NO_TAIL();
}

SCENARIOS(S(inlining), S(awkward), S(deep), S(signalled), S(interrupted), S(in_vdso), S(plugins), S(late_allocator),
	  S(jit), S(twins), S(stretched), S(paged_out), S(plugins_in_steps), S(opens_in_steps), S(generated))
