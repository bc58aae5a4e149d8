/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What every part of the stub uses. */
#pragma once

#include "frame.h"

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define ACQUIRE(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELAXED)
#define ADD(place, amount) __atomic_add_fetch(&(place), amount, __ATOMIC_SEQ_CST)

static bool replace(u64 *place, u64 old, u64 new)
{
	return __atomic_compare_exchange_n(place, &old, new, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static struct stub_data *data(void)
{
	return (struct stub_data *)memtap_header.data;
}

static struct stub_control *control(void)
{
	return &data()->control;
}

/* A child shares this with its parent until it gets its own, so it must not be touched while the mode is STUB_OFF. */
static struct stub_journal *journal(void)
{
	return (struct stub_journal *)(memtap_header.data + STUB_JOURNAL_OFFSET);
}

static bool is_off(void)
{
	return LOAD(control()->mode) == STUB_OFF;
}

/* It is chosen by the stack pointer, so it needs no thread-local storage, and it seldom has two threads. */
static u64 counter_index(const struct stub_call *call)
{
	return (unsigned)((u64)call->above >> 16) * STUB_SHORT_HASH >> (32 - STUB_COUNTER_BITS);
}

static void pause_a_moment(void)
{
#ifdef __aarch64__
	__asm__ volatile("isb");
#else
	__asm__ volatile("pause");
#endif
}

/* For this clock, the vDSO neither makes a system call nor reads the processor's own. 0 if there is no vDSO. */
static u64 coarse_time(void)
{
	const int CLOCK_MONOTONIC_COARSE = 6;
	int (*clock_gettime)(int clock, u64 *time) = (void *)LOAD(control()->clock_gettime);
	u64 time[2];

	return clock_gettime && !clock_gettime(CLOCK_MONOTONIC_COARSE, time) ? time[0] * 1000000000 + time[1] : 0;
}
