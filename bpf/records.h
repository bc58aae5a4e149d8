/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Every type that crosses between BPF and Rust. Rust takes them from the skeleton. */
#pragma once

#include "rule.h"
#include "stub_layout.h"

enum selection { SELECT_ALL, SELECT_PIDS, SELECT_TREES, SELECT_NAME, SELECT_CGROUP };

/* Fixed before loading, so the verifier drops the code that a run does not need. */
struct settings {
	u64 seed[2];		/* keys the stack hash */
	u64 odd[8];		/* random multipliers, for fingerprints */
	u64 ring_size, ring_credit;
	u64 cgroup;
	u64 min_size, max_size, sample;
	u64 slower_ns;
	u64 tick_ns;		/* of a jiffy */
	u64 code_address_mask;	/* the bits of a return address that are not its signature */
	u32 selection;
	u32 max_depth;
	u32 name_length;
	u32 page_shift;
	u64 possible_cpus;
	u8 count_in_kernel;	/* add weights to the stack table; no record per event */
	u8 times_faults;	/* malloc-stacks: also add up each stack's time in faults */
	u8 major_only, mappings, events_as_one, by_file;
	u8 lock_has_path;	/* see compat.h */
	u8 has_thread_array;	/* see threads.h */
	u8 has_spares;		/* see skips.h */
	u8 weighs_faults;	/* malloc-stacks: that is the source */
	u8 user_stacks;		/* a kernel allocation's stack goes on into the process */
	u8 reserved[5];
	u8 name[256];
};

/* Changed by user space while the programs run. */
struct gate {
	u32 tracing;
	u32 stacks_full;
	u32 has_python;		/* any target has had an interpreter */
	u32 python_round;	/* see sent_code in python.h */
	u32 generating_runtimes;	/* how many have been entered; see generated.h */
	u32 excerpt_round;
	u32 forking_ptracer;	/* the tool's thread whose next child is the ptracer */
};

enum counter {
	COUNT_EVENTS,		/* roughly; for the status line */
	COUNT_PROBE_NS,		/* roughly; for the overhead brake */
	COUNT_UNWINDS,		/* likewise; of kernel stacks */
	COUNT_WALKS,		/* roughly; of user stacks that were not recognised */
	COUNT_PERF_RUNS,	/* exactly; compared with the perf counters */
	COUNT_FAULT_ENDS,	/* of the targets' faults whose start was counted */
	COUNT_FAULT_STARTS,
	COUNT_OVERFLOW_EVENTS,
	COUNT_OVERFLOW_COUNT,
	COUNT_OVERFLOW_BYTES,
	COUNT_OVERFLOW_NS,
	COUNT_ESCAPES,		/* jumps out of an allocator function, to code that cannot be known beforehand */
	COUNT_ESCAPES_FOLLOWED,	/* those of them that led to another allocator function */
	COUNT_RELEASE_ALL,
	COUNT_UNTRACED_CHILDREN,
	LOST_RING,
	LOST_THREAD,
	LOST_PROCESS,
	LOST_NOTICE,
	LOST_FILE,
	LOST_COMMAND,
	LOST_RESULT,
	LOST_FAULT_START,
	LOST_CALLER,
	LOST_AUDIT,
	LOST_SAMPLE,
	COUNTER_END,
};

/* What a skip of a hook loses, and whether that can concern a target when another process's thread is running. */
enum skip_kind { SKIP_ANYONES_EVENT, SKIP_ANYONES_NAME, SKIP_OWN_EVENT, SKIP_OWN_CODE, SKIP_KINDS };
enum skip_limit { MOST_WATCHED = 16 };

/* Of one CPU. skips.h explains them. */
struct skips {
	u64 mark;
	u64 of_targets[SKIP_KINDS], of_others[SKIP_KINDS], made_good[SKIP_KINDS];
	u64 charged[MOST_WATCHED];
};

enum record_kind {
	RECORD_PROCESS,
	RECORD_FILE,
	RECORD_CODE,
	RECORD_FRAMES,
	RECORD_BYTES,
	RECORD_DISPLACED,
	RECORD_REGISTERS,
	RECORD_STACK,
	RECORD_BLOCK,
	RECORD_RANGE,
	RECORD_TICKET,
	RECORD_STAMP,
	RECORD_CODE_LOST,
	RECORD_WAKE,
	RECORD_FAULT,
	RECORD_PYTHON_FRAME,
	RECORD_PYTHON_TEXT,
	RECORD_GENERATED_FRAME,
	RECORD_EXCERPT,
};

/* Processes */

enum process_state { PROCESS_ARMED, PROCESS_TRACED, PROCESS_LEFT };

enum column {
	COLUMN_ALLOC,
	COLUMN_FREE,
	COLUMN_CACHE_ADD,
	COLUMN_CACHE_DEL,
	COLUMN_FILE_FAULT,
	COLUMN_FILE_COW,
	COLUMN_KERNEL_UNMAP,
	COLUMN_USER_UNMAP,
	COLUMN_END,
};

struct process {
	u32 serial;		/* never reused, unlike the PID */
	u32 pid;		/* in the tool's namespace; 0 outside it */
	u32 space;		/* names the address space */
	u32 epoch;		/* new whenever an address may hold other code than before */
	u32 listed_epoch;	/* the last epoch whose code mappings were sent */
	u16 state;
	u8 exited;
	u8 has_hidden_code;	/* mprotect has taken some away since code was last mapped */
	u64 code_pages;
	u64 journal;		/* the address of its journal_controls, once its stub has trapped */
	u64 probe_ns;		/* roughly, what allocator probes have cost it */
	u8 comm[16];
	u64 columns[COLUMN_END];
};

enum change {
	CHANGE_JOIN,
	CHANGE_FORK,
	CHANGE_EXEC,
	CHANGE_RENAME,
	CHANGE_CODE_MAPPED,
	CHANGE_CODE_MOVED,	/* other memory has taken the place of the program's code */
	CHANGE_THREAD_EXIT,	/* while others go on */
	CHANGE_EXIT,
	CHANGE_LEAVE,
	CHANGE_REAPED,
};

struct process_record {
	u32 kind, change;
	u32 old_space;		/* of a fork, the parent's; of an exec, the one given up */
	u32 exited_tid;		/* of CHANGE_THREAD_EXIT */
	u32 exit_code;		/* of CHANGE_EXIT, as wait gives it */
	u32 is_oom_victim;
	u16 by_other_thread;	/* an exec by another thread than the first */
	u16 held;		/* the thread is about to stop for us */
	u32 file;		/* of CHANGE_CODE_MAPPED */
	struct process process;
};

/* Files */

enum file_id {
	FILE_NONE,
	FILE_VDSO,
	FILE_HEAP,
	FILE_STACK,
	FILE_UNKNOWN,
	FILE_SHARED,		/* shared memory with no name */
	FILE_GENERATED,		/* only of a frame: a runtime has claimed it */
	FILE_FIRST = 16,
	FILE_FIRST_FROM_USER = 1 << 30,
};

/* Tells files apart. key_by_content and key_by_inode each fill some fields, and leave the rest zero. */
struct file_key {
	u64 inode, size;
	s64 mtime;
	u32 mtime_nsec;
	u32 device, generation;
	u32 reserved;
};

struct file_entry {
	u32 id;
	u32 rows;
	u16 ready;		/* its unwind table is in the map */
	u16 needs_tool;		/* user space has to act when a process maps it */
	u32 code_offset;	/* of its first byte of code */
};

/* What was last sent of a file of data. */
struct file_name {
	struct file_key key;
	u64 inode;		/* its address, when it was last seen */
	u64 own_hash, path_hash;
	u64 is_deleted;
};

#define PATH_BYTES 1024

struct file_record {
	u32 kind, id, pid, device;
	u64 start, end;
	u64 inode;
	struct file_key key;
	u32 length;
	u32 length_in_root;	/* the part that lies below the process's root */
	u32 whole;
	u32 is_deleted;
	u8 names[PATH_BYTES + 256];	/* NUL-terminated components, the file's own first */
};

struct code_record {
	u32 kind, space, file, offset;
	u64 is_moved;		/* a copy of the program's code; `offset` is from the first byte of that */
	u64 start, end;
};

/* Unwinding */

struct row {
	u32 start;		/* offset in the file */
	struct rule rule;
};

#define CHUNK_ROWS 160		/* with its key and header, one 2 KiB allocation */

struct chunk_key { u32 file, index; };
struct chunk { struct row rows[CHUNK_ROWS]; };

/* Stacks */

enum stack_end {
	END_COMPLETE,
	END_TOO_DEEP,
	END_NO_RULE,
	END_UNSUPPORTED_RULE,
	END_UNREADABLE,
	END_NOT_CODE,
	END_NO_TABLE,
	END_NOT_64_BIT,
	END_DEFERRED,		/* user space goes on from the registers and bytes sent */
	END_WALKING,
};

enum stack_flag {
	STACK_NESTED = 1,	/* inside the thread's last allocator call */
	STACK_FORWARDED = 2,	/* called by the operator new that was that call */
	STACK_EXACT = 8,	/* the next address is an instruction's, not a return address */
	STACK_ENTRY = 16,	/* the innermost frame is at a function's first instruction */
	STACK_IN_TABLE = 32,
	STACK_PAST_SIGNAL = 64,
	STACK_INTERPRETED_CUT = 128,	/* its interpreted frames do not reach the outermost */
	STACK_FOR_STUB = 256,
	STACK_UNDER_STUB = 512,	/* its process has one */
	STACK_GUESSED = 1024,	/* a frame had no rule, and its frame pointer was followed */
};

enum stack_id { STACK_OVERFLOW, STACK_UNTRACKED, STACK_FIRST };

struct frame {
	u64 address, sp;
	u32 file;
	u32 offset;		/* in the file; the top bit is FRAME_EXACT */
};

enum frame_flag { FRAME_EXACT = 1u << 31 };

enum kernel_limit { KERNEL_DEPTH = 127 };

#define CHUNK_FRAMES 32

struct frames_record {
	u32 kind, tid, first, count;
	struct frame frames[CHUNK_FRAMES];
};

/* Followed by a copy of the target's memory at `address`. */
struct bytes_record {
	u32 kind, tid;
	u64 address;
};

/* A return probe has put the kernel's trampoline in the place of a call's return address. */
struct displaced_record {
	u32 kind, tid;
	u64 slot, trampoline, original;
};

/* For a walk that is deferred at its first frame, whose rule may name any register. */
struct registers_record {
	u32 kind, tid;
	u64 registers[REG_COUNT];
};

struct stack_key { u64 hash[2]; };

/* Filed under the first half of the hash, as a short key is quicker to find. */
struct stack_value { u64 id, count, bytes, second_half, time_ns; };

/* Followed by the kernel frames. The user frames came before it, under the same tid. */
struct stack_record {
	u32 kind, tid, space, depth, end, flags;
	u32 interpreted_records, generated_records;
	struct stack_key key;
	struct stack_value first;	/* the id, and the weight of the event that sent this */
	struct cursor cursor;
	u32 memory;			/* a memory_kind */
	u8 cache[44];			/* its name */
};

/* Kernel memory */

/* Those from MEMORY_PAGES on are whole pages. */
enum memory_kind {
	MEMORY_NONE,
	MEMORY_SLAB,
	MEMORY_VMALLOC,
	MEMORY_PERCPU,
	MEMORY_PAGES,
	MEMORY_PAGE_TABLES,
	MEMORY_SHARED,
	MEMORY_PIPES,
	MEMORY_SOCKETS,
	MEMORY_HUGETLB,
	MEMORY_COMPRESSED,
};

/* What a landmark can mean, besides a kind of memory. */
enum landmark_meaning {
	LANDMARK_NOT_TRACKED = 32,	/* its pages are tracked in another form, or are not the kernel's */
	LANDMARK_OTHER_WORK,		/* the frames beyond it say nothing of the page */
	LANDMARK_NO_PROCESS,		/* an interrupt, or other work that is not for the running process */
	LANDMARK_THREAD,		/* the thread's own work, even if an interrupt's frames lie beyond */
};

enum kernel_memory_limit { MOST_LANDMARKS = 256, MOST_QUESTIONS = 256, MOST_FREE_OBJECTS = 8192 };

struct landmark { u64 start; u32 bytes, meaning; };
struct landmarks { struct landmark functions[MOST_LANDMARKS]; };

enum slab_topic { TOPIC_PAGE, TOPIC_CPU, TOPIC_NODE };

struct slab_question {
	u64 subject;		/* a page's address, or a cache */
	u32 topic, index;	/* of the CPU or the node */
	u64 cache, first_object;	/* these four are the answer for a page */
	u32 stride, is_no_slab;
};

struct slab_audit {
	u32 asked, answered;
	u64 found, last_slab;
	struct slab_question questions[MOST_QUESTIONS];
	u64 free_objects[MOST_FREE_OBJECTS];
};

/* Generated code; generated.h explains these. */

enum generating_runtime { RUNTIME_JAVA, RUNTIME_V8 };

struct generated_frame_record {
	u32 kind, tid, index, runtime;
	u64 sp, function, file, position;
};

/* A piece of an excerpt. It is sent only as far as its bytes go. */
struct excerpt_record {
	u16 kind, part;
	u32 space;
	u64 identity;
	u32 start, total;
	u8 bytes[512];
};

/* Java; src/runtimes/java/layout.rs says what these are. */

enum java_part { JAVA_CLASS, JAVA_NAME, JAVA_FILE, JAVA_LINES, JAVA_HEAD };
enum java_limit { MOST_CODE_HEAPS = 3, JAVA_ABSENT = 0xffff };

/* An address: the pointer in a blob at `base`, or else the blob's own, plus any integer at `offset`. */
struct java_place { u16 base, offset; };

struct java_code_heap { u64 start, end, segment_map, segment_shift; };

struct java_layout {
	/* The addresses of the JVM's variables. */
	u64 heaps_at, interpreter_at, call_stub_return_at, shared_start_at, shared_end_at;
	/* BPF fills these in from them. */
	struct java_code_heap heaps[MOST_CODE_HEAPS];
	u64 interpreter_start, interpreter_bytes, call_stub_return, shared_start, shared_bytes, has_run_java;
	struct java_place code, pc_descs, pc_descs_end, scopes, metadata, deopt_handler, handle_deopt_handler;
	u16 array_length, array_data, queue_start, queue_bytes;
	u16 heap_start, heap_end, heap_segment_map, heap_segment_shift, block_bytes;
	u16 blob_name, blob_bytes, blob_header_bytes, blob_frame_words, blob_frame_built;
	u16 nmethod_bytes, blob_method, blob_compilation, blob_original_pc, pc_desc_bytes, excluded_bytes;
	u16 const_method, method_bytes, method_pool, method_words, method_flags, method_code_bytes, method_name;
	u16 pool_bytes, pool_holder, pool_file, class_name, symbol_length, symbol_body;
	u16 bytecode_register;
	s16 bytecode_slot;
	u16 reserved[3];
};

/* V8; v8.h explains these. */

/* src/runtimes/node/layout.rs says what these are. */
struct v8_layout {
	u32 builtins_start, builtins_bytes;
	u16 first_function_type, function_types, shared_type, script_type, debug_info_type, scope_type;
	u16 bytecode_type, interpreter_data_type, bytes_type, trusted_bytes_type, code_type, stream_type;
	u16 function_shared, shared_name, shared_script, shared_number, scope_variables;
	u16 bytecode_header, bytecode_positions, stream_header, code_deopt, code_positions, code_flags, code_bytes;
	u16 deopt_literals, deopt_number, deopt_shared, deopt_inlining, baseline_kind, maglev_kind, wasm_marker, unused;
};

/* The upper half of a frame's position. */
enum v8_tier { V8_UNPLACED, V8_WASM, V8_INTERPRETED, V8_BASELINE, V8_OPTIMISED, V8_MAGLEV };

/* A source is a v8_note, and the part after that has the start of the text. A name has two such for each piece. */
enum v8_part {
	V8_PART_POSITIONS, V8_PART_INLINING, V8_PART_BYTECODE, V8_PART_CODE_SIZES,
	V8_PART_SAFEPOINTS, V8_PART_DEOPT, V8_PART_TRANSLATIONS,
	V8_PART_SOURCE, V8_PART_SOURCE_TEXT, V8_PART_NAME,
};

/* Where a text is, and which script it belongs to. The length is in characters, and the width is that of one. */
struct v8_note {
	u64 script, address;
	u32 length, width;
	s32 line_offset;
	u32 pieces;		/* of the name that this is a piece of */
};

/* Python */

/* src/runtimes/python/layout.rs says what these are. Each "bytes" is how much of a structure to copy. */
struct python_layout {
	u64 interpreters;
	u32 interpreter_next, interpreter_threads;
	u32 state_bytes, state_next, state_thread, state_frame, state_c_frame;
	u32 c_frame_frame, c_frame_previous;
	u32 frame_bytes, frame_previous, frame_code, frame_instruction, frame_is_entry, frame_owner;
	u32 code_bytes, code_name, code_file, code_lines, code_first_line, code_serial, code_start;
	u32 ascii_data, wide_data;
};

/* `place` is the frame's instruction, or if there is no code, an address on the C stack. */
struct python_frame_record {
	u32 kind, tid, index, first_line;
	u64 code, place;
};

enum code_part { PART_NAME, PART_FILE, PART_LINES };

struct python_text_record {
	u8 kind, part;
	u16 width;
	u32 space;
	u64 code;
	u32 start, length;
	u8 bytes[512];
};

/* Allocator probes */

enum role {
	ROLE_RELEASE,
	ROLE_RELEASE_CHAIN,	/* a linked list, whose links are at the offset in `count` */
	ROLE_RELEASE_ALL,	/* mi_heap_destroy: blocks that cannot be told */
	ROLE_UNREADABLE,	/* may hand out a block that cannot be told */
	ROLE_EXIT,		/* the result is in `pointer` */
	ROLE_ESCAPE,		/* a jump to code whose return is not probed */
	ROLE_RESIZE,
	ROLE_RESIZE_OR_FREE,	/* reallocf: failure frees the block */
	ROLE_RESIZE_IN_PLACE,	/* xallocx: returns the size reached */
	ROLE_RESIZE_INTO,	/* reallocarr: the address is at `pointer`, before and after */
	ROLE_ALLOCATE,
	ROLE_ALLOCATE_INTO,	/* posix_memalign: stores the address at `pointer` */
	ROLE_FORWARD,
	ROLE_MEASURE,		/* malloc_usable_size */
};

enum site_register { NO_REGISTER = 255 };

struct site {
	u8 role;
	u8 size, count, pointer;	/* DWARF register numbers */
	u8 tail_calls;			/* may jump to another allocator function */
	u8 entry_distance;
	u16 stack_distance;		/* from the stack pointer up to the return address */
	u32 cost_ns;			/* to the target */
	u32 when;			/* exits: the flag states in which this path is taken */
	u32 sizing;
};

enum block_event {
	BLOCK_ALLOCATED,
	BLOCK_FREED,
	BLOCK_RESIZING,		/* the old block may be handed out before the call returns */
	BLOCK_RESIZED,
	BLOCK_KEPT,		/* the resize failed */
	BLOCK_MEASURED,
	BLOCK_PAGES_FREED,	/* the kernel's */
};

enum range_event {
	RANGE_MAPPED,
	RANGE_REPLACED,		/* by a mapping that is not heap */
	RANGE_LEAVING,
	RANGE_LEFT,
	RANGE_KEPT,
	RANGE_MOVED,
	RANGE_COPIED,		/* moved, with the old range left mapped */
	RANGE_BREAK,		/* gained by brk */
};

/* A free is sent as the part before `size`, and only a resize has the last field. */
struct block_record {
	u8 kind, event;
	u16 slack;		/* bytes that the program may use beyond its request */
	u32 space;
	u64 address;
	u64 size;
	u32 stack, tid;
	u64 old_address;
};

/* The stack of a call at which the stub has trapped. The call itself is in the journal. */
struct ticket_record {
	u8 kind, is_nested;
	u16 reserved;
	u32 space, ticket, stack;
	u64 sp, top;		/* the stack can be read between these; `top` is 0 unless the stub asked */
};

struct journal_record {
	u32 kind, space;
	u64 stamp;
};

struct range_record {
	u8 kind, event;
	u16 in_allocator;	/* whether it was mapped inside an allocator call */
	u32 space;
	u64 address, size;
	u32 stack, tid;
};

struct fault_record {
	u8 kind, write, major, reserved;
	u32 file;
	u32 pid, tid;
	u64 time_ns, elapsed_ns, address, offset;
	u8 comm[16];
};

/* Only types that a variable names reach the skeleton. */
#define EXPORT(tag, name) const tag name *const export_##name = 0
EXPORT(enum, selection);
EXPORT(enum, counter);
EXPORT(enum, skip_kind);
EXPORT(enum, skip_limit);
EXPORT(enum, record_kind);
EXPORT(enum, process_state);
EXPORT(enum, column);
EXPORT(enum, change);
EXPORT(enum, file_id);
EXPORT(enum, rule_kind);
EXPORT(enum, saved_slot);
EXPORT(enum, stack_end);
EXPORT(enum, stack_flag);
EXPORT(enum, stack_id);
EXPORT(enum, frame_flag);
EXPORT(enum, kernel_limit);
EXPORT(enum, memory_kind);
EXPORT(enum, landmark_meaning);
EXPORT(enum, kernel_memory_limit);
EXPORT(enum, slab_topic);
EXPORT(enum, role);
EXPORT(enum, sizing);
EXPORT(enum, site_register);
EXPORT(enum, block_event);
EXPORT(enum, range_event);
EXPORT(struct, process_record);
EXPORT(struct, file_record);
EXPORT(struct, code_record);
EXPORT(struct, frames_record);
EXPORT(struct, bytes_record);
EXPORT(struct, displaced_record);
EXPORT(struct, stack_record);
EXPORT(struct, registers_record);
EXPORT(struct, block_record);
EXPORT(struct, range_record);
EXPORT(struct, ticket_record);
EXPORT(struct, journal_record);
EXPORT(struct, fault_record);
EXPORT(enum, generating_runtime);
EXPORT(struct, generated_frame_record);
EXPORT(struct, excerpt_record);
EXPORT(enum, java_part);
EXPORT(enum, java_limit);
EXPORT(struct, v8_layout);
EXPORT(enum, v8_tier);
EXPORT(enum, v8_part);
EXPORT(struct, v8_note);
EXPORT(enum, code_part);
EXPORT(struct, python_frame_record);
EXPORT(struct, python_text_record);
EXPORT(enum, stub_role);
EXPORT(enum, stub_mode);
EXPORT(enum, stub_limit);
EXPORT(struct, stub_header);
EXPORT(struct, stub_data);
EXPORT(enum, journal_limit);
EXPORT(enum, journal_kind);
EXPORT(enum, journal_stack);
EXPORT(enum, journal_step);
EXPORT(struct, stub_journal);
EXPORT(struct, stub_trap);
EXPORT(enum, stub_trap_kind);
