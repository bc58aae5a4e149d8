/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Every BPF map, with what decides its size. */
#pragma once

#include "walk.h"

struct found_map {
	u64 address;
	u64 entries;		/* of a hash map that is not preallocated */
	u32 map_type, flags, key_size, value_size, max_entries, padding;
	u8 name[16];
};
EXPORT(struct, found_map);

static __always_inline u64 entries_of(struct bpf_htab *table)
{
	s64 entries = BPF_CORE_READ(table, count.counter);

	if (bpf_core_field_exists(table->pcount) && BPF_CORE_READ(table, use_percpu_counter))
		entries = BPF_CORE_READ(table, pcount.count);
	return entries > 0 ? entries : 0;
}

SEC("?iter/bpf_map")
int list_maps(struct bpf_iter__bpf_map *ctx)
{
	struct bpf_map *map = ctx->map;
	struct found_map found = { (u64)map };

	if (!map)
		return 0;
	found.map_type = BPF_CORE_READ(map, map_type);
	found.flags = BPF_CORE_READ(map, map_flags);
	found.key_size = BPF_CORE_READ(map, key_size);
	found.value_size = BPF_CORE_READ(map, value_size);
	found.max_entries = BPF_CORE_READ(map, max_entries);
	found.entries = entries_of((void *)map);
	bpf_core_read(found.name, sizeof(found.name), &map->name);
	bpf_seq_write(ctx->meta->seq, &found, sizeof(found));
	return 0;
}
