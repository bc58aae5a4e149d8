/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Registers, system calls and page faults on arm64. Its twin is src/arch/aarch64. */
#pragma once

#include "base.h"

enum {
	SYS_rt_sigtimedwait = 137,
	SYS_brk = 214,
	SYS_munmap = 215,
	SYS_mremap = 216,
	SYS_mmap = 222,
	SYS_mprotect = 226,
	SYS_pkey_mprotect = 288,
};

/* Where a signal frame keeps the interrupted registers. */
enum { SIGNAL_BP = 544, SIGNAL_LINK = 552, SIGNAL_SP = 560, SIGNAL_IP = 568 };

static __always_inline struct pt_regs *user_registers(void)
{
	return (struct pt_regs *)bpf_task_pt_regs(bpf_get_current_task_btf());
}

static __always_inline void copy_registers(u64 *to, const struct pt_regs *r)
{
#pragma unroll
	for (int i = 0; i < REG_SP; i++)
		to[i] = r->regs[i];
	to[REG_SP] = r->sp;
}

/* Of the innermost frame. */
static __always_inline struct cursor first_cursor(u64 ip, u64 sp, const u64 *registers)
{
	return (struct cursor){ ip, sp, registers[REG_BP], registers[REG_LINK] };
}

static __always_inline u64 link_register(const u64 *registers)
{
	return registers[REG_LINK];
}

static __always_inline u64 first_argument(const struct pt_regs *r) { return r->regs[0]; }
static __always_inline u64 instruction_pointer(const struct pt_regs *r) { return r->pc; }
static __always_inline u64 stack_pointer(const struct pt_regs *r) { return r->sp; }
static __always_inline u64 return_value(const struct pt_regs *r) { return r->regs[0]; }
static __always_inline long syscall_number(const struct pt_regs *r) { return r->syscallno; }
static __always_inline bool is_64_bit(const struct pt_regs *r) { return !(r->pstate & 0x10); }

/* Where the walk of a thread that is in the kernel begins. */
static __always_inline u64 place_of_entry(const struct pt_regs *r) { return r->pc; }

/* No exit is probed at a conditional branch. */
static __always_inline u32 flag_state(const struct pt_regs *r) { return 0; }

/* A call pushes nothing, so the stack pointer that it is made with stands for the place of its return address. */
#define CALL_PUSHES 0

static __always_inline u64 without_signature(u64 return_address)
{
	return return_address & settings.code_address_mask;
}

/* For a function that has just been entered. */
static __always_inline u64 pending_return(const u64 *registers, u64 slot)
{
	return without_signature(registers[REG_LINK]);
}

/*
 * Given what pthread_self returned, which is a descriptor just below the thread pointer. A program sets that
 * register by itself, and the kernel notes it only when the thread first gives up its processor. Until then the
 * thread is the process's first.
 */
static __always_inline bool is_current_thread(u64 self, bool is_first)
{
	u64 thread_pointer = bpf_get_current_task_btf()->thread.uw.tp_value;

	return thread_pointer ? thread_pointer - self < 4096 : is_first;
}

struct syscall {
	long number;
	u64 arg[5];
};

/* The number is -1 outside a system call, and in a 32-bit one. The first argument is an address, and loses its tag. */
static __always_inline void current_syscall(struct syscall *call)
{
	struct pt_regs *r = user_registers();

	call->number = is_64_bit(r) ? syscall_number(r) : -1;
	call->arg[0] = r->orig_x0 << 8 >> 8, call->arg[1] = r->regs[1], call->arg[2] = r->regs[2];
	call->arg[3] = r->regs[3], call->arg[4] = r->regs[4];
}

#define KERNEL_STACK_BYTES (PAGE_SIZE > 16 * 1024 ? PAGE_SIZE : 16 * 1024)

/* The kernel follows its own frame pointers, which costs little, and it signs the addresses that a search would look for. */
#define RECOGNISES_KERNEL_STACKS false

/* No tracepoint marks the start of a page fault, and a perf counter's event does not say what kind it is. */
#define HAS_FAULT_TRACEPOINTS 0

static __always_inline bool writes_memory(u32 instruction)
{
	const u32 DC_ZVA = 0xd50b7420, LOADS = 1 << 22;

	if ((instruction & ~31) == DC_ZVA || (instruction & 0xfe000000) == 0xe4000000)	/* or a store of SVE's */
		return true;
	if ((instruction & 0x0a000000) != 0x08000000)	/* neither a load nor a store */
		return false;
	if ((instruction & 0x3b000000) == 0x18000000)	/* a load relative to the instruction */
		return false;
	if ((instruction & 0x3f200c00) == 0x38200000)	/* an atomic update, unless it is ldapr */
		return (instruction & 0xfc00) != 0xc000;
	if ((instruction & 0x3f207c00) == 0x08207c00)	/* cas and casp */
		return true;
	if ((instruction & 0x3b200c00) == 0x19000400)	/* memset, or memcpy, whose side is not known */
		return (instruction >> 22 & 3) == 3;
	if ((instruction & 0x1c000000) == 0x18000000)	/* one general register, which may be loaded with its sign */
		return !(instruction >> 22 & 3);
	return !(instruction & LOADS);
}

/* Whether the fault at this address is a write's, going by the instruction that caused it. */
static __always_inline bool is_write_fault(struct bpf_perf_event_data *ctx)
{
	u64 ip = ctx->regs.pc;
	u32 instruction = 0;

	/* If the instruction cannot be read, it is the instruction itself that is missing. */
	if ((s64)ip < 0)
		bpf_probe_read_kernel(&instruction, sizeof(instruction), (void *)ip);
	else
		bpf_probe_read_user(&instruction, sizeof(instruction), (void *)ip);
	return ip != ctx->addr && writes_memory(instruction);
}

/* Code in anonymous memory has no rules, and is taken to keep a frame pointer. */
static __always_inline struct rule rule_of_anonymous_code(u64 return_address)
{
	return (struct rule){};
}
