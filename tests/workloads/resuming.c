/* Programs that come back to the allocator's code in unusual ways. */
#include "work.h"
#include <sys/prctl.h>
#include <sys/time.h>
#include <ucontext.h>

#define FIBERS 256

static ucontext_t scheduler, fibers[FIBERS];
static volatile int current = -1;

static void preempt(int signal)
{
	int fiber = current;

	current = -1;
	if (fiber >= 0)
		swapcontext(&fibers[fiber], &scheduler);
	current = fiber;
}

/* To release nothing takes no lock, so it is safe to preempt. */
static void spin(int fiber)
{
	current = fiber;
	for (;;)
		free(KEEP(NULL));
}

/* Gives each fiber a turn. A timer ends it at some instruction, and the fiber stays there, on a stack of its own. */
static void run_fibers(void)
{
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 300 }, { 0, 300 } }, NULL);
	for (int i = 0; i < FIBERS; i++)
		swapcontext(&scheduler, &fibers[i]);
	setitimer(ITIMER_REAL, &(struct itimerval){}, NULL);
}

/* The fibers run three times, with a step after the first and the second. */
static void preempts_fibers(void)
{
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = preempt, .sa_flags = SA_RESTART }, NULL);
	for (int i = 0; i < FIBERS; i++) {
		getcontext(&fibers[i]);
		fibers[i].uc_stack = (stack_t){ map_pages(16, PROT_READ | PROT_WRITE), 0, 16 * PAGE };
		makecontext(&fibers[i], (void (*)(void))spin, 1, i);
	}
	run_fibers();
	step();
	run_fibers();
	step();
	run_fibers();
}

FRAME static void use_each_function(void)
{
	void *block;

	free(KEEP(malloc(10)));
	free(KEEP(realloc(KEEP(calloc(3, 10)), 5000)));
	free(KEEP(aligned_alloc(64, 64)));
	CHECK(!posix_memalign(&block, 64, 10));
	free(block);
	KEEP(malloc(100));
}

/* Leaks 100 bytes, three times, with a step after the first and the second. */
static void works_in_rounds(void)
{
	use_each_function();
	step();
	use_each_function();
	step();
	use_each_function();
}

/* Has every system call made outside libc raise SIGSYS, as Wine does. That kills this program, which has no handler. */
static void dispatches_its_calls(void)
{
	static const char block = 1;
	uintptr_t libc = (uintptr_t)KEEP(&write);

	/* arm64's kernel cannot dispatch. */
	prctl(59, 1, libc - (2 << 20), 4 << 20, &block);
	use_each_function();
}

SCENARIOS(S(preempts_fibers), S(works_in_rounds), S(dispatches_its_calls))
