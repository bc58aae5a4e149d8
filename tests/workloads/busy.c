/* Programs that are hard at work in the allocator, and notice if anything disturbs them. */
#include "work.h"
#include <stdatomic.h>
#include <sys/time.h>

/*
 * On arm64 a static program can get the stub only if the last page of its code has room to spare. This section is the
 * last there.
 */
#ifdef CRAMPED
__asm__(".pushsection .gcc_except_table, \"a\"; .balign 16384; .skip 16380; .popsection");
#elif defined __aarch64__
__asm__(".pushsection .gcc_except_table, \"a\"; .balign 16384; .skip 4; .popsection");
#endif

static atomic_bool is_over;

struct block { unsigned char *bytes; size_t size; };

static uint64_t next_random(uint64_t *state)
{
	*state = *state * 6364136223846793005ul + 1442695040888963407ul;
	return *state >> 33;
}

static void check_filled(const unsigned char *bytes, size_t size, unsigned char value)
{
	CHECK(!size || (bytes[0] == value && !memcmp(bytes, bytes + 1, size - 1)));
}

/* Each block is filled with the low byte of its size. */
FRAME static void replace_block(struct block *block, uint64_t random)
{
	size_t size = 1 + (random >> 4) % (random % 64 ? 300 : 70000);
	void *aligned = NULL;

	check_filled(block->bytes, block->size, block->size);
	if (random % 4 == 0) {
		block->bytes = realloc(block->bytes, size);
		check_filled(block->bytes, size < block->size ? size : block->size, block->size);
	} else {
		free(block->bytes);
		if (random % 4 == 1) {
			block->bytes = calloc(size, 1);
			check_filled(block->bytes, size, 0);
		} else if (random % 16 == 2) {
			/* mimalloc 2.0.9 misaligns some sizes that are a multiple of the alignment. */
			size |= 1;
			CHECK(!posix_memalign(&aligned, 256, size) && (uintptr_t)aligned % 256 == 0);
			block->bytes = aligned;
		} else {
			block->bytes = malloc(size);
		}
	}
	CHECK(block->bytes && malloc_usable_size(block->bytes) >= size);
	memset(block->bytes, size, size);
	block->size = size;
}

/* Present under mimalloc, which does not always set errno. */
extern void *mi_malloc(size_t size) __attribute__((weak));

FRAME static void *work_a_while(void *seed)
{
	struct block blocks[64] = {};
	uint64_t state = (uint64_t)seed;
	sigset_t before, after;

	pthread_sigmask(SIG_SETMASK, NULL, &before);
	for (int i = 0; i < 3000; i++)
		replace_block(&blocks[next_random(&state) % 64], next_random(&state));
	for (int i = 0; i < 64; i++)
		free(blocks[i].bytes);
	errno = 0;
	CHECK(!malloc(-4096ul) && (errno == ENOMEM || mi_malloc));
	pthread_sigmask(SIG_SETMASK, NULL, &after);
	CHECK(!memcmp(&before, &after, 8));
	return NULL;
}

static void *work(void *seed)
{
	while (!is_over)
		work_a_while(seed += 64);
	return NULL;
}

static void *start_threads_and_children(void *seed)
{
	while (!is_over) {
		pthread_t thread;
		pid_t child;

		CHECK(!pthread_create(&thread, NULL, work_a_while, seed++) && !pthread_join(thread, NULL));
		child = fork();
		if (!child)
			_exit(work_a_while(seed) != NULL);
		reap(child);
	}
	return NULL;
}

/* Long enough for a pause to find threads inside it. */
static void on_timer(int signal)
{
	for (int i = 0; i < 20000; i++)
		NO_TAIL();
}

/* checks THREADS [restless]: works until the step has ended. If restless, it has signals, forks and new threads too. */
static void checks(void)
{
	long count = NUMBER(0);
	pthread_t threads[64];

	if (args[1]) {
		sigaction(SIGPROF, &(struct sigaction){ .sa_handler = on_timer, .sa_flags = SA_RESTART }, NULL);
		setitimer(ITIMER_PROF, &(struct itimerval){ { 0, 1000 }, { 0, 1000 } }, NULL);
	}
	for (long i = 0; i < count; i++)
		CHECK(!pthread_create(&threads[i], NULL, args[1] && !i ? start_threads_and_children : work, (void *)i));
	step();
	is_over = 1;
	for (long i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
}

FRAME static void churn(void) { free(KEEP(malloc(480))); }
FRAME static void leak(void) { KEEP(malloc(480)); }

/* leak_in_churn BLOCKS CHURN: leaks blocks of 480 bytes, each among so many that are freed. */
static void leak_in_churn(void)
{
	for (long blocks = NUMBER(0), churned = NUMBER(1); blocks; blocks--) {
		for (long i = 0; i < churned; i++)
			churn();
		leak();
	}
}

FRAME static void *first_size(void) { return KEEP(malloc(100)); }
FRAME static void *last_size(void *block) { return KEEP(realloc(block, 1000)); }
FRAME static void *by_realloc_alone(void) { return KEEP(realloc(KEEP((void *)NULL), 500)); }

/* regrown BLOCKS: each ends with 1000 bytes, beside one of 500 that realloc has malloc make. */
static void regrown(void)
{
	for (long blocks = NUMBER(0); blocks; blocks--) {
		last_size(first_size());
		by_realloc_alone();
	}
}

FRAME static void *hump(void) { return KEEP(malloc(1 << 20)); }

static void rises_and_falls(void)
{
	void *blocks[20];

	for (int i = 0; i < 20; i++)
		blocks[i] = hump();
	for (int i = 0; i < 20; i++)
		free(blocks[i]);
	leak();
}

/* The child lives until the step has ended. */
static void has_a_child(void)
{
	int gate[2];
	pid_t child;
	char byte;

	CHECK(!pipe(gate));
	child = fork();
	if (!child) {
		close(gate[1]);
		CHECK(read(gate[0], &byte, 1) == 0);
		_exit(work_a_while(NULL) != NULL);
	}
	step();
	close(gate[1]);
	reap(child);
}

SCENARIOS(S(checks), S(leak_in_churn), S(regrown), S(rises_and_falls), S(has_a_child))
