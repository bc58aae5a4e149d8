/* Mappings, page faults, the page cache and kernel objects, in known amounts. */
#include "work.h"
#include <arpa/inet.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define RW (PROT_READ | PROT_WRITE)
#define PRIVATE (MAP_PRIVATE | MAP_ANONYMOUS)

FRAME void by_brk(void) { CHECK(sbrk(5 * PAGE) != (void *)-1); }
FRAME char *by_mmap(void) { return KEEP(map_pages(10, RW)); }
FRAME void by_shared_mmap(void) { KEEP(mmap(NULL, 3 * PAGE - 9, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0)); }
FRAME char *by_mremap(char *old) { return KEEP(mremap(old, 10 * PAGE, 17 * PAGE, MREMAP_MAYMOVE)); }
FRAME void by_mprotect(char *at, size_t pages) { CHECK(!mprotect(at, pages * PAGE, RW)); }
FRAME void by_overlay(char *at, size_t pages) { CHECK(mmap(at, pages * PAGE, RW, PRIVATE | MAP_FIXED, -1, 0) == at); }

FRAME void for_nothing(char *writable)
{
	char *file = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, open("/proc/self/exe", O_RDONLY), 0);

	CHECK(!mprotect(file, PAGE, RW) && mremap(file, PAGE, 2 * PAGE, MREMAP_MAYMOVE) != MAP_FAILED);
	CHECK(mmap(writable, 2 * PAGE, RW, PRIVATE | MAP_FIXED, -1, 0) == writable && !mprotect(writable, PAGE, RW));
	CHECK(mmap(NULL, 1ul << 60, RW, PRIVATE, -1, 0) == MAP_FAILED && brk((void *)(1ul << 60)));
	map_pages(1000, PROT_NONE);
	NO_TAIL();
}

FRAME void gains(void)
{
	char *reserved = map_pages(100, PROT_NONE);

	by_brk();
	by_shared_mmap();
	for_nothing(by_mremap(by_mmap()));
	by_mprotect(reserved, 4);
	by_mprotect(reserved, 6);
	by_overlay(reserved + 4 * PAGE, 13);
	NO_TAIL();
}

FRAME void *grow_heap(void *unused)
{
	for (int i = 0; i < 10000; i++)
		KEEP(malloc(4000));
	return unused;
}

FRAME void thread_heap(void) { in_threads(1, grow_heap); }

FRAME void holed(void) { CHECK(!munmap(by_mmap() + 4 * PAGE, 2 * PAGE)); }

/* 8 pages, 17 pages, and one block that malloc maps. */
FRAME void mappings(void)
{
	char *moved = by_mremap(by_mmap());

	holed();
	CHECK(munmap(moved + 1, PAGE) && mremap(moved, 17 * PAGE, 1ul << 60, MREMAP_MAYMOVE) == MAP_FAILED);
	CHECK(!munmap(map_pages(50, RW), 50 * PAGE) && mmap(NULL, 1ul << 60, RW, PRIVATE, -1, 0) == MAP_FAILED);
	KEEP(mmap(NULL, PAGE, RW, MAP_PRIVATE, open("/proc/self/exe", O_RDONLY), 0));
	KEEP(malloc(1 << 20));
}

FRAME void touch(char *start, long pages)
{
	for (long i = 0; i < pages; i++)
		start[i * PAGE] = 1;
}

/* Each thread has a gibibyte of its own from here, and prints its id and its faults. */
#define REGION(index) ((char *)(1ul << 44) + ((long)(index) << 30))

FRAME void *touch_region(void *index)
{
	struct rusage before, after;
	char line[64];

	by_overlay(REGION(index), NUMBER(1));
	madvise(REGION(index), NUMBER(1) * PAGE, MADV_NOHUGEPAGE);
	touch(line, 0);
	getrusage(RUSAGE_THREAD, &before);
	touch(REGION(index), NUMBER(1));
	getrusage(RUSAGE_THREAD, &after);
	sprintf(line, "thread %ld %d %ld\n", (long)index, gettid(), after.ru_minflt - before.ru_minflt);
	say(line);
	return NULL;
}

FRAME void touches(void) { in_threads(NUMBER(0), touch_region); }

static void skip(int number) { _exit(0); }

/* In the first region: a read, a write by the kernel, populated pages, and a fault that ends in a signal. */
FRAME void fault_kinds(void)
{
	prctl(PR_SET_NAME, "=a,\"b\"\n\xff");
	by_overlay(REGION(0), 2);
	KEEP(*(volatile char *)REGION(0));
	CHECK(read(open("/dev/zero", O_RDONLY), REGION(0) + PAGE, 1) == 1);
	KEEP(mmap(REGION(0) + 8 * PAGE, 4 * PAGE, RW, PRIVATE | MAP_FIXED | MAP_POPULATE, -1, 0));
	touch(sbrk(3 * PAGE) + 2 * PAGE, 1);
	touch(__builtin_alloca(4 * PAGE), 1);
	signal(SIGSEGV, skip);
	touch(REGION(0) + 20 * PAGE, 1);
}

static int open_file(size_t *size)
{
	int file = open(args[0], O_RDWR);
	struct stat facts;

	CHECK(file >= 0 && !fstat(file, &facts));
	*size = facts.st_size;
	return file;
}

FRAME void reads_then_evicts(void)
{
	static char buffer[1 << 16];
	size_t size;
	int file = open_file(&size);

	while (read(file, buffer, sizeof(buffer)) > 0)
		;
	CHECK(!posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED));
}

/* Reads the file's pages 0, 2 and 4, each from the disk. */
FRAME void maps_cold(void)
{
	size_t size;
	int file = open_file(&size);
	volatile char *start = mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0);

	madvise((void *)start, size, MADV_RANDOM);
	for (int page = 0; page <= 4; page += 2)
		KEEP(start[page * PAGE]);
}

/* Between the steps: 32 faults and copies, then 64 pages unmapped; later, 64 more taken by truncation. */
FRAME void file_pages(void)
{
	size_t size;
	int file = open_file(&size);
	char *unread = mmap(NULL, 16 * PAGE, RW, MAP_PRIVATE, file, 0);
	char *already_read = mmap(NULL, 16 * PAGE, RW, MAP_PRIVATE, file, 0);
	char *dropped = mmap(NULL, 64 * PAGE, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);

	KEEP(mmap(NULL, 64 * PAGE, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0));
	CHECK(!madvise(already_read, 16 * PAGE, 22 /* MADV_POPULATE_READ */) && !munmap(map_pages(1, RW), PAGE));
	touch(unread, 0);
	step();
	touch(unread, 16);
	touch(already_read, 16);
	munmap(dropped, 64 * PAGE);
}

FRAME void pipes(void)
{
	struct rlimit limit;
	int ends[2];

	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
	for (long i = 0; i < NUMBER(0); i++)
		CHECK(!pipe(ends));
	step();
	syscall(SYS_close_range, 3, ~0u, 0);
}

/* One system call reaches the same kmalloc by several paths. */
FRAME void opens(void)
{
	for (char **path = args; *path; path++)
		CHECK(!close(open(*path, O_RDONLY)));
}

/* Opens and closes NUMBER(0) connections, then keeps NUMBER(1) sockets open. */
FRAME void sockets(void)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	socklen_t length = sizeof(address);
	char data[2000] = {};

	CHECK(!bind(listener, (void *)&address, length) && !listen(listener, 8));
	getsockname(listener, (void *)&address, &length);
	for (long i = 0; i < NUMBER(0); i++) {
		int client = socket(AF_INET, SOCK_STREAM, 0), server;

		setsockopt(client, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 }, sizeof(struct linger));
		CHECK(!connect(client, (void *)&address, length) && (server = accept(listener, NULL, NULL)) >= 0);
		CHECK(write(client, data, sizeof(data)) > 0 && read(server, data, sizeof(data)) > 0);
		close(client), close(server);
	}
	close(listener);
	for (long i = 0; i < NUMBER(1); i++)
		CHECK(socket(AF_INET, SOCK_STREAM, 0) >= 0);
}

SCENARIOS(S(gains), S(thread_heap), S(mappings), S(touches), S(fault_kinds), S(reads_then_evicts), S(maps_cold),
	  S(file_pages), S(pipes), S(opens), S(sockets))
