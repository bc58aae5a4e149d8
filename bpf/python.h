/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Reads the current thread's Python frames. src/runtimes/python has the layouts, and puts the
 * frames among the native ones.
 *
 * The frames go into the stack's hash, so two Python stacks over one native stack stay apart. What is hashed of a
 * function is its *identity*, and not its address, which is used again once the function is gone. The names that an
 * identity stands for are sent with the first stack that has it, while they can still be read.
 */
#pragma once

#include "arch.h"
#include "stacks.h"

MAP(interpreters, HASH, u32, struct python_layout, 1, BPF_F_NO_PREALLOC);	/* by space */

/*
 * The identities whose names have been sent, each plus the round in which it was. If one takes the place of another,
 * that is only sent again. The tool begins a new round when it wants to forget the names that are no longer used.
 */
u64 sent_code[1 << 12];

/* What is the same in every version. */
enum { OBJECT_TYPE = 8, OBJECT_LENGTH = 16, TYPE_NAME = 24, STRING_HASH = 24, BYTES_DATA = 32 };
enum { STRING_COMPACT = 1 << 5, STRING_ASCII = 1 << 6, OWNED_BY_INTERPRETER = 3 };

#define MOST_PYTHON_THREADS 2048
#define MOST_STATES_OF_A_THREAD 16
#define MOST_TEXT_PIECES 256
#define FRAME_WINDOW_BYTES 2048

/* A copy of the start of one of the interpreter's structures. */
struct copied { u64 words[32]; };

/* Scratch space, of a thread. */
struct python_walk {
	struct python_layout layout;
	struct stack_key key;
	u64 state;		/* the thread's PyThreadState, as it was last found */
	u64 sp;			/* the thread's stack pointer */
	u64 code_type;		/* once it has been checked */
	u64 frame;		/* the next one */
	u64 c_frame;		/* before 3.12: the next record of a call of the interpreter's loop */
	u64 file, file_hash;	/* of the frame before */
	u64 interpreter, candidate;	/* how far the search for the state has come */
	u32 space, frames, records, is_recording, is_cut, has_no_file;
	u64 last_code, last_identity;	/* of the frame before; python->of_code is still its copy */
	u64 window_start, window_bytes;
	u64 window[(FRAME_WINDOW_BYTES + sizeof(struct copied)) / 8];
	struct copied of_code;
	u64 piece[8];
};

static __always_inline u64 user_word(u64 address)
{
	u64 word = 0;

	bpf_probe_read_user(&word, sizeof(word), (void *)address);
	return word;
}

static __always_inline bool copy_in(struct copied *to, u64 address, u32 bytes)
{
	return !bpf_probe_read_user(to->words, bytes & 0xf8, (void *)address);
}

/* The bytes from an offset up to the end of its word. */
static __always_inline u64 field(const struct copied *from, u32 offset)
{
	return *(u64 *)((void *)from->words + (offset & 0xf8)) >> 8 * (offset & 7);
}

/* Where a string's characters are. `width` is left 0 if it is not an ordinary string. */
struct text { u64 start, bytes, width; };

static __always_inline struct text find_text(const struct python_walk *python, u64 string)
{
	u64 head[3] = {};	/* the length, the hash and the state */
	u32 state, width;

	bpf_probe_read_user(head, sizeof(head), (void *)string + OBJECT_LENGTH);
	state = head[2];
	width = state & STRING_COMPACT ? state >> 2 & 7 : 0;
	return (struct text){
		string + (state & STRING_ASCII ? python->layout.ascii_data : python->layout.wide_data), head[0] * width, width,
	};
}

/* Of their number, and of as many of the bytes as fit in python->piece. */
__noinline u64 hash_of_bytes(struct python_walk *python, u64 start, u64 bytes)
{
	u64 hash = bytes;

	if (!python)
		return 0;
	__builtin_memset(python->piece, 0, sizeof(python->piece));
	barrier_var(bytes);
	if (bytes > sizeof(python->piece))
		bytes = sizeof(python->piece);
	bpf_probe_read_user(python->piece, bytes, (void *)start);
#pragma unroll
	for (int i = 0; i < 8; i++)
		hash += python->piece[i] * settings.odd[i];
	return hash;
}

/* Paths differ most at their ends. */
static __always_inline u64 hash_of_path(struct python_walk *python, u64 string)
{
	struct text text = find_text(python, string);
	u64 skipped = text.bytes > sizeof(python->piece) ? text.bytes - sizeof(python->piece) : 0;

	return hash_of_bytes(python, text.start + skipped, text.bytes);
}

/* A string that was made at run time, as for code.replace, has no hash of its own until something needs one. */
static __always_inline u64 hash_of_string(struct python_walk *python, u64 string)
{
	u64 hash = user_word(string + STRING_HASH);

	return hash != -1ull ? hash : hash_of_path(python, string);
}

/* Of the code object in python->of_code, which is at `address`. */
static __always_inline u64 identify_code(struct python_walk *python, u64 address)
{
	const struct python_layout *layout;
	struct stack_key key;
	u64 file;

	layout = &python->layout;
	file = field(&python->of_code, layout->code_file);
	start_hash(&key, python->space);
	add_to_hash(&key, address, file);
	add_to_hash(&key, field(&python->of_code, layout->code_lines), (u32)field(&python->of_code, layout->code_first_line));
	if (layout->code_serial) {
		add_to_hash(&key, (u32)field(&python->of_code, layout->code_serial), 0);
		return key.hash[0] | 1;
	}
	/* Before 3.12 code has no serial number, and a new function can have all the addresses of an old one. */
	if (file != python->file) {
		python->file_hash = hash_of_path(python, file);
		python->has_no_file = (char)python->piece[0] == '<';
	}
	/* Functions that are compiled from strings, one after another, may differ in nothing but their lines. */
	if (python->has_no_file) {
		u64 table = field(&python->of_code, layout->code_lines);

		add_to_hash(&key, hash_of_bytes(python, table + BYTES_DATA, user_word(table + OBJECT_LENGTH)), 0);
	}
	python->file = file;
	add_to_hash(&key, python->file_hash, hash_of_string(python, field(&python->of_code, layout->code_name)));
	add_to_hash(&key, field(&python->of_code, OBJECT_LENGTH), 0);
	return key.hash[0] | 1;
}

struct sending {
	struct text text;
	u64 code;
	u32 space, part, failed;
};

static long send_piece(u32 index, struct sending *sending)
{
	u64 done = index * sizeof(((struct python_text_record *)0)->bytes), bytes = sending->text.bytes - done;
	struct python_text_record *record;

	if (done >= sending->text.bytes)
		return 1;
	record = ring_used() < settings.ring_size / 2 ? bpf_ringbuf_reserve(&ring, sizeof(*record), 0) : NULL;
	if (!record) {
		sending->failed = true;
		return 1;
	}
	barrier_var(bytes);
	if (bytes > sizeof(record->bytes))
		bytes = sizeof(record->bytes);
	record->kind = RECORD_PYTHON_TEXT;
	record->part = sending->part;
	record->width = sending->text.width;
	record->space = sending->space;
	record->code = sending->code;
	record->start = done;
	record->length = bytes;
	if (bpf_probe_read_user(record->bytes, bytes, (void *)sending->text.start + done)) {
		bpf_ringbuf_discard(record, BPF_RB_NO_WAKEUP);
		sending->failed = true;
		return 1;
	}
	bpf_ringbuf_submit(record, BPF_RB_NO_WAKEUP);
	return 0;
}

/* Returns whether that part of python->of_code was sent. */
__noinline int send_part(struct python_walk *python, u64 code, u32 part)
{
	struct sending sending = { .code = code, .part = part };

	if (!python)
		return false;
	sending.space = python->space;
	if (part == PART_LINES) {
		u64 table = field(&python->of_code, python->layout.code_lines);

		sending.text = (struct text){ table + BYTES_DATA, user_word(table + OBJECT_LENGTH), 1 };
	} else {
		u32 offset = part == PART_NAME ? python->layout.code_name : python->layout.code_file;

		sending.text = find_text(python, field(&python->of_code, offset));
	}
	bpf_loop(MOST_TEXT_PIECES, send_piece, &sending, 0);
	return !sending.failed;
}

/* A record with no code marks the end of the frames that one call of the interpreter's loop has run. */
__noinline int send_python_frame(struct python_walk *python, u64 code, u64 place)
{
	struct python_frame_record record = { RECORD_PYTHON_FRAME, bpf_get_current_pid_tgid(), .code = code, .place = place };

	if (!python)
		return 0;
	record.index = python->records++;
	record.first_line = field(&python->of_code, python->layout.code_first_line);
	if (!try_send(&record, sizeof(record)))
		python->is_cut = true;
	return 0;
}

static __always_inline bool is_code(struct python_walk *python)
{
	const u64 CODE = 0x65646f63;	/* the name of its type, and the zero after it */
	u64 type = field(&python->of_code, OBJECT_TYPE);

	if (type != python->code_type && (user_word(user_word(type + TYPE_NAME)) & 0xffffffffff) == CODE)
		python->code_type = type;
	return type && type == python->code_type;
}

/* From 3.11 a frame's callers lie just below it, so what comes before it in its page is read along with it. */
static __always_inline const struct copied *copy_of_frame(struct python_walk *python, u64 frame)
{
	u64 end = frame + (python->layout.frame_bytes & 0xf8);

	if (frame < python->window_start || end > python->window_start + python->window_bytes) {
		u64 below = frame & 4095, bytes;

		if (below > FRAME_WINDOW_BYTES - 8)
			below = FRAME_WINDOW_BYTES - 8;
		bytes = end - frame + below;
		barrier_var(bytes);
		if (bytes > sizeof(python->window) || bpf_probe_read_user(python->window, bytes, (void *)(frame - below)))
			return NULL;
		python->window_start = frame - below, python->window_bytes = bytes;
	}
	return (void *)python->window + ((frame - python->window_start) & (FRAME_WINDOW_BYTES - 8));
}

/* Takes python->frame, and moves on to its caller. Returns whether to stop. */
__noinline int take_python_frame(struct python_walk *python)
{
	const struct python_layout *layout;
	const struct copied *of_frame;
	u64 frame, code, identity, instruction, as_sent;

	if (!python || !python->frame)
		return true;
	layout = &python->layout;
	frame = python->frame;
	of_frame = copy_of_frame(python, frame);
	if (!of_frame)
		return true;
	/* From 3.12, each call of the loop puts a frame of its own on the C stack. */
	if (layout->frame_owner && (u8)field(of_frame, layout->frame_owner) >= OWNED_BY_INTERPRETER) {
		if (python->is_recording)
			send_python_frame(python, 0, frame);
		python->frame = field(of_frame, layout->frame_previous);
		return false;
	}
	/* From 3.14, the low bits say whether the reference is counted. */
	code = field(of_frame, layout->frame_code) & ~7ull;
	if (!code || code != python->last_code) {
		if (!copy_in(&python->of_code, code, layout->code_bytes) || !is_code(python))
			return true;
		python->last_code = code;
		python->last_identity = identify_code(python, code);
	}
	identity = python->last_identity;
	instruction = field(of_frame, layout->frame_instruction);
	instruction = layout->code_start ? (s64)(instruction - code - layout->code_start) >> 1 : (s32)instruction;
	add_to_hash(&python->key, identity, instruction);
	python->frames++;
	python->frame = field(of_frame, layout->frame_previous);
	if (!python->is_recording)
		return false;

	as_sent = identity + gate.python_round;
	if (sent_code[identity >> 52] != as_sent &&
	    send_part(python, identity, PART_NAME) & send_part(python, identity, PART_FILE) & send_part(python, identity, PART_LINES))
		sent_code[identity >> 52] = as_sent;
	send_python_frame(python, identity, instruction);
	/* In 3.10 each frame has a call of the loop to itself, and in 3.11 the first frame of each call is marked. */
	if (!layout->frame_owner && (!layout->frame_is_entry || (u8)field(of_frame, layout->frame_is_entry))) {
		send_python_frame(python, 0, python->c_frame);
		python->c_frame = user_word(python->c_frame + layout->c_frame_previous);
	}
	return false;
}

static long python_step(u32 index, struct python_walk **context)
{
	return !!take_python_frame(*context);
}

/* Whether the state that has been copied is the current thread's. The first thread's is the last in the list. */
static __always_inline bool is_own_state(const struct python_walk *python)
{
	const struct python_layout *layout = &python->layout;

	return is_current_thread(field(&python->of_code, layout->state_thread), !field(&python->of_code, layout->state_next));
}

/* Adds the frames of python->state to python->key. */
__noinline int walk_state(struct python_walk *python, u32 is_subinterpreter)
{
	const struct python_layout *layout;
	struct python_walk *context;

	if (!python)
		return 0;
	context = python;
	layout = &python->layout;
	python->file = python->last_code = python->window_bytes = 0;
	if (!python->state || !copy_in(&python->of_code, python->state, layout->state_bytes) || !is_own_state(python))
		return 0;
	python->c_frame = field(&python->of_code, layout->state_c_frame);
	/*
	 * Older versions let any thread run a subinterpreter under the state of the thread that made it. If it is this one
	 * that does, the interpreter's loop is on this stack, and near its top.
	 */
	if (is_subinterpreter && layout->state_c_frame && python->c_frame - python->sp > 512 * 1024)
		return 0;
	if (layout->state_frame)
		python->frame = field(&python->of_code, layout->state_frame);
	else
		python->frame = user_word(python->c_frame + layout->c_frame_frame);
	bpf_loop(settings.max_depth, python_step, &context, 0);
	python->is_cut |= python->frames && python->frame;
	return 0;
}

/* One step through every interpreter's threads. It stops at a state of this thread other than the last one. */
static long search_step(u32 index, struct python_walk **context)
{
	struct python_walk *python = *context;
	const struct python_layout *layout = &python->layout;
	u64 candidate = python->candidate;

	if (!candidate) {
		if (!python->interpreter)
			return 1;
		python->candidate = user_word(python->interpreter + layout->interpreter_threads);
		python->interpreter = user_word(python->interpreter + layout->interpreter_next);
		return 0;
	}
	if (!copy_in(&python->of_code, candidate, layout->state_bytes))
		return 1;
	if (candidate != python->state && is_own_state(python)) {
		python->state = candidate;
		return 1;
	}
	python->candidate = field(&python->of_code, layout->state_next);
	return 0;
}

static __always_inline void begin_search(struct python_walk *python, u64 newest_interpreter)
{
	python->interpreter = newest_interpreter;
	python->candidate = 0;
}

/*
 * Goes on with the search, and returns whether it found another state than python->state. It goes by the thread's own
 * number and not by who holds the GIL, so it works for C code that has released that.
 */
__noinline int find_state(struct python_walk *python)
{
	struct python_walk *context;
	u64 before;

	if (!python)
		return false;
	context = python;
	before = python->state;
	bpf_loop(MOST_PYTHON_THREADS, search_step, &context, 0);
	return python->state != before;
}

/* Leaves python->key as it is if the thread has no Python frames. */
static __always_inline void walk_python(struct python_walk *python, u32 space, bool is_recording)
{
	const struct python_layout *layout;
	u64 newest;

	python->space = space;
	python->frames = python->records = python->is_cut = 0;
	layout = bpf_map_lookup_elem(&interpreters, &space);
	if (!layout)
		return;
	python->layout = *layout;
	python->is_recording = is_recording;
	newest = user_word(python->layout.interpreters);
	begin_search(python, newest);
	/*
	 * A thread has a state in each interpreter that it is in. They are listed from the newest to the main one, which is
	 * also the order of their frames unless an interpreter calls an older one.
	 */
	if (newest && user_word(newest + python->layout.interpreter_next)) {
		python->state = 0;
		for (int i = 0; i < MOST_STATES_OF_A_THREAD && find_state(python); i++)
			walk_state(python, python->interpreter != 0);
		return;
	}
	walk_state(python, false);
	/* A thread that C code has started gets a new state each time that it calls Python. */
	if (!python->frames && find_state(python)) {
		python->records = 0;
		walk_state(python, false);
	}
}
