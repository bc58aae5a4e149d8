// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * The stub's assembly. A caller in the allocator's own file may rely on any register that the real function
 * happens to keep, so all of this keeps every register but the flags.
 */
#include "stub_layout.h"

	.intel_syntax noprefix

	.macro function name
	.globl \name
	.hidden \name
	.type \name, @function
	.balign 16
\name:
	.cfi_startproc
	.endm

	.macro end name
	.cfi_endproc
	.size \name, . - \name
	.endm

	.section .header, "a"
	.globl memtap_header
	.hidden memtap_header
memtap_header:
	.skip 15 * 1024

/* Each function's own few instructions go here; glue.rs writes them. */
	.section .glue, "ax"
	.balign 64
	.globl memtap_glue
	.type memtap_glue, @function
memtap_glue:
	.skip 32 * 1024
	.size memtap_glue, . - memtap_glue

	.text

/*
 * These two change r10 and r11, and set the carry flag if the call can go straight on.
 *
 * This one is called with those two saved on the stack.
 * It subtracts the size in r10, and one byte more, from a counter. The counter is chosen by the stack
 * pointer, so it needs no thread-local storage, and it seldom has two threads. If they race, a call goes uncounted.
 * The loader's calls never go straight on; recognition.h says why.
 */
function memtap_count
	mov r11, [rsp + 24]
	sub r11, [rip + memtap_header + STUB_HEADER_LOADER]
	cmp r11, [rip + memtap_header + STUB_HEADER_LOADER + 8]
	jb 2f
	mov r11, [rip + memtap_header + STUB_HEADER_DATA]
	cmp byte ptr [r11 + STUB_CONTROL_OFFSET + STUB_CONTROL_EVERY_RELEASE], 0
	jne 2f
	lea r11, [rsp + 24]
	shr r11, 16
	imul r11d, r11d, STUB_SHORT_HASH
	shr r11d, 32 - STUB_COUNTER_BITS
	shl r11d, STUB_COUNTER_SHIFT
	add r11, [rip + memtap_header + STUB_HEADER_DATA]
	not r10
	add r10, [r11]
	jnc 1f
	mov [r11], r10
1:	ret
2:	clc
	ret
end memtap_count

/* This one finds whether the release of the address in r10 may have to be told. */
function memtap_filter
	mov r11, r10
	shr r11, 10
	imul r11d, r11d, STUB_SHORT_HASH
	shr r11d, 32 - STUB_FILTER_BITS
	shr r10d, 4
	add r10d, r11d
	and r10d, (1 << STUB_FILTER_BITS) - 1
	mov r11, [rip + memtap_header + STUB_HEADER_DATA]
	movzx r10d, byte ptr [r11 + r10 + STUB_FILTER_OFFSET]
	or r10, [r11 + STUB_CONTROL_OFFSET + STUB_CONTROL_EVERY_RELEASE]
	cmp r10, 1
	ret
end memtap_filter

/* The kernel emulates this instruction, which is much cheaper than to step over it. */
function memtap_trap
	nop
	ret
end memtap_trap

/* `place` is each register's number in DWARF. */
	.macro caller_saved do
	\do rax, 0
	\do rdx, 1
	\do rcx, 2
	\do rsi, 4
	\do rdi, 5
	\do r8, 8
	\do r9, 9
	\do r10, 10
	\do r11, 11
	.endm

	.macro save register, place
	mov [rsp + 8 * \place], \register
	.endm

	.macro restore register, place
	mov \register, [rsp + 8 * \place]
	.endm

	.macro every_register do
	caller_saved \do
	\do rbx, 3
	\do rbp, 6
	\do r12, 12
	\do r13, 13
	\do r14, 14
	\do r15, 15
	.endm

/* Clears the zero flag if the stack is to be wiped. */
	.macro test_wiping
	mov rax, [rip + memtap_header + STUB_HEADER_DATA]
	cmp byte ptr [rax + STUB_CONTROL_OFFSET + STUB_CONTROL_WIPES_STACK], 0
	.endm

/* The stub's copies of registers would stay below the stack pointer, and could later make a lost block look reachable. */
	.macro wipe_stack
	.rept STUB_STACK_WORDS
	push 0
	.cfi_adjust_cfa_offset 8
	.endr
	add rsp, 8 * STUB_STACK_WORDS
	.cfi_adjust_cfa_offset -8 * STUB_STACK_WORDS
	.endm

/* Entered in the place of the function, with its index pushed. That makes the end of a struct stub_call. */
function memtap_intercept
	.cfi_adjust_cfa_offset 8
	sub rsp, STUB_CALL_BYTES - 8
	.cfi_def_cfa_offset STUB_CALL_BYTES + 8
	every_register save
	mov rdi, rsp
	mov esi, [rsp + STUB_CALL_BYTES - 8]
	call memtap_before
	test_wiping
	every_register restore
	mov rsp, [rsp + 8 * STUB_SP]
	.cfi_def_cfa_offset 8
	jnz 1f
	/* The target stays within the red zone, where no signal handler writes. */
	jmp [rsp - 8]
1:	sub rsp, 8
	.cfi_adjust_cfa_offset 8
	wipe_stack
	add rsp, 8
	.cfi_adjust_cfa_offset -8
	jmp [rsp - 8]
end memtap_intercept

/* Called from the borrowed frame, and returns to that frame's caller. The stack pointer only ever moves below the frame. */
function memtap_returned
	sub rsp, STUB_CALL_BYTES
	add rsp, [rip + memtap_header + STUB_HEADER_FRAME_BYTES]
	.cfi_def_cfa_offset STUB_CALL_BYTES + 8
	every_register save
	mov rdi, rsp
	call memtap_after
	test_wiping
	every_register restore
	lea rsp, [rsp + STUB_CALL_BYTES]
	.cfi_def_cfa_offset 8
	jnz 1f
	ret
1:	wipe_stack
	ret
end memtap_returned

/* Lends its frame in a process that has no other to lend, and so no exceptions. Only its call is ever run. */
function memtap_own_frame
	.cfi_def_cfa_offset 64
	.cfi_offset rbx, -16
	nop
	call rbx
	ud2
end memtap_own_frame

	.section .rodata

/*
 * Maps the stub. Entered four bytes in, it only maps a new journal, and eight bytes in, it unmaps the stub. The ptracer
 * copies this into spare bytes of the target's code, fills in the words at its end, and has one thread run it with its
 * signals blocked. It takes the thread back after the last of those calls. If the ptracer has died by then, the thread
 * goes on here, and finds its own way back.
 * Nothing here uses the stack or changes the flags. A call that fails leaves the next with a bad descriptor or a bad
 * address, so that one fails too.
 */
	.macro unlock
	mov ecx, [rip + .Lunlock]
	jrcxz 1f
	mov eax, ecx
	syscall
1:
	.endm

	.globl memtap_boot, memtap_boot_end
	.type memtap_boot, @function
	.type memtap_boot_end, @function
memtap_boot:
	jmp .Lmap
	.org memtap_boot + 4
	jmp .Lrenew
	.org memtap_boot + 8
	mov rdi, [rip + .Laddress]
	mov esi, [rip + .Lall_bytes]
	mov eax, 11			/* munmap */
	syscall
	jmp .Lreturn
.Lrenew:
	mov rdi, [rip + .Laddress]
	mov esi, [rip + .Lcode_bytes]
	lea rdi, [rdi + rsi]
	jmp .Ljournal
.Lmap:
	lea rdi, [rip + .Lname]
	mov esi, 3			/* MFD_CLOEXEC | MFD_ALLOW_SEALING */
	mov eax, 319			/* memfd_create */
	syscall
	mov r8, rax
	mov rdi, [rip + .Laddress]
	mov esi, [rip + .Lall_bytes]
	mov edx, 5			/* PROT_READ | PROT_EXEC */
	mov r10d, 0x100002		/* MAP_PRIVATE | MAP_FIXED_NOREPLACE */
	mov r9d, 0
	mov eax, 9			/* mmap */
	syscall
	mov rdi, rax
	unlock
	mov esi, [rip + .Lcode_bytes]
	lea rdx, [rdi + rsi]
	mov rdi, r8
	mov eax, 3			/* close */
	syscall
	mov ecx, [rip + .Ljournal_bytes]
	jrcxz .Lreturn			/* it uses another stub's data */
	mov rdi, rdx
	mov esi, STUB_JOURNAL_OFFSET
	mov edx, 3			/* PROT_READ | PROT_WRITE */
	mov r10d, 0x32			/* MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED */
	mov r8, -1
	mov eax, 9			/* mmap */
	syscall
	mov rdi, rax
	unlock
	mov edx, 18			/* MADV_WIPEONFORK */
	mov eax, 28			/* madvise */
	syscall
.Ljournal:
	lea rdi, [rdi + STUB_JOURNAL_OFFSET]
	mov esi, [rip + .Ljournal_bytes]
	mov edx, 3			/* PROT_READ | PROT_WRITE */
	mov r10d, 0x4031		/* MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE */
	mov r8, -1
	mov r9d, 0
	mov eax, 9			/* mmap */
	syscall
	mov rdi, rax
	unlock
.Lreturn:
	mov edi, 2			/* SIG_SETMASK */
	lea rsi, [rip + .Lblocked]
	mov edx, 0
	mov r10d, 8
	mov eax, 14			/* rt_sigprocmask */
	syscall
	.macro reload register, place
	mov \register, [rip + .Lsaved_\register]
	.endm
	caller_saved reload
	jmp [rip + .Lip]
.Lname:
	.asciz "memtap"
.Laddress:	.quad 0
.Lall_bytes:	.quad 0
.Lcode_bytes:	.quad 0
.Ljournal_bytes: .quad 0
.Lunlock:	.quad 0			/* the number of munlock, or 0 to do without */
.Lblocked:	.quad 0
.Lip:		.quad 0
	.macro slot register, place
.Lsaved_\register: .quad 0
	.endm
	caller_saved slot
memtap_boot_end:

	.section .note.GNU-stack, "", @progbits
