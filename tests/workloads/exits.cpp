// Pools whose functions end in ways that are hard to follow.
#include "work.h"

static char arena[1 << 16];
static size_t used;

FRAME static void *take(size_t size)
{
	if (size > 100)
		throw 1;
	return arena + (used += 512);
}

FRAME static void *take_slowly() { return arena + (used += 512); }

// Only an exception leads to its second way out.
extern "C" FRAME void *get_or_catch(size_t size)
{
	try {
		return KEEP(take(size));
	} catch (int) {
		return KEEP(take_slowly());
	}
}

// It goes through a table of labels, with its frame on the stack.
extern "C" FRAME void *get_by_table(size_t size)
{
	static void *const volatile ways[] = { &&even, &&odd };
	void *block = take(size);

	goto *ways[size % 2];
even:
	return KEEP(block);
odd:
	return KEEP((char *)block + 16 + size % 16);
}

// Its status is known before its last branch, and the block is stored after that.
extern "C" FRAME int get_into(void **place, size_t size)
{
	void *block = take(size);
	int status = KEEP(0);

	if (__builtin_expect(KEEP(size) != 0, 1))
		*(void *volatile *)place = block;
	return status;
}

// 6 blocks, 1,251 bytes.
extern "C" FRAME void leaves_oddly()
{
	void *block = nullptr;

	KEEP(get_or_catch(10));
	KEEP(get_or_catch(1000));
	KEEP(get_by_table(20));
	KEEP(get_by_table(21));
	KEEP(get_into(&block, 100));
	KEEP(get_into(&block, 100));
}

SCENARIOS(S(leaves_oddly))
