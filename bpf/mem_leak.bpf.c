// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * mem-leak: sends every allocation and release to user space, which keeps the table of blocks.
 * A release is sent before it happens and an allocation after, so the ring's order is
 * the order in which an address changes hands. This file has the probes of allocator functions.
 */
#include "calls.h"
#include "code_changes.h"
#include "leak_blocks.h"
#include "leak_kernel.h"
#include "leak_mappings.h"
#include "samples.h"
#include "walks/all.h"

struct chain { u64 block, link, space; };

static long free_next(u32 index, struct chain *chain)
{
	u64 next = 0;

	if (!chain->block || bpf_probe_read_user(&next, sizeof(next), (void *)(chain->block + chain->link)))
		return 1;
	send_free(chain->space, chain->block);
	chain->block = next;
	return 0;
}

/* Releases a linked list, whose links are `link` bytes into each block. */
__noinline int free_chain(u32 space, u64 first, u64 link)
{
	struct chain chain = { first, link, space };

	bpf_loop(1 << 23, free_next, &chain, 0);
	if (chain.block)
		count(LOST_RESULT, 1);
	return 0;
}

static __always_inline struct call *call_at(struct thread *thread, u64 slot)
{
	for (int i = 0; i < CALLS; i++) {
		if (thread->calls[i].slot == slot)
			return &thread->calls[i];
	}
	return NULL;
}

/* Calls left by an exception or longjmp never return. The deepest is the likeliest. */
__noinline u32 place_for_call(struct thread *thread, u64 slot)
{
	u32 deepest = 0;

	if (!thread)
		return 0;
	for (u32 i = 0; i < CALLS; i++) {
		if (thread->calls[i].slot == slot)
			return i;
		if (thread->calls[i].slot < thread->calls[deepest].slot)
			deepest = i;
	}
	return deepest;
}

static __always_inline bool is_resize(u8 role)
{
	return role == ROLE_RESIZE || role == ROLE_RESIZE_OR_FREE || role == ROLE_RESIZE_IN_PLACE ||
	       role == ROLE_RESIZE_INTO;
}

static __always_inline u64 address_at(u64 place)
{
	u64 address = 0;

	if (bpf_probe_read_user(&address, sizeof(address), (void *)place))
		count(LOST_RESULT, 1);
	return address;
}

/* A string is measured in its copy, because the original may not be resident before the function has read it. */
static __always_inline void weigh_string(struct call *call, u64 copy)
{
	struct weight weight;

	call->size = copy ? string_size(copy, -1) : 0;
	if (!call->size || !weigh(call->size, &weight))
		call->stack = STACK_UNTRACKED;
}

__noinline int finish_call(struct call *call, u64 result)
{
	u32 space;

	if (!call)
		return 0;
	space = call->space;
	call->slot = 0;
	if (call->role == ROLE_MEASURE) {
		send_block(BLOCK_MEASURED, space, call->pointer, result, 0, 0);
		return 0;
	}
	if (call->is_string) {
		weigh_string(call, result);
	} else if (call->role == ROLE_ALLOCATE_INTO || call->role == ROLE_RESIZE_INTO) {
		result = (int)result ? 0 : address_at(call->place);
	} else if (call->role == ROLE_RESIZE_IN_PLACE) {
		result = result >= call->size ? call->pointer : 0;
	}
	if (is_resize(call->role) && call->pointer) {
		bool gone = result || !call->size || call->role == ROLE_RESIZE_OR_FREE;
		struct block_record record = {
			RECORD_BLOCK, gone ? BLOCK_RESIZED : BLOCK_KEPT, 0, space, result, call->size,
			call->stack, bpf_get_current_pid_tgid(), call->pointer,
		};

		send(&record, sizeof(record));
	} else if (call->stack != STACK_UNTRACKED) {
		send_block(BLOCK_ALLOCATED, space, result, call->size, call->stack, call->slack);
	}
	return 0;
}

/* For a call that needs no stack of its own: walks only while another is pending above. */
static __always_inline bool inside_last_call(struct pt_regs *ctx, struct hit *hit, struct thread *thread)
{
	struct walk *walk = &thread->walk;

	if (walk->outer_slot <= return_slot(ctx, hit->site) || !call_at(thread, walk->outer_slot))
		return false;
	walk_from_entry(walk, ctx, hit);
	return walk->flags & STACK_NESTED;
}

/*
 * Whether the function that has just been entered works for another allocator function, which has called it or
 * has jumped to it. A jump leaves no frame, so it is known by the return address that the two have in common.
 * It is global, because on_call has no more room on the stack of Linux 6.1.
 */
__noinline int is_part_of_another(const struct thread *thread, struct call *call, u32 site)
{
	const struct walk *walk;

	if (!thread || !call)
		return false;
	walk = &thread->walk;
	if (walk->flags & STACK_NESTED)
		return true;
	if (call->slot != walk->from.sp || !call->tail_calls || call->site == site ||
	    call->return_address != walk->first_return)
		return false;
	count(COUNT_ESCAPES_FOLLOWED, call->has_escaped);
	call->has_escaped = false;
	return true;
}

static __always_inline void note_entry(struct call *call, const struct walk *walk, const struct hit *hit)
{
	call->return_address = walk->first_return;
	call->site = hit->site_index;
	call->tail_calls = hit->site->tail_calls;
}

/* This is apart, to keep its record off BPF's small stack while the target's is walked. */
__noinline int note_pointer(struct call *call)
{
	if (!call)
		return 0;
	call->place = call->pointer;
	if (call->role == ROLE_RESIZE_INTO && call->place)
		call->pointer = address_at(call->place);
	if (is_resize(call->role) && call->pointer)
		send_block(BLOCK_RESIZING, call->space, call->pointer, 0, 0, 0);
	return 0;
}

/* The size of a string is not known yet, so every such call gets its stack. */
static __always_inline void begin_string(struct pt_regs *ctx, struct hit *hit, struct thread *thread)
{
	struct walk *walk = &thread->walk;
	u64 slot = return_slot(ctx, hit->site);
	struct call *call = &thread->calls[place_for_call(thread, slot) % CALLS];
	struct weight weight = { 1 };
	u32 stack;

	if (!makes_string(walk->registers, hit->site))
		return;
	walk_from_entry(walk, ctx, hit);
	if (is_part_of_another(thread, call, hit->site_index))
		return;
	thread->last.forwards = false;
	remember_call(thread, slot, 0, true);
	count(COUNT_EVENTS, 1);
	stack = user_stack_id(hit->process, walk, &weight);
	*call = (struct call){
		.slot = slot, .space = hit->process->space, .stack = stack, .role = ROLE_ALLOCATE, .is_string = true,
	};
	note_entry(call, walk, hit);
}

static __always_inline void begin_call(struct pt_regs *ctx, struct hit *hit, struct thread *thread)
{
	struct walk *walk = &thread->walk;
	u64 slot = return_slot(ctx, hit->site);
	struct call *call = &thread->calls[place_for_call(thread, slot) % CALLS];
	u64 size = requested_size(walk->registers, hit->site), asked = size;
	u64 pointer = argument(walk->registers, hit->site->pointer, 0);
	u8 role = hit->site->role;
	bool moves = is_resize(role) && pointer;
	bool forwarded = thread->last.forwards, taken = false;
	struct weight weight = {};
	u32 stack = STACK_UNTRACKED;

	if (role == ROLE_FORWARD && inside_last_call(ctx, hit, thread))
		return;
	if (role == ROLE_MEASURE) {
		*call = (struct call){ .slot = slot, .pointer = pointer, .space = hit->process->space, .role = role };
		return;
	}
	/* Behind operator new, the size to weigh is not known before the walk. */
	if (!forwarded)
		taken = weigh(size, &weight);
	if (role == ROLE_FORWARD || !(taken || forwarded || moves || call->slot == slot || hit->site->tail_calls)) {
		thread->last.forwards = role == ROLE_FORWARD;
		remember_call(thread, slot, size, false);
		count(COUNT_EVENTS, role != ROLE_FORWARD);
		return;
	}
	walk_from_entry(walk, ctx, hit);
	if (is_part_of_another(thread, call, hit->site_index))
		return;
	if (forwarded) {
		if (walk->flags & STACK_FORWARDED && size - thread->last.size <= 0xffff)
			asked = thread->last.size;
		thread->last.forwards = false;
		taken = weigh(asked, &weight);
	}
	remember_call(thread, slot, size, true);
	count(COUNT_EVENTS, 1);
	if (taken)
		stack = user_stack_id(hit->process, walk, &weight);
	*call = (struct call){ slot, asked, pointer, hit->process->space, stack, size - asked, role };
	note_entry(call, walk, hit);
	note_pointer(call);
}

/* For a function whose entry tells all that can be known. */
static __always_inline void note_whole_call(const struct hit *hit, const u64 *registers)
{
	u64 pointer = argument(registers, hit->site->pointer, 0);

	if (hit->site->role == ROLE_RELEASE)
		send_free(hit->process->space, pointer);
	else if (hit->site->role == ROLE_RELEASE_CHAIN)
		free_chain(hit->process->space, pointer, argument(registers, hit->site->count, 0));
	else if (hit->site->role == ROLE_RELEASE_ALL)
		count(COUNT_RELEASE_ALL, 1);
	else
		count(LOST_RESULT, 1);
}

/*
 * A result is read at the function's exits. A return probe would be cheaper, but it changes the return address,
 * and that kills a target that throws, switches stacks, or filters or dispatches its system calls.
 */
static __always_inline void end_call(struct pt_regs *ctx, const struct hit *hit, struct thread *thread)
{
	bool is_way_out = hit->site->when >> flag_state(ctx) & 1;
	struct call *call = is_way_out ? call_at(thread, return_slot(ctx, hit->site)) : NULL;

	if (!call || call->has_escaped)
		return;
	if (hit->site->role == ROLE_EXIT) {
		send_stamp(hit->process);
		finish_call(call, argument(thread->walk.registers, hit->site->pointer, 0));
	} else if (call->role != ROLE_MEASURE) {
		/* The result is lost, unless the jump turns out to lead to another function that is probed. */
		call->has_escaped = true;
		count(COUNT_ESCAPES, 1);
	}
}

SEC("?uprobe")
int on_call(struct pt_regs *ctx)
{
	struct thread *thread;
	struct hit hit;

	keep_thread_stack(ctx);
	if (!identify(ctx, &hit))
		return 0;
	/* A call that began before that is finished here, and to hear of a release twice does no harm. */
	if (hit.process->journal && stub_has_taken_over(hit.process) && hit.site->role > ROLE_ESCAPE)
		return 0;
	/* The usual release needs nothing of its thread. */
	if (hit.site->role == ROLE_RELEASE && hit.site->pointer == REG_FIRST_ARGUMENT) {
		send_free(hit.process->space, first_argument(ctx));
		return 0;
	}
	thread = current_thread();
	if (!thread)
		return 0;
	copy_registers(thread->walk.registers, ctx);
	if (hit.site->sizing == SIZING_STRING)
		begin_string(ctx, &hit, thread);
	else if (hit.site->role > ROLE_ESCAPE)
		begin_call(ctx, &hit, thread);
	else if (hit.site->role < ROLE_EXIT)
		note_whole_call(&hit, thread->walk.registers);
	else
		end_call(ctx, &hit, thread);
	return 0;
}
