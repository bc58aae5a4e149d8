/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Sends what names a frame of V8's: for its function, and for each one inlined into that, the name, the script and the
 * tables of positions. src/runtimes/node/names.rs reads them.
 *
 * This is a part of v8.h, which includes it.
 */
#pragma once

/* Sets the text of v8->note. Its width is 0 unless this is a string whose characters are all in one place. */
__noinline int v8_find_text(struct walk *walk, u64 string)
{
	struct v8_note *note;
	u32 type = v8_type(string), skipped = 0, form;

	if (!walk)
		return 0;
	note = &v8_of(walk)->note;
	note->width = 0;
	note->length = v8_half(string, V8_STRING_LENGTH);
	/* Each of the other forms stands for another string. One that is joined from two does once it has been used. */
	for (int i = 0; i < 3 && type < V8_FIRST_NONSTRING; i++) {
		form = type & V8_FORM;
		if (form == V8_SEQUENTIAL || form == V8_EXTERNAL) {
			if (type & V8_UNCACHED || v8_half(string, V8_STRING_LENGTH) < skipped + note->length)
				return 0;
			note->width = type & V8_ONE_BYTE ? 1 : 2;
			note->address = form == V8_EXTERNAL ? v8_field(string, V8_STRING_SECOND) : string - 1 + V8_STRING_FIRST;
			note->address += skipped * note->width;
			return 0;
		}
		if (form == V8_SLICED)
			skipped += v8_integer(string, V8_STRING_SECOND);
		string = v8_field(string, V8_STRING_FIRST);
		type = v8_type(string);
	}
	return 0;
}

/* The function's own name, or else the one that V8 has inferred for it. It need not be a string. */
__noinline u64 v8_name(struct walk *walk)
{
	struct v8_step *v8;
	u64 scope, locals, slot, name;

	if (!walk)
		return 0;
	v8 = v8_of(walk);
	scope = v8_field(v8->shared, v8->layout.shared_name);
	if (v8_type(scope) != v8->layout.scope_type)
		return scope;
	/* The names follow those of the scope's variables, and a word about each variable. */
	locals = v8_integer(scope, V8_SCOPE_LOCALS);
	slot = v8->layout.scope_variables + 8 * (locals + (locals < V8_MOST_NAMES_IN_SCOPE ? locals : 1));
	name = v8_field(scope, slot);
	if (v8_type(name) < V8_FIRST_NONSTRING && v8_half(name, V8_STRING_LENGTH))
		return name;
	return v8_field(scope, slot + 16);
}

/* Takes the last pending string, which is a piece unless it is joined from two. Returns whether to stop. */
__noinline int v8_split_step(struct walk *walk)
{
	struct v8_step *v8;
	u64 string;
	u32 type;

	if (!walk)
		return true;
	v8 = v8_of(walk);
	if (!v8->pending_count || v8->pending_count == V8_MOST_PENDING || v8->piece_count == V8_MOST_PIECES)
		return true;
	string = v8->pending[--v8->pending_count % V8_MOST_PENDING];
	type = v8_type(string);
	if (type < V8_FIRST_NONSTRING && (type & V8_FORM) == V8_CONS) {
		v8->pending[v8->pending_count++ % V8_MOST_PENDING] = v8_field(string, V8_STRING_SECOND);
		v8->pending[v8->pending_count++ % V8_MOST_PENDING] = v8_field(string, V8_STRING_FIRST);
	} else {
		v8->pieces[v8->piece_count++ % V8_MOST_PIECES] = string;
	}
	return false;
}

/* Sets v8->pieces. An inferred name, such as "Module._compile", stays in pieces until something reads it. */
__noinline int v8_split(struct walk *walk, u64 string)
{
	struct v8_step *v8;

	if (!walk)
		return 0;
	v8 = v8_of(walk);
	v8->pending[0] = string;
	v8->pending_count = 1;
	v8->piece_count = 0;
#pragma nounroll
	for (int i = 0; i < 2 * V8_MOST_PIECES && !v8_split_step(walk); i++)
		;
	/* No name is better than a part of one. */
	if (v8->pending_count) {
		v8->pieces[0] = 0;
		v8->piece_count = 1;
	}
	v8->note.pieces = v8->piece_count;
	return 0;
}

/* Sends v8->note as if it were an excerpt, and the start of its text as the part after that. */
__noinline int v8_send_note(struct walk *walk, u64 identity, u32 part)
{
	struct excerpt_record *record;
	struct v8_note *note;
	u64 bytes;

	if (!walk)
		return 0;
	note = &v8_of(walk)->note;
	record = &walk->generated.excerpt;
	record->kind = RECORD_EXCERPT;
	record->part = part;
	record->space = walk->lookup.space;
	record->identity = identity;
	record->start = 0;
	record->total = sizeof(*note);
	*(struct v8_note *)record->bytes = *note;
	if (!try_send(record, offsetof(struct excerpt_record, bytes) + sizeof(*note)))
		walk->failed = true;
	bytes = (u64)note->length * note->width;
	return send_excerpt(walk, identity, part + 1, note->address, bytes < V8_LONGEST_EXCERPT ? bytes : V8_LONGEST_EXCERPT);
}

static __always_inline void v8_send_name(struct walk *walk, u64 identity, u64 string)
{
	struct v8_step *v8 = v8_of(walk);

	v8_split(walk, string);
#pragma nounroll
	for (u32 i = 0; i < V8_MOST_PIECES && i < v8->piece_count; i++) {
		v8_find_text(walk, v8->pieces[i % V8_MOST_PIECES]);
		v8_send_note(walk, identity, V8_PART_NAME + 2 * i);
	}
}

/* Sends an array of bytes, if that is what it is. */
__noinline int v8_send_array(struct walk *walk, u64 identity, u32 part, u64 array)
{
	struct v8_step *v8;
	u32 type = v8_type(array), header = V8_ARRAY_DATA;

	if (!walk)
		return 0;
	v8 = v8_of(walk);
	if (type == v8->layout.bytecode_type)
		header = v8->layout.bytecode_header;
	else if (type != v8->layout.bytes_type && type != v8->layout.trusted_bytes_type)
		return 0;
	return send_excerpt(walk, identity, part, array - 1 + header, (u32)v8_integer(array, V8_ARRAY_LENGTH));
}

/* Sends the script of the function at hand, unless that has been sent. */
static __always_inline void v8_send_script(struct walk *walk)
{
	struct v8_step *v8 = v8_of(walk);

	if (!needs_excerpts(walk, v8->script_identity))
		return;
	v8_send_name(walk, v8->script_identity, v8_field(v8->script, V8_SCRIPT_NAME));
	v8_find_text(walk, v8_field(v8->script, V8_SCRIPT_SOURCE));
	v8_send_note(walk, v8->script_identity, V8_PART_SOURCE);
	excerpts_sent(walk, v8->script_identity);
}

/* The first is the frame's own function, and the rest are those that were inlined into it. */
static long v8_send_function(u32 index, struct walk **context)
{
	struct walk *walk = *context;
	struct v8_step *v8 = v8_of(walk);

	if (index) {
		/* The next bit makes a pointer weak. */
		u64 shared = v8_field(v8_field(v8->deopt, v8->layout.deopt_literals), V8_ARRAY_DATA + 8 * (index - 1)) & ~2ull;

		if (v8_type(shared) != v8->layout.shared_type || !v8_take_function(walk, shared))
			return 0;
	}
	v8->note.script = v8->script_identity;
	v8->note.line_offset = v8_integer(v8->script, V8_SCRIPT_LINE_OFFSET);
	v8_send_name(walk, v8->unit + index, v8_name(walk));
	if (v8->tier != V8_OPTIMISED) {
		v8_find_bytecode(walk);
		v8_send_array(walk, v8->unit + index, V8_PART_POSITIONS, v8_field(v8->bytecode, v8->layout.bytecode_positions));
	}
	v8_send_script(walk);
	return !!walk->failed;
}

/* Sends the tables that lead from an offset in the unit's code to its functions' bytecodes or scripts. */
__noinline int v8_send_tables(struct walk *walk)
{
	struct v8_step *v8;

	if (!walk)
		return 0;
	v8 = v8_of(walk);
	if (v8->tier == V8_BASELINE) {
		v8_find_bytecode(walk);
		v8_send_array(walk, v8->unit, V8_PART_BYTECODE, v8->bytecode);
		v8_send_array(walk, v8->unit, V8_PART_CODE_SIZES, v8_field(v8->code, v8->layout.code_positions));
	} else if (v8->tier == V8_OPTIMISED) {
		v8_send_array(walk, v8->unit, V8_PART_POSITIONS, v8_field(v8->code, v8->layout.code_positions));
		v8_send_array(walk, v8->unit, V8_PART_INLINING, v8_field(v8->deopt, v8->layout.deopt_inlining));
	} else if (v8->tier == V8_MAGLEV) {
		/* The safepoints are the first of the tables after the instructions, whose size is after the code's. */
		send_excerpt(walk, v8->unit, V8_PART_SAFEPOINTS, v8->start + v8->code_bytes, v8_half(v8->code, v8->layout.code_bytes + 4));
		send_excerpt(walk, v8->unit, V8_PART_DEOPT, v8->deopt - 1 + V8_ARRAY_DATA, 8ull * (u32)v8_integer(v8->deopt, V8_ARRAY_LENGTH));
		v8_send_array(walk, v8->unit, V8_PART_TRANSLATIONS, v8_field(v8->deopt, V8_ARRAY_DATA));
	}
	return 0;
}
