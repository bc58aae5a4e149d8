//! Threads that a pause leaves asleep.
//!
//! A stop breaks a wait such as `epoll_wait`, and without BPF nothing tells how much of its
//! time-out was left. To restart it at every pause would keep it from ever timing out. But the
//! stack of a thread that is asleep can be read as it is.

use crate::arch::{self, TimeOut};
use crate::target::{Status, proc_path, threads};
use foldhash::HashMap;
use std::time::{Duration, Instant};

/// A thread that has slept for less than this is likely to wake during the pause, and loses little
/// by a restart.
const SOUND_SLEEP: Duration = Duration::from_millis(10);

/// The sleepers of one process.
pub struct Sleepers {
    /// Each thread, with the count of its sleeps.
    asleep: HashMap<i32, u64>,
    found_at: Instant,
}

/// How many times the thread has gone to sleep or stopped. As long as this stays the same, it is in
/// the same wait.
pub fn sleeps(tid: i32) -> Option<u64> {
    Some(Status::of(tid)?.number("voluntary_ctxt_switches")? as u64)
}

/// The same, if it is asleep now.
pub fn current_sleep(tid: i32) -> Option<u64> {
    let status = Status::of(tid).filter(|status| {
        status
            .field("State")
            .is_some_and(|state| state.starts_with('S'))
    })?;
    Some(status.number("voluntary_ctxt_switches")? as u64)
}

fn may_time_out(tid: i32) -> Option<bool> {
    let line = std::fs::read_to_string(proc_path(tid, "syscall")).ok()?;
    let mut words = line.split_whitespace();
    let number = words.next()?.parse().ok()?;
    let arguments: Vec<u64> = words
        .map_while(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok())
        .collect();
    let can_have_one = |descriptor: &u64| {
        let file = std::fs::read_link(proc_path(tid, &format!("fd/{}", *descriptor as i32)))
            .unwrap_or_default();
        file.to_string_lossy().starts_with("socket:") || file.starts_with("/dev")
    };
    Some(match arch::time_out_of(number, arguments.first_chunk()?) {
        TimeOut::Never => false,
        TimeOut::Given => true,
        TimeOut::OfFiles(descriptors) => descriptors.iter().any(can_have_one),
    })
}

impl Sleepers {
    pub fn of(pid: i32) -> Self {
        let in_timed_wait =
            |tid| Some((tid, current_sleep(tid)?)).filter(|_| may_time_out(tid) == Some(true));
        let asleep = threads(pid).into_iter().filter_map(in_timed_wait).collect();
        Self {
            asleep,
            found_at: Instant::now(),
        }
    }

    /// Whether they have been watched for long enough to tell those that sleep soundly.
    pub fn are_known(&self) -> bool {
        self.asleep.is_empty() || self.found_at.elapsed() >= SOUND_SLEEP
    }

    /// Whether the thread is still in the wait in which it was found.
    pub fn sleeps_on(&self, tid: i32) -> bool {
        let count = self.asleep.get(&tid);
        count.is_some_and(|&count| current_sleep(tid) == Some(count))
    }
}
