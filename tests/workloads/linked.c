/* Blocks whose first words are, or only look like, the links that they had while they were free. */
#include "work.h"

static void **volatile kept;

FRAME static void *hidden_by_link(void) { return KEEP(malloc(208)); }

/* The step comes after the very first call, which an old glibc passes on through a hook. */
FRAME static void frees_two(void)
{
	void *first, *second;

	free(KEEP(malloc(1)));
	step();
	first = KEEP(malloc(208));
	second = KEEP(malloc(208));
	free(first);
	free(second);
}

FRAME static void wipe_stack(void)
{
	char used[16384];

	memset(KEEP(&used[0]), 0, sizeof(used));
	NO_TAIL();
}

/* The program never writes the block that it keeps, whose link leads to the one that it loses. */
static void leaks(void)
{
	frees_two();
	kept = malloc(208);
	hidden_by_link();
	CLEAR_REGISTERS();
	wipe_stack();
}

/* The only pointer was in a block that it has freed, and whose memory it then keeps without writing it. */
static void leaks_behind_its_own_pointer(void)
{
	void *volatile *holder;

	frees_two();
	holder = malloc(96);
	holder[5] = hidden_by_link();
	free((void *)holder);
	kept = malloc(96);
	CLEAR_REGISTERS();
	wipe_stack();
}

/* No link leads to an older block, or to one of another size, or is left in a block that was cleared. */
static void is_clean(void)
{
	void **older;

	frees_two();
	older = calloc(1, 208);
	older[0] = malloc(208);
	*(void **)older[0] = malloc(1000);
	kept = malloc(208);
	kept[0] = older;
}

SCENARIOS(S(leaks), S(leaks_behind_its_own_pointer), S(is_clean))
