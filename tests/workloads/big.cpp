/* Processes that are big, or that grow, each for another reason. */
#include "work.h"
#include <linux/if_packet.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>

static const size_t MIB = 1 << 20;
static void *volatile kept[200000];

/* For the test to compare with. */
static void state_heap(void)
{
	struct mallinfo2 heap = mallinfo2();
	char line[64];

	snprintf(line, sizeof(line), "used %zu free %zu\n", heap.uordblks + heap.hblkhd, heap.fordblks);
	say(line);
}

static void *filled(size_t size) { return KEEP(memset(malloc(size), 's', size)); }
static pthread_barrier_t all_have_freed;

/* Keeps every hundredth block, among them its last. */
static void *fill_and_free(void *)
{
	size_t count = NUMBER(0) * MIB / 4 / NUMBER(1);
	void **blocks = (void **)map_pages(count * 8 / PAGE + 1, PROT_READ | PROT_WRITE);

	for (size_t i = 0; i < count; i++)
		blocks[i] = filled(NUMBER(1));
	for (size_t i = 1; i < count - 1; i++) {
		/* A prime step, so that the lists jump about. */
		size_t index = 1 + i * 1000003 % (count - 2);

		if (index % 100)
			free(blocks[index]);
	}
	munmap(blocks, count * 8);
	pthread_barrier_wait(&all_have_freed);
	for (;;)
		pause();
}

/* Four threads go through this many MiB, in blocks of this size. */
FRAME void arenas(void)
{
	pthread_t thread;

	pthread_barrier_init(&all_have_freed, NULL, 5);
	for (int i = 0; i < 4; i++)
		CHECK(!pthread_create(&thread, NULL, fill_and_free, NULL));
	pthread_barrier_wait(&all_have_freed);
	state_heap();
}

namespace shop {
struct Item { virtual ~Item() {} };
struct Order : Item { char text[192] = "the customer's secret"; };
template <class T> struct Box : Item { T contents[24] = {}; };
}

FRAME void objects(void)
{
	static const char *const text = "a constant that is no type";

	for (int i = 0; i < 100000; i++)
		kept[i] = new shop::Order;
	for (int i = 0; i < 30000; i++)
		kept[100000 + i] = new shop::Box<long>;
	for (int i = 0; i < 20000; i++)
		*(const char **)(kept[130000 + i] = filled(200)) = text;
}

static void *dig(void *)
{
	memset(KEEP(__builtin_alloca(4 * MIB)), 1, 4 * MIB);
	pthread_barrier_wait(&all_have_freed);
	for (;;)
		pause();
}

static void start_diggers(size_t guard)
{
	pthread_attr_t attributes;
	pthread_t thread;

	pthread_attr_init(&attributes);
	pthread_attr_setguardsize(&attributes, guard);
	pthread_attr_setstacksize(&attributes, 8 * MIB);
	pthread_barrier_init(&all_have_freed, NULL, 7);
	for (int i = 0; i < 6; i++)
		CHECK(!pthread_create(&thread, &attributes, dig, NULL));
	pthread_barrier_wait(&all_have_freed);
}

/* Before Linux 6.7, the first stack would be merged with whatever is mapped above it. */
static void set_apart(void) { KEEP(map_pages(4096, PROT_NONE)); }

/* 24 MiB each. */
FRAME void stacks(void) { set_apart(); start_diggers(PAGE); }
FRAME void unguarded_stacks(void) { set_apart(); start_diggers(0); }

FRAME char *share(size_t size, int file)
{
	CHECK(file < 0 || !ftruncate(file, size));
	return (char *)memset(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | (file < 0 ? MAP_ANONYMOUS : 0), file, 0), 1, size);
}

/* 8 MiB with no file, and 16 MiB of a memfd. */
FRAME void shared(void)
{
	KEEP(share(8 * MIB, -1));
	KEEP(share(16 * MIB, memfd_create("frames", 0)));
}

/* Also 40 MiB in mapped blocks, 12 of the program's own mapping, and a block that has only been read. */
FRAME void everything(void)
{
	volatile char *zeros = (char *)calloc(100, MIB);

	/* khugepaged would fill pages in at a time of its own. */
	CHECK(!prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	for (size_t at = 0; at < 100 * MIB; at += PAGE)
		zeros[at];
	kept[0] = filled(20 * MIB);
	memset(KEEP((char *)mmap(NULL, 12 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)), 1, 12 * MIB);
	kept[1] = filled(20 * MIB);
	start_diggers(PAGE);
	shared();
}

/* A worker shares 64 MiB with its parent, and has a block of its own. */
FRAME void forked(void)
{
	for (int i = 0; i < 65536; i++)
		kept[i] = filled(1000);
	if (!fork()) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		for (;;)
			pause();
	}
	step();
	kept[65536] = malloc(1);
}

/* All is freed, but stays in a fast bin. Two large blocks are in several mappings each, and one is not touched. */
FRAME void awkward(void)
{
	void *large[2] = { filled(MIB), malloc(500 * MIB) };

	for (int i = 0; i < 200000; i++)
		kept[i] = filled(100);
	for (int i = 0; i < 200000; i++)
		free(kept[i]);
	for (int i = 0; i < 2; i++) {
		char *block = (char *)(kept[i] = large[i]);

		CHECK(!mprotect(block - 16 + PAGE, PAGE, PROT_NONE));
	}
}

/* Writes over the size of the chunk after a block. */
FRAME void damaged(void)
{
	for (int i = 0; i < 10000; i++)
		kept[i] = filled(1000);
	memset((char *)kept[5000], 0x48, KEEP(1008));
}

static void *keep_splitting(void *huge_page)
{
	enum { COLD = 20, COLLAPSE = 25 };

	for (;;) {
		madvise(huge_page, 2 << 20, COLLAPSE);
		CHECK(!madvise(huge_page, PAGE, COLD));
	}
}

/* While the kernel splits a huge page, its pages look just as they do while it moves them. */
FRAME void moving(void)
{
	pthread_t thread;

	for (int i = 0; i < 10000; i++)
		kept[i] = filled(1000);
	for (uintptr_t i = 1; i <= 3; i++)
		CHECK(!pthread_create(&thread, NULL, keep_splitting, (void *)(((uintptr_t)kept[0] + (i << 21)) & -(2ul << 20))));
}

FRAME void *pin(void) { return KEEP(malloc(32)); }

/* 40 MB is freed, between small blocks that stay. */
FRAME void fragments(void)
{
	for (int i = 0; i < 1000; i++) {
		kept[i] = filled(40000);
		kept[1000 + i] = pin();
	}
	for (int i = 0; i < 1000; i++)
		free(kept[i]);
}

FRAME void fragments_in_child(void)
{
	pid_t child = fork();

	if (!child) {
		fragments();
		_exit(0);
	}
	reap(child);
}

/* Objects of 1 MiB that are aligned to 64 bytes, and two blocks that are aligned to more. One has grown since. */
FRAME void aligned(void)
{
	struct alignas(64) Table : shop::Item { char rows[MIB - 64] = "x"; };

	for (int i = 0; i < 20; i++)
		kept[i] = new Table;
	kept[20] = memset(realloc(aligned_alloc(4096, MIB), 3 * MIB), 1, 3 * MIB);
	kept[21] = memset(aligned_alloc(8 * MIB, 2 * MIB), 1, 2 * MIB);
}

/* 16 MiB of a memfd, in a private mapping that is only read. */
FRAME void privately(void)
{
	int file = memfd_create("read", 0);

	CHECK(!munmap(share(16 * MIB, file), 16 * MIB));
	KEEP(mmap(NULL, 16 * MIB, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0));
}

/* Gives 48 MiB back lazily, and keeps a block of 8. */
FRAME void lazy(void)
{
	char *pages = (char *)mmap(NULL, 48 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(!madvise(memset(pages, 1, 48 * MIB), 48 * MIB, MADV_FREE));
	kept[0] = filled(8 * MIB);
}

/* A ring of 16 MiB, on a socket with no protocol, which receives nothing. */
FRAME void ring(void)
{
	struct tpacket_req layout = { 1 << 16, 256, 2048, 32 * 256 };
	int packets = socket(AF_PACKET, SOCK_RAW, 0);

	CHECK(!setsockopt(packets, SOL_PACKET, PACKET_RX_RING, &layout, sizeof(layout)));
	CHECK(mmap(NULL, 16 * MIB, PROT_READ | PROT_WRITE, MAP_SHARED, packets, 0) != MAP_FAILED);
}

/* Reads one byte under each of enough page tables to fill 16 MiB. */
FRAME void sparse(void)
{
	size_t tables = 16 * MIB / PAGE;
	size_t reach = PAGE * (PAGE / 8);
	volatile char *pages = map_pages(tables * reach / PAGE, PROT_READ);

	for (size_t i = 0; i < tables; i++)
		pages[i * reach];
}

/* The child shares 32 MiB of blocks, and one of 64 MiB that has only been read. After a step it writes to the former. */
FRAME void worker(void)
{
	volatile char *zeros = (char *)calloc(64, MIB);
	pid_t child;

	CHECK(!prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	for (size_t at = 0; at < 64 * MIB; at += PAGE)
		zeros[at];
	/* In the same mapping. */
	kept[40000] = memset(KEEP((char *)mmap(NULL, 64 << 10, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)), 1, 64 << 10);
	for (int i = 0; i < 32768; i++)
		kept[i] = filled(1016);
	child = fork();
	if (child) {
		reap(child);
		_exit(0);
	}
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	step();
	for (int i = 0; i < 32768; i++)
		++*(volatile char *)kept[i];
}

/* Holds 16 MiB, and then goes on growing until it is killed. */
FRAME void growing(void)
{
	for (int i = 0; i < 16384; i++)
		filled(1016);
	step();
	for (;; usleep(2000))
		filled(4000);
}

/* glibc gives back a large aligned block, and the program then maps and touches the same addresses. */
FRAME void remapped(void)
{
	char *block = (char *)memset(aligned_alloc(PAGE, 16 * MIB), 1, 16 * MIB);
	char *place = KEEP(block);

	free(block);
	CHECK(mmap(place, 16 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == place);
	memset(place, 1, 16 * MIB);
}

FRAME void tmpfs(void)
{
	int file = memfd_create("written", 0);

	CHECK(write(file, map_pages(2048, PROT_READ), 2048 * 4096) == 2048 * 4096 && !close(file));
}

FRAME void *hoard(void) { return filled(MIB); }

/* Holds this many MiB for a moment, and then ends with this status, or by this signal if it is negative. */
FRAME void spike(void)
{
	for (int i = 0; i < NUMBER(0); i++)
		kept[i] = hoard();
	for (int i = 1; i < NUMBER(0); i++)
		free(kept[i]);
	if (NUMBER(1) < 0)
		raise(-NUMBER(1));
	_exit(NUMBER(1));
}

SCENARIOS(S(arenas), S(objects), S(stacks), S(shared), S(everything), S(forked), S(awkward), S(damaged), S(fragments), S(tmpfs), S(spike),
	  S(unguarded_stacks), S(fragments_in_child), S(aligned), S(privately), S(lazy), S(ring), S(sparse), S(worker), S(growing), S(remapped),
	  S(moving))
