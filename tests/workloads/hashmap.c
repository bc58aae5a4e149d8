/* A BPF hash map that takes its entries from the kernel as they are added. */
#include "work.h"
#include <linux/bpf.h>

/* With its key and header, an entry is nearly 1 KiB. */
static char value[952];

FRAME void add_entry(int map, uint64_t key)
{
	union bpf_attr entry = { .map_fd = map, .key = (uintptr_t)&key, .value = (uintptr_t)value };

	/* The map may have run short, and is then refilled a moment later. */
	while (syscall(SYS_bpf, BPF_MAP_UPDATE_ELEM, &entry, sizeof(entry)))
		CHECK(errno == ENOMEM);
}

/* entries COUNT */
static void entries(void)
{
	union bpf_attr shape = {
		.map_type = BPF_MAP_TYPE_HASH, .key_size = 8, .value_size = sizeof(value), .max_entries = NUMBER(0),
		.map_flags = BPF_F_NO_PREALLOC,
	};
	int map = syscall(SYS_bpf, BPF_MAP_CREATE, &shape, sizeof(shape));

	CHECK(map >= 0);
	for (long i = 0; i < NUMBER(0); i++)
		add_entry(map, i);
}

SCENARIOS(S(entries))
