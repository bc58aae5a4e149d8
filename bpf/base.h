/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What every program has: settings, counters, and the ring buffer to user space. */
#pragma once

#include "records.h"
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>
#include "tier.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

#define PAGE_SHIFT settings.page_shift
#define PAGE_SIZE (1ull << PAGE_SHIFT)

#define MAP(name, kind, key_type, value_type, entries, flags) \
	struct {                                              \
		__uint(type, BPF_MAP_TYPE_##kind);            \
		__type(key, key_type);                        \
		__type(value, value_type);                    \
		__uint(max_entries, entries);                 \
		__uint(map_flags, flags);                     \
	} name SEC(".maps")

const volatile struct settings settings SEC(".rodata.settings");
volatile struct gate gate SEC(".data.gate");

struct counters {
	u64 value[COUNTER_END];
	s64 ring_credit;	/* see try_send */
	u64 ring_eighths;
};
MAP(counters, PERCPU_ARRAY, u32, struct counters, 1, 0);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 22);
} ring SEC(".maps");

static __always_inline struct counters *of_this_cpu(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(&counters, &zero);
}

static __always_inline void count(enum counter which, u64 amount)
{
	struct counters *mine = of_this_cpu();

	if (!mine)
		return;
	/* The first few can be hit on every event, and are either estimates or never preempted. */
	if (which <= COUNT_FAULT_ENDS)
		mine->value[which] += amount;
	else
		__sync_fetch_and_add(&mine->value[which], amount);
}

u32 last_id;

static __always_inline u32 new_id(void)
{
	return TAKE_NUMBER(last_id) + 1;
}

static __always_inline u64 ring_used(void)
{
	return bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA);
}

/*
 * Sends a record in bulk. The reader is woken only as each eighth of the ring fills,
 * and the last eighth is kept for notices, without which no event makes sense.
 * To look at the ring's level takes a cache line from the other CPUs, so each look
 * earns this one a little credit.
 */
static __always_inline bool try_send(const void *record, u64 size)
{
	struct counters *mine = of_this_cpu();
	u64 wake = BPF_RB_NO_WAKEUP;

	if (!mine)
		return false;
	if (mine->ring_credit <= 0) {
		u64 eighths = ring_used() * 8 / settings.ring_size;

		if (eighths > mine->ring_eighths)
			wake = BPF_RB_FORCE_WAKEUP;
		if (eighths >= 7)
			return false;
		mine->ring_eighths = eighths;
		mine->ring_credit = settings.ring_credit;
	}
	mine->ring_credit -= size + 8;
	return !bpf_ringbuf_output(&ring, (void *)record, size, wake);
}

static __always_inline void send(const void *record, u64 size)
{
	if (!try_send(record, size))
		count(LOST_RING, 1);
}

/*
 * From 7.0 the woken reader can preempt a tracepoint's program, and the kernel skips that
 * program on this CPU until it goes on. So a notice wakes nobody unless it is urgent.
 */
static __always_inline void send_notice(const void *record, u64 size, bool urgent)
{
	if (bpf_ringbuf_output(&ring, (void *)record, size, urgent ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP))
		count(LOST_NOTICE, 1);
}
