/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The frames of V8, which runs node's JavaScript. src/runtimes/node has the layouts, and turns the excerpts into names.
 *
 * Every frame has a frame pointer. Below that, a frame of V8's own has a small number that says what it is for, and
 * one of JavaScript has the function. Where in the function it is depends on the *tier* that runs it: the interpreter
 * keeps an offset in the frame, and for compiled code there is only the return address.
 *
 * The collector moves all of these objects, so identities are made of the numbers that V8 gives to scripts, functions
 * and compilations. The collector itself calls malloc while it moves them. An old copy then keeps its fields until
 * nothing points to it, and only its first word changes, to the address of the new one.
 *
 * This is a part of generated.h, which includes it.
 */
#pragma once

MAP(v8_layouts, HASH, u32, struct v8_layout, 1, BPF_F_NO_PREALLOC);	/* by space */

/* What is the same in every version. A pointer to an object is its address plus 1, and the offsets allow for that. */
enum {
	V8_FRAME_MARKER = -8, V8_FRAME_FUNCTION = -16, V8_FRAME_BYTECODE = -32, V8_FRAME_OFFSET = -40,
	V8_MAP_TYPE = 12, V8_ARRAY_LENGTH = 8, V8_ARRAY_DATA = 16, V8_SHARED_DATA = 8, V8_DEBUG_INFO_SCRIPT = 24,
	V8_SCRIPT_SOURCE = 8, V8_SCRIPT_NAME = 16, V8_SCRIPT_LINE_OFFSET = 24, V8_SCRIPT_TYPE = 48, V8_SCRIPT_ID = 64,
	V8_SCOPE_LOCALS = 24, V8_STREAM_CODE = 8, V8_WRAPPED = 8, V8_DEOPT_INLINED_COUNT = V8_ARRAY_DATA + 8,
	V8_STRING_LENGTH = 12, V8_STRING_FIRST = 16, V8_STRING_SECOND = 24,
};

/* The bits of a string's type. */
enum { V8_SEQUENTIAL, V8_CONS, V8_EXTERNAL, V8_SLICED, V8_THIN = 5, V8_FORM = 7, V8_ONE_BYTE = 8, V8_UNCACHED = 16 };

#define V8_FIRST_NONSTRING 128
#define V8_WASM_SCRIPT 3
#define V8_NO_TYPE 0xffff
#define V8_MARKERS_BELOW 128
/* From this many, the names of a scope's variables are in a table of their own. */
#define V8_MOST_NAMES_IN_SCOPE 75
#define V8_CODE_ALIGNMENT 32
#define V8_LARGEST_CODE (1 << 20)
#define V8_MOST_INLINED 512
#define V8_MOST_PENDING 16
#define V8_MOST_PIECES 16
/* A longer text does not move, and the tool reads the rest of it by itself. */
#define V8_LONGEST_EXCERPT (128 << 10)

/* Scratch space, for one step. */
struct v8_step {
	struct v8_layout layout;
	struct stack_key key;
	u64 shared, script;	/* the SharedFunctionInfo at hand, and its Script */
	u64 script_identity, function_identity;
	u64 bytecode;
	u64 start, code;	/* of compiled code: its first instruction, and its Code */
	u64 deopt;		/* of optimised code: its DeoptimizationData */
	u64 unit;		/* the identity of the function as this tier has it */
	u64 position;
	u32 tier, code_bytes;
	u32 pending_count, piece_count;	/* of a string that is being split */
	u64 pending[V8_MOST_PENDING], pieces[V8_MOST_PIECES];
	struct v8_note note;
};
_Static_assert(sizeof(struct v8_step) <= sizeof(((struct generated_walk *)0)->scratch), "it must fit");

static __always_inline struct v8_step *v8_of(struct walk *walk)
{
	return (void *)walk->generated.scratch;
}

__noinline u64 v8_field(u64 object, u64 offset)
{
	return user_word(object - 1 + offset);
}

/* A small integer is in the upper half of its word. */
static __always_inline s32 v8_integer(u64 object, u64 offset)
{
	return v8_field(object, offset) >> 32;
}

/* Of a field of four bytes. It is read as the end of a word, since an object can end where its mapping does. */
static __always_inline u32 v8_half(u64 object, u64 offset)
{
	return v8_integer(object, offset - 4);
}

/* This and its callers read without v8_field, since BPF allows only 8 calls within each other. */
static __always_inline u32 v8_type_in_map(u64 map)
{
	/* The object has been moved, and this is where to. */
	if (!(map & 1))
		map = user_word(map);
	return map & 1 ? (u16)user_word(map - 1 + V8_MAP_TYPE) : V8_NO_TYPE;
}

__noinline u32 v8_type(u64 object)
{
	return (object & 3) == 1 ? v8_type_in_map(user_word(object - 1)) : V8_NO_TYPE;
}

static __always_inline u64 v8_identity(struct v8_step *v8, u64 within, u64 number)
{
	start_hash(&v8->key, within);
	add_to_hash(&v8->key, number, 0);
	return v8->key.hash[0];
}

/* Makes this the function at hand. False unless it has a script, which V8's own functions have not. */
__noinline int v8_take_function(struct walk *walk, u64 shared)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct v8_step *v8;
	u64 script, isolate;
	u32 type;

	if (!walk)
		return false;
	v8 = v8_of(walk);
	script = v8_field(shared, v8->layout.shared_script);
	type = v8_type(script);
	if (type == v8->layout.debug_info_type)
		script = v8_field(script, V8_DEBUG_INFO_SCRIPT);
	else if (type != v8->layout.script_type)
		return false;
	/* What calls an export of WebAssembly's has that module's script. */
	if (v8_integer(script, V8_SCRIPT_TYPE) == V8_WASM_SCRIPT)
		return false;
	v8->shared = shared;
	v8->script = script;
	/* Each worker thread numbers its scripts anew. */
	isolate = v8_identity(v8, task->start_time, (u64)task->pid << 32 | walk->lookup.space);
	v8->script_identity = v8_identity(v8, isolate, v8_integer(script, V8_SCRIPT_ID));
	v8->function_identity = v8_identity(v8, v8->script_identity, v8_half(shared, v8->layout.shared_number));
	return true;
}

/* Whether compiled code begins at v8->start. If so, this sets v8->code and v8->code_bytes. */
__noinline int v8_begins_code(struct walk *walk)
{
	struct v8_step *v8;
	u64 stream, map;

	if (!walk)
		return false;
	v8 = v8_of(walk);
	stream = v8->start - v8->layout.stream_header + 1;
	map = user_word(stream - 1);
	/* Most words of instructions are no pointers, and a read that fails is slow. */
	if (map >> 48 || !(map >> 16) || v8_type_in_map(map) != v8->layout.stream_type)
		return false;
	v8->code = v8->layout.stream_type == v8->layout.code_type ? stream : user_word(stream - 1 + V8_STREAM_CODE);
	v8->code_bytes = user_word(v8->code - 1 + v8->layout.code_bytes);
	return true;
}

static long v8_search_step(u32 index, struct walk **context)
{
	struct walk *walk = *context;
	struct v8_step *v8 = v8_of(walk);

	v8->start -= V8_CODE_ALIGNMENT;
	/* Code does not reach across a page that cannot be read. */
	return v8_begins_code(walk) || bpf_probe_read_user(&v8->position, 1, (void *)v8->start);
}

/*
 * By address: how far back its code began when that was last searched for, in the low bits, and a hash of the address.
 * A distance is checked at each use. V8_NOT_COMPILED is for the copy of the builtins that V8 keeps beside its
 * compiled code, which stays for as long as the thread does.
 */
#define V8_DISTANCE_MASK (2ull * V8_LARGEST_CODE - 1)
#define V8_NOT_COMPILED V8_DISTANCE_MASK
u64 v8_distances[1 << 12];

/* Sets v8->code to the compiled code that has this address, or to 0. A function's own pointer may be to newer code. */
__noinline int v8_find_code(struct walk *walk, u64 address)
{
	struct walk *context;
	struct v8_step *v8;
	u64 hash, known;

	if (!walk)
		return 0;
	context = walk;
	v8 = v8_of(walk);
	hash = v8_identity(v8, bpf_get_current_task_btf()->start_time, address) & ~V8_DISTANCE_MASK;
	known = v8_distances[hash >> 52] ^ hash;
	if (known == V8_NOT_COMPILED)
		return 0;
	v8->start = address - known;
	if (known < V8_DISTANCE_MASK && v8_begins_code(walk) && known < v8->code_bytes)
		return 0;

	v8->code = 0;
	v8->start = (address | (V8_CODE_ALIGNMENT - 1)) + 1;
	bpf_loop(V8_LARGEST_CODE / V8_CODE_ALIGNMENT, v8_search_step, &context, 0);
	known = address - v8->start;
	if (!v8->code || known >= v8->code_bytes) {
		v8->code = 0;
		known = V8_NOT_COMPILED;
	}
	v8_distances[hash >> 52] = hash | known;
	return 0;
}

/* Sets v8->bytecode. Where the function would have it, there may be its baseline code, or a wrapper, or both. */
__noinline int v8_find_bytecode(struct walk *walk)
{
	struct v8_step *v8;
	u64 data;
	u32 type;

	if (!walk)
		return 0;
	v8 = v8_of(walk);
	data = v8_field(v8->shared, V8_SHARED_DATA);
	type = v8_type(data);
	if (type == v8->layout.code_type) {
		data = v8_field(data, v8->layout.code_deopt);
		type = v8_type(data);
	}
	if (type == v8->layout.interpreter_data_type) {
		data = v8_field(data, V8_WRAPPED);
		type = v8_type(data);
	}
	v8->bytecode = type == v8->layout.bytecode_type ? data : 0;
	return 0;
}

/*
 * Sets the tier, the position and the unit of a frame that runs v8->code. An instruction that faults can be in a
 * prologue, where the frame is still the caller's, and then the position stays unknown.
 */
__noinline int v8_place_compiled(struct walk *walk, u64 address, u32 tier)
{
	bool is_baseline = tier == V8_BASELINE;
	struct v8_step *v8;
	u64 owner, number = 0;

	if (!walk)
		return 0;
	v8 = v8_of(walk);
	v8->deopt = v8_field(v8->code, v8->layout.code_deopt);
	if (!is_baseline)
		number = v8_integer(v8->deopt, v8->layout.deopt_number) + 1;
	if (walk->generated.is_exact && is_baseline) {
		if (v8_field(v8->shared, V8_SHARED_DATA) != v8->code)
			return 0;
	} else if (walk->generated.is_exact) {
		owner = v8_field(v8->deopt, v8->layout.deopt_shared);
		if (owner != v8->shared && v8_field(owner, V8_WRAPPED) != v8->shared)
			return 0;
	}
	v8->tier = tier;
	v8->position = address - v8->start;
	v8->unit = v8_identity(v8, v8->function_identity, number << 32 | v8->code_bytes);
	return 0;
}

/* The same for a frame that runs one of V8's builtins, which is nearly always the interpreter. */
__noinline int v8_place_interpreted(struct walk *walk)
{
	struct v8_step *v8;
	u64 bytecode, offset, length;

	if (!walk)
		return 0;
	v8 = v8_of(walk);
	bytecode = user_word(walk->at.bp + V8_FRAME_BYTECODE);
	offset = user_word(walk->at.bp + V8_FRAME_OFFSET);
	v8_find_bytecode(walk);
	if ((u32)offset || !v8->bytecode)
		return 0;
	/* The frame may have a debugger's copy, or the collector's. */
	length = v8_field(v8->bytecode, V8_ARRAY_LENGTH);
	if (bytecode != v8->bytecode &&
	    (v8_type(bytecode) != v8->layout.bytecode_type || v8_field(bytecode, V8_ARRAY_LENGTH) != length))
		return 0;
	/* It counts from the pointer. It is -1 while the function is being entered. */
	offset = (s32)(offset >> 32) - (v8->layout.bytecode_header - 1ll);
	offset += offset == -1ull;
	if (offset >= length >> 32)
		return 0;
	v8->tier = V8_INTERPRETED;
	v8->position = offset;
	v8->unit = v8_identity(v8, v8->function_identity, -1);
	return 0;
}

/* Sets the tier, the position and the unit of the frame, whose function is at hand. */
__noinline int v8_place(struct walk *walk)
{
	struct v8_step *v8;
	u64 address;
	u32 kind = 0;

	if (!walk)
		return 0;
	v8 = v8_of(walk);
	v8->tier = V8_UNPLACED;
	v8->position = v8->code = 0;
	v8->unit = v8->function_identity;
	address = walk->at.ip - !walk->generated.is_exact;
	if (walk->generated.file < FILE_FIRST)
		v8_find_code(walk, address);
	if (v8->code)
		kind = v8_half(v8->code, v8->layout.code_flags) & 15;
	/* The kinds after the baseline compiler's are those of the optimising ones. */
	if (kind < v8->layout.baseline_kind)
		return v8_place_interpreted(walk);
	if (kind == v8->layout.baseline_kind)
		return v8_place_compiled(walk, address, V8_BASELINE);
	return v8_place_compiled(walk, address, kind == v8->layout.maglev_kind ? V8_MAGLEV : V8_OPTIMISED);
}

#include "v8_excerpts.h"

__noinline int step_v8(struct walk *walk)
{
	const struct v8_layout *layout;
	struct walk *context;
	struct v8_step *v8;
	u64 marker, function;
	u32 space, functions = 1;

	if (!walk)
		return false;
	/* Linux 6.1 takes a key only from the stack or from a map. */
	space = walk->lookup.space;
	layout = bpf_map_lookup_elem(&v8_layouts, &space);
	if (!layout)
		return false;
	if (walk->generated.file >= FILE_FIRST && walk->generated.offset - layout->builtins_start >= layout->builtins_bytes)
		return false;
	if (walk->at.bp - walk->at.sp > 1 << 23)
		return false;
	context = walk;
	v8 = v8_of(walk);
	v8->layout = *layout;
	marker = user_word(walk->at.bp + V8_FRAME_MARKER);
	if (!(marker & 1)) {
		if (!marker || marker >= V8_MARKERS_BELOW)
			return false;
		if (marker == v8->layout.wasm_marker)
			add_generated_frame(walk, RUNTIME_V8, 0, 0, (u64)V8_WASM << 32);
		follow_frame_pointer(walk);
		return true;
	}
	function = user_word(walk->at.bp + V8_FRAME_FUNCTION);
	if (v8_type(function) - v8->layout.first_function_type >= v8->layout.function_types)
		return false;
	if (v8_take_function(walk, v8_field(function, v8->layout.function_shared))) {
		v8_place(walk);
		add_generated_frame(walk, RUNTIME_V8, v8->unit, 0, (u64)v8->tier << 32 | v8->position);
		if (needs_excerpts(walk, v8->unit)) {
			if (v8->tier >= V8_OPTIMISED)
				functions += (u32)v8_integer(v8->deopt, V8_DEOPT_INLINED_COUNT) % V8_MOST_INLINED;
			v8_send_tables(walk);
			bpf_loop(functions, v8_send_function, &context, 0);
			/* The scripts have had their turn since. */
			needs_excerpts(walk, v8->unit);
			excerpts_sent(walk, v8->unit);
		}
	}
	follow_frame_pointer(walk);
	return true;
}
