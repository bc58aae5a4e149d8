// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * The stub's assembly. A caller in the allocator's own file may rely on any register that the real function
 * happens to keep, so all of this keeps every register but the flags, x16 and x17.
 */
#include "stub_layout.h"

	.macro function name
	.globl \name
	.hidden \name
	.type \name, %function
	.balign 16
\name:
	.cfi_startproc
	.endm

	.macro finish name
	.cfi_endproc
	.size \name, . - \name
	.endm

	.section .header, "a"
	.globl memtap_header
	.hidden memtap_header
	.balign 8
memtap_header:
	.skip 15 * 1024

/* Each function's own few instructions go here; glue.rs writes them. */
	.section .glue, "ax"
	.balign 64
	.globl memtap_glue
	.type memtap_glue, %function
memtap_glue:
	.skip 32 * 1024
	.size memtap_glue, . - memtap_glue

	.text

/*
 * These two are called with x0 and x30 saved on the stack, and set the flags to "higher" if the call can go straight on.
 *
 * This one subtracts the size in x0, and one byte more, from a counter. The counter is chosen by the stack
 * pointer, so it needs no thread-local storage, and it seldom has two threads. If they race, a call goes uncounted.
 * The loader's calls never go straight on; recognition.h says why.
 */
function memtap_count
	ldr x16, [sp, 8]
	ldr x17, memtap_header + STUB_HEADER_LOADER
	sub x16, x16, x17
	ldr x17, memtap_header + STUB_HEADER_LOADER + 8
	cmp x16, x17
	b.ls 1f
	ldr x17, memtap_header + STUB_HEADER_DATA
	add x17, x17, STUB_CONTROL_OFFSET
	ldrb w17, [x17, STUB_CONTROL_EVERY_RELEASE]
	mov w16, 1
	cmp w16, w17
	b.ls 1f
	add x16, sp, 16
	lsr x16, x16, 16
	movz w17, STUB_SHORT_HASH & 0xffff
	movk w17, STUB_SHORT_HASH >> 16, lsl 16
	mul w16, w16, w17
	lsr w16, w16, 32 - STUB_COUNTER_BITS
	ldr x17, memtap_header + STUB_HEADER_DATA
	add x16, x17, x16, lsl STUB_COUNTER_SHIFT
	ldr x17, [x16]
	subs x17, x17, x0
	b.ls 1f
	sub x17, x17, 1
	str x17, [x16]
1:	ret
finish memtap_count

/* This one finds whether the release of the address in x0 may have to be told. */
function memtap_filter
	lsr x16, x0, 10
	movz w17, STUB_SHORT_HASH & 0xffff
	movk w17, STUB_SHORT_HASH >> 16, lsl 16
	mul w16, w16, w17
	lsr w16, w16, 32 - STUB_FILTER_BITS
	add w0, w16, w0, lsr 4
	and w0, w0, (1 << STUB_FILTER_BITS) - 1
	ldr x17, memtap_header + STUB_HEADER_DATA
	add x16, x17, STUB_CONTROL_OFFSET
	ldrb w16, [x16, STUB_CONTROL_EVERY_RELEASE]
	add x17, x17, x0
	add x17, x17, STUB_FILTER_OFFSET
	ldrb w17, [x17]
	orr w17, w17, w16
	mov w0, 1
	cmp w0, w17
	ret
finish memtap_filter

/* The kernel emulates this instruction, which is much cheaper than to step over it. */
function memtap_trap
	ret
finish memtap_trap

	.macro every_register do
	\do x0, x1, [sp]
	\do x2, x3, [sp, 8 * 2]
	\do x4, x5, [sp, 8 * 4]
	\do x6, x7, [sp, 8 * 6]
	\do x8, x9, [sp, 8 * 8]
	\do x10, x11, [sp, 8 * 10]
	\do x12, x13, [sp, 8 * 12]
	\do x14, x15, [sp, 8 * 14]
	\do x19, x20, [sp, 8 * 19]
	\do x21, x22, [sp, 8 * 21]
	\do x23, x24, [sp, 8 * 23]
	\do x25, x26, [sp, 8 * 25]
	\do x27, x28, [sp, 8 * 27]
	\do x29, x30, [sp, 8 * 29]
	.endm

/*
 * The stub's copies of registers would stay below the stack pointer, and could later make a lost block look reachable.
 * This changes only x17.
 */
	.macro wipe_stack_if_asked
	ldr x17, memtap_header + STUB_HEADER_DATA
	add x17, x17, STUB_CONTROL_OFFSET
	ldrb w17, [x17, STUB_CONTROL_WIPES_STACK]
	cbz w17, 1f
	.rept STUB_STACK_WORDS / 2
	stp xzr, xzr, [sp, -16]!
	.cfi_adjust_cfa_offset 16
	.endr
	add sp, sp, 8 * STUB_STACK_WORDS
	.cfi_adjust_cfa_offset -8 * STUB_STACK_WORDS
1:
	.endm

/* Entered in the place of the function, with its index in x16. Its frame is a struct stub_call. */
function memtap_intercept
	sub sp, sp, STUB_CALL_BYTES
	.cfi_def_cfa_offset STUB_CALL_BYTES
	every_register stp
	.cfi_rel_offset x30, 8 * 30
	mov x0, sp
	mov x1, x16
	bl memtap_before
	every_register ldp
	ldr x17, [sp, 8 * STUB_SP]
	ldr x16, [x17, -8]
	mov sp, x17
	.cfi_def_cfa_offset 0
	.cfi_restore x30
	wipe_stack_if_asked
	br x16
finish memtap_intercept

/* Called from the borrowed frame, and returns to that frame's caller. The stack pointer only ever moves below the frame. */
function memtap_returned
	ldr x16, memtap_header + STUB_HEADER_FRAME_BYTES
	sub x16, x16, STUB_CALL_BYTES
	add sp, sp, x16
	.cfi_def_cfa_offset STUB_CALL_BYTES
	every_register stp
	.cfi_rel_offset x30, 8 * 30
	mov x0, sp
	bl memtap_after
	every_register ldp
	add sp, sp, STUB_CALL_BYTES
	.cfi_def_cfa_offset 0
	.cfi_restore x30
	wipe_stack_if_asked
	ret
finish memtap_returned

/* Lends its frame in a process that has no other to lend, and so no exceptions. Only its call is ever run. */
function memtap_own_frame
	.cfi_def_cfa_offset 64
	.cfi_offset x19, -8
	.cfi_offset x30, -16
	nop
	blr x19
	udf 0
finish memtap_own_frame

	.section .rodata
	.balign 8

/*
 * Maps the stub. Entered four bytes in, it only maps a new journal, and eight bytes in, it unmaps the stub. The ptracer
 * copies this into spare bytes of the target's code, fills in the words at its end, and has one thread run it with its
 * signals blocked. It takes the thread back after the last of those calls. If the ptracer has died by then, the thread
 * goes on here, and finds its own way back.
 * Nothing here uses the stack or changes the flags. A call that fails leaves the next with a bad descriptor or a bad
 * address, so that one fails too.
 */
	.macro call number
	mov x8, \number
	svc 0
	.endm

	/* It leaves the address in x9. */
	.macro unlock
	mov x9, x0
	ldr x8, .Lunlock
	cbz x8, 1f
	svc 0
1:
	.endm

	.globl memtap_boot, memtap_boot_end
	.type memtap_boot, %function
	.type memtap_boot_end, %function
memtap_boot:
	b .Lmap
	b .Lrenew
	ldr x0, .Laddress
	ldr x1, .Lall_bytes
	call 215			/* munmap */
	b .Lreturn
.Lrenew:
	ldr x9, .Laddress
	ldr x1, .Lcode_bytes
	add x9, x9, x1
	b .Ljournal
.Lmap:
	adr x0, .Lname
	mov x1, 3			/* MFD_CLOEXEC | MFD_ALLOW_SEALING */
	call 279			/* memfd_create */
	mov x4, x0
	ldr x0, .Laddress
	ldr x1, .Lall_bytes
	mov x2, 5			/* PROT_READ | PROT_EXEC */
	mov x3, 2			/* MAP_PRIVATE */
	movk x3, 0x10, lsl 16		/* MAP_FIXED_NOREPLACE */
	mov x5, 0
	call 222			/* mmap */
	unlock
	ldr x1, .Lcode_bytes
	add x9, x9, x1
	mov x0, x4
	call 57				/* close */
	ldr x1, .Ljournal_bytes
	cbz x1, .Lreturn		/* it uses another stub's data */
	mov x0, x9
	mov x1, STUB_JOURNAL_OFFSET
	mov x2, 3			/* PROT_READ | PROT_WRITE */
	mov x3, 0x32			/* MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED */
	mov x4, -1
	call 222			/* mmap */
	unlock
	mov x0, x9
	mov x2, 18			/* MADV_WIPEONFORK */
	call 233			/* madvise */
.Ljournal:
	add x0, x9, STUB_JOURNAL_OFFSET
	ldr x1, .Ljournal_bytes
	mov x2, 3			/* PROT_READ | PROT_WRITE */
	mov x3, 0x4031			/* MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE */
	mov x4, -1
	mov x5, 0
	call 222			/* mmap */
	unlock
.Lreturn:
	mov x0, 2			/* SIG_SETMASK */
	adr x1, .Lblocked
	mov x2, 0
	mov x3, 8
	call 135			/* rt_sigprocmask */
	adr x9, .Lsaved
	ldp x0, x1, [x9]
	ldp x2, x3, [x9, 16]
	ldp x4, x5, [x9, 32]
	ldp x8, x9, [x9, 48]
	b .Lback
.Lname:
	.asciz "memtap"
	.balign 8
.Laddress:	.quad 0
.Lall_bytes:	.quad 0
.Lcode_bytes:	.quad 0
.Ljournal_bytes: .quad 0
.Lunlock:	.quad 0			/* the number of munlock, or 0 to do without */
.Lblocked:	.quad 0
.Lsaved:	.skip 8 * 8
.Lback:		.quad 0			/* a branch */
memtap_boot_end:

	.section .note.GNU-stack, "", %progbits
