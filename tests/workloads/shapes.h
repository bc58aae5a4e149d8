/* What tests/trace/generated.rs builds its programs from: shapes of blocks, and ways to keep or to lose them. */
#include "work.h"
#include <ucontext.h>

typedef void *maker(void);

static uint64_t state = SEED;
static void *volatile globals[256], *litter[512];
static __thread void *volatile locals[256];
static int used;
static volatile int arrived;

static unsigned below(unsigned limit)
{
	state = state * 6364136223846793005ul + 1442695040888963407ul;
	return (state >> 33) % limit;
}

FRAME void scrub(void)
{
	explicit_bzero(KEEP(__builtin_alloca(16384)), 16384);
	CLEAR_REGISTERS();
}

/* Leaves the allocator's links all over the heap. Its sizes are odd, and those of the shapes are even. */
FRAME void churn(int rounds)
{
	while (rounds--) {
		void **slot = &litter[below(512)];
		size_t size = (16 + below(below(8) ? 300 : 5000)) | 1;

		free(*slot);
		*slot = memset(malloc(size), '.', size / 2);
	}
}

/* The first `written` bytes are set, and the rest is as the allocator left it. */
static void **block(size_t size, size_t written) { return memset(KEEP(malloc(size)), 0, written); }

static void *list(size_t size, size_t written, int count)
{
	void **head = NULL;

	while (count--) {
		void **node = block(size, written);

		*node = head;
		head = node;
	}
	return head;
}

static void *ring(size_t size, size_t written, int count)
{
	void **head = list(size, written, count), **last = head;

	while (*last)
		last = *last;
	return *last = head;
}

static void *tree(size_t size, size_t written, int count)
{
	void **node;
	int left;

	if (!count)
		return NULL;
	node = block(size, written);
	left = below(count);
	node[0] = tree(size, written, left);
	node[1] = tree(size, written, count - 1 - left);
	return node;
}

/* Linked both ways through a member, after a number that could be a chunk's size: as glibc's own links are. */
static void *intrusive(size_t size, size_t written, int count)
{
	void **first = NULL;

	while (count--) {
		void **link = block(size, written) + 2;

		link[-1] = (void *)(33ul + 16 * below(100));
		link[0] = first ?: link;
		link[1] = first ? first[1] : link;
		*(void **)link[1] = ((void **)link[0])[1] = link;
		first = link;
	}
	return first;
}

/* Each block is held only at some multiple of 16 bytes into it. */
static void *scattered(size_t size, size_t written, int count)
{
	char *inside[2] = {};

	for (int i = 0; i < count; i++) {
		void **node = block(size, written);

		node[0] = inside[0];
		node[1] = inside[1];
		inside[1] = inside[0];
		inside[0] = (char *)node + 16 * below(size / 16);
	}
	return inside[0];
}

/* Each block is held by its last word, which under glibc is also the header of the next chunk. */
static void *by_last_word(size_t size, size_t written, int count)
{
	void *last = NULL;

	while (count--) {
		void **node = block(size, written);

		node[1] = last;
		last = (char *)node + (size - 8) / 8 * 8;
	}
	return last;
}

FRAME void keep_in_global(maker *make) { globals[used++] = make(); }
FRAME void keep_in_local(maker *make) { locals[used++] = make(); }
FRAME void keep_tagged(maker *make) { globals[used++] = (char *)make() + (0xbeeful << 48); }

FRAME void keep_in_shared_memory(maker *make)
{
	void **page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	*page = make();
	CHECK(!mprotect(page, PAGE, below(2) ? PROT_READ : PROT_NONE));
	if (below(2))
		CHECK(!madvise(page, PAGE, MADV_DONTNEED));
}

/* Waits until the thread has done its work, since the makers share their random numbers. */
static pthread_t in_thread(void *(*work)(void *), void *argument)
{
	pthread_t thread;

	arrived = 0;
	CHECK(!pthread_create(&thread, NULL, work, argument));
	while (!arrived)
		usleep(100);
	return thread;
}

static void await_exit(pthread_t thread, pid_t *tid)
{
	while (!syscall(SYS_tgkill, getpid(), *tid, 0))
		usleep(100);
}

static pid_t last_tid;
static void arrive(void) { last_tid = gettid(); arrived = 1; }

FRAME void *park(void *make)
{
	void *volatile mine = ((maker *)make)();

	scrub();
	for (arrive();; KEEP(mine))
		pause();
}

FRAME void *give_result(void *make) { void *result = ((maker *)make)(); arrive(); return result; }
FRAME void *fill_local(void *make) { locals[0] = ((maker *)make)(); arrive(); return NULL; }
FRAME void *ignore(void *argument) { arrive(); return NULL; }

FRAME void keep_in_thread(maker *make) { in_thread(park, make); }
FRAME void keep_as_result(maker *make) { await_exit(in_thread(give_result, make), &last_tid); }

static maker *next_maker;
static ucontext_t scheduler;

FRAME void suspend(void)
{
	void *volatile mine = next_maker();
	ucontext_t *own = calloc(1, sizeof(*own) | 1);

	globals[used++] = own;
	scrub();
	swapcontext(own, &scheduler);
	KEEP(mine);
}

static void run_on(void (*body)(void), void *stack, size_t size)
{
	static ucontext_t start;

	getcontext(&start);
	start.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = size };
	makecontext(&start, body, 0);
	swapcontext(&scheduler, &start);
}

FRAME void keep_in_coroutine(maker *make)
{
	char *mapped = map_pages(17, PROT_READ | PROT_WRITE);

	CHECK(!mprotect(mapped, PAGE, PROT_NONE));
	next_maker = make;
	run_on(suspend, globals[used++] = below(2) ? mapped + PAGE : calloc(1, 16 * PAGE + 1), 16 * PAGE);
}

FRAME void lose_at_once(maker *make) { KEEP(make()); }
FRAME void lose_in_local(maker *make) { pthread_join(in_thread(fill_local, make), NULL); }
FRAME void lose_as_argument(maker *make) { pthread_join(in_thread(ignore, make()), NULL); }
FRAME void lose_as_result(maker *make) { pthread_join(in_thread(give_result, make), NULL); }

FRAME void lose_by_detaching(maker *make)
{
	pthread_t thread = in_thread(give_result, make);

	pthread_detach(thread);
	await_exit(thread, &last_tid);
}

static void leave(void) { scrub(); exit(0); }

/* The process ends in a coroutine whose stack lies above the frames that wait for it. */
FRAME void keep_below_coroutine(maker *make, char *stack, size_t size)
{
	void *volatile mine = make();

	scrub();
	run_on(leave, stack, size);
	KEEP(mine);
}
