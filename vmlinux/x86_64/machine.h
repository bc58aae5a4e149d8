/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The part of vmlinux.h that is x86-64's own. */

struct pt_regs {
	unsigned long r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di;
	unsigned long orig_ax, ip, cs, flags, sp, ss;
};
typedef struct pt_regs bpf_user_pt_regs_t;

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct thread_info { u32 status; };
struct thread_struct { unsigned long fsbase; };
#pragma clang attribute pop
