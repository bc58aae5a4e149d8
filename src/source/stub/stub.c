// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * The part of the stub that runs inside the target when a call may have to be sampled. The check that lets
 * nearly every call go straight on is in each processor's stub.S. docs/in-process.md describes the whole.
 *
 * This is freestanding: it calls nothing but the allocator, takes no lock, and uses only the general registers.
 */
#include "frame.h"

_Static_assert(offsetof(struct stub_header, data) == STUB_HEADER_DATA, "");
_Static_assert(offsetof(struct stub_data, filter) == STUB_FILTER_OFFSET, "");
_Static_assert(sizeof(struct stub_counter) == 1 << STUB_COUNTER_SHIFT, "");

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
static u64 count_bytes(const struct stub_call *call, u64 size)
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
static bool sample(const struct stub_call *call, union stub_state *state)
{
	struct stub_control *control = &data()->control;
	u64 size = state->size, interval = count_bytes(call, size), bytes, level;

	if (!interval || size < LOAD(control->min_size) || size > LOAD(control->max_size))
		return false;
	bytes = size >= interval ? size + (size != -1ull) : interval;
	level = (logarithm(bytes) + random_halvings()) >> FRACTION_BITS;
	if (level >= STUB_LEVELS)
		level = STUB_LEVELS - 1;
	if (level < LOAD(control->floor))
		return false;
	state->interval = interval;
	state->level = level;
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

static void tell_sample(const struct stub_call *call, const union stub_state *state, u64 address)
{
	memtap_trap(&(struct stub_event){
		STUB_SAMPLED, address, state->size, state->interval, state->level, LOAD(data()->control.floor),
		memtap_header.functions[state->index].entry, (u64)call->above, (u64)call->registers,
	});
}

/* The stack goes with it, since nothing is lost if the allocator made this call for one that was seen. */
static void tell_unread(const struct stub_call *call, const struct stub_function *function)
{
	struct stub_event event;

	event.kind = STUB_UNREAD;
	event.entry = function->entry;
	event.sp = (u64)call->above;
	event.registers = (u64)call->registers;
	memtap_trap(&event);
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
static void note_whole_call(const struct stub_call *call, const struct stub_function *function, u64 pointer)
{
	if (LOAD(data()->control.mode) == STUB_OFF && function->role != STUB_RELEASE)
		return;
	if (function->role == STUB_RELEASE) {
		release(pointer);
	} else if (function->role == STUB_RELEASE_CHAIN) {
		for (u64 block = pointer; block; block = *(u64 *)(block + argument(call, function->count, 0)))
			release(block);
	} else if (function->role == STUB_RELEASE_ALL) {
		tell(STUB_FREED_ALL, 0);
	} else {
		tell_unread(call, function);
	}
}

/* Returns whether the stub has to see the call return. */
static bool begin_call(const struct stub_call *call, const struct stub_function *function, union stub_state *state)
{
	state->place = state->pointer = argument(call, function->pointer, 0);
	if (function->role < STUB_ALLOCATE) {
		note_whole_call(call, function, state->pointer);
		return false;
	}
	/* With no string to copy, or with a buffer of the caller's, there will be no block. */
	if (function->sizing == SIZING_STRING && (state->pointer || !argument(call, function->size, 0)))
		return false;
	if (function->role == STUB_RESIZE_INTO) {
		if (!state->place)
			return false;
		state->pointer = *(u64 *)state->place;
	}
	state->old_entry = function->role >= STUB_RESIZE ? take_entry(state->pointer) : 0;
	if (state->old_entry)
		tell(STUB_RESIZING, state->pointer);
	state->size = requested_size(call, function);
	state->is_sampled = sample(call, state);
	if (state->is_sampled && LOAD(data()->control.mode) == STUB_CALLS) {
		tell_sample(call, state, 0);
		state->is_sampled = false;
	}
	/* A function that jumps to another needs our frame above it, by which BPF knows the second call for its own. */
	return state->is_sampled || state->old_entry || function->tail_calls;
}

/* The program has called the function with this index. */
void memtap_before(struct stub_call *call, unsigned index)
{
	const struct stub_function *function = &memtap_header.functions[index];
	union stub_state state;

	state.index = index;
	if (begin_call(call, function, &state))
		enter_frame(call, &state, function->resume);
	else
		go_on(call, function->resume, call->above);
}

static void end_resizing(const union stub_state *state, bool is_gone)
{
	if (is_gone) {
		tell(STUB_RESIZED, state->pointer);
	} else if (put_entry(state->old_entry)) {
		tell(STUB_KEPT, state->pointer);
	} else {
		tell(STUB_RESIZED, state->pointer);
		tell(STUB_TABLE_FULL, 0);
	}
}

static void record_sample(const struct stub_call *call, const union stub_state *state, u64 block)
{
	u64 entry = key_of(block) | (u64)state->level << KEY_BITS | LOAD(data()->control.generation) << GENERATION_SHIFT;
	bool fits = put_entry(entry);

	if (!fits) {
		raise_floor(block);
		fits = put_entry(entry);
	}
	/* The tool learns of a new floor from the sample. */
	if (fits)
		tell_sample(call, state, block);
	else
		tell(STUB_TABLE_FULL, 0);
}

/* The function has returned to the borrowed frame. */
void memtap_after(struct stub_call *call)
{
	const struct stub_function *function;
	u64 result = call->registers[STUB_RESULT], block = result;
	union stub_state state;

	leave_frame(call, &state);
	function = &memtap_header.functions[state.index];
	/* What realpath returns is not as long as what it was given. */
	if (function->sizing == SIZING_STRING && block)
		state.size = string_size(block, -1);
	if (function->role == STUB_ALLOCATE_INTO || function->role == STUB_RESIZE_INTO)
		block = (int)result ? 0 : *(u64 *)state.place;
	else if (function->role == STUB_RESIZE_IN_PLACE)
		block = result >= state.size ? state.pointer : 0;

	if (state.old_entry)
		end_resizing(&state, block || !state.size || function->role == STUB_RESIZE_OR_FREE);
	if (state.is_sampled && block)
		record_sample(call, &state, block);
}
