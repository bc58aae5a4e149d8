/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Steps through the code that HotSpot generates. src/runtimes/java/layout.rs says where its structures keep what.
 *
 * All of that code is in the *code cache*, in pieces that are called blobs:
 *
 *   the interpreter   Its frames keep a frame pointer, and at fixed places below it the method and the bytecode.
 *   an nmethod        A compiled method. Its frames have a fixed size, and no frame pointer. For each call that it
 *                     makes it has a PcDesc, which leads to a *scope* for each method that is inlined there.
 *   a stub            It has a fixed size too, or else keeps a frame pointer. It gets no frame in a report.
 *
 * Code cannot be freed or moved while a thread is in it, so whatever is read of this thread's frames is current.
 *
 * This is a part of generated.h, which includes it.
 */
#pragma once

#include "java_methods.h"

MAP(java_layouts, HASH, u32, struct java_layout, 1, BPF_F_NO_PREALLOC);	/* by space */

/* In words from an interpreted frame's frame pointer. */
enum { CALLERS_SP_SLOT = -1, LAST_SP_SLOT = -2, METHOD_SLOT = -3 };

#define MOST_SEGMENT_HOPS 512
#define MOST_SCOPES 128
#define NMETHOD_COPY_BYTES 384
#define STUB_COPY_BYTES 104
#define NO_BCI -1ull

/*
 * Fills in what the JVM decides as it starts. Threads may do so at once, and write the same values. The interpreter
 * gives back the end of its space before any Java code runs, so this is repeated until some has been seen.
 */
__noinline int find_code_cache(struct java_layout *jvm)
{
	u64 heaps, count, list, interpreter;

	if (!jvm)
		return 0;
	heaps = user_number(jvm->heaps_at, 8);
	count = user_number(heaps + jvm->array_length, 4);
	list = user_number(heaps + jvm->array_data, 8);
#pragma unroll
	for (int i = 0; i < MOST_CODE_HEAPS; i++) {
		u64 heap = i < count ? user_number(list + 8 * i, 8) : 0;

		jvm->heaps[i].segment_map = user_number(heap + jvm->heap_segment_map, 8);
		jvm->heaps[i].segment_shift = user_number(heap + jvm->heap_segment_shift, 4);
		jvm->heaps[i].start = user_number(heap + jvm->heap_start, 8);
		jvm->heaps[i].end = user_number(heap + jvm->heap_end, 8);
	}
	interpreter = user_number(jvm->interpreter_at, 8);
	jvm->interpreter_start = user_number(interpreter + jvm->queue_start, 8);
	jvm->interpreter_bytes = user_number(interpreter + jvm->queue_bytes, 4);
	jvm->call_stub_return = user_number(jvm->call_stub_return_at, 8);
	jvm->shared_start = user_number(jvm->shared_start_at, 8);
	jvm->shared_bytes = user_number(jvm->shared_end_at, 8) - jvm->shared_start;
	return 0;
}

/* The index of the code heap that has the address, or MOST_CODE_HEAPS. */
__noinline u32 code_heap_of(const struct java_layout *jvm, u64 address)
{
	if (!jvm)
		return MOST_CODE_HEAPS;
#pragma unroll
	for (int i = 0; i < MOST_CODE_HEAPS; i++) {
		if (jvm->heaps[i].start <= address && address < jvm->heaps[i].end)
			return i;
	}
	return MOST_CODE_HEAPS;
}

/* A heap has a byte for each segment, which says how many to go back towards the start of its blob. */
__noinline int find_blob(struct walk *walk, const struct java_layout *jvm, u64 address)
{
	const u8 FREE = 0xff;
	const struct java_code_heap *heap;
	struct java_step *java;
	u64 index, hop = FREE;

	if (!walk || !jvm)
		return false;
	java = java_step_of(walk);
	index = code_heap_of(jvm, address);
	barrier_var(index);
	if (index >= MOST_CODE_HEAPS)
		return false;
	heap = &jvm->heaps[index];
	java->segment = (address - heap->start) >> (heap->segment_shift & 63);
#pragma nounroll
	for (int i = 0; i < MOST_SEGMENT_HOPS; i++) {
		hop = user_number(heap->segment_map + java->segment, 1);
		if (!hop || hop == FREE)
			break;
		java->segment -= hop;
	}
	java->blob = heap->start + (java->segment << (heap->segment_shift & 63)) + jvm->block_bytes;
	/* A small blob at the end of what is in use may have no page after it. */
	if (hop || (bpf_probe_read_user(java->header, NMETHOD_COPY_BYTES, (void *)java->blob) &&
		    bpf_probe_read_user(java->header, STUB_COPY_BYTES, (void *)java->blob)))
		return false;
	return address - java->blob < (u32)JAVA_FIELD(java->header, jvm->blob_bytes);
}

/* `base` and `offset` are those of a java_place. */
__noinline u64 place_in_blob(struct walk *walk, u32 base, u32 offset)
{
	struct java_step *java;

	if (!walk)
		return 0;
	java = java_step_of(walk);
	return (base == JAVA_ABSENT ? java->blob : JAVA_FIELD(java->header, base)) +
	       (offset == JAVA_ABSENT ? 0 : (s32)JAVA_FIELD(java->header, offset));
}

#define BLOB_PLACE(name) place_in_blob(walk, jvm->name.base, jvm->name.offset)

/* One step of the search for java->pc_offset. Once that is found, java->scope is set. Returns whether to go on. */
__noinline int halve_pc_descs(struct walk *walk, const struct java_layout *jvm)
{
	struct java_step *java;
	u64 middle, desc;
	s64 found;

	if (!walk || !jvm)
		return false;
	java = java_step_of(walk);
	if (java->low >= java->high)
		return false;
	middle = java->low + (java->high - java->low) / jvm->pc_desc_bytes / 2 * jvm->pc_desc_bytes;
	/* It begins with the offset of the return address, and then has that of the scope. */
	desc = user_number(middle, 8);
	found = (s32)desc;
	if (found == java->pc_offset) {
		java->scope = desc >> 32;
		return false;
	}
	if (found < (s64)java->pc_offset)
		java->low = middle + jvm->pc_desc_bytes;
	else
		java->high = middle;
	return true;
}

/* A number in UNSIGNED5, as src/runtimes/java/lines.rs describes it. */
__noinline u64 next_number(struct walk *walk, const struct java_layout *jvm)
{
	struct java_step *java;
	u64 bytes, sum = 0;

	if (!walk || !jvm)
		return 0;
	java = java_step_of(walk);
#pragma unroll
	for (int i = 0; i < 5; i++) {
		bytes = user_number(java->stream++, 1);
		sum += (bytes - jvm->excluded_bytes) << 6 * i;
		if (bytes < 192)
			break;
	}
	return (u32)sum;
}

/* Moves java->method and java->bci to java->scope, and that to its caller's. */
__noinline int decode_scope(struct walk *walk, const struct java_layout *jvm)
{
	struct java_step *java;

	if (!walk || !jvm)
		return 0;
	java = java_step_of(walk);
	java->stream = BLOB_PLACE(scopes) + java->scope;
	java->scope = next_number(walk, jvm);
	java->method = user_number(BLOB_PLACE(metadata) + 8 * (next_number(walk, jvm) - 1), 8);
	/* That of the method's entry is -1, which has the line of its first bytecode. */
	java->bci = next_number(walk, jvm);
	java->bci -= java->bci != 0;
	return 0;
}

/* Sends the methods that are active at java->pc_offset of an nmethod. */
static __always_inline void send_scopes(struct walk *walk, const struct java_layout *jvm)
{
	struct java_step *java = java_step_of(walk);

	java->low = BLOB_PLACE(pc_descs);
	java->high = BLOB_PLACE(pc_descs_end);
	java->scope = 0;
#pragma nounroll
	for (int i = 0; i < 24 && !walk->generated.is_exact && halve_pc_descs(walk, jvm); i++)
		;
	/* In a native method, between calls, or at a call that cannot throw, only the outermost method is known. */
	java->method = JAVA_FIELD(java->header, jvm->blob_method);
	java->bci = NO_BCI;
#pragma nounroll
	for (int i = 0; i < MOST_SCOPES; i++) {
		if (java->scope)
			decode_scope(walk, jvm);
		send_generated_frame(walk, RUNTIME_JAVA, identify_method(walk, jvm), java->method, java->bci);
		if (!java->scope)
			break;
	}
}

/* Returns whether the frame could be left. */
static __always_inline bool step_interpreted(struct walk *walk, const struct java_layout *jvm)
{
	struct java_step *java = java_step_of(walk);
	u64 identity, bp = walk->at.bp;

	if (bp - walk->at.sp > 1 << 23)
		return false;
	java->bci = word_at(walk, bp + 8 * jvm->bytecode_slot);
	java->method = word_at(walk, bp + 8 * METHOD_SLOT);
	if (walk->generated.is_exact) {
		/* A method that is being entered still has the frame pointer of some frame that is making a call. */
		if (word_at(walk, bp + 8 * LAST_SP_SLOT))
			return false;
		/* The frame has the bytecode only of the last call. */
		java->bci = walk->depth == 1 ? walk->registers[jvm->bytecode_register % REG_COUNT] : 0;
	}
	identity = identify_method(walk, jvm);
	if (!identity)
		return false;
	java->bci -= java->const_method + jvm->method_bytes;
	add_generated_frame(walk, RUNTIME_JAVA, identity, java->method, java->bci >> 16 ? NO_BCI : java->bci);
	/* A compiled caller's stack pointer is not next to the frame, since the arguments were put in between. */
	leave_generated_frame(walk, bp + 16, word_at(walk, bp + 8 * CALLERS_SP_SLOT));
	return true;
}

/* Leaves a frame of the blob's size. False if it may not have been built yet. */
static __always_inline bool leave_sized_frame(struct walk *walk, const struct java_layout *jvm)
{
	struct java_step *java = java_step_of(walk);
	u64 end = walk->at.sp + 8ll * (s32)JAVA_FIELD(java->header, jvm->blob_frame_words);
	s64 built_at = (s16)JAVA_FIELD(java->header, jvm->blob_frame_built);

	if (walk->generated.is_exact && (built_at < 0 || walk->at.ip < BLOB_PLACE(code) + built_at))
		return false;
	leave_generated_frame(walk, end, end);
	return true;
}

static __always_inline bool step_compiled(struct walk *walk, const struct java_layout *jvm)
{
	struct java_step *java = java_step_of(walk);

	java->pc_offset = walk->at.ip;
	/* A frame that is to be deoptimised returns to a handler, and keeps the address that it had. */
	if (walk->at.ip == BLOB_PLACE(deopt_handler) || walk->at.ip == BLOB_PLACE(handle_deopt_handler))
		java->pc_offset = user_number(walk->at.sp + (s32)JAVA_FIELD(java->header, jvm->blob_original_pc), 8);
	/* No two compilations have one number, so these determine the scopes. Between calls there is only the outermost. */
	add_to_hash(&walk->key, walk->generated.is_exact ? java->blob : java->pc_offset,
		    (u32)JAVA_FIELD(java->header, jvm->blob_compilation));
	java->pc_offset -= BLOB_PLACE(code);
	if (walk->purpose == TO_RECORD)
		send_scopes(walk, jvm);
	return leave_sized_frame(walk, jvm);
}

#define LETTERS(a, b, c) ((a) | (b) << 8 | (c) << 16)

/* Returns whether the frame could be left. */
__noinline int step_stub(struct walk *walk, const struct java_layout *jvm)
{
	struct java_step *java;
	u64 name;

	if (!walk || !jvm)
		return false;
	java = java_step_of(walk);
	name = user_number(JAVA_FIELD(java->header, jvm->blob_name), 3);
	if (walk->generated.method_depth && walk->generated.method_depth == walk->depth - 1) {
		/*
		 * Of those that come here, only the stub of an upcall from C calls methods. A method that returns to any other is
		 * the last that a virtual thread has on the stack, and its callers are still in the heap.
		 */
		if (name != LETTERS('u', 'p', 'c') && name != LETTERS('U', 'p', 'c') && name != LETTERS('o', 'p', 't'))
			return false;
	} else if ((s32)JAVA_FIELD(java->header, jvm->blob_frame_words) > 0) {
		return leave_sized_frame(walk, jvm);
	} else if (name == LETTERS('I', '2', 'C') || name == LETTERS('v', 't', 'a') || name == LETTERS('M', 'e', 't')) {
		/* Adapters and dispatch stubs make no frame, so the frame pointer may be that of one far above. */
		return false;
	}
	follow_frame_pointer(walk);
	return true;
}

__noinline int step_java(struct walk *walk)
{
	struct java_layout *jvm;
	bool has_stepped;
	u32 space;

	if (!walk || walk->generated.file != FILE_NONE)
		return false;
	/* Linux 6.1 takes no key from memory that was passed in. */
	space = walk->lookup.space;
	jvm = bpf_map_lookup_elem(&java_layouts, &space);
	if (!jvm)
		return false;
	if (!jvm->has_run_java)
		find_code_cache(jvm);
	if (code_heap_of(jvm, walk->at.ip) == MOST_CODE_HEAPS)
		return false;
	if (walk->at.ip == jvm->call_stub_return) {
		jvm->has_run_java = true;
		follow_frame_pointer(walk);
		return true;
	}
	if (walk->at.ip - jvm->interpreter_start < jvm->interpreter_bytes) {
		has_stepped = step_interpreted(walk, jvm);
	} else if (!find_blob(walk, jvm, walk->at.ip - !walk->generated.is_exact)) {
		has_stepped = false;
	} else if ((u16)JAVA_FIELD(java_step_of(walk)->header, jvm->blob_header_bytes) == jvm->nmethod_bytes) {
		has_stepped = step_compiled(walk, jvm);
	} else {
		if (!step_stub(walk, jvm))
			walk->end = END_NO_RULE;
		return true;
	}
	walk->generated.method_depth = walk->depth;
	/* Only generated code calls a method. So any other caller shows that the frame was not as it seemed. */
	if (!has_stepped || (walk->end == END_WALKING && code_heap_of(jvm, walk->at.ip) == MOST_CODE_HEAPS))
		walk->end = END_NO_RULE;
	return true;
}
