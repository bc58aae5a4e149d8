// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * The part of the stub that runs inside the target when a call may have to be sampled. The check that lets
 * nearly every call go straight on is in each processor's stub.S. docs/in-process.md describes the whole.
 *
 * This is freestanding: it calls nothing but the allocator, takes no lock, and uses only the general registers.
 */
#include "stub_layout.h"
#include <stdbool.h>
#include <stddef.h>

typedef stub_word u64;

/* On the stack of the calling thread. The assembly fills in what it can. */
struct stub_call {
	u64 registers[STUB_REGISTER_WORDS];	/* at the function's entry, in DWARF's order */
	u64 target;			/* where the assembly is to go */
	u64 result, second_result;
	u64 size, pointer;
	u64 interval, level;		/* of the sample */
	u64 old_entry;			/* the table's entry for the block that is being resized, or 0 */
	u64 is_sampled;
	u64 place;			/* where the function stores the address, if it does not return it */
	u64 index;			/* of the function */
	u64 above[];			/* where the stack pointer was at the entry */
};

_Static_assert(offsetof(struct stub_header, data) == STUB_HEADER_DATA, "");
_Static_assert(offsetof(struct stub_data, filter) == STUB_FILTER_OFFSET, "");
_Static_assert(sizeof(struct stub_counter) == 1 << STUB_COUNTER_SHIFT, "");
_Static_assert(offsetof(struct stub_call, target) == STUB_CALL_TARGET, "");
_Static_assert(offsetof(struct stub_call, result) == STUB_CALL_RESULT, "");
_Static_assert(offsetof(struct stub_call, second_result) == STUB_CALL_SECOND_RESULT, "");
_Static_assert(offsetof(struct stub_call, index) == STUB_CALL_BYTES, "");

#pragma GCC visibility push(hidden)

/* The tool fills this in before the stub is used. */
extern const struct stub_header memtap_header;

/* Does nothing, at an instruction that carries a probe. */
void memtap_trap(const struct stub_event *event);

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELAXED)
#define ADD(place, amount) __atomic_add_fetch(&(place), amount, __ATOMIC_SEQ_CST)

static struct stub_data *data(void)
{
	return (struct stub_data *)memtap_header.data;
}

/* Sampling */

static u64 random_word(void)
{
	u64 word = ADD(data()->control.random, 0x9e3779b97f4a7c15);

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

static u64 current_interval(const struct stub_control *control)
{
	u64 interval = LOAD(control->interval), least = 1ull << LOAD(control->floor);

	return interval > least ? interval : least;
}

/* Counts the bytes, and returns the interval by which the allocation is taken, or 0. */
static u64 count_bytes(const struct stub_call *call)
{
	unsigned hash = (unsigned)((u64)call->above >> 16) * STUB_STACK_HASH;
	struct stub_counter *counter = &data()->counters[hash >> (32 - STUB_COUNTER_BITS)];
	u64 bytes = LOAD(counter->bytes), drawn_with = LOAD(counter->interval);
	u64 interval = current_interval(&data()->control);

	if (LOAD(data()->control.mode) == STUB_OFF) {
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
	if (bytes > call->size) {
		STORE(counter->interval, drawn_with);
		STORE(counter->bytes, bytes - call->size - 1);
		return 0;
	}
	STORE(counter->interval, interval);
	STORE(counter->bytes, random_gap(interval));
	return drawn_with;
}

/* So that a burst, or a tool that has stopped, costs the target no more than it was allowed. */
static void spend_allowance(struct stub_control *control)
{
	u64 taken = ADD(control->taken, 1), interval = current_interval(control);

	if (taken > LOAD(control->allowed) && taken % 16 == 0 && interval <= LONGEST_INTERVAL / 2)
		STORE(control->interval, interval < 32 ? 64 : 2 * interval);
}

/*
 * Decides whether the call is a sample, and gives it a level. With `bytes` the larger of its size plus one and
 * its interval, the level is L or more with a chance of bytes / 2^L. The table is thinned by dropping the low
 * levels, and so the tool knows each sample's chance of having survived.
 */
static bool sample(struct stub_call *call)
{
	struct stub_control *control = &data()->control;
	u64 bytes;

	call->interval = count_bytes(call);
	if (!call->interval || call->size < LOAD(control->min_size) || call->size > LOAD(control->max_size))
		return false;
	bytes = call->size >= call->interval ? call->size + (call->size != -1ull) : call->interval;
	call->level = (logarithm(bytes) + random_halvings()) >> FRACTION_BITS;
	if (call->level >= STUB_LEVELS)
		call->level = STUB_LEVELS - 1;
	if (call->level < LOAD(control->floor))
		return false;
	spend_allowance(control);
	return true;
}

/* The table of sampled blocks. An entry is one word: an address, a level and a generation. */

#define KEY_BITS 48
#define GENERATION_SHIFT (KEY_BITS + 6)

static u64 key_of(u64 word) { return word & ((1ull << KEY_BITS) - 1); }
static u64 level_of(u64 entry) { return entry >> KEY_BITS & (STUB_LEVELS - 1); }
static u64 hash_of(u64 word) { return (word << (64 - KEY_BITS)) * STUB_ADDRESS_HASH >> (64 - STUB_FILTER_BITS); }
static u64 *bucket_of(u64 word) { return data()->table[hash_of(word) >> (STUB_FILTER_BITS - STUB_BUCKET_BITS)]; }

static bool is_current(u64 entry)
{
	return entry >> GENERATION_SHIFT == LOAD(data()->control.generation);
}

/* Whether the tool still counts the block, and so has to hear of its release. */
static bool is_live(u64 entry)
{
	return is_current(entry) && level_of(entry) >= LOAD(data()->control.floor);
}

static void count_entry(u64 entry, int change)
{
	ADD(data()->filter[hash_of(entry)], change);
	if (is_current(entry))
		ADD(data()->control.live[level_of(entry)], change);
}

static bool replace(u64 *place, u64 old, u64 new)
{
	return __atomic_compare_exchange_n(place, &old, new, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

/* Returns the address's entry, or 0 if it has none that is live. Clears the dead entries that it passes. */
static u64 take_entry(u64 address)
{
	u64 *bucket = bucket_of(address), found = 0;

	if (!address || !LOAD(data()->filter[hash_of(address)]))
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

	/* A call that the allocator made for this one may have entered the same address. */
	take_entry(key_of(new));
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
	if (lowest >= LOAD(data()->control.floor) && lowest < STUB_HIGHEST_FLOOR)
		STORE(data()->control.floor, lowest + 1);
}

/* Calls */

static void tell(enum stub_event_kind kind, u64 address)
{
	struct stub_event event;

	event.kind = kind;
	event.address = address;
	memtap_trap(&event);
}

static void tell_sample(const struct stub_call *call, u64 address)
{
	memtap_trap(&(struct stub_event){
		STUB_SAMPLED, address, call->size, call->interval, call->level, LOAD(data()->control.floor),
		memtap_header.functions[call->index].entry, (u64)call->above, (u64)call->registers,
	});
}

static u64 argument(const struct stub_call *call, unsigned char number, u64 absent)
{
	return number == STUB_NO_REGISTER ? absent : call->registers[number];
}

static u64 string_size(u64 address, u64 limit)
{
	/* Volatile keeps the compiler from calling strlen, which the stub does not have. */
	const volatile char *string = (const char *)address;
	u64 length = 0;

	while (length < limit && string[length])
		length++;
	return length + 1;
}

static u64 requested_size(const struct stub_call *call, const struct stub_function *function)
{
	u64 size = argument(call, function->size, 0), items = argument(call, function->count, 1), bytes;

	if (function->sizing == SIZING_STRING)
		return string_size(size, argument(call, function->count, -1));
	if (function->sizing == SIZING_WORDS)
		items = sizeof(long);
	return __builtin_mul_overflow(size, items, &bytes) ? -1ull : bytes;
}

static void release(u64 block)
{
	if (take_entry(block))
		tell(STUB_FREED, block);
}

/* For a function whose entry tells all that can be known. */
static void note_whole_call(const struct stub_call *call, const struct stub_function *function)
{
	if (LOAD(data()->control.mode) == STUB_OFF && function->role != STUB_RELEASE)
		return;
	if (function->role == STUB_RELEASE) {
		release(call->pointer);
	} else if (function->role == STUB_RELEASE_CHAIN) {
		for (u64 block = call->pointer; block; block = *(u64 *)(block + argument(call, function->count, 0)))
			release(block);
	} else {
		tell(function->role == STUB_RELEASE_ALL ? STUB_FREED_ALL : STUB_UNREAD, 0);
	}
}

/* Returns whether call->target is to be called, and then memtap_after. If not, it is jumped to. */
bool memtap_before(struct stub_call *call)
{
	const struct stub_function *function = &memtap_header.functions[call->index];
	bool counts_calls = LOAD(data()->control.mode) == STUB_CALLS;

	call->target = function->resume;
	call->place = call->pointer = argument(call, function->pointer, 0);
	if (function->role < STUB_ALLOCATE) {
		note_whole_call(call, function);
		return false;
	}
	/* With no string to copy, or with a buffer of the caller's, there will be no block. */
	if (function->sizing == SIZING_STRING && (call->pointer || !argument(call, function->size, 0)))
		return false;
	if (function->role == STUB_RESIZE_INTO) {
		if (!call->place)
			return false;
		call->pointer = *(u64 *)call->place;
	}
	call->old_entry = function->role >= STUB_RESIZE ? take_entry(call->pointer) : 0;
	if (call->old_entry)
		tell(STUB_RESIZING, call->pointer);
	call->size = requested_size(call, function);
	call->is_sampled = sample(call);
	if (call->is_sampled && counts_calls) {
		tell_sample(call, 0);
		call->is_sampled = false;
	}
	/* A function that jumps to another needs our frame above it, by which BPF knows the second call for its own. */
	if (!call->is_sampled && !call->old_entry && !function->tail_calls)
		return false;
	if (function->twin)
		call->target = function->twin;
	return true;
}

/* Returns whether call->target is to be jumped to. If not, the function returns. */
bool memtap_after(struct stub_call *call)
{
	const struct stub_function *function = &memtap_header.functions[call->index];
	u64 block = call->result;

	/* What realpath returns is not as long as what it was given. */
	if (function->sizing == SIZING_STRING && block)
		call->size = string_size(block, -1);
	if (function->role == STUB_ALLOCATE_INTO || function->role == STUB_RESIZE_INTO)
		block = (int)call->result ? 0 : *(u64 *)call->place;
	else if (function->role == STUB_RESIZE_IN_PLACE)
		block = call->result >= call->size ? call->pointer : 0;

	if (call->old_entry) {
		if (block || !call->size || function->role == STUB_RESIZE_OR_FREE) {
			tell(STUB_RESIZED, call->pointer);
		} else if (put_entry(call->old_entry)) {
			tell(STUB_KEPT, call->pointer);
		} else {
			tell(STUB_RESIZED, call->pointer);
			tell(STUB_TABLE_FULL, 0);
		}
	}
	if (call->is_sampled && block) {
		u64 entry = key_of(block) | call->level << KEY_BITS | LOAD(data()->control.generation) << GENERATION_SHIFT;
		bool fits = put_entry(entry);

		if (!fits) {
			raise_floor(block);
			fits = put_entry(entry);
		}
		/* The tool learns of a new floor from the sample. */
		if (fits)
			tell_sample(call, block);
		else
			tell(STUB_TABLE_FULL, 0);
	}
	/* An exception cannot pass our frame. So the twin has been tried, and now the function itself may throw. */
	call->target = function->resume;
	return function->twin && !call->result;
}
