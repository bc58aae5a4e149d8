/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What every part of the stub uses. */
#pragma once

#include "frame.h"

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define ACQUIRE(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELAXED)
#define ADD(place, amount) __atomic_add_fetch(&(place), amount, __ATOMIC_SEQ_CST)

/* Does nothing, at an instruction that carries a probe. */
void memtap_trap(const struct stub_trap *trap);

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

static void trap(enum stub_trap_kind kind)
{
	struct stub_trap trap;

	trap.kind = kind;
	trap.controls = (u64)&journal()->controls;
	memtap_trap(&trap);
}
