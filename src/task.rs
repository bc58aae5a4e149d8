//! What `/proc` says of one thread. Both `arch` and `target` need it, so it lies below them.

use crate::text::from_bytes;
use std::path::PathBuf;
use std::time::Duration;

pub fn proc_path(pid: i32, name: &str) -> PathBuf {
    format!("/proc/{pid}/{name}").into()
}

pub fn stat(tid: i32) -> Option<procfs::process::Stat> {
    procfs::FromRead::from_file(format!("/proc/{tid}/task/{tid}/stat")).ok()
}

/// That of the calling thread, which tells what a piece of work costs. The clock on the wall would
/// also count the time for which a busy machine keeps the thread waiting.
pub fn own_cpu_time() -> Duration {
    let now = nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now();
    now.map(Duration::from).unwrap_or_default()
}

/// `/proc/PID/status`, whose name field may hold any bytes.
pub struct Status(String);

impl Status {
    pub fn of(tid: i32) -> Option<Self> {
        std::fs::read(proc_path(tid, "status"))
            .ok()
            .map(|bytes| Self(from_bytes(&bytes)))
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        self.0
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
            .map(str::trim)
    }

    /// A set of signals, in which bit 0 is signal 1.
    pub fn mask(&self, name: &str) -> u64 {
        self.field(name)
            .and_then(|digits| u64::from_str_radix(digits, 16).ok())
            .unwrap_or(0)
    }

    /// The field's last number: for `NSpid`, the innermost PID.
    pub fn number(&self, name: &str) -> Option<i64> {
        self.field(name)?
            .split_whitespace()
            .rev()
            .find_map(|word| word.parse().ok())
    }
}
