//! Keeps the ptracer from waiting in calls that have no way to ask for that: `PTRACE_SEIZE`, and a
//! write to a terminal whose flags it shares with a target.
//!
//! `PTRACE_SEIZE` waits while the process is in an exec. An exec in turn waits for the process's
//! other threads to be gone, and one that we have seized a moment earlier cannot go until we have
//! dealt with it. No signal ends this deadlock, since the kernel always restarts the request. So the
//! handler of an alarm takes the thread's id out of its arguments.

use crate::arch;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Other held processes are not served for this long.
const SEIZE_MICROSECONDS: i64 = 25_000;
const WRITE_MICROSECONDS: i64 = 1000;

static HAS_CANCELLED: AtomicBool = AtomicBool::new(false);

extern "C" fn on_alarm(_signal: i32, _info: *mut libc::siginfo_t, context: *mut libc::c_void) {
    // SAFETY: the kernel passes this thread's saved context.
    if arch::cancel_seize(unsafe { &mut *context.cast() }) {
        HAS_CANCELLED.store(true, Relaxed);
    }
}

/// It rings again and again for as long as it lives.
pub struct Alarm;

impl Alarm {
    /// A `PTRACE_SEIZE` that has to wait fails with `ESRCH`.
    pub fn for_seize() -> Self {
        Self::start(SaFlags::SA_RESTART, SEIZE_MICROSECONDS)
    }

    /// A write that has to wait returns short, or fails with `EINTR`.
    pub fn for_write() -> Self {
        Self::start(SaFlags::empty(), WRITE_MICROSECONDS)
    }

    fn start(flags: SaFlags, microseconds: i64) -> Self {
        let action = SigAction::new(SigHandler::SigAction(on_alarm), flags, SigSet::empty());
        // SAFETY: the handler touches only its context and an atomic.
        let _ = unsafe { sigaction(Signal::SIGALRM, &action) };
        let _ = SigSet::from(Signal::SIGALRM).thread_unblock();
        HAS_CANCELLED.store(false, Relaxed);
        set_timer(microseconds);
        Self
    }

    pub fn has_cancelled(&self) -> bool {
        HAS_CANCELLED.load(Relaxed)
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        set_timer(0);
    }
}

fn set_timer(microseconds: i64) {
    let period = libc::timeval {
        tv_sec: 0,
        tv_usec: microseconds,
    };
    let timer = libc::itimerval {
        it_interval: period,
        it_value: period,
    };
    // SAFETY: the kernel only reads the timer.
    unsafe { libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &raw const timer, 0) };
}
