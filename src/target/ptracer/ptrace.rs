//! The calls by which a tracer waits for its tracees and resumes them. nix's have no real-time
//! signals.

use crate::target::Memory;
use nix::unistd::Pid;
use std::time::{Duration, Instant};

/// A change of one thread, as `waitid` gives it.
#[derive(Clone, Copy)]
pub struct Change {
    pub tid: i32,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// With its status, as `wait` gives that.
    Dead(i32),
    /// It is about to take this signal.
    Signal(i32),
    /// It is entering or leaving a system call.
    Syscall,
    /// Its process is stopped for job control.
    GroupStop,
    /// One of `PTRACE_EVENT_*`.
    Event(i32),
}

fn wait(tid: Option<i32>, flags: i32) -> Option<Change> {
    let flags = flags | libc::WEXITED | libc::__WALL;
    let (which, id) = tid.map_or((libc::P_ALL, 0), |tid| (libc::P_PID, tid as u32));
    // SAFETY: `info` is zeroed, and waitid fills in the fields that are read.
    let (tid, code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        if libc::waitid(which, id, &mut info, flags) != 0 || info.si_pid() == 0 {
            return None;
        }
        (info.si_pid(), info.si_code, info.si_status())
    };
    let kind = match (status >> 8, status & 0xff) {
        _ if code == libc::CLD_EXITED => Kind::Dead(status << 8),
        _ if code != libc::CLD_TRAPPED => Kind::Dead(status),
        (0, signal) if signal == libc::SIGTRAP | 0x80 => Kind::Syscall,
        (0, signal) => Kind::Signal(signal),
        (
            libc::PTRACE_EVENT_STOP,
            libc::SIGSTOP | libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU,
        ) => Kind::GroupStop,
        (event, _) => Kind::Event(event),
    };
    Some(Change { tid, kind })
}

/// The next change of this thread, or of any. To collect a signal's stop clears the signal, which
/// would be lost if the tracer then died. So that kind comes again until the thread is resumed, or
/// `collect` is called.
pub fn next_change(tid: Option<i32>) -> Option<Change> {
    let change = wait(tid, libc::WNOWAIT | libc::WNOHANG)?;
    if matches!(change.kind, Kind::Signal(_)) {
        Some(change)
    } else {
        collect(change.tid)
    }
}

pub fn collect(tid: i32) -> Option<Change> {
    wait(Some(tid), libc::WNOHANG)
}

pub fn request(request: libc::c_uint, tid: i32, signal: i32) {
    // SAFETY: these requests take a signal number and no address. They fail only if the thread is
    // gone.
    unsafe { libc::ptrace(request, tid, 0, signal as libc::c_long) };
}

/// Makes the thread stop before it next runs user code.
pub fn interrupt(tid: i32) {
    request(libc::PTRACE_INTERRUPT, tid, 0);
}

/// Of a stopped thread: bit 0 is signal 1.
pub fn blocked_signals(tid: i32) -> Option<u64> {
    let mut mask = 0u64;
    // SAFETY: the kernel writes as many bytes as it is told to.
    (unsafe {
        libc::ptrace(
            libc::PTRACE_GETSIGMASK,
            tid,
            size_of::<u64>(),
            &raw mut mask,
        )
    } == 0)
        .then_some(mask)
}

pub fn set_blocked_signals(tid: i32, mask: u64) {
    // SAFETY: the kernel reads as many bytes as it is told to.
    unsafe {
        libc::ptrace(
            libc::PTRACE_SETSIGMASK,
            tid,
            size_of::<u64>(),
            &raw const mask,
        )
    };
}

/// `/proc/PID/mem` can be built to ignore a page's protection only for the tracer, or for nobody.
/// ptrace always does.
pub fn peek(tid: i32, address: u64, count: usize) -> Option<Vec<u64>> {
    let word = |index: u64| {
        nix::sys::ptrace::read(Pid::from_raw(tid), address.wrapping_add(8 * index) as _).ok()
    };
    let one_by_one = || {
        (0..count as u64)
            .map(|index| Some(word(index)? as u64))
            .collect()
    };
    Memory::of(tid)
        .and_then(|memory| memory.words(address, count))
        .ok()
        .or_else(one_by_one)
}

pub fn signal_bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// Returns whether the condition came true in time.
pub fn wait_until(longest: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > longest {
            return false;
        }
        std::thread::sleep(Duration::from_micros(20));
    }
    true
}
