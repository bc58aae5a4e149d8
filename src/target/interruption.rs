//! Hides our stops from the system calls that they break. A traced process is also woken by
//! the signals that it ignores, which breaks the same calls.

use super::Status;
use crate::arch::{self, Registers};
use foldhash::HashMap;
use nix::unistd::Pid;
use std::time::Instant;

/// The kernel restarts the call, unless a handler runs; then it fails as it would have untraced.
const ERESTARTNOHAND: i64 = 514;

/// A timed wait that has been restarted.
struct Wait {
    deadline: Instant,
    sleeps: i64,
}

#[derive(Default)]
pub struct Interruptions(HashMap<i32, Wait>);

impl Interruptions {
    pub fn hide(&mut self, tid: i32) {
        let thread = Pid::from_raw(tid);
        let Some(registers) = Registers::of(thread) else { return };
        if registers.result() != -i64::from(libc::EINTR) || !registers.syscall().is_some_and(arch::is_broken_by_stops) {
            // It may be on its way back into the call, and this stop is one more sleep.
            self.0.entry(tid).and_modify(|wait| wait.sleeps += 1);
            return;
        }
        // A restart begins the time-out anew, so frequent stops would starve an event loop's timers.
        if let Some(timeout) = registers.epoll_timeout() {
            let earlier = self.0.remove(&tid);
            let sleeps = Status::of(tid).and_then(|status| status.number("voluntary_ctxt_switches")).unwrap_or(0);
            // In one and the same call, the thread has only slept and stopped since.
            let deadline =
                earlier.filter(|wait| sleeps <= wait.sleeps + 2).map_or(Instant::now() + timeout, |wait| wait.deadline);
            if Instant::now() >= deadline {
                return registers.set_result(thread, 0);
            }
            self.0.insert(tid, Wait { deadline, sleeps });
        }
        registers.set_result(thread, -ERESTARTNOHAND);
    }

    pub fn forget(&mut self, tid: i32) {
        self.0.remove(&tid);
    }
}
