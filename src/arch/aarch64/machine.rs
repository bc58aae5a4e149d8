//! The calling convention, and what the kernel does differently here.

use object::elf::{self, RelocationType};

/// Bytes below the stack pointer that a function may use. Go keeps its frame pointer there.
pub const RED_ZONE: u64 = 16;

/// How far from the saved stack pointer a `ucontext_t`, and a `jmp_buf`, has the address to go on
/// from.
pub const SAVED_ADDRESS_AT: [i64; 2] = [8, -16];

/// How many of a thread's words are not from its vector registers: x0 to x30, the stack pointer and
/// the thread pointer.
pub const GENERAL_WORDS: usize = 33;

/// What a probe puts in the code, and each `si_code` that its SIGTRAP can have.
pub const BREAKPOINT: [u8; 4] = 0xd420_00a0u32.to_le_bytes();
pub const BREAKPOINT_CODES: [i32; 2] = [libc::SI_KERNEL, libc::TRAP_BRKPT];

/// For seccomp's filters.
pub const AUDIT_ARCH: u32 = 0xc000_00b7;
pub const OTHER_EVENT_WAITS: [i64; 1] = [SYS_IO_PGETEVENTS];
pub const SELECTS: [i64; 1] = [libc::SYS_pselect6];
pub const SYS_IO_PGETEVENTS: i64 = 292;
pub const SYS_SENDFILE: i64 = 71;

/// Whether tracepoints mark the start of a page fault, and tell whether its page was present.
pub const HAS_FAULT_TRACEPOINTS: bool = false;
/// How to start a program without a shadow stack.
pub const NO_SHADOW_STACK: &str = "GLIBC_TUNABLES=glibc.cpu.aarch64_gcs=0";

// DWARF's register numbers, which are the processor's own.
pub const RESULT: u8 = 0;
pub const FP: u8 = 29;
/// The link register, in which a call leaves its return address.
pub const LR: u8 = 30;
pub const SP: u8 = 31;
pub const ARGUMENTS: [u8; 6] = [0, 1, 2, 3, 4, 5];
pub const CALLEE_SAVED: [u8; 11] = [19, 20, 21, 22, 23, 24, 25, 26, 27, 28, FP];
pub const FRAME_POINTER: u8 = FP;
/// The number under which unwind rules say where the return address is.
pub const RETURN_ADDRESS_COLUMN: u8 = LR;
/// The bytes that a call puts on the stack.
pub const CALL_PUSHES: u64 = 0;

/// The relocations that fill a slot with a symbol's address, and with what a resolver function
/// returns.
pub const SYMBOL_SLOTS: [RelocationType; 2] = [elf::R_AARCH64_JUMP_SLOT, elf::R_AARCH64_GLOB_DAT];
pub const RESOLVED_SLOT: RelocationType = elf::R_AARCH64_IRELATIVE;
/// The relocation that fills a slot with an address in the same file.
pub const RELATIVE_SLOT: RelocationType = elf::R_AARCH64_RELATIVE;

/// The bits of a saved return address that are the address. The rest can be a signature, whose
/// width depends on how the kernel was built, so the processor is asked to take one off.
pub fn code_address_mask() -> u64 {
    // Bit 55 tells the kernel's addresses from a program's.
    let mut mask: u64 = (1 << 55) - 1;
    // SAFETY: this is xpaclri, which changes only x30, and does nothing on a processor that cannot
    // sign.
    unsafe { std::arch::asm!("hint #7", inout("x30") mask, options(pure, nomem, nostack)) };
    mask
}

/// A pointer of the target's, without the top byte, which the processor ignores.
pub fn without_tag(pointer: u64) -> u64 {
    pointer & (u64::MAX >> 8)
}

/// For a signal handler's context. If the thread is about to restart a `PTRACE_SEIZE`, makes that
/// fail, and returns true.
pub fn cancel_seize(context: &mut libc::ucontext_t) -> bool {
    let registers = &mut context.uc_mcontext.regs;
    let is_seize =
        registers[8] == libc::SYS_ptrace as u64 && registers[0] == u64::from(libc::PTRACE_SEIZE);
    if is_seize {
        registers[1] = 0;
    }
    is_seize
}

/// A guarded control stack is a mapping with this flag.
pub fn has_shadow_stack(tid: i32) -> bool {
    const HWCAP_GCS: u64 = 1 << 32;
    // SAFETY: no pointers.
    if unsafe { libc::getauxval(libc::AT_HWCAP) } & HWCAP_GCS == 0 {
        return false;
    }
    let mappings = std::fs::read(crate::task::proc_path(tid, "smaps")).unwrap_or_default();
    crate::text::from_bytes(&mappings)
        .lines()
        .any(|line| line.starts_with("VmFlags:") && line.contains(" ss "))
}

/// Functions to time probes on: the kernel emulates the first instruction of one, and steps the
/// other's.
#[unsafe(naked)]
pub extern "C" fn starts_emulated() {
    std::arch::naked_asm!("adr x0, .", "ret")
}

#[unsafe(naked)]
pub extern "C" fn starts_stepped() {
    std::arch::naked_asm!("cmp x0, x0", "ret")
}

/// The instruction that makes a system call.
pub const CALL_BYTES: [u8; 4] = super::instruction::SYSTEM_CALL.to_le_bytes();

/// The usual instructions that choose this system call: `mov w8`, and `mov x8`.
pub fn loads_of_call_number(number: i64) -> [Vec<u8>; 2] {
    [0x5280_0008u32, 0xd280_0008].map(|mov| (mov | (number as u32) << 5).to_le_bytes().to_vec())
}
