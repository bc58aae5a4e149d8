//! Passes the deadlines of restarted waits from one run of a tool to the next.
//!
//! A wait that outlasts the ptracer has its whole time-out again. If a tool is run more often than
//! that, the wait would never end. So the ptracer leaves a note of the first deadline, and the next
//! one that breaks the same wait keeps to it.

use super::sleepers::{self, current_sleep};
use crate::target::{monotonic_time, stat};
use foldhash::HashMap;
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// It has a file for each thread, named by its id. Without the right to make it, no notes are left.
fn folder() -> PathBuf {
    match geteuid() {
        user if user.is_root() => "/run/memtap".into(),
        user => format!("/dev/shm/memtap-{user}").into(),
    }
}

/// Another user could have made it first, with notes that end our waits early.
fn is_ours(folder: &Path) -> bool {
    let metadata = folder.symlink_metadata();
    metadata.is_ok_and(|it| it.is_dir() && it.uid() == geteuid().as_raw())
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Note {
    /// When the thread started, which tells it from a later one with the same id.
    started: u64,
    /// The count of its sleeps, which tells the wait from a later one.
    sleeps: u64,
    /// Whether the thread was in that wait just before we interrupted it.
    #[serde(skip)]
    was_current_at_stop: bool,
    /// On the monotonic clock.
    deadline: Duration,
}

impl Note {
    pub fn deadline(self) -> Instant {
        Instant::now() + self.deadline.saturating_sub(monotonic_time())
    }

    /// A real-time kernel counts a sleep whenever the thread waits for a lock on its way to the stop.
    /// So there the count can tell the wait only beforehand.
    pub fn before_interruption(&mut self, tid: i32) {
        if Path::new("/sys/kernel/realtime").exists() {
            self.was_current_at_stop = current_sleep(tid) == Some(self.sleeps);
        }
    }

    /// Whether the thread's stop has broken the wait of this note.
    pub fn is_of_broken_wait(self, tid: i32) -> bool {
        // The stop has counted as one more sleep.
        self.was_current_at_stop || sleepers::sleeps(tid) == Some(self.sleeps + 1)
    }

    fn is_current(self, tid: i32) -> bool {
        current_sleep(tid) == Some(self.sleeps)
            && stat(tid).is_some_and(|stat| stat.starttime == self.started)
    }
}

/// For a thread that is asleep in its wait.
pub fn leave(tid: i32, deadline: Instant) {
    let (Some(stat), Some(sleeps)) = (stat(tid), current_sleep(tid)) else {
        return;
    };
    let deadline = monotonic_time() + deadline.saturating_duration_since(Instant::now());
    let note = super::protocol::encode(&Note {
        started: stat.starttime,
        sleeps,
        was_current_at_stop: false,
        deadline,
    });
    let folder = folder();
    let _ = std::fs::DirBuilder::new().mode(0o700).create(&folder);
    if is_ours(&folder) {
        let _ = std::fs::write(folder.join(tid.to_string()), note);
    }
}

/// The notes of waits that are still going on, by thread. The others are removed.
pub fn read() -> HashMap<i32, Note> {
    let mut notes = HashMap::default();
    let folder = folder();
    if !is_ours(&folder) {
        return notes;
    }
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let Some(tid) = entry
            .file_name()
            .to_str()
            .and_then(|name| name.parse().ok())
        else {
            continue;
        };
        // One that cannot be parsed is being written.
        let Ok(note) =
            serde_json::from_slice::<Note>(&std::fs::read(entry.path()).unwrap_or_default())
        else {
            continue;
        };
        if note.is_current(tid) {
            notes.insert(tid, note);
        } else {
            let _ = std::fs::remove_file(entry.path());
        }
    }
    notes
}
