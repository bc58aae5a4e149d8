/* Built under several names, with the same layout, so that each loads at the same address. */
#include "work.h"

FRAME void NAME(void) { KEEP(malloc(SIZE)); }
__attribute__((constructor)) static void on_load(void) { NAME(); NO_TAIL(); }
