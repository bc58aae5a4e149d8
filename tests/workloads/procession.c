/* Short processes without end, which run programs and libraries that are always new. */
#include "work.h"
#include <sys/prctl.h>
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/sendfile.h>

FRAME void takes_memory(void)
{
	*map_pages(1, PROT_READ | PROT_WRITE) = 1;
	KEEP(malloc(4321));
}

/* LIBRARY MILLISECONDS: one that waits has its probes in by the time that it allocates. */
FRAME void member(void)
{
	if (NUMBER(1))
		usleep(1000 * NUMBER(1));
	CHECK(dlopen(args[0], RTLD_NOW));
	takes_memory();
	NO_TAIL();
}

static void copy(const char *from, const char *to)
{
	int in = open(from, O_RDONLY), out = open(to, O_WRONLY | O_CREAT | O_EXCL, 0755);

	CHECK(in >= 0 && out >= 0 && sendfile(out, in, NULL, 1 << 30) > 0 && !close(in) && !close(out));
}

/* FOLDER LIBRARY PAIRS EACH: makes so many copies of itself and of the library, and runs each pair so many times. */
FRAME void procession(void)
{
	char program[256], library[256];

	unsetenv("GATE");
	for (long pair = 0; pair < NUMBER(2); pair++) {
		bool waits = pair % 100 == 0 || pair == NUMBER(2) - 1;

		snprintf(program, sizeof(program), "%s/member-%ld", args[0], pair);
		snprintf(library, sizeof(library), "%s/library-%ld.so", args[0], pair);
		copy("/proc/self/exe", program);
		copy(args[1], library);
		for (long run = 0; run < NUMBER(3); run++) {
			pid_t child = vfork();

			if (!child)
				_exit(execl(program, program, "member", library, waits && !run ? "300" : "0", NULL));
			reap(child);
		}
		CHECK(!unlink(program) && !unlink(library));
	}
}

/* MEBIBYTES MILLISECONDS [SECONDS]: grows by one at a time, beside a cache that does not grow. Then it stays so long. */
FRAME void leak_one(void) { memset(KEEP(malloc(1 << 20)), 1, 1 << 20); NO_TAIL(); }
FRAME void fill_cache(void) { KEEP(malloc(50 << 20)); }

FRAME void swells(void)
{
	/* A huge page would add up to 2 MiB to each block that is only begun. */
	CHECK(!prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	fill_cache();
	for (long i = 0; i < NUMBER(0); i++) {
		leak_one();
		usleep(1000 * NUMBER(1));
	}
	if (args[2])
		sleep(NUMBER(2));
}

/* Is 60 MiB large, and then forks children that are as large, and do nothing. */
FRAME void large_parent(void)
{
	memset(KEEP(malloc(60 << 20)), 1, 60 << 20);
	step();
	for (int i = 0; i < 5; i++) {
		pid_t child = fork();

		if (!child)
			_exit(usleep(100000));
		reap(child);
	}
}

/* FOLDER: reads 10 new files through mappings, at each of 5 steps. */
FRAME void maps_files(void)
{
	char path[256];

	for (int i = 0; i < 50; i++) {
		snprintf(path, sizeof(path), "%s/file-%d", args[0], i);
		int file = open(path, O_RDWR | O_CREAT, 0600);

		CHECK(write(file, "x", 1) == 1);
		CHECK(*(volatile char *)mmap(NULL, PAGE, PROT_READ, MAP_SHARED, file, 0) == 'x');
		if (i % 10 == 9)
			step();
	}
}

/* Outstanding at each step: 3,000 bytes from `rises`; then 2,000 of those, and 70 from `comes_late`; then the same. */
FRAME void *rises(void) { return KEEP(malloc(1000)); }
FRAME void comes_late(void) { KEEP(malloc(70)); }

FRAME void tides(void)
{
	void *last = NULL;

	for (int i = 0; i < KEEP(3); i++)
		last = rises();
	step();
	free(last);
	comes_late();
	step();
}

/* A block on each of 512 stacks that are new, all freed again, at each of 3 steps. */
FRAME void left(long path, int bits);
FRAME void right(long path, int bits);
#define BRANCH (!bits ? free(KEEP(malloc(8))) : (path & 1 ? left : right)(path >> 1, bits - 1))
FRAME void left(long path, int bits) { BRANCH; NO_TAIL(); }
FRAME void right(long path, int bits) { BRANCH; __asm__ volatile("nop" ::: "memory"); }

FRAME void wanders(void)
{
	for (long path = 0; path < 3 * 512; path++) {
		left(path, 12);
		if (path % 512 == 511)
			step();
	}
}

SCENARIOS(S(member), S(procession), S(swells), S(large_parent), S(maps_files), S(tides), S(wanders))
