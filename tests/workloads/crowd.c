/* Threads that get in each other's way inside the kernel's hooks. */
#include "work.h"
#include <sched.h>
#include <time.h>

static void keep_to_first_cpu(void)
{
	cpu_set_t first;

	CPU_ZERO(&first);
	CPU_SET(0, &first);
	CHECK(!sched_setaffinity(0, sizeof(first), &first));
}

/* Spends its time in the hooks on mappings, system calls and kmalloc, until it is killed. */
FRAME void hammers(void)
{
	keep_to_first_cpu();
	for (;;) {
		munmap(map_pages(1, PROT_READ | PROT_WRITE), PAGE);
		close(open("/proc/uptime", O_RDONLY));
	}
}

FRAME void maps_one(void) { KEEP(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)); }

/* COUNT MICROSECONDS: wakes so many times, preempting whatever runs on the first CPU, and maps a page each time. */
FRAME void interrupts(void)
{
	keep_to_first_cpu();
	CHECK(!sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ 1 }));
	for (long i = 0; i < NUMBER(0); i++) {
		nanosleep(&(struct timespec){ 0, 1000 * NUMBER(1) }, NULL);
		maps_one();
		close(open("/proc/uptime", O_RDONLY));
	}
}

SCENARIOS(S(hammers), S(interrupts))
