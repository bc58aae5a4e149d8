//! A stopped thread's registers, by ptrace.

use super::instruction::{self, BYTES};
use super::{Cursor, FP, LR};
use crate::arch::{ERESTARTNOHAND, as_bytes};
use nix::sys::ptrace;
use nix::unistd::Pid;

// The kernel's sets of registers.
const GENERAL: i32 = libc::NT_PRSTATUS;
const FLOATING_POINT: i32 = libc::NT_PRFPREG;
const THREAD_POINTER: i32 = 0x401;
const CALL_NUMBER: i32 = 0x404;
const SCALABLE: i32 = 0x405;
const STREAMING: i32 = 0x40b;

// Places in the general set, after x0 to x30.
const SP: usize = 31;
const IP: usize = 32;
const STATE: usize = 33;

/// Returns the number of bytes that were moved.
fn transfer(request: libc::c_uint, tid: Pid, set: i32, bytes: &mut [u8]) -> Option<usize> {
    let mut buffer = libc::iovec {
        iov_base: bytes.as_mut_ptr().cast(),
        iov_len: bytes.len(),
    };
    // SAFETY: the kernel touches at most `iov_len` bytes.
    (unsafe { libc::ptrace(request, tid.as_raw(), set as usize, &raw mut buffer) } == 0)
        .then_some(buffer.iov_len)
}

fn read(tid: Pid, set: i32, bytes: &mut [u8]) -> Option<usize> {
    transfer(libc::PTRACE_GETREGSET, tid, set, bytes)
}

/// It fails only if the thread is gone.
fn write(tid: Pid, set: i32, bytes: &mut [u8]) {
    transfer(libc::PTRACE_SETREGSET, tid, set, bytes);
}

/// The start of a `struct ptrace_syscall_info`: the kind of stop in the first byte, and the first
/// argument last.
fn call_info(tid: Pid) -> [u64; 5] {
    let mut info = [0; 5];
    // SAFETY: the kernel writes as many bytes as it is told to.
    unsafe {
        libc::ptrace(
            libc::PTRACE_GET_SYSCALL_INFO,
            tid.as_raw(),
            size_of_val(&info),
            &raw mut info,
        )
    };
    info
}

/// The first argument of the last system call that the thread has made. The kernel shows that only
/// at a seccomp filter's stop, and goes by the stop's `si_code`, so that is changed for a moment.
/// To give the thread a call's number instead, and ask `/proc`, would make newer kernels overwrite
/// the argument.
pub(super) fn kept_argument(tid: Pid) -> Option<u64> {
    let real = ptrace::getsiginfo(tid).ok()?;
    let mut pretended = real;
    pretended.si_code = libc::SIGTRAP | libc::PTRACE_EVENT_SECCOMP << 8;
    ptrace::setsiginfo(tid, &pretended).ok()?;
    let [kind, .., argument] = call_info(tid);
    ptrace::setsiginfo(tid, &real).ok()?;
    (kind as u8 == libc::PTRACE_SYSCALL_INFO_SECCOMP).then_some(argument)
}

/// The system call that a thread is in, or is leaving.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub number: i64,
    /// Its result has taken the place of this, so only `CallWatch` knows it.
    pub first_argument: u64,
    /// We have set the thread back, to make the call again.
    pub is_rewound: bool,
}

#[derive(Clone)]
pub struct Registers {
    words: [u64; 34],
    thread_pointer: u64,
    is_64_bit: bool,
    is_entering: bool,
    pub(super) call: Option<Call>,
}

impl Registers {
    /// Where a thread would take a signal, this shows no system call. `CallWatch` finds it.
    pub fn of(tid: Pid) -> Option<Self> {
        let mut words = [0; 34];
        let mut thread_pointer = [0; 8];
        let mut number = (-1i32).to_ne_bytes();
        let is_64_bit = read(tid, GENERAL, as_bytes(&mut words))? == size_of_val(&words);
        if is_64_bit {
            read(tid, THREAD_POINTER, &mut thread_pointer)?;
            read(tid, CALL_NUMBER, &mut number)?;
        }
        let number = i64::from(i32::from_ne_bytes(number));
        let call = (number >= 0).then_some(Call {
            number,
            first_argument: words[0],
            is_rewound: false,
        });
        let is_entering =
            call.is_some() && call_info(tid)[0] as u8 == libc::PTRACE_SYSCALL_INFO_ENTRY;
        Some(Self {
            words,
            thread_pointer: u64::from_ne_bytes(thread_pointer),
            is_64_bit,
            is_entering,
            call,
        })
    }

    pub fn ip(&self) -> u64 {
        self.words[IP]
    }

    pub fn sp(&self) -> u64 {
        self.words[SP]
    }

    pub fn cursor(&self) -> Cursor {
        Cursor {
            ip: self.ip(),
            sp: self.sp(),
            bp: self.words[usize::from(FP)],
            lr: self.words[usize::from(LR)],
        }
    }

    pub fn thread_pointer(&self) -> u64 {
        self.thread_pointer
    }

    pub fn syscall(&self) -> Option<i64> {
        self.call.map(|call| call.number)
    }

    /// The call that an `svc` would make now.
    pub(super) fn number_in_register(&self) -> Option<i64> {
        self.is_64_bit.then_some(self.words[8] as i64)
    }

    pub(super) fn is_rewound(&self) -> bool {
        self.call.is_some_and(|call| call.is_rewound)
    }

    pub fn result(&self) -> i64 {
        if self.is_rewound() {
            -ERESTARTNOHAND
        } else {
            self.words[0] as i64
        }
    }

    pub fn set_result(mut self, tid: Pid, result: i64) {
        self.words[IP] += if self.is_rewound() { BYTES } else { 0 };
        self.words[0] = result as u64;
        self.set(tid);
    }

    /// Sets the thread back to make its call again.
    pub(super) fn rewind(mut self, tid: Pid) {
        if let Some(Call {
            first_argument,
            is_rewound: false,
            ..
        }) = self.call
        {
            self.words[IP] -= BYTES;
            self.words[0] = first_argument;
            self.set(tid);
        }
    }

    /// For a thread that is entering a system call. Its last two arguments stay. The number comes
    /// first, since a munmap with another call's arguments could do harm.
    pub fn set_call(mut self, tid: Pid, number: i64, arguments: [u64; 4]) {
        write(tid, CALL_NUMBER, &mut (number as i32).to_ne_bytes());
        self.words[..4].copy_from_slice(&arguments);
        write(tid, GENERAL, as_bytes(&mut self.words));
    }

    pub fn set_ip(mut self, tid: Pid, ip: u64) {
        self.words[IP] = ip;
        self.set(tid);
    }

    /// The thread is then in no system call, or the kernel could take x0 for a request to restart
    /// one.
    pub fn set(mut self, tid: Pid) {
        if self.is_64_bit {
            write(tid, CALL_NUMBER, &mut (-1i32).to_ne_bytes());
            write(tid, GENERAL, as_bytes(&mut self.words));
        }
    }

    /// Sends the thread to other code.
    pub fn leave_for(mut self, tid: Pid, ip: u64) {
        // Just after an indirect branch, these bits demand a landing pad.
        const BRANCH_TYPE: u64 = 3 << 10;
        self.words[STATE] &= !BRANCH_TYPE;
        self.set_ip(tid, ip);
    }

    /// Whether `memtap_boot` could go back to these registers from this address. With every
    /// register in use, only a direct branch can do that. A system call would also end the
    /// processor's streaming mode and clear most of SVE's registers, which the routine has no room
    /// to save.
    pub fn can_boot_at(&self, tid: Pid, address: u64) -> bool {
        address.abs_diff(self.ip()) < super::BOOT_REACH
            && live_scalable_set(tid, STREAMING).is_none()
            && !has_state_that_a_call_clears(tid)
    }

    /// What `memtap_boot` needs to go back by itself: the registers that it changes, and then its
    /// last instruction.
    pub fn way_back(&self, routine_end: u64) -> [u64; 9] {
        let [x0, x1, x2, x3, x4, x5, _, _, x8, x9, ..] = self.words;
        [
            x0,
            x1,
            x2,
            x3,
            x4,
            x5,
            x8,
            x9,
            instruction::branch(routine_end - 8, self.ip())
                .unwrap_or(0)
                .into(),
        ]
    }

    pub fn syscall_arguments(&self) -> [u64; 6] {
        let [x0, x1, x2, x3, x4, x5, ..] = self.words;
        [
            self.call.map_or(x0, |call| call.first_argument),
            x1,
            x2,
            x3,
            x4,
            x5,
        ]
    }

    pub fn is_entering_syscall(&self) -> bool {
        self.is_entering
    }

    /// Of the breakpoint that the thread has just run into.
    pub fn breakpoint_address(&self) -> u64 {
        self.ip()
    }

    pub fn has_mapped_code(&self) -> bool {
        let has_succeeded = !self.is_entering && self.result() >= 0;
        self.syscall() == Some(libc::SYS_mmap)
            && has_succeeded
            && self.words[2] & libc::PROT_EXEC as u64 != 0
    }

    /// Every word that could hold a pointer: the vector registers, and then `GENERAL_WORDS` more.
    pub fn words(&self, tid: Pid) -> Vec<u64> {
        let mut words = live_scalable_set(tid, SCALABLE).unwrap_or_else(|| {
            let mut words = vec![0; 66];
            read(tid, FLOATING_POINT, as_bytes(&mut words));
            words
        });
        words.retain(|&word| word != 0);
        words.extend(&self.words[..=SP]);
        words.push(self.thread_pointer);
        words
    }

    /// If it is in a system call: those of `words` that an ordinary call would keep, or that hold
    /// its arguments.
    pub fn words_across_call(&self, tid: Pid) -> Option<Vec<u64>> {
        let is_call = |address: u64| {
            ptrace::read(tid, address as *mut _)
                .is_ok_and(|it| it as u32 == instruction::SYSTEM_CALL)
        };
        if self.call.is_none() && !is_call(self.ip()) && !is_call(self.ip().wrapping_sub(BYTES)) {
            return None;
        }
        let mut vectors = vec![0; 66];
        read(tid, FLOATING_POINT, as_bytes(&mut vectors));
        // A function keeps the low halves of v8 to v15.
        let kept = vectors[16..32].iter().step_by(2);
        Some(
            self.words[..=SP]
                .iter()
                .chain(kept)
                .copied()
                .chain([self.thread_pointer])
                .collect(),
        )
    }
}

/// The header and the registers of one of SVE's sets, if the thread has been using it.
fn live_scalable_set(tid: Pid, set: i32) -> Option<Vec<u64>> {
    const HEADER_WORDS: usize = 2;
    const HAS_WHOLE_VECTORS: u64 = 1 << 32;
    let mut words = vec![0; 2048];
    read(tid, set, as_bytes(&mut words))?;
    words.truncate((words[0] as u32 as usize).div_ceil(16) * 2);
    (words.len() > HEADER_WORDS && words[1] & HAS_WHOLE_VECTORS != 0).then_some(words)
}

/// Whether the thread has anything in the registers that a system call clears: all of SVE's but the
/// first 128 bits of each vector.
fn has_state_that_a_call_clears(tid: Pid) -> bool {
    const HEADER_BYTES: usize = 16;
    const VECTORS: usize = 32;
    // With the first-fault register. Each has a bit for every byte of a vector.
    const PREDICATES: usize = 17;
    let Some(mut words) = live_scalable_set(tid, SCALABLE) else {
        return false;
    };
    let vector_bytes = usize::from(words[1] as u16);
    let registers = as_bytes(&mut words).iter().skip(HEADER_BYTES);
    let is_cleared = |index: usize| index >= VECTORS * vector_bytes || index % vector_bytes >= 16;
    registers
        .take(VECTORS * vector_bytes + PREDICATES * vector_bytes / 8)
        .enumerate()
        .any(|(index, &byte)| byte != 0 && is_cleared(index))
}
