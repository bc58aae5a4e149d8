/* Arrays of no elements, each of which is held by its very end; and 400 or 640 bytes that are lost. */
#include "work.h"

template <size_t alignment> struct alignas(alignment) Item { ~Item() { NO_TAIL(); } };

void *volatile held[3], *volatile sink;

FRAME void empty(void)
{
	held[0] = new Item<8>[KEEP(0)];
	held[1] = new Item<16>[KEEP(0)];
	held[2] = new Item<64>[KEEP(0)];
}

FRAME void forgetful(void)
{
	sink = new int[100];
	sink = NULL;
}

FRAME void forgetful_aligned(void)
{
	struct alignas(64) Line { char bytes[64]; };

	sink = new Line[10];
	sink = NULL;
}

SCENARIOS(S(empty), S(forgetful), S(forgetful_aligned))
