/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The table of sampled blocks, by which the stub knows whose release it has to tell. An entry is one word: an
 * address, a level and a generation.
 */
#pragma once

#include "common.h"

#define GENERATION_SHIFT (STUB_KEY_BITS + 6)

static u64 key_of(u64 word) { return word & ((1ull << STUB_KEY_BITS) - 1); }
static u64 level_of(u64 entry) { return entry >> STUB_KEY_BITS & (STUB_LEVELS - 1); }
static u64 *bucket_of(u64 word) { return data()->table[key_of(word) * STUB_ADDRESS_HASH >> (64 - STUB_BUCKET_BITS)]; }

/*
 * Every release reads the filter, so its cache misses are most of what sampling costs. The blocks of one KiB therefore
 * have neighbouring bytes there. memtap_filter has the same sum.
 */
static unsigned char *filter_of(u64 word)
{
	u64 start = (unsigned)(word >> 10) * STUB_SHORT_HASH >> (32 - STUB_FILTER_BITS);

	return &data()->filter[(start + (word >> 4)) % (1 << STUB_FILTER_BITS)];
}

static u64 entry_of(u64 address, u64 level)
{
	return key_of(address) | level << STUB_KEY_BITS | LOAD(control()->generation) << GENERATION_SHIFT;
}

static bool is_current(u64 entry)
{
	return entry >> GENERATION_SHIFT == LOAD(control()->generation);
}

/* Whether the tool still counts the block, and so has to hear of its release. */
static bool is_live(u64 entry)
{
	return is_current(entry) && level_of(entry) >= LOAD(control()->floor);
}

static void count_entry(u64 entry, int change)
{
	ADD(*filter_of(entry), change);
	if (is_current(entry))
		ADD(control()->live[level_of(entry)], change);
}

/* Returns the address's entry, or 0 if it has none that is live. Clears the dead entries that it passes. */
static u64 take_entry(u64 address)
{
	u64 *bucket = bucket_of(address), found = 0;

	if (!address || !LOAD(*filter_of(address)))
		return 0;
	for (int i = 0; i < STUB_BUCKET_ENTRIES; i++) {
		u64 entry = LOAD(bucket[i]);
		bool live = entry && is_live(entry);

		if (!entry || (live && key_of(entry) != key_of(address)) || !replace(&bucket[i], entry, 0))
			continue;
		count_entry(entry, -1);
		if (live)
			found = entry;
	}
	return found;
}

static bool put_entry(u64 new)
{
	u64 *bucket = bucket_of(new);

	for (int i = 0; i < STUB_BUCKET_ENTRIES; i++) {
		u64 entry = LOAD(bucket[i]);

		if ((entry && is_live(entry)) || !replace(&bucket[i], entry, new))
			continue;
		count_entry(new, 1);
		if (entry)
			count_entry(entry, -1);
		return true;
	}
	return false;
}

/* The address's bucket is full, because the tool has not kept up. Drops the lowest level that is in it. */
static void raise_floor(u64 address)
{
	u64 lowest = STUB_LEVELS - 1;

	for (int i = 0; i < STUB_BUCKET_ENTRIES; i++) {
		u64 level = level_of(LOAD(bucket_of(address)[i]));

		lowest = level < lowest ? level : lowest;
	}
	if (lowest >= LOAD(control()->floor) && lowest < STUB_HIGHEST_FLOOR)
		STORE(control()->floor, lowest + 1);
}

/* If the address's bucket is full, this thins the table. */
static bool insist_on_entry(u64 entry)
{
	if (put_entry(entry))
		return true;
	raise_floor(entry);
	return put_entry(entry);
}

/*
 * Enters a few of the blocks that probes saw before the stub came. The tool cannot do that itself, since it has no
 * atomic access to the table. Until all are in, every release is told.
 */
static void adopt_some(void)
{
	struct journal_controls *controls = &journal()->controls;

	for (int i = 0; i < 16; i++) {
		u64 index = LOAD(controls->adoptees_taken), block;

		if (index >= ACQUIRE(controls->adoptee_count) || !replace(&controls->adoptees_taken, index, index + 1))
			return;
		block = LOAD(journal()->adoptees[index % JOURNAL_ADOPTEES]);
		if (!insist_on_entry(entry_of(block, level_of(block))))
			trap(STUB_TABLE_FULL);
		ADD(controls->adoptees_done, 1);
	}
}
