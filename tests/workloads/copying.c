/* A program that replaces the C library's code by a copy, and shows no sign of that in what it imports. */
#include "work.h"
#include <dlfcn.h>
#include <link.h>

static long raw_call(long number, long a, long b, long c, long d, long e)
{
#ifdef __aarch64__
	register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
	register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e;

	__asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4) : "memory");
	return x0;
#else
	register long r10 __asm__("r10") = d, r8 __asm__("r8") = e;

	__asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8) : "rcx", "r11", "memory");
	return number;
#endif
}

/* args[0] is `shared` or `private`. args[1] is the file's path, without which it has no name. */
static void move_to_file(char *start, long bytes)
{
	int file = args[1] ? open(args[1], O_RDWR | O_CREAT, 0700) : memfd_create("copy", 0);
	int sharing = strcmp(args[0], "shared") ? MAP_PRIVATE : MAP_SHARED;

	/* A later run uses the copy that an earlier one has left. */
	if (!lseek(file, 0, SEEK_END))
		CHECK(write(file, start, bytes) == bytes);
	CHECK(mmap(start, bytes, PROT_READ | PROT_EXEC, sharing | MAP_FIXED, file, 0) == start);
}

static void move_to_memory(char *start, long bytes, int has_step)
{
	char *copy = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	memcpy(copy, start, bytes);
	if (has_step)
		step();
	CHECK(!raw_call(SYS_mprotect, (long)copy, bytes, PROT_READ | PROT_EXEC, 0, 0));
	CHECK(raw_call(SYS_mremap, (long)copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, (long)start) == (long)start);
}

enum way { AT_ONCE, IN_TWO_STEPS, TO_A_FILE };

static int copy_if_libc(struct dl_phdr_info *file, size_t size, void *way)
{
	for (int i = 0; i < file->dlpi_phnum && strstr(file->dlpi_name, "/libc."); i++) {
		const ElfW(Phdr) *segment = &file->dlpi_phdr[i];
		long start = (file->dlpi_addr + segment->p_vaddr) & -PAGE;
		long bytes = (file->dlpi_addr + segment->p_vaddr + segment->p_memsz - start + PAGE - 1) & -PAGE;

		if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X))
			continue;
		if ((long)way == TO_A_FILE)
			move_to_file((char *)start, bytes);
		else
			move_to_memory((char *)start, bytes, (long)way == IN_TWO_STEPS);
		return 1;
	}
	return 0;
}

#ifdef AS_LIBRARY
__attribute__((constructor))
#endif
static void copies(void)
{
	CHECK(dl_iterate_phdr(copy_if_libc, (void *)AT_ONCE));
	free(KEEP(malloc(100)));
}

#ifndef AS_LIBRARY
/* args[0] is this file, built as a library. */
static void loads_a_copier(void) { CHECK(dlopen(args[0], RTLD_NOW)); }

static void execs_a_copier(void) { CHECK(!execle("/proc/self/exe", "copying", "copies", NULL, (char *[]){ NULL })); }

/* The step comes between the copy and its move. */
static void copies_in_two_steps(void)
{
	CHECK(dl_iterate_phdr(copy_if_libc, (void *)IN_TWO_STEPS));
	free(KEEP(malloc(100)));
}

static void copies_to_a_file(void)
{
	CHECK(dl_iterate_phdr(copy_if_libc, (void *)TO_A_FILE));
	free(KEEP(malloc(100)));
}

SCENARIOS(S(copies), S(copies_to_a_file), S(copies_in_two_steps), S(loads_a_copier), S(execs_a_copier))
#endif
