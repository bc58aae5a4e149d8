// A pool whose functions have mangled names, one of them overloaded.
#include "work.h"

namespace store {

class Pool {
	char space[4096];
	size_t taken;
	void *volatile last_freed;

public:
	FRAME void *take(size_t size) { return space + (taken += size) - size; }
	FRAME void *take(int, size_t size) { return space + (taken += size) - size; }
	FRAME void give(void *block) { last_freed = block; }
};

}

static store::Pool pool;

int main()
{
	KEEP(pool.take(48));
	pool.give(pool.take(500));
	KEEP(pool.take(0, 16));
}
