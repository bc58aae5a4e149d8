//! Whether a process is at work. One that is not moves no pointers, and needs fewer looks.

use nix::time::ClockId;
use nix::unistd::Pid;
use std::time::{Duration, Instant};

/// A process is busy if it has worked for this part of the time.
const BUSY: u32 = 200;
/// On a processor that has no tick it is a second.
const RAREST_UPDATE: Duration = Duration::from_millis(1500);

pub struct Work {
    pid: i32,
    start: Instant,
    before: Option<Duration>,
}

impl Work {
    pub fn from_now(pid: i32) -> Self {
        Self {
            pid,
            start: Instant::now(),
            before: cpu_time(pid),
        }
    }

    /// The kernel brings a running thread's time up to date only now and then, so this can be told
    /// only after a while.
    pub fn is_none(&self) -> bool {
        self.start.elapsed() > RAREST_UPDATE
            && self.before.is_some()
            && cpu_time(self.pid) == self.before
    }

    pub fn is_busy(&self) -> bool {
        let both = cpu_time(self.pid).zip(self.before);
        both.is_none_or(|(now, before)| now.saturating_sub(before) > self.start.elapsed() / BUSY)
    }
}

/// `/proc` has it only in hundredths of a second.
fn cpu_time(pid: i32) -> Option<Duration> {
    Some(
        ClockId::pid_cpu_clock_id(Pid::from_raw(pid))
            .ok()?
            .now()
            .ok()?
            .into(),
    )
}
