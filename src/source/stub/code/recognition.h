/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Recognises a stack that BPF has walked before, so that the call need not trap.
 *
 * A stack that is not recognised traps, and BPF sends its frames to the tool. The tool then teaches the stub three
 * things, in src/source/stub/teacher.rs: the rule of each of those frames, the id that goes with the hash of their
 * addresses, and the top of the thread's stack.
 *
 * Why it cannot fault. It reads only between the stack pointer and a top. The tool gives a page a top only after
 * BPF has walked from that page up to there, within one mapping, by real rules and to a proper end. So a damaged frame
 * only gives a hash that is not known. A top can outlive its stack, but then the new stack's own outermost frame comes
 * first: the stub never guesses at a frame that has no rule.
 *
 * Why it is not misled by dlclose. When code is unmapped the tool takes back all that it has taught, but it hears of
 * that a moment late. The loader allocates before it maps a library, so the stub counts the loader's calls, and
 * recognises nothing until the tool has seen the latest of them and has read what came before it.
 */
#pragma once

#include "common.h"

/* The tool keeps its tables under half full. This bounds a search even if the program has written over them. */
#define MOST_TRIES 64

static u64 return_address(const struct stub_call *call)
{
#ifdef __aarch64__
	return call->registers[STUB_LINK_REGISTER];
#else
	return call->above[0];
#endif
}

static u64 without_signature(u64 address)
{
#ifdef __aarch64__
	address &= LOAD(control()->code_address_mask);
#endif
	return address;
}

static void note_if_from_loader(const struct stub_call *call)
{
	if (return_address(call) - memtap_header.loader < memtap_header.loader_bytes && !is_off())
		ADD(journal()->controls.loader_calls, 1);
}

/* How many bytes can be read from the stack pointer on. */
static u64 readable_bytes(u64 sp)
{
	u64 page = sp >> JOURNAL_STACK_PAGE_SHIFT;
	u64 entry = LOAD(journal()->tops[page * JOURNAL_HASH >> (64 - JOURNAL_TOP_BITS)]);
	u64 top = (page << JOURNAL_STACK_PAGE_SHIFT) + 8 * (entry & ((1 << JOURNAL_HEIGHT_BITS) - 1));

	return entry >> JOURNAL_HEIGHT_BITS == page && top > sp && sp % 8 == 0 ? top - sp : 0;
}

/* NULL if the address has none. */
static const struct journal_rule *find_rule(u64 address)
{
	u64 first = address * JOURNAL_HASH >> (64 - JOURNAL_RULE_BITS);

	for (u64 i = 0; i < MOST_TRIES; i++) {
		const struct journal_rule *rule = &journal()->rules[(first + i) % (1 << JOURNAL_RULE_BITS)];
		u64 key = ACQUIRE(rule->key);

		if (key >> 8 == address)
			return rule;
		if (!key)
			break;
	}
	return NULL;
}

static unsigned find_id(u64 hash)
{
	for (u64 i = 0; i < MOST_TRIES; i++) {
		struct journal_known *known = &journal()->known[((hash >> (64 - JOURNAL_KNOWN_BITS)) + i) % (1 << JOURNAL_KNOWN_BITS)];
		u64 id = ACQUIRE(known->id);

		if (!id || LOAD(known->check) == hash + id * JOURNAL_HASH)
			return id;
	}
	return JOURNAL_UNKNOWN;
}

/* `hash_of` in src/bpf/journal/lessons.rs is the same. */
static u64 add_to_hash(u64 hash, u64 address)
{
	return (__builtin_rotateleft64(hash, 29) ^ address) * JOURNAL_HASH;
}

#ifdef __aarch64__
static bool counts_from_base(u64 key) { return key & STEP_COUNTS_FROM_BASE; }
static int return_words(const struct journal_rule *rule) { return rule->return_words; }
#else
static bool counts_from_base(u64 key) { return false; }
static int return_words(const struct journal_rule *rule) { return -1; }
#endif

#define UNLIKELY(condition) __builtin_expect(!!(condition), false)

/*
 * Returns the id of the stack of a call of `entry`, or JOURNAL_NESTED, or JOURNAL_UNKNOWN and why.
 *
 * To hash each return address, load its rule and only then find the next would be one long chain of loads. So each
 * rule names its likely caller's, and the processor runs ahead on that while the guess is checked.
 */
static __attribute__((noinline)) unsigned recognise(const struct stub_call *call, u64 entry, enum stub_trap_kind *why)
{
	const struct journal_rule *rules = journal()->rules, *rule;
	u64 bottom = (u64)(call->above + STUB_CALL_PUSHES), readable = readable_bytes(bottom);
	u64 ip = without_signature(return_address(call)), sp = bottom, bp = call->registers[STUB_BP];
	u64 hash = add_to_hash(LOAD(control()->stack_seed), entry), room = LOAD(control()->max_depth) - 1;

	*why = readable ? STUB_NEW_STACK : STUB_NEW_TOP;
	if (ACQUIRE(journal()->controls.loader_calls_seen) != LOAD(journal()->controls.loader_calls))
		return JOURNAL_UNKNOWN;
	rule = find_rule(ip);
	if (!rule)
		return JOURNAL_UNKNOWN;
	for (;;) {
		u64 key = ACQUIRE(rule->key), *cfa, *origin, *place;

		/* One test lets the usual frame through: the guess was right, and the rule goes by the stack pointer. */
		if (UNLIKELY((key & ~STEP_SAVES_BP) != ip << 8 || !ip)) {
			u64 kind = key & STEP_KIND_MASK;

			if (!ip)
				return find_id(hash);
			if (key >> 8 != ip) {
				rule = find_rule(ip);
				if (!rule)
					return JOURNAL_UNKNOWN;
				continue;
			}
			if (kind == STEP_IN_ALLOCATOR)
				return JOURNAL_NESTED;
			if (kind == STEP_OUTERMOST)
				return find_id(add_to_hash(hash, ip));
			if (kind != STEP_FROM_SP)
				sp = bp;
			if (sp % 8)
				return JOURNAL_UNKNOWN;
			if (key & STEP_LOSES_BP)
				bp = 0;
		}
		hash = add_to_hash(hash, ip);
		if (UNLIKELY(!--room))
			return find_id(hash);
		cfa = (u64 *)sp + rule->cfa_words;
		origin = counts_from_base(key) ? (u64 *)sp : cfa;
		if (key & STEP_SAVES_BP) {
			place = origin + rule->bp_words;
			if (UNLIKELY((u64)place - bottom >= readable))
				goto beyond_top;
			bp = *place;
		}
		place = origin + return_words(rule);
		if (UNLIKELY((u64)place - bottom >= readable))
			goto beyond_top;
		ip = without_signature(*place);
		sp = (u64)cfa;
		rule = &rules[rule->likely_caller % (1 << JOURNAL_RULE_BITS)];
	}
beyond_top:
	*why = STUB_NEW_TOP;
	return JOURNAL_UNKNOWN;
}
