/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Reads the kernel's own per-CPU variables. Each CPU's copy lies at a fixed distance from the address that the kernel
 * hands around. The table of those distances can be found only through kallsyms, which may be hidden. But the distance
 * is the same for every variable, so it is measured on a per-CPU map of ours.
 */
#pragma once

#include "base.h"

struct per_cpu_distance {
	u64 map, copy;		/* addresses, which the verifier takes for numbers once they have been in memory */
	u64 bytes;
	u64 is_known;
};
MAP(cpu_distance, PERCPU_ARRAY, u32, struct per_cpu_distance, 1, 0);

static __always_inline u64 measured(struct per_cpu_distance *distance)
{
	u64 handed_around = 0;
	struct bpf_array *map;

	if (!distance->is_known) {
		distance->map = (u64)&cpu_distance;
		distance->copy = (u64)distance;
		barrier();
		map = (void *)distance->map;
		bpf_core_read(&handed_around, sizeof(handed_around), &map->pptrs);
		distance->bytes = distance->copy - handed_around;
		barrier();
		distance->is_known = true;
	}
	return distance->bytes;
}

/* The address of this CPU's copy. */
__noinline u64 on_this_cpu(u64 variable)
{
	u32 zero = 0;
	struct per_cpu_distance *distance = bpf_map_lookup_elem(&cpu_distance, &zero);

	return distance ? variable + measured(distance) : 0;
}

/* The same for any CPU, or 0 if there is none with so high a number. */
static __always_inline u64 on_cpu(u64 variable, u32 cpu)
{
	u32 zero = 0;
	struct per_cpu_distance *distance = bpf_map_lookup_percpu_elem(&cpu_distance, &zero, cpu);

	return distance ? variable + measured(distance) : 0;
}
