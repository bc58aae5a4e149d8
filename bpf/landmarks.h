/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * What a kernel stack's frames say about an allocation: what its pages are for, and whether an interrupt made it.
 * No tracepoint tells either. A landmark is a function that does, and src/bpf/landmarks.rs has their names.
 */
#pragma once

#include "base.h"

MAP(landmarks, ARRAY, u32, struct landmarks, 1, 0);

/* What a stack means. A landmark nearer to the allocation overrules those beyond it. */
union meaning {
	struct {
		u32 use;	/* a memory_kind, LANDMARK_NOT_TRACKED, LANDMARK_OTHER_WORK, or 0 */
		u32 context;	/* LANDMARK_NO_PROCESS, LANDMARK_THREAD, or 0 */
	};
	u64 bits;
};

/* 0 if the return address is in no landmark. */
__noinline u32 landmark_at(u64 address)
{
	u32 zero = 0;
	struct landmarks *table = bpf_map_lookup_elem(&landmarks, &zero);
	struct landmark *landmark;
	u64 index = 0;

	if (!table)
		return 0;
	/* The table is sorted, and is filled up with functions that start at the highest address. */
	for (u64 step = MOST_LANDMARKS / 2; step; step /= 2) {
		if (table->functions[index + step].start < address)
			index += step;
	}
	landmark = &table->functions[index];
	return landmark->start < address && address <= landmark->start + landmark->bytes ? landmark->meaning : 0;
}

__noinline int add_to_meaning(union meaning *meaning, u64 address)
{
	u32 landmark = landmark_at(address);
	bool is_context = landmark == LANDMARK_NO_PROCESS || landmark == LANDMARK_THREAD;

	if (!meaning || !landmark)
		return 0;
	if (is_context && !meaning->context)
		meaning->context = landmark;
	if (!meaning->use)
		meaning->use = is_context ? LANDMARK_OTHER_WORK : landmark;
	return 0;
}
