/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The stack table. It holds no frames, only a keyed 128-bit hash of them: the frames go
 * to user space the first time, and after that an id or a counter stands for them.
 */
#pragma once

#include "base.h"

MAP(stacks, HASH, u64, struct stack_value, 1, BPF_F_NO_PREALLOC);

static __always_inline void start_hash(struct stack_key *key, u64 space)
{
	key->hash[0] = settings.seed[0] + space * settings.odd[0];
	key->hash[1] = settings.seed[1];
}

/* Two lanes with different multipliers and shifts; each step is a bijection of its lane. */
static __always_inline void add_to_hash(struct stack_key *key, u64 address, u64 place)
{
	u64 a = (key->hash[0] ^ address) * 0x9e3779b97f4a7c15;
	u64 b = (key->hash[1] + address) * 0xd6e8feb86659fd93;

	key->hash[0] = (a ^ a >> 32) + place;
	key->hash[1] = b ^ b >> 29 ^ place;
}

struct weight { u64 count, bytes, time_ns; };

/* Applies the size limits and sampling. False if the event is to be left out. */
static __always_inline bool weigh(u64 size, struct weight *weight)
{
	*weight = (struct weight){ 1, size };
	if (size < settings.min_size || size > settings.max_size)
		return false;
	if (size >= settings.sample)
		return true;
	/* Taken with probability size/sample, and scaled by the inverse; rounded at random. */
	size = size ?: 1;
	if (((u64)bpf_get_prandom_u32() << 31 ^ bpf_get_prandom_u32()) % settings.sample >= size)
		return false;
	weight->count = (settings.sample + bpf_get_prandom_u32() % size) / size;
	weight->bytes = weight->bytes ? settings.sample : 0;
	return true;
}

/* The same for an event that may stand for several, whose weight it changes. */
static __always_inline bool is_sample(struct weight *weight)
{
	struct weight sampled;

	count(COUNT_EVENTS, 1);
	if (!weigh(weight->bytes, &sampled))
		return false;
	weight->bytes = sampled.bytes;
	weight->count *= sampled.count;
	weight->time_ns *= sampled.count;
	return true;
}

/* The id of a stack already sent, or 0. */
static __always_inline u32 known_stack(struct stack_key *key, const struct weight *weight)
{
	struct stack_value *value = bpf_map_lookup_elem(&stacks, &key->hash[0]);

	if (!value || value->second_half != key->hash[1])
		return 0;
	if (settings.count_in_kernel) {
		__sync_fetch_and_add(&value->count, weight->count);
		__sync_fetch_and_add(&value->bytes, weight->bytes);
	}
	if (settings.times_faults)
		__sync_fetch_and_add(&value->time_ns, weight->time_ns);
	return value->id;
}

static __always_inline u32 overflow(const struct weight *weight)
{
	count(COUNT_OVERFLOW_EVENTS, 1);
	if (settings.count_in_kernel) {
		count(COUNT_OVERFLOW_COUNT, weight->count);
		count(COUNT_OVERFLOW_BYTES, weight->bytes);
	}
	if (settings.times_faults)
		count(COUNT_OVERFLOW_NS, weight->time_ns);
	return STACK_OVERFLOW;
}

u32 last_stack;

/*
 * A stack is sent before it is entered, so that no use of the id can overtake it. If entering fails,
 * or two threads race, the stack is sent again and user space merges the two.
 */
static __always_inline u32 send_numbered(struct stack_record *record, u64 size, const struct weight *weight, bool enters)
{
	u32 id = STACK_FIRST + TAKE_NUMBER(last_stack);

	record->kind = RECORD_STACK;
	record->first = (struct stack_value){ id, weight->count, weight->bytes, .time_ns = weight->time_ns };
	/* The tool has a table to load, and the sooner the better. */
	if (!enters && !IS_BASIC) {
		if (bpf_ringbuf_output(&ring, record, size, BPF_RB_FORCE_WAKEUP))
			return overflow(weight);
		return id;
	}
	record->flags |= enters * STACK_IN_TABLE;
	if (!try_send(record, size))
		return overflow(weight);
	/* The entry is made in the record, as the stack has little room. */
	record->first = (struct stack_value){ id, .second_half = record->key.hash[1] };
	if (enters)
		bpf_map_update_elem(&stacks, &record->key.hash[0], &record->first, BPF_NOEXIST);
	return id;
}

static __always_inline u32 send_stack(struct stack_record *record, u64 size, const struct weight *weight)
{
	return send_numbered(record, size, weight, record->end != END_DEFERRED);
}
