// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * The part of the stub that runs inside the target when a call may have to be told. The check that lets the
 * other calls go straight on is in each processor's stub.S. docs/in-process.md describes the whole.
 *
 * This is freestanding: it calls nothing but the allocator and the vDSO's clock, takes no lock, and uses only the
 * general registers.
 */
#include "journal.h"
#include "recognition.h"
#include "sampling.h"
#include "table.h"

_Static_assert(offsetof(struct stub_header, data) == STUB_HEADER_DATA, "");
_Static_assert(offsetof(struct stub_header, loader) == STUB_HEADER_LOADER, "");
_Static_assert(offsetof(struct stub_data, filter) == STUB_FILTER_OFFSET, "");
_Static_assert(offsetof(struct stub_data, control) == STUB_CONTROL_OFFSET, "");
_Static_assert(offsetof(struct stub_control, tells_every_release) == STUB_CONTROL_EVERY_RELEASE, "");
_Static_assert(offsetof(struct stub_control, wipes_stack) == STUB_CONTROL_WIPES_STACK, "");
_Static_assert(sizeof(struct stub_data) <= STUB_JOURNAL_OFFSET, "");
_Static_assert(sizeof(struct stub_counter) == 1 << STUB_COUNTER_SHIFT, "");

/* Stands for the table's entry of a block that has none, but whose release is told all the same. */
#define UNLISTED 1

/* Has the call's stack taken. Returns the ticket under which the tool gets it, or JOURNAL_UNKNOWN if the call is lost. */
static __attribute__((noinline)) unsigned trap_with_stack(const struct stub_call *call, u64 entry, enum stub_trap_kind kind)
{
	struct journal_controls *controls = &journal()->controls;
	unsigned ticket = ADD(controls->tickets, 1) | JOURNAL_TICKET;
	struct stub_trap trap = {
		kind, (u64)controls, ticket, LOAD(controls->round), entry, (u64)call->above, (u64)call->registers,
	};

	if (!reach_tool(&trap)) {
		count_lost(counter_index(call));
		return JOURNAL_UNKNOWN;
	}
	if (!LOAD(control()->is_exact))
		spend_allowance(LOAD(control()->trap_cost));
	return ticket;
}

static void note_loss(const struct stub_call *call, enum stub_trap_kind kind)
{
	if (!trap(kind))
		count_lost(counter_index(call));
}

static unsigned take_stack(const struct stub_call *call, const union stub_state *state)
{
	u64 entry = memtap_header.functions[state->index].entry;
	enum stub_trap_kind why;

	return recognise(call, entry, &why) ?: trap_with_stack(call, entry, why);
}

static void tell(const struct stub_call *call, enum journal_kind kind, u64 address, u64 size)
{
	/* Both ends of a resize are at one place on the stack. The top bit tells this from a thread's id. */
	unsigned this_call = (u64)call->above * JOURNAL_HASH >> 32 | 1u << 31;

	write_entry(call, (struct journal_entry){ .kind = kind, .address = address, .size = size, .stack = this_call });
}

/* The address is 0 if only calls are counted. */
static void tell_allocation(const struct stub_call *call, const union stub_state *state, u64 address)
{
	unsigned stack;

	if (is_off())
		return;
	/* A trap would be in vain. */
	if (has_given_up()) {
		count_lost(counter_index(call));
		return;
	}
	stack = take_stack(call, state);
	if (stack == JOURNAL_NESTED || stack == JOURNAL_UNKNOWN)
		return;
	if (state->interval && address) {
		/* A call that the allocator made for this one may have entered the same address. */
		take_entry(address);
		if (!insist_on_entry(entry_of(address, state->level))) {
			note_loss(call, STUB_TABLE_FULL);
			return;
		}
	}
	write_entry(call, (struct journal_entry){
		.kind = state->interval ? JOURNAL_SAMPLED : JOURNAL_ALLOCATED,
		.address = address,
		.size = state->size,
		.interval_less_one = state->interval - 1,
		.level = state->level,
		/* The tool learns of a new floor from the samples. */
		.floor = LOAD(control()->floor),
		.stack = stack,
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

/* Takes the block out of the table. Returns its entry if the tool has to hear of its release, and otherwise 0. */
static u64 let_go_of(u64 block)
{
	if (!block)
		return 0;
	if (LOAD(control()->is_exact))
		return UNLISTED;
	if (!LOAD(control()->tells_every_release) || is_off())
		return take_entry(block);
	adopt_some();
	return take_entry(block) ?: UNLISTED;
}

static void release(const struct stub_call *call, u64 block)
{
	if (let_go_of(block))
		tell(call, JOURNAL_FREED, block, 0);
}

/* For a function whose entry tells all that can be known. */
static void note_whole_call(const struct stub_call *call, const struct stub_function *function, u64 pointer)
{
	if (function->role == STUB_RELEASE) {
		release(call, pointer);
	} else if (is_off()) {
		return;
	} else if (function->role == STUB_RELEASE_CHAIN) {
		for (u64 block = pointer; block; block = *(u64 *)(block + argument(call, function->count, 0)))
			release(call, block);
	} else if (function->role == STUB_RELEASE_ALL) {
		note_loss(call, STUB_FREED_ALL);
	} else {
		/* The stack goes with it, since nothing is lost if the allocator made this call for one that was seen. */
		trap_with_stack(call, function->entry, STUB_UNREAD);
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
	if (function->role == STUB_MEASURE)
		return state->pointer && !is_off();
	note_if_from_loader(call);
	/* With no string to copy, or with a buffer of the caller's, there will be no block. */
	if (function->sizing == SIZING_STRING && (state->pointer || !argument(call, function->size, 0)))
		return false;
	if (function->role == STUB_RESIZE_INTO) {
		if (!state->place)
			return false;
		state->pointer = *(u64 *)state->place;
	}
	state->old_entry = function->role >= STUB_RESIZE ? let_go_of(state->pointer) : 0;
	if (state->old_entry)
		tell(call, JOURNAL_RESIZING, state->pointer, 0);
	state->size = requested_size(call, function);
	state->is_taken = LOAD(control()->is_exact) ? is_wanted_size(state->size) : sample(call, state);
	if (state->is_taken && LOAD(control()->mode) == STUB_CALLS) {
		tell_allocation(call, state, 0);
		state->is_taken = false;
	}
	/* A function that jumps to another needs our frame above it, by which the second call is known for its own. */
	return state->is_taken || state->old_entry || function->tail_calls;
}

/* The program has called the function with this index. */
void memtap_before(struct stub_call *call, unsigned index)
{
	const struct stub_function *function = &memtap_header.functions[index];
	union stub_state state = { .index = index };

	if (begin_call(call, function, &state))
		enter_frame(call, &state, function->resume);
	else
		go_on(call, function->resume, call->above);
}

static void end_resizing(const struct stub_call *call, const union stub_state *state, bool is_gone)
{
	if (is_gone) {
		tell(call, JOURNAL_RESIZED, state->pointer, 0);
	} else if (state->old_entry == UNLISTED || put_entry(state->old_entry)) {
		tell(call, JOURNAL_KEPT, state->pointer, 0);
	} else {
		tell(call, JOURNAL_RESIZED, state->pointer, 0);
		note_loss(call, STUB_TABLE_FULL);
	}
}

/*
 * Clears what a new block's memory has kept of old pointers, which would make a lost block look reachable. Other words
 * stay, so a pattern that a debugging allocator has filled in does too, and no untouched page is written. A larger
 * block than this is mostly mapped afresh, and to read all of it would be slow.
 */
static void wipe_block(u64 block, u64 size)
{
	const u64 MOST_BYTES = 128 << 10, LOWEST_ADDRESS = 64 << 10;
	/* Volatile keeps the compiler from writing the other words back. */
	volatile u64 *words = (u64 *)block;

	for (u64 i = 0; block % 8 == 0 && i < (size < MOST_BYTES ? size : MOST_BYTES) / 8; i++)
		if (words[i] >= LOWEST_ADDRESS && words[i] == key_of(words[i]))
			words[i] = 0;
}

/* The function has returned to the borrowed frame. */
void memtap_after(struct stub_call *call)
{
	const struct stub_function *function;
	u64 result = call->registers[STUB_RESULT], block = result;
	union stub_state state;

	leave_frame(call, &state);
	function = &memtap_header.functions[state.index];
	if (function->role == STUB_MEASURE) {
		tell(call, JOURNAL_MEASURED, state.pointer, result);
		return;
	}
	/* What realpath returns is not as long as what it was given. */
	if (function->sizing == SIZING_STRING && block)
		state.size = string_size(block, -1);
	if (function->role == STUB_ALLOCATE_INTO || function->role == STUB_RESIZE_INTO)
		block = (int)result ? 0 : *(u64 *)state.place;
	else if (function->role == STUB_RESIZE_IN_PLACE)
		block = result >= state.size ? state.pointer : 0;

	if (state.old_entry)
		end_resizing(call, &state, block || !state.size || function->role == STUB_RESIZE_OR_FREE);
	if (block && function->is_uninitialised && LOAD(control()->wipes_blocks))
		wipe_block(block, state.size);
	if (state.is_taken && block)
		tell_allocation(call, &state, block);
}
