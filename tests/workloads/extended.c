/* jemalloc's own interface: 2 blocks, 5,110 bytes. */
#include "work.h"
#include <jemalloc/jemalloc.h>

FRAME void extended(void)
{
	KEEP(rallocx(mallocx(10, 0), 5000, 0));
	sdallocx(KEEP(mallocx(300, MALLOCX_ZERO)), 300, 0);
	dallocx(KEEP(mallocx(400, 0)), 0);
	CHECK(xallocx(KEEP(mallocx(100, 0)), 110, 0, 0) >= 110);
}

SCENARIOS(S(extended))
