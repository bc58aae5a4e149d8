/* Page faults that map more than one page, or none. */
#include "work.h"
#include <sched.h>
#include <setjmp.h>

#define RW (PROT_READ | PROT_WRITE)
#define PRIVATE (MAP_PRIVATE | MAP_ANONYMOUS)
#define HUGE (PAGE / 8 * PAGE)

/* Each caller has its own copy of these two, so that its faults are under its name. */
static inline __attribute__((always_inline)) void write_all(volatile char *start, size_t bytes, size_t page)
{
	for (size_t offset = 0; offset < bytes; offset += page)
		start[offset] = 1;
}

static inline __attribute__((always_inline)) void read_all(volatile char *start, size_t bytes, size_t page)
{
	for (size_t offset = 0; offset < bytes; offset += page)
		(void)start[offset];
}

/* These make no call, so all their faults are on the region. */
FRAME void fills_huge(char *start, size_t bytes, size_t page) { write_all(start, bytes, page); }
FRAME void fills_small(char *start, size_t bytes, size_t page) { write_all(start, bytes, page); }
FRAME void copies(char *start, size_t bytes, size_t page) { write_all(start, bytes, page); }
FRAME void reads_zeros(char *start, size_t bytes, size_t page) { read_all(start, bytes, page); }
FRAME void reads_file(char *start, size_t bytes, size_t page) { read_all(start, bytes, page); }

static char *map_huge(size_t bytes)
{
	char *start = mmap(NULL, bytes + HUGE, RW, PRIVATE, -1, 0);

	CHECK(start != MAP_FAILED);
	start += -(uintptr_t)start % HUGE;
	CHECK(!madvise(start, bytes, MADV_HUGEPAGE));
	return start;
}

/* Brings in the code of those functions, whose own faults would count too. */
static __attribute__((constructor)) void warm_up(void)
{
	fills_huge(NULL, 0, 0);
	fills_small(NULL, 0, 0);
	copies(NULL, 0, 0);
	reads_zeros(NULL, 0, 0);
	reads_file(NULL, 0, 0);
}

/* 4 huge pages, 100 small ones, and as many of each that are only read. */
FRAME void sizes(void)
{
	fills_huge(map_huge(4 * HUGE), 4 * HUGE, PAGE);
	fills_small(map_pages(100, RW), 100 * PAGE, PAGE);
	reads_zeros(map_huge(4 * HUGE), 4 * HUGE, PAGE);
	reads_zeros(map_pages(100, RW), 100 * PAGE, PAGE);
}

FRAME void small(void)
{
	fills_small(map_pages(100, RW), 100 * PAGE, PAGE);
	NO_TAIL();
}

static void move_to(int cpu)
{
	cpu_set_t set = {};

	CPU_SET(cpu, &set);
	CHECK(!sched_setaffinity(0, sizeof(set), &set));
}

/*
 * Started on CPU 1, which has therefore counted some of its pages. It takes its first faults on CPU 0, and the first
 * thing that CPU 1 counts after that is no fault. Then it fills 4 huge pages there.
 */
FRAME void moves(void)
{
	char *shared;

	move_to(0);
	shared = mmap(NULL, PAGE, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(shared != MAP_FAILED);
	fills_small(shared, PAGE, PAGE);
	move_to(1);
	CHECK(!munmap(shared, PAGE));
	fills_huge(map_huge(4 * HUGE), 4 * HUGE, PAGE);
}

/* A child writes to 10 pages of its parent's huge page. */
FRAME void copy_on_write(void)
{
	char *start = map_huge(HUGE);
	pid_t child;

	fills_huge(start, HUGE, PAGE);
	child = fork();
	if (!child) {
		copies(NULL, 0, 0);
		copies(start, 10 * PAGE, PAGE);
		_exit(0);
	}
	reap(child);
}

/* FILE PAGES: reads it through a mapping, and then writes to 10 pages of that. */
FRAME void file(void)
{
	char *start = mmap(NULL, NUMBER(1) * PAGE, RW, MAP_PRIVATE, open(args[0], O_RDONLY), 0);

	CHECK(start != MAP_FAILED);
	reads_file(start, NUMBER(1) * PAGE, PAGE);
	copies(start, 10 * PAGE, PAGE);
}

static char *contended;

static void *race(void *unused)
{
	fills_huge(contended, 8 * HUGE, PAGE);
	fills_small(map_pages(2000, RW), 2000 * PAGE, PAGE);
	return NULL;
}

/* 4 threads write to the same 8 huge pages, and then each to 2,000 small ones of its own. */
FRAME void races(void)
{
	contended = map_huge(8 * HUGE);
	in_threads(4, race);
}

/* 2 pages of hugetlbfs. */
FRAME void reserved(void)
{
	char *start = mmap(NULL, 2 * HUGE, RW, PRIVATE | MAP_HUGETLB, -1, 0);

	CHECK(start != MAP_FAILED);
	fills_huge(start, 2 * HUGE, PAGE);
}

FRAME void populates(void) { CHECK(mmap(NULL, 300 * PAGE, RW, PRIVATE | MAP_POPULATE, -1, 0) != MAP_FAILED); }
FRAME void locks(char *start) { CHECK(!mlock(start, 8 * PAGE)); }

FRAME void populates_file(void)
{
	char *start = mmap(NULL, NUMBER(1) * PAGE, PROT_READ, MAP_SHARED, open(args[0], O_RDONLY), 0);

	/* With no reading ahead, each page is a major fault. */
	CHECK(!madvise(start, NUMBER(1) * PAGE, MADV_RANDOM) && !mlock(start, NUMBER(1) * PAGE));
}

/* FILE PAGES: has the kernel bring in 300 pages, 8 pages, and the file. */
FRAME void on_request(void)
{
	populates();
	locks(map_pages(8, RW));
	populates_file();
	NO_TAIL();
}

static sigjmp_buf after_signal;

static void jump_back(int number) { siglongjmp(after_signal, 1); }

/* 1,000 faults that end in a signal, as a JVM's checks for null do, and then one that is serviced. */
FRAME void refused(void)
{
	char *start = map_pages(1, PROT_NONE);

	signal(SIGSEGV, jump_back);
	for (volatile int i = 0; i < 1000; i++) {
		if (!sigsetjmp(after_signal, 1))
			*(volatile char *)start = 1;
	}
	fills_small(map_pages(1, RW), PAGE, PAGE);
}

SCENARIOS(S(sizes), S(small), S(moves), S(copy_on_write), S(file), S(races), S(reserved), S(on_request), S(refused))
