/* Heaps whose holders are known. */
#include "work.h"
#include <stdio.h>
#include <sys/epoll.h>
#include <time.h>
#include <ucontext.h>

struct node {
	struct node *next, *previous, *parent;
	char *payload;
};

struct link {
	struct link *next, *previous;
};

struct item {
	char *payload;
	long number;
	struct link link;
};

/* What has been allocated since the last `declare`. */
static struct { size_t usable, requested, count; } made;
static int truth;
static uint64_t state;

static size_t below(size_t limit)
{
	state = state * 6364136223846793005 + 1442695040888963407;
	return (state >> 33) % limit;
}

static void *block(size_t size)
{
	void *start = malloc(size);

	CHECK(start);
	memset(start, 0, malloc_usable_size(start));
	made.usable += malloc_usable_size(start);
	made.requested += size;
	made.count++;
	return start;
}

static void declare(const char *kind, const char *name)
{
	char line[200];
	int length = snprintf(line, sizeof(line), "%s %s %zu %zu %zu\n", kind, name, made.usable, made.requested, made.count);

	CHECK(write(truth, line, length) == length);
	memset(&made, 0, sizeof(made));
}

static struct node *node(size_t size)
{
	struct node *new = block(size);

	new->payload = block(600 + below(900));
	return new;
}

/* Each of these shapes returns its top. It leaves a pointer to one of its nodes in `cursor`. */

static void *list(size_t count, void **cursor, int is_double, int has_sizes)
{
	struct node *first = NULL;
	size_t chosen = below(count - 20) + 10;

	for (size_t i = 0; i < count; i++) {
		struct node *new = node(sizeof(*new) + (has_sizes ? 16 * below(20) : 0));

		new->next = first;
		if (first && is_double)
			first->previous = new;
		first = new;
		if (i == chosen)
			*cursor = new;
	}
	return first;
}

FRAME void *single_list(size_t count, void **cursor) { return list(count, cursor, 0, 0); }
FRAME void *double_list(size_t count, void **cursor) { return list(count, cursor, 1, 0); }
FRAME void *list_of_all_sizes(size_t count, void **cursor) { return list(count, cursor, 0, 1); }

static struct node *branch(size_t count, struct node *parent, int has_parents, void **cursor)
{
	struct node *top;

	if (!count)
		return NULL;
	top = node(sizeof(*top));
	top->parent = has_parents ? parent : NULL;
	top->next = branch(count / 2, top, has_parents, cursor);
	top->previous = branch((count - 1) / 2, top, has_parents, cursor);
	if (parent)
		*cursor = top;
	return top;
}

FRAME void *tree(size_t count, void **cursor) { return branch(count, NULL, 0, cursor); }
FRAME void *tree_with_parents(size_t count, void **cursor) { return branch(count, NULL, 1, cursor); }

FRAME void *hash_table(size_t count, void **cursor)
{
	struct node **buckets = block(count / 2 * sizeof(*buckets));

	for (size_t i = 0; i < count; i++) {
		struct node **bucket = &buckets[below(count / 2)];
		struct node *new = node(sizeof(*new));

		new->next = *bucket;
		*bucket = *cursor = new;
	}
	return buckets;
}

/* A ring of embedded links, whose head is in a block of its own. */
FRAME void *embedded_ring(size_t count, void **cursor)
{
	struct link *head = block(300);

	head->next = head->previous = head;
	for (size_t i = 0; i < count; i++) {
		struct item *new = block(sizeof(*new));

		new->payload = block(1000);
		new->link = (struct link){ head, head->previous };
		head->previous->next = &new->link;
		head->previous = &new->link;
		if (i == count / 2)
			*cursor = new;
	}
	return head;
}

/* Only for what is lost: each of these is a structure by itself. */
FRAME void *pairs_and_cycles(size_t count, void **cursor)
{
	for (size_t i = 0; i < count / 2; i++) {
		struct node *one = node(sizeof(*one));
		struct node *other = node(sizeof(*other));

		one->parent = other;
		other->parent = i % 2 ? one : NULL;
	}
	return NULL;
}

static void *(*const shapes[])(size_t, void **) = {
	single_list, double_list, list_of_all_sizes, tree, tree_with_parents, hash_table, embedded_ring, pairs_and_cycles,
};
#define OWNED_SHAPES 7

/* The first few come before the owners in memory, and the rest after. */
void *volatile mark_a, *volatile mark_b, *volatile mark_c, *volatile mark_d;
void *volatile accounts;
struct { long version; void *volatile table; } registry;
static __thread void *volatile per_thread;
void *volatile mark_e, *volatile mark_f, *volatile mark_g;

FRAME void wipe_stack(void)
{
	char old[32768];

	explicit_bzero(old, sizeof(old));
	CLEAR_REGISTERS();
}

FRAME void fill(void *volatile *owner, void *volatile *mark, const char *kind, const char *name)
{
	void *cursor;

	*owner = shapes[below(OWNED_SHAPES)](500 + below(4000), &cursor);
	*mark = below(4) ? cursor : NULL;
	declare(kind, name);
	/* So that the next structure is not all in one piece. */
	for (size_t i = below(300); i; i--)
		free(KEEP(calloc(1, 1 + below(2000))));
}

FRAME void *lose(void *unused)
{
	void *cursor;

	for (int i = 0; i < 3; i++)
		shapes[below(OWNED_SHAPES + 1)](300 + below(1500), &cursor);
	pairs_and_cycles(200, &cursor);
	declare("lost", "lost");
	return NULL;
}

static int ready[2];

FRAME void *worker(void *unused)
{
	void *volatile local;

	fill(&local, &mark_f, "stack", "worker");
	fill(&per_thread, &mark_c, "thread_local", "per_thread");
	wipe_stack();
	CHECK(write(ready[1], "", 1) == 1);
	for (;;)
		pause();
}

/* LeakSanitizer does not look in the program's own mappings by itself. */
__attribute__((weak)) void __lsan_register_root_region(const volatile void *start, size_t size);

/* SEED FILE: writes each holder's kind and name to the file, with its usable and requested bytes and its blocks. */
FRAME void mixed(void)
{
	void *volatile *mapped = (void *)map_pages(1, PROT_READ | PROT_WRITE);
	void *volatile unmarked;
	void *volatile local;
	pthread_t thread;
	char byte;

	if (__lsan_register_root_region)
		__lsan_register_root_region(mapped, PAGE);
	state = NUMBER(0);
	truth = open(args[1], O_WRONLY | O_CREAT | O_TRUNC, 0644);
	fill(&accounts, &mark_a, "variable", "accounts");
	fill(&registry.table, &mark_e, "variable", "registry");
	in_threads(1, lose);
	fill(&local, &mark_b, "stack", "mixed");
	fill(mapped, &unmarked, "mapping", "unnamed");
	unmarked = NULL;
	CHECK(!pipe(ready) && !pthread_create(&thread, NULL, worker, NULL) && read(ready[0], &byte, 1) == 1);
	wipe_stack();
	step();
	/* LeakSanitizer looks now, while the frames are there. */
	exit(0);
}

/* From here on, a thread keeps on changing the heap after the scenario has returned. */
static void in_background(void *(*work)(void *))
{
	pthread_t thread;

	CHECK(!pthread_create(&thread, NULL, work, NULL));
}

#define BINS 4
#define MOVED 40000
struct node **bins[BINS];
struct node *queues[BINS];
struct node **volatile shelves[2];

/* Between arrays. The pointer is in a register only on the way. */
FRAME void *move_between_arrays(void *unused)
{
	for (;;) {
		size_t index = below(MOVED);
		struct node *volatile *from = &bins[below(BINS)][index];
		struct node *volatile *to = &bins[below(BINS)][index];
		struct node *moved = *from;

		if (moved) {
			*from = NULL;
			*to = moved;
		}
	}
}

FRAME void *move_between_lists(void *unused)
{
	for (;;) {
		struct node *volatile *from = &queues[below(BINS)];

		for (size_t count = below(MOVED / 8); count && *from; count--) {
			struct node *volatile *to = &queues[below(BINS)];
			struct node *moved = *from;

			*from = moved->next;
			moved->next = *to;
			*to = moved;
		}
	}
}

/* One pointer, on which all the rest hangs, between the two ends of the heap. */
FRAME void *move_everything(void *unused)
{
	for (int side = 0;; side = !side) {
		*shelves[!side] = *shelves[side];
		*shelves[side] = NULL;
		wipe_stack();
	}
}

/* Frees blocks, and allocates others of other sizes in their place. */
FRAME void *replace(void *unused)
{
	for (;;) {
		struct node **place = &bins[0][below(MOVED)];

		free((*place)->payload);
		free(*place);
		*place = node(sizeof(**place) + below(100));
	}
}

/* HOW: nothing is lost but 1,000 blocks of 5,000 bytes. */
FRAME void moving(void)
{
	void *cursor;

	shelves[0] = block(2000);
	for (int i = 0; i < BINS; i++)
		bins[i] = block(MOVED * sizeof(**bins));
	for (int i = 0; i < 1000; i++)
		block(5000);
	if (!strcmp(args[0], "lists")) {
		queues[0] = single_list(MOVED, &cursor);
		in_background(move_between_lists);
	} else if (!strcmp(args[0], "everything")) {
		*shelves[0] = single_list(MOVED, &cursor);
		shelves[1] = block(2000);
		in_background(move_everything);
	} else {
		for (int i = 0; i < MOVED; i++)
			bins[0][i] = node(sizeof(struct node));
		in_background(strcmp(args[0], "arrays") ? replace : move_between_arrays);
	}
	KEEP(&cursor)[0] = NULL;
}

struct node *volatile history;

FRAME void *keep_adding(void *unused)
{
	for (;;) {
		for (int i = 0; i < 50; i++) {
			struct node *new = block(sizeof(*new));

			new->next = history;
			history = new;
		}
		usleep(1000);
	}
}

/* A list that is only ever reached through its newest nodes. */
FRAME void growing(void)
{
	void *cursor;

	history = single_list(20000, &cursor);
	KEEP(&cursor)[0] = NULL;
	in_background(keep_adding);
}

/* It waits with a time-out, and its only pointer to a list is in a register. */
FRAME void *wait_with_list(void *unused)
{
	struct epoll_event event;
	int epoll = epoll_create1(0);
	void *cursor;
	void *list = single_list(5000, &cursor);

	KEEP(&cursor)[0] = NULL;
	wipe_stack();
	CHECK(write(ready[1], "", 1) == 1);
	while (epoll_wait(epoll, &event, 1, 600000) <= 0)
		list = KEEP(list);
	return list;
}

FRAME void in_register(void)
{
	char byte;

	CHECK(!pipe(ready));
	in_background(wait_with_list);
	CHECK(read(ready[0], &byte, 1) == 1);
}

/* musl has no fibers. */
#ifdef __GLIBC__
static ucontext_t fiber;

FRAME void in_fiber(void)
{
	CHECK(write(ready[1], "", 1) == 1);
	for (;;)
		pause();
}

FRAME void *run_fiber(void *unused)
{
	void *cursor;

	getcontext(&fiber);
	fiber.uc_stack = (stack_t){ .ss_sp = block(65536), .ss_size = 65536 };
	makecontext(&fiber, in_fiber, 0);
	single_list(1000, &cursor);
	KEEP(&cursor)[0] = NULL;
	wipe_stack();
	setcontext(&fiber);
	return NULL;
}

FRAME void *nothing(void *unused) { return NULL; }

char *volatile region;

/*
 * It loses a list of 2,000 blocks, just after a fiber's stack, and one block that is mapped just below `region`. A list
 * of 600 is held from what was a thread's stack, and one of 400 from shared memory that it no longer has mapped.
 */
FRAME void corners(void)
{
	void *volatile *shared = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	void *volatile *stack = (void *)map_pages(256, PROT_READ | PROT_WRITE);
	pthread_attr_t supplied;
	pthread_t thread;
	void *cursor;
	char byte;

	CHECK(shared != MAP_FAILED && !pipe(ready));
	region = map_pages(1024, PROT_READ | PROT_WRITE);
	block(4 << 20);
	in_background(run_fiber);
	CHECK(read(ready[0], &byte, 1) == 1);
	pthread_attr_init(&supplied);
	pthread_attr_setstack(&supplied, (void *)stack, 256 * PAGE);
	CHECK(!pthread_create(&thread, &supplied, nothing, NULL) && !pthread_join(thread, NULL));
	*stack = single_list(300, &cursor);
	*shared = single_list(200, &cursor);
	CHECK(!madvise((void *)shared, PAGE, MADV_DONTNEED));
	KEEP(&cursor)[0] = NULL;
	wipe_stack();
}
#else
FRAME void corners(void) {}
#endif

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static volatile double longest_gap;

/* Each beat also changes the process's mappings, for which it needs the kernel's lock on them. */
FRAME void *beat(void *unused)
{
	for (double last = now();; usleep(1000)) {
		double time;

		munmap(map_pages(1, PROT_NONE), PAGE);
		time = now();
		if (time - last > longest_gap)
			longest_gap = time - last;
		last = time;
	}
}

FRAME void *idle(void *unused)
{
	for (;;)
		pause();
}

/*
 * BLOCKS SIZE THREADS: a quarter of the blocks are lost, and the rest are in a hash table and in a list. A node has 24
 * bytes, and its payload has the size. With BEAT set, one thread stays at work. After the next step it
 * prints the longest that this thread has stood still, in µs.
 */
FRAME void large(void)
{
	size_t pairs = NUMBER(0) / 8;
	struct pair { struct pair *next; char *payload; long key; } **buckets = block(pairs * 2 * sizeof(*buckets));
	pthread_attr_t small;
	pthread_t thread;

	registry.table = buckets;
	for (size_t i = 0; i < 4 * pairs; i++) {
		struct pair *dropped = NULL;
		struct pair **into = i % 4 < 2 ? &buckets[below(2 * pairs)] : i % 4 == 2 ? (void *)&accounts : &dropped;
		struct pair *new = block(sizeof(*new));

		*new = (struct pair){ *into, block(NUMBER(1)), i };
		*into = KEEP(new);
	}
	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, 256 << 10);
	for (long i = 0; i < NUMBER(2); i++)
		CHECK(!pthread_create(&thread, &small, idle, NULL));
	if (getenv("BEAT"))
		in_background(beat);
	step();
	dprintf(2, "%.0f\n", longest_gap * 1e6);
}

SCENARIOS(S(mixed), S(moving), S(growing), S(in_register), S(corners), S(large))
