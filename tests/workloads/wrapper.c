/* A preloaded library whose malloc only jumps through a pointer, to the next one. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

static void *find_next(size_t size);
static void *(*volatile next_malloc)(size_t) = find_next;

static void *find_next(size_t size)
{
	next_malloc = dlsym(RTLD_NEXT, "malloc");
	return next_malloc(size);
}

void *malloc(size_t size) { return next_malloc(size); }
