/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Chooses the calls that are samples. */
#pragma once

#include "common.h"

static u64 random_word(void)
{
	u64 word = ADD(control()->random, 0x9e3779b97f4a7c15);

	word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
	word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
	return word ^ word >> 32;
}

#define FRACTION_BITS 24

/* The base 2 logarithm of a number above 0, in fixed point. To square the mantissa brings up its next bit. */
static u64 logarithm(u64 number)
{
	u64 result = 63 - __builtin_clzll(number), mantissa = number << __builtin_clzll(number) >> 32;

	for (int bit = 0; bit < FRACTION_BITS; bit++) {
		mantissa *= mantissa;
		result = result << 1 | mantissa >> 63;
		mantissa >>= 31 + (mantissa >> 63);
	}
	return result;
}

/* How many times 1 must be halved to come to a uniform random number, in fixed point. */
static u64 random_halvings(void)
{
	return (64ull << FRACTION_BITS) - logarithm(random_word() | 1);
}

/*
 * Bytes until the next sample. They are distributed exponentially, so whatever came before, an allocation
 * is taken with a chance of 1 - exp(-(size + 1) / interval). The extra byte gives empty blocks a chance.
 */
static u64 random_gap(u64 interval)
{
	const u64 LN_2 = 0xb17217f8;	/* times 2^32 */

	return (random_halvings() * LN_2 >> 32) * interval >> FRACTION_BITS;
}

#define LONGEST_INTERVAL (1ull << 32)

static u64 current_interval(void)
{
	u64 interval = LOAD(control()->interval), least = 1ull << LOAD(control()->floor);

	return interval > least ? interval : least;
}

/* Counts the bytes, and returns the interval by which the allocation is taken, or 0. */
static u64 count_bytes(const struct stub_call *call, u64 size)
{
	struct stub_counter *counter = &data()->counters[counter_index(call)];
	u64 bytes = LOAD(counter->bytes), drawn_with = LOAD(counter->interval);
	u64 interval = current_interval();

	if (is_off()) {
		STORE(counter->interval, 0);
		/* Not for ever: a thread can miss the reset of its counter when a trace begins. */
		STORE(counter->bytes, 64 << 10);
		return 0;
	}
	if (interval == 1) {
		STORE(counter->interval, 0);
		STORE(counter->bytes, 0);
		return 1;
	}
	if (!drawn_with) {
		bytes = random_gap(interval);
		drawn_with = interval;
	}
	if (bytes > size) {
		STORE(counter->interval, drawn_with);
		STORE(counter->bytes, bytes - size - 1);
		return 0;
	}
	STORE(counter->interval, interval);
	STORE(counter->bytes, random_gap(interval));
	return drawn_with;
}

/* So that a burst, or a tool that has stopped, costs the target no more than it was allowed. */
static void spend_allowance(u64 cost)
{
	u64 step = 16 * LOAD(control()->trap_cost) | 1, taken = ADD(control()->taken, cost), interval = current_interval();

	if (taken > LOAD(control()->allowed) && taken % step < cost && interval <= LONGEST_INTERVAL / 2)
		STORE(control()->interval, interval < 32 ? 64 : 2 * interval);
}

static bool is_wanted_size(u64 size)
{
	return size >= LOAD(control()->min_size) && size <= LOAD(control()->max_size);
}

/*
 * Decides whether the call is a sample, and gives it a level. With `bytes` the larger of its size plus one and
 * its interval, the level is L or more with a chance of bytes / 2^L. The table is thinned by dropping the low
 * levels, and so the tool knows each sample's chance of having survived.
 */
static bool sample(const struct stub_call *call, union stub_state *state)
{
	u64 size = state->size, interval = count_bytes(call, size), bytes, level;

	if (!interval || !is_wanted_size(size))
		return false;
	bytes = size >= interval ? size + (size != -1ull) : interval;
	level = (logarithm(bytes) + random_halvings()) >> FRACTION_BITS;
	if (level >= STUB_LEVELS)
		level = STUB_LEVELS - 1;
	if (level < LOAD(control()->floor))
		return false;
	state->interval = interval;
	state->level = level;
	spend_allowance(1);
	return true;
}
