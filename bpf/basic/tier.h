/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The basic tier: what stands in for the parts of BPF that came after Linux 5.10.
 *
 * An old verifier refuses an instruction that it does not know even where that is never reached. So a tool's program is
 * compiled once more for such kernels, with this folder in the place of bpf/full. src/bpf/kernel/needs.rs chooses.
 */
#pragma once

#define IS_BASIC 1

/* The current task is only a number to the verifier, so a helper has to read each of its fields. */
#define bpf_get_current_task_btf() ((struct task_struct *)bpf_get_current_task())
#define FIELD(...) BPF_CORE_READ(__VA_ARGS__)
#define COPY_FIELD(to, from) bpf_probe_read_kernel(to, sizeof(to), from)

/* A global function can take only numbers. A static one is verified anew for each call. */
#define TAKES_POINTERS static __noinline __attribute__((unused))

/* A map that allocates as it goes could deadlock inside the kernel's allocators, and is refused or warned of. */
#define BPF_F_NO_PREALLOC 0

/* The verifier goes through each turn of a loop. So a turn's work goes into a global function, which it
 * checks once, and a longer loop has to be nested in such functions. */
#define MOST_TURNS 256
#define IN_LOOP __noinline
#define bpf_loop(turns, body, context, flags)                                                              \
	({                                                                                                 \
		_Pragma("nounroll") for (u32 turn = 0; turn < MOST_TURNS && turn < (turns); turn++) {      \
			if (body(turn, context))                                                           \
				break;                                                                     \
		}                                                                                          \
	})

/*
 * The only atomic instruction adds, and returns nothing. But if a counter has risen by just one between two looks at it,
 * that one is ours, and nobody else can find the same.
 */
static __always_inline u32 take_number(volatile u32 *counter)
{
	u32 number = 0;

#pragma nounroll
	for (int attempt = 0; attempt < 16; attempt++) {
		number = *counter;
		__sync_fetch_and_add(counter, 1);
		if (*counter == number + 1)
			break;
	}
	return number;
}
#define TAKE_NUMBER(counter) take_number(&(counter))

/* Its one user is ready for a figure that two CPUs have spoilt. */
#define __sync_lock_test_and_set(place, value) ({ typeof(*(place)) old = *(place); *(place) = (value); old; })

/* Where on its kernel stack a task has the registers with which it entered the kernel. gains.h finds that out. */
u64 registers_offset;

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__type(key, u32);
	__type(value, struct pt_regs);
	__uint(max_entries, 1);
} registers_copy SEC(".maps");

struct pt_regs no_registers;

static __always_inline struct pt_regs *copy_of_registers(struct task_struct *task)
{
	u32 zero = 0;
	struct pt_regs *copy = bpf_map_lookup_elem(&registers_copy, &zero);

	if (!copy)
		return &no_registers;
	bpf_probe_read_kernel(copy, sizeof(*copy), FIELD(task, stack) + registers_offset);
	return copy;
}
#define bpf_task_pt_regs(task) copy_of_registers(task)
