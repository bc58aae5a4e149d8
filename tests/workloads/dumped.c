/* Processes to explain from a core file, to explain more than once, and to explain as a family. */
#include "work.h"
#include <sys/epoll.h>

#define MIB (1L << 20)

/* With its header, it takes 1 KiB. */
struct node {
	struct node *next;
	char text[1008];
};

struct node *orders, *cache;
char *zeros, *untouched;
static __thread struct node *scratch;

FRAME static struct node *grow(struct node *list, long mebibytes)
{
	for (long i = 0; i < mebibytes * 1024; i++) {
		struct node *node = malloc(sizeof(*node));

		memset(node->text, 'x', sizeof(node->text));
		node->next = list;
		list = node;
	}
	return list;
}

/* Dead frames would still point to what has been lost. */
FRAME static void wipe_stack(void)
{
	char dead[16384];

	memset(dead, 0, sizeof(dead));
	KEEP(&dead[0]);
	CLEAR_REGISTERS();
}

FRAME static void lose(long mebibytes)
{
	KEEP(grow(NULL, mebibytes));
}

static pthread_barrier_t ready;

FRAME static void *worker(void *unused)
{
	struct node *volatile on_stack = grow(NULL, 2);

	scratch = grow(NULL, 3);
	wipe_stack();
	pthread_barrier_wait(&ready);
	while (on_stack && KEEP(scratch))
		pause();
	return NULL;
}

/* 8 MiB in a variable, 4 lost, 3 in a thread-local variable and 2 in a frame. */
static void holders(void)
{
	pthread_t thread;

	pthread_barrier_init(&ready, NULL, 2);
	CHECK(!pthread_create(&thread, NULL, worker, NULL));
	pthread_barrier_wait(&ready);
	orders = grow(NULL, 8);
	lose(4);
	wipe_stack();
}

/* The same, with 6 MiB that is resident and all zeros, and 5 MiB that is not resident. */
static void blank(void)
{
	holders();
	zeros = memset(malloc(6 * MIB), 0, 6 * MIB);
	untouched = malloc(5 * MIB);
	madvise(untouched - (uintptr_t)untouched % PAGE, 5 * MIB, MADV_NOHUGEPAGE);
}

/* The only pointer to 4 MiB is in memory that no core has. */
static void secret(void)
{
	struct node **hidden = (struct node **)map_pages(1, PROT_READ | PROT_WRITE);

	CHECK(!madvise(hidden, PAGE, MADV_DONTDUMP));
	*hidden = grow(NULL, 4);
	wipe_stack();
}

/* The cache stays as it is, and the orders grow by 6 MiB after a step. */
static void growing(void)
{
	cache = grow(NULL, 10);
	orders = grow(NULL, 2);
	step();
	orders = grow(orders, 6);
}

/* A small parent, a child with 20 MiB, and under that a grandchild with 30 MiB more. */
static void family(void)
{
	int grown[2], done[2];
	char byte = 0;

	CHECK(!pipe(grown) && !pipe(done));
	if (!fork()) {
		close(done[1]);
		cache = grow(NULL, 20);
		if (!fork()) {
			orders = grow(NULL, 30);
			CHECK(write(grown[1], &byte, 1) == 1);
		}
		_exit(read(done[0], &byte, 1));
	}
	CHECK(read(grown[0], &byte, 1) == 1);
}

/* The only pointer to 4 MiB is with epoll, in which it waits until it is killed. */
static void polling(void)
{
	static struct epoll_event event;
	int events = epoll_create1(0), never[2];

	event.data.ptr = grow(NULL, 4);
	CHECK(!pipe(never) && !epoll_ctl(events, EPOLL_CTL_ADD, never[0], &event));
	event.data.ptr = NULL;
	wipe_stack();
	say("polling\n");
	for (;;)
		epoll_wait(events, &event, 1, -1);
}

SCENARIOS(S(polling), S(holders), S(blank), S(secret), S(growing), S(family))
