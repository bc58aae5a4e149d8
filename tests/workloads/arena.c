/* One small allocator, offered in the ways that catalog.mk chooses. Its `plugin` leaks 300 bytes in 2 blocks. */
#include "work.h"

static _Alignas(16) char space[1 << 20];
static size_t taken;
static void *volatile last_freed;

#define CARVE(size) (space + __atomic_fetch_add(&taken, ((size) + 31) & -16ul, __ATOMIC_RELAXED))
#define ALLOCATES(name) FRAME void *name(size_t size) { return CARVE(size); }
#define FREES(name) FRAME void name(void *block) { last_freed = block; }

#if defined(IFUNC)

static ALLOCATES(carve_plainly)
static ALLOCATES(carve_quickly)
static FREES(give_back)

typedef void *allocating(size_t);
static volatile int is_quick = 1;
static allocating *volatile chosen __attribute__((unused));

static allocating *choose_malloc(void)
{
#ifdef UNKNOWN
	chosen = is_quick ? carve_quickly : carve_plainly;
	return chosen;
#else
	return is_quick ? carve_quickly : carve_plainly;
#endif
}

static void (*choose_free(void))(void *) { return give_back; }

void *je_malloc(size_t) __attribute__((ifunc("choose_malloc")));
void je_free(void *) __attribute__((ifunc("choose_free")));
#define TAKE je_malloc
#define GIVE je_free

#elif defined(GOOGLE)

/* The names by which Google's tcmalloc differs from the others. */
ALLOCATES(TCMallocInternalMalloc)
ALLOCATES(__size_returning_new)
ALLOCATES(tcmalloc_size_returning_operator_new_nothrow)
ALLOCATES(_Znwm12__hot_cold_t)
ALLOCATES(__alloc_token_1_malloc)
FREES(sdallocx)
#define TAKE(size) (size == 100 ? __size_returning_new : size == 200 ? _Znwm12__hot_cold_t : __alloc_token_1_malloc)(size)
#define GIVE sdallocx

#elif defined(PRUNED)

/* All that the linker keeps of mimalloc in a Rust program that never resizes. */
ALLOCATES(mi_malloc_aligned)
FREES(mi_free)
#define TAKE mi_malloc_aligned
#define GIVE mi_free

#else

#ifdef HIDDEN
#pragma GCC visibility push(hidden)
#endif
ALLOCATES(je_malloc)
FREES(je_free)
#ifdef HIDDEN
#pragma GCC visibility pop
#endif
#define TAKE je_malloc
#define GIVE je_free

#endif

FRAME void plugin(void)
{
	KEEP(TAKE(100));
	GIVE(TAKE(4000));
	KEEP(TAKE(200));
}
