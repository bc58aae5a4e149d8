/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Writes events to the journal, which src/bpf/journal/lanes.rs reads.
 *
 * No locks. A thread takes a slot by moving a lane's head, fills it in, and writes its tag last. If the thread stops
 * in between, the tool notes the slot as a hole and reads on. Later laps pass over a hole, so nobody waits for it.
 *
 * No shared cache line. A thread stays with one lane until that is full, or another thread gets in its way.
 *
 * Order. Each entry has a stamp, by which the tool sorts them. A release is written before it happens and an
 * allocation after, so the entries of one address are written in the order in which it changed hands. There are two
 * ways to stamp, and both keep that order:
 *
 *  - A strict stamp moves the journal's clock by a stride, and is the new time. It comes after every earlier event.
 *  - A loose stamp is one more than the clock, or than the last stamp of that address if that is later. It writes
 *    only the address's own cell. It is never a whole stride past the clock, so the next strict stamp passes it.
 *
 * Strict stamps are the cheaper as long as one thread does the work. When several are busy, the tool allows loose
 * ones, unless it needs the order of all events. The processor's own clock is not used, because a process can have
 * the kernel kill it for reading that.
 */
#pragma once

#include "questions.h"

/* A block of this size always gets a strict stamp, so that disorder cannot add much to a peak. */
#define WEIGHTY_BYTES (16 << 10)

static u64 take_stamp(const struct journal_entry *entry)
{
	struct journal_controls *controls = &journal()->controls;
	u64 *cell = &data()->clocks[(entry->address << (64 - STUB_KEY_BITS)) * JOURNAL_HASH >> (64 - STUB_CLOCK_BITS)];

	if (!LOAD(controls->is_loose) || (entry->size >= WEIGHTY_BYTES && entry->address))
		return ADD(controls->clock, JOURNAL_STRIDE);
	/* A call that is only counted has no place in any order. */
	if (!entry->address)
		return ACQUIRE(controls->clock) + 1;
	for (;;) {
		u64 last = ACQUIRE(*cell), now = ACQUIRE(controls->clock);
		/* A cell that is further ahead is left from an earlier trace. */
		u64 stamp = (last - now < JOURNAL_STRIDE ? last : now) + 1;

		if (stamp - now >= JOURNAL_STRIDE)
			return ADD(controls->clock, JOURNAL_STRIDE);
		if (replace(cell, last, stamp))
			return stamp;
	}
}

#define GIVEN_UP -1ull

static bool has_given_up(void)
{
	return LOAD(journal()->controls.waiting_since) == GIVEN_UP;
}

static void count_lost(u64 lane)
{
	ADD(journal()->lanes[lane % JOURNAL_LANES].lost, 1);
}

/* The stub makes no system call, so it spins. All threads share one deadline. */
static void wait_a_moment(void)
{
	struct journal_controls *controls = &journal()->controls;
	u64 since = ACQUIRE(controls->waiting_since), now = coarse_time();

	if (!now || (since && now - since >= LOAD(controls->patience)))
		replace(&controls->waiting_since, since, GIVEN_UP);
	else if (!since)
		replace(&controls->waiting_since, 0, now);
	for (int i = 0; i < 256; i++)
		pause_a_moment();
}

/* Returns the slot, and sets its tag. NULL if the lane is full, or another thread has just used it. */
static struct journal_entry *take_slot(u64 lane_index, unsigned *tag)
{
	struct journal_lane *lane = &journal()->lanes[lane_index];

	for (;;) {
		u64 head = LOAD(lane->head), slot = head % JOURNAL_SLOTS;
		bool is_hole;

		if (head - ACQUIRE(lane->tail) >= JOURNAL_SLOTS)
			return NULL;
		/* This is read first, since the tool may change it as soon as the head has passed. */
		is_hole = LOAD(lane->holes[slot / 64]) >> slot % 64 & 1;
		if (!replace(&lane->head, head, head + 1))
			return NULL;
		*tag = head / JOURNAL_SLOTS + (LOAD(control()->generation) << JOURNAL_GENERATION_SHIFT);
		if (!is_hole)
			return &journal()->entries[lane_index][slot];
	}
}

/* Tries the other lanes, and waits for the tool if all are full. NULL once it has waited too long. */
static __attribute__((noinline)) struct journal_entry *find_slot(u64 index, unsigned *tag)
{
	u64 *hops = &data()->counters[index].hops;
	u64 lane = index + LOAD(*hops);

	if (LOAD(journal()->controls.is_drowsy) && replace(&journal()->controls.is_drowsy, true, false))
		trap(STUB_WAKE);
	while (!has_given_up() && !is_off()) {
		for (int i = 0; i < JOURNAL_LANES; i++) {
			struct journal_entry *slot = take_slot(++lane % JOURNAL_LANES, tag);

			if (slot) {
				STORE(*hops, lane - index);
				return slot;
			}
		}
		wait_a_moment();
	}
	if (!is_off())
		count_lost(lane);
	return NULL;
}

static inline __attribute__((always_inline)) void write_entry(const struct stub_call *call, struct journal_entry entry)
{
	u64 index = counter_index(call);
	struct journal_entry *slot;
	unsigned tag;

	if (is_off())
		return;
	slot = take_slot((index + LOAD(data()->counters[index].hops)) % JOURNAL_LANES, &tag) ?: find_slot(index, &tag);
	if (!slot)
		return;
	/* The tool has these lines in its cache, and the next atomic instruction would wait for one that is late. */
	__builtin_prefetch(slot + 8, 1);
	slot->stamp = take_stamp(&entry);
	slot->address = entry.address;
	slot->size = entry.size;
	slot->interval_less_one = entry.interval_less_one;
	slot->level = entry.level;
	slot->floor = entry.floor;
	slot->kind = entry.kind;
	slot->stack = entry.stack;
	__atomic_store_n(&slot->tag, tag, __ATOMIC_RELEASE);
}
