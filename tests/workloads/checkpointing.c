/* Stands in for DMTCP's library. At the exit it fails unless an image of the process would have
 * malloc's code as that is in its file. */
#include "work.h"
#include <dlfcn.h>

__attribute__((destructor)) static void check_the_image(void)
{
	char *code = dlsym(RTLD_DEFAULT, "malloc");
	char original[64];
	Dl_info file;

	CHECK(dladdr(code, &file));
	int descriptor = open(file.dli_fname, O_RDONLY);
	CHECK(pread(descriptor, original, sizeof(original), code - (char *)file.dli_fbase) == sizeof(original));
	/* An old kernel takes seconds to remove the launcher's probes. */
	for (int tries = 0; memcmp(code, original, sizeof(original)) != 0; tries++) {
		CHECK(tries < 200);
		usleep(100000);
	}
}
