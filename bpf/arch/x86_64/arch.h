/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Registers, system calls and page faults on x86-64. Its twin is src/arch/x86_64. */
#pragma once

#include "base.h"

enum {
	SYS_mmap = 9,
	SYS_mprotect = 10,
	SYS_munmap = 11,
	SYS_brk = 12,
	SYS_mremap = 25,
	SYS_clone = 56,
	SYS_rt_sigtimedwait = 128,
	SYS_pkey_mprotect = 329,
	SYS_clone3 = 435,
};

/* Where a signal frame's ucontext keeps the interrupted registers. */
enum { SIGNAL_BP = 120, SIGNAL_BX = 128, SIGNAL_SP = 160, SIGNAL_IP = 168 };

static __always_inline struct pt_regs *user_registers(void)
{
	return (struct pt_regs *)bpf_task_pt_regs(bpf_get_current_task_btf());
}

/* In DWARF's order. */
static __always_inline void copy_registers(u64 *to, const struct pt_regs *r)
{
	to[0] = r->ax, to[1] = r->dx, to[2] = r->cx, to[3] = r->bx;
	to[4] = r->si, to[5] = r->di, to[6] = r->bp, to[7] = r->sp;
	to[8] = r->r8, to[9] = r->r9, to[10] = r->r10, to[11] = r->r11;
	to[12] = r->r12, to[13] = r->r13, to[14] = r->r14, to[15] = r->r15;
}

/* Of the innermost frame. */
static __always_inline struct cursor first_cursor(u64 ip, u64 sp, const u64 *registers)
{
	return (struct cursor){ ip, sp, registers[REG_BP], registers[REG_BX] };
}

static __always_inline u64 link_register(const u64 *registers)
{
	return 0;
}

static __always_inline u64 first_argument(const struct pt_regs *r) { return r->di; }
static __always_inline u64 instruction_pointer(const struct pt_regs *r) { return r->ip; }
static __always_inline u64 stack_pointer(const struct pt_regs *r) { return r->sp; }
static __always_inline u64 return_value(const struct pt_regs *r) { return r->ax; }
static __always_inline long syscall_number(const struct pt_regs *r) { return r->orig_ax; }
static __always_inline bool is_64_bit(const struct pt_regs *r) { return (u16)r->cs == 0x33; }

/*
 * Where the walk of a thread that is in the kernel begins. glibc's rules for clone end before its system call, since
 * they would be wrong for the new thread. So that walk begins in the instruction before.
 */
static __always_inline u64 place_of_entry(const struct pt_regs *r)
{
	long number = syscall_number(r);

	return number == SYS_clone || number == SYS_clone3 ? r->ip - 3 : r->ip;
}

/* The bytes of a return address. */
#define CALL_PUSHES 8

/* For a function that has just been entered. */
static __always_inline u64 pending_return(const u64 *registers, u64 slot)
{
	u64 address = 0;

	bpf_probe_read_user(&address, sizeof(address), (void *)slot);
	return address;
}

/* Given what pthread_self returned, which is the thread pointer. */
static __always_inline bool is_current_thread(u64 self, bool is_first)
{
	return self == bpf_get_current_task_btf()->thread.fsbase;
}

/* The carry, parity, zero, sign and overflow flags, packed into five bits. */
static __always_inline u32 flag_state(const struct pt_regs *r)
{
	u32 f = r->flags;

	return (f & 1) | (f >> 1 & 2) | (f >> 4 & 12) | (f >> 7 & 16);
}

/* A PLT entry has pushed one word once it is 11 bytes in. */
static __always_inline u64 plt_frame_size(u64 ip)
{
	return (ip & 15) >= 11 ? 16 : 8;
}

struct syscall {
	long number;
	u64 arg[5];
};

/* The number is -1 outside a system call, and in a 32-bit one. */
static __always_inline void current_syscall(struct syscall *call)
{
	const u32 TS_COMPAT = 2;
	struct pt_regs *r = user_registers();

	call->number = FIELD(bpf_get_current_task_btf(), thread_info.status) & TS_COMPAT ? -1 : syscall_number(r);
	call->arg[0] = r->di, call->arg[1] = r->si, call->arg[2] = r->dx;
	call->arg[3] = r->r10, call->arg[4] = r->r8;
}

#define KERNEL_STACK_BYTES (16 * 1024)
#define RECOGNISES_KERNEL_STACKS true
#define HAS_FAULT_TRACEPOINTS 1

/*
 * Code in anonymous memory has no rules, and is taken to keep a frame pointer. The trampolines of Python's -X perf
 * keep none before 3.14, but what they do after their call shows where their return address is.
 */
static __always_inline struct rule rule_of_anonymous_code(u64 return_address)
{
	const u64 ADD_8_TO_RSP_AND_RETURN = 0xc308c48348;
	u64 code = 0;

	bpf_probe_read_user(&code, 5, (void *)return_address);
	if (code != ADD_8_TO_RSP_AND_RETURN)
		return (struct rule){};
	return (struct rule){ 16, RULE_OFFSET, REG_SP, SLOT_UNCHANGED, SLOT_UNCHANGED };
}
