/* What the workloads share. None uses stdio, which would allocate. */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE ((size_t)getpagesize())

/* A function that keeps its own frame and name. */
#define FRAME __attribute__((noipa))

/* A call before this is no tail call, and its result cannot be optimised away. */
#define KEEP(value) ({ __typeof__(value) kept = (value); __asm__ volatile("" : "+r"(kept) :: "memory"); kept; })
#define NO_TAIL() __asm__ volatile("" ::: "memory")

#define CHECK(condition) do { if (!(condition)) { say("failed: " #condition "\n"); _exit(99); } } while (0)

/* Of those that a call may change. */
#ifdef __aarch64__
#define CLEAR_REGISTERS() __asm__ volatile(                                                                          \
	".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18; mov x\\n, 0; .endr;"                                   \
	".irp n,0,1,2,3,4,5,6,7,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31; movi v\\n\\().2d, 0; .endr"           \
	::: "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15", "x16", \
	    "x17", "x18", "v0", "v1", "memory")
#else
#define CLEAR_REGISTERS() __asm__ volatile(                                                \
	"xor %%eax, %%eax; xor %%ecx, %%ecx; xor %%edx, %%edx; xor %%esi, %%esi; xor %%edi, %%edi;" \
	"xor %%r8d, %%r8d; xor %%r9d, %%r9d; xor %%r10d, %%r10d; xor %%r11d, %%r11d;"               \
	".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; pxor %%xmm\\n, %%xmm\\n; .endr"              \
	::: "rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "xmm0", "xmm1", "memory")
#endif

static inline void say(const char *text)
{
	if (write(2, text, strlen(text)) < 0)
		_exit(98);
}

/* With GATE set: reports on stdout, and waits for a byte or the end of stdin. */
static inline void step(void)
{
	char byte = '\n';

	if (getenv("GATE") && (write(1, &byte, 1) < 0 || read(0, &byte, 1) < 0))
		_exit(97);
}

static inline char *map_pages(size_t pages, int protection)
{
	char *start = (char *)mmap(NULL, pages * PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(start != MAP_FAILED);
	madvise(start, pages * PAGE, MADV_NOHUGEPAGE);
	return start;
}

/* Each thread gets its index. */
static inline void in_threads(long count, void *(*work)(void *))
{
	pthread_t threads[64];

	for (long i = 0; i < count; i++)
		CHECK(!pthread_create(&threads[i], NULL, work, (void *)i));
	for (long i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
}

static inline void reap(pid_t child)
{
	int status;

	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static char **args __attribute__((unused));
#define NUMBER(index) atol(args[index])

struct scenario { const char *name; void (*run)(void); };
#define S(function) { #function, function }

/* argv[1] names the scenario; `args` are the words after it. It runs REPEAT times, if that is set. */
#define SCENARIOS(...)                                                     \
	int main(int argc, char **argv)                                    \
	{                                                                  \
		static const struct scenario all[] = { __VA_ARGS__ };      \
		long runs = atol(getenv("REPEAT") ?: "1");                 \
		args = argv + 2;                                           \
		for (size_t i = 0; i < sizeof(all) / sizeof(*all); i++) {  \
			if (argc > 1 && !strcmp(argv[1], all[i].name)) {   \
				step();                                    \
				while (runs--)                             \
					all[i].run();                      \
				step();                                    \
				return 0;                                  \
			}                                                  \
		}                                                          \
		return 96;                                                 \
	}
