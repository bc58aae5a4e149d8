/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What a probe inside an allocator function means. src/objects/allocators/plan.rs places them. */
#pragma once

#include "journals.h"
#include "user_stacks.h"

MAP(sites, ARRAY, u32, struct site, 16384, 0);

/* One hit of a probe. */
struct hit {
	struct process *process;
	struct site *site;
	u32 site_index;
};

/*
 * A cookie holds the PID that the probe was attached for, and the site's index. After
 * vfork two processes share their breakpoints, and each must answer only to its own.
 */
static __always_inline bool identify(struct pt_regs *ctx, struct hit *hit)
{
	u64 cookie = bpf_get_attach_cookie(ctx);
	u32 index = cookie;

	hit->process = current_target();
	if (!hit->process || hit->process->pid != cookie >> 32)
		return false;
	hit->site_index = index;
	hit->site = bpf_map_lookup_elem(&sites, &index);
	if (!hit->site)
		return false;
	count(COUNT_PROBE_NS, hit->site->cost_ns);
	hit->process->probe_ns += hit->site->cost_ns;
	return true;
}

static __always_inline u64 argument(const u64 *registers, u8 number, u64 absent)
{
	return number == NO_REGISTER ? absent : registers[number % REG_COUNT];
}

/* Saturates, since a product that overflows is a request that fails. */
static __always_inline u64 requested_size(const u64 *registers, const struct site *site)
{
	u64 size = argument(registers, site->size, 0), items = argument(registers, site->count, 1);
	u64 most = -1;

	if (site->sizing == SIZING_WORDS)
		items = sizeof(long);
	/* Keeps the compiler from turning the test into a 128-bit multiplication. */
	barrier_var(most);
	return (size | items) >> 32 && items && size > most / items ? most : size * items;
}

#define STRING_STEP 64

struct string { u64 address, limit, length, is_whole; };

static long measure_more(u32 index, struct string *string)
{
	char part[STRING_STEP];
	long copied = bpf_probe_read_user_str(part, sizeof(part), (void *)(string->address + string->length));

	if (copied <= 0)
		return 1;
	/* The helper counts a terminator, which it adds even to a part that it has cut short. */
	string->length += copied - 1;
	string->is_whole = copied < STRING_STEP || string->length >= string->limit;
	return string->is_whole != 0;
}

/* The bytes that a copy of at most `limit` characters takes. If the string is not resident: 0, and a loss. */
__noinline u64 string_size(u64 address, u64 limit)
{
	struct string string = { address, limit };

	bpf_loop(1 << 20, measure_more, &string, 0);
	if (string.is_whole)
		return (string.length < limit ? string.length : limit) + 1;
	count(LOST_RESULT, 1);
	return 0;
}

/* Whether a function that returns a string will allocate it. */
static __always_inline bool makes_string(const u64 *registers, const struct site *site)
{
	return argument(registers, site->size, 0) && !argument(registers, site->pointer, 0);
}

static __always_inline u64 return_slot(struct pt_regs *ctx, const struct site *site)
{
	return stack_pointer(ctx) + site->stack_distance;
}

/* The probe sits a few instructions in, but the stack is walked as if from the entry. */
static __always_inline void walk_from_entry(struct walk *walk, struct pt_regs *ctx, const struct hit *hit)
{
	start_at(walk, hit->process, instruction_pointer(ctx) - hit->site->entry_distance,
		 return_slot(ctx, hit->site), STACK_ENTRY);
	hash_stack(walk);
	if (!walk->first_return && walk->end == END_UNREADABLE)
		count(LOST_CALLER, 1);
}

/* Makes this the call that later probes may be part of. `walked` saves a read. */
static __always_inline void remember_call(struct thread *thread, u64 slot, u64 size, bool walked)
{
	struct walk *walk = &thread->walk;

	thread->last.size = size;
	walk->outer_slot = slot;
	walk->outer_return = walked ? walk->first_return : pending_return(walk->registers, slot);
}
