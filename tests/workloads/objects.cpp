// Every form of new and delete, and a bad_alloc that is caught.
#include "work.h"
#include <malloc.h>
#include <new>

struct alignas(128) Aligned { char bytes[256]; };

namespace shop {
struct Cart {
	char items[40];
	FRAME static Cart *open(int) { return KEEP(new Cart); }
};
}

// 7 blocks, 1,186 bytes, in 12 calls.
extern "C" FRAME void objects()
{
	shop::Cart::open(1);
	KEEP(new char[300]);
	KEEP(new char[KEEP(0)]);
	KEEP(new (std::nothrow) long);
	KEEP(new Aligned);
	KEEP(new Aligned[2]);
	KEEP(operator new(70, std::align_val_t(64)));
	delete KEEP(new shop::Cart);
	delete[] KEEP(new char[100000]);
	delete KEEP(new Aligned);
	delete[] KEEP(new (std::nothrow) int[9]);
	operator delete(KEEP(operator new(5)));
}


// 3 blocks of 11 bytes.
extern "C" FRAME void throwing()
{
	for (int i = 0; i < 3; i++) {
		try {
			KEEP(new char[KEEP(1ul << 60)]);
			CHECK(false);
		} catch (const std::bad_alloc &) {
			KEEP(new char[11]);
		}
	}
}

// It fails unless the C++ library asks malloc for a multiple of the alignment.
static void rounds_aligned_sizes() { CHECK(malloc_usable_size(operator new(70, std::align_val_t(64))) >= 128); }

SCENARIOS(S(objects), S(throwing), S(rounds_aligned_sizes))
