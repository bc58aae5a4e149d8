//! Registers, the calling convention and system calls.

use super::Cursor;
use crate::arch::ERESTARTNOHAND;
use libc::user_regs_struct;
use nix::unistd::Pid;
use object::elf::{self, RelocationType};

/// Bytes below the stack pointer that a function may use.
pub const RED_ZONE: u64 = 128;

/// How far from the saved stack pointer a `ucontext_t` or a `jmp_buf` has the address to go on
/// from.
pub const SAVED_ADDRESS_AT: [i64; 1] = [8];

/// How many of a thread's words are not from its vector registers.
pub const GENERAL_WORDS: usize = 18;

/// What a probe puts in the code, and each `si_code` that its SIGTRAP can have.
pub const BREAKPOINT: [u8; 1] = [0xcc];
pub const BREAKPOINT_CODES: [i32; 1] = [libc::SI_KERNEL];

/// For seccomp's filters.
pub const AUDIT_ARCH: u32 = 0xc000_003e;
pub const OTHER_EVENT_WAITS: [i64; 2] = [libc::SYS_epoll_wait, SYS_IO_PGETEVENTS];
pub const SELECTS: [i64; 2] = [libc::SYS_select, libc::SYS_pselect6];
pub const SYS_IO_PGETEVENTS: i64 = 333;
pub const SYS_SENDFILE: i64 = libc::SYS_sendfile;

/// Whether tracepoints mark the start of a page fault, and tell whether its page was present.
pub const HAS_FAULT_TRACEPOINTS: bool = true;
/// How to start a program without a shadow stack.
pub const NO_SHADOW_STACK: &str = "GLIBC_TUNABLES=glibc.cpu.hwcaps=-SHSTK";

// DWARF's register numbers.
pub const RESULT: u8 = 0;
pub const BX: u8 = 3;
pub const BP: u8 = 6;
pub const SP: u8 = 7;
pub const ARGUMENTS: [u8; 6] = [5, 4, 1, 2, 8, 9];
pub const CALLEE_SAVED: [u8; 6] = [BX, BP, 12, 13, 14, 15];
pub const FRAME_POINTER: u8 = BP;
/// The number under which unwind rules say where the return address is.
pub const RETURN_ADDRESS_COLUMN: u8 = 16;
/// The bytes that a call puts on the stack.
pub const CALL_PUSHES: u64 = 8;

/// The relocations that fill a slot with a symbol's address, and with what a resolver function
/// returns.
pub const SYMBOL_SLOTS: [RelocationType; 2] = [elf::R_X86_64_JUMP_SLOT, elf::R_X86_64_GLOB_DAT];
pub const RESOLVED_SLOT: RelocationType = elf::R_X86_64_IRELATIVE;
/// The relocation that fills a slot with an address in the same file.
pub const RELATIVE_SLOT: RelocationType = elf::R_X86_64_RELATIVE;

/// The instruction that makes a system call.
pub const CALL_BYTES: [u8; 2] = [0x0f, 0x05];

/// The usual instructions that choose this system call: `mov eax`, and `mov rax`.
pub fn loads_of_call_number(number: i64) -> [Vec<u8>; 2] {
    let number = (number as u32).to_le_bytes();
    [&[0xb8][..], &[0x48, 0xc7, 0xc0]].map(|opcode| [opcode, &number].concat())
}

/// The bits of a saved return address that are the address.
pub fn code_address_mask() -> u64 {
    u64::MAX
}

/// A pointer of the target's, without the bits that the processor ignores.
pub fn without_tag(pointer: u64) -> u64 {
    pointer
}

pub fn has_shadow_stack(tid: i32) -> bool {
    crate::task::Status::of(tid).is_some_and(|it| {
        it.field("x86_Thread_features")
            .is_some_and(|it| it.contains("shstk"))
    })
}

/// For a signal handler's context. If the thread is about to restart a `PTRACE_SEIZE`, makes that
/// fail, and returns true.
pub fn cancel_seize(context: &mut libc::ucontext_t) -> bool {
    let registers = &mut context.uc_mcontext.gregs;
    let is_seize = registers[libc::REG_RAX as usize] == libc::SYS_ptrace
        && registers[libc::REG_RDI as usize] == i64::from(libc::PTRACE_SEIZE);
    if is_seize {
        registers[libc::REG_RSI as usize] = 0;
    }
    is_seize
}

/// Finds which system call a stopped thread is leaving. Here its registers always tell.
pub struct CallWatch;

impl CallWatch {
    pub fn of_seized(_tid: i32) -> Self {
        Self
    }

    pub fn of_newborn() -> Self {
        Self
    }

    pub fn registers(&mut self, tid: Pid) -> Option<Registers> {
        Registers::of(tid)
    }

    /// The kernel restarts the call, unless a handler runs; then it fails as it would have
    /// untraced.
    pub fn restart(&mut self, tid: Pid, registers: Registers) {
        registers.set_result(tid, -ERESTARTNOHAND);
    }

    pub fn before_signal(&mut self, _tid: Pid, _registers: Registers, _signal: i32) {}

    pub fn after_detour(&mut self, _tid: Pid) {}
}

/// A stopped thread's registers.
#[derive(Clone)]
pub struct Registers(user_regs_struct);

impl Registers {
    pub fn of(tid: Pid) -> Option<Self> {
        nix::sys::ptrace::getregs(tid).ok().map(Self)
    }

    pub fn ip(&self) -> u64 {
        self.0.rip
    }

    pub fn cursor(&self) -> Cursor {
        Cursor {
            ip: self.0.rip,
            sp: self.0.rsp,
            bp: self.0.rbp,
            bx: self.0.rbx,
        }
    }

    pub fn thread_pointer(&self) -> u64 {
        self.0.fs_base
    }

    pub fn is_64_bit(&self) -> bool {
        self.0.cs == 0x33
    }

    /// The system call that the thread is in.
    pub fn syscall(&self) -> Option<i64> {
        Some(self.0.orig_rax as i64).filter(|&number| number >= 0 && self.is_64_bit())
    }

    pub fn result(&self) -> i64 {
        self.0.rax as i64
    }

    pub fn set_result(mut self, tid: Pid, result: i64) {
        self.0.rax = result as u64;
        self.set(tid);
    }

    /// For a thread that is entering a system call. Its last two arguments stay.
    pub fn set_call(mut self, tid: Pid, number: i64, arguments: [u64; 4]) {
        self.0.orig_rax = number as u64;
        [self.0.rdi, self.0.rsi, self.0.rdx, self.0.r10] = arguments;
        self.set(tid);
    }

    pub fn set_ip(mut self, tid: Pid, ip: u64) {
        self.0.rip = ip;
        self.set(tid);
    }

    /// It fails only if the thread is gone.
    pub fn set(self, tid: Pid) {
        let _ = nix::sys::ptrace::setregs(tid, self.0);
    }

    /// Sends the thread to other code, with no system call for the kernel to restart.
    pub fn leave_for(mut self, tid: Pid, ip: u64) {
        self.0.orig_rax = u64::MAX;
        self.set_ip(tid, ip);
    }

    /// Whether `memtap_boot` could go back to these registers from this address.
    pub fn can_boot_at(&self, _tid: Pid, _address: u64) -> bool {
        true
    }

    /// What `memtap_boot` needs to go back to these registers by itself: the instruction pointer,
    /// then those that it changes. The kernel would have restarted an interrupted system call, so
    /// this does too.
    pub fn way_back(&self, _routine_end: u64) -> [u64; 10] {
        const RESTART: std::ops::RangeInclusive<i64> = -514..=-512;
        const RESTART_WITH_TIME_LEFT: i64 = -516;
        const SYSCALL_BYTES: u64 = 2;
        let r = &self.0;
        let (ip, rax) = match (self.syscall(), self.result()) {
            (Some(number), result) if RESTART.contains(&result) => {
                (r.rip - SYSCALL_BYTES, number as u64)
            }
            (Some(_), RESTART_WITH_TIME_LEFT) => {
                (r.rip - SYSCALL_BYTES, libc::SYS_restart_syscall as u64)
            }
            _ => (r.rip, r.rax),
        };
        [
            ip, rax, r.rdx, r.rcx, r.rsi, r.rdi, r.r8, r.r9, r.r10, r.r11,
        ]
    }

    pub fn syscall_arguments(&self) -> [u64; 6] {
        [
            self.0.rdi, self.0.rsi, self.0.rdx, self.0.r10, self.0.r8, self.0.r9,
        ]
    }

    /// At a system call's stop: the kernel presets this result before it makes the call.
    pub fn is_entering_syscall(&self) -> bool {
        self.result() == -i64::from(libc::ENOSYS)
    }

    /// Of the breakpoint that the thread has just run into.
    pub fn breakpoint_address(&self) -> u64 {
        self.0.rip.wrapping_sub(1)
    }

    pub fn has_mapped_code(&self) -> bool {
        self.syscall() == Some(libc::SYS_mmap)
            && self.result() >= 0
            && self.0.rdx & libc::PROT_EXEC as u64 != 0
    }

    /// Every word that could hold a pointer: the vector registers, and then `GENERAL_WORDS` more.
    pub fn words(&self, tid: Pid) -> Vec<u64> {
        const NT_X86_XSTATE: usize = 0x202;
        let mut words = [0u64; 2048];
        let mut buffer = libc::iovec {
            iov_base: words.as_mut_ptr().cast(),
            iov_len: words.len() * 8,
        };
        // SAFETY: the kernel writes at most `iov_len` bytes.
        let mut read = |set: usize| unsafe {
            libc::ptrace(libc::PTRACE_GETREGSET, tid.as_raw(), set, &raw mut buffer)
        };
        if read(NT_X86_XSTATE) != 0 {
            read(libc::NT_PRFPREG as usize);
        }
        let vectors = words[..buffer.iov_len / 8].iter().copied();
        vectors
            .filter(|&word| word != 0)
            .chain(self.general_words())
            .collect()
    }

    /// If it is in a system call: those of `words` that an ordinary call would keep, or that hold
    /// its arguments.
    pub fn words_across_call(&self, _tid: Pid) -> Option<Vec<u64>> {
        self.syscall().map(|_| self.general_words())
    }

    fn general_words(&self) -> Vec<u64> {
        let r = &self.0;
        let mut words = vec![
            r.rax, r.rbx, r.rcx, r.rdx, r.rsi, r.rdi, r.rbp, r.rsp, r.fs_base, r.gs_base,
        ];
        words.extend([r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15]);
        words
    }
}

/// Functions to time probes on: the kernel emulates the first instruction of one, and steps the
/// other's.
#[unsafe(naked)]
pub extern "C" fn starts_emulated() {
    std::arch::naked_asm!("push rbx", "pop rbx", "ret")
}

#[unsafe(naked)]
pub extern "C" fn starts_stepped() {
    std::arch::naked_asm!("test rdi, rdi", "ret")
}
