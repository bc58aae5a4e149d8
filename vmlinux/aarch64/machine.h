/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The part of vmlinux.h that is arm64's own. */

struct user_pt_regs { u64 regs[31], sp, pc, pstate; };
typedef struct user_pt_regs bpf_user_pt_regs_t;

struct pt_regs {
	u64 regs[31], sp, pc, pstate;
	u64 orig_x0;
	s32 syscallno;
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct thread_info { unsigned long flags; };
struct thread_struct { struct { unsigned long tp_value; } uw; };
#pragma clang attribute pop
