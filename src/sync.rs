//! Threads and locks.

use anyhow::{Context, Result};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

/// Goes on after another thread's panic, so that the probes are still removed and the targets let
/// go.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    std::thread::Builder::new()
        .name(name.into())
        .spawn(work)
        .context("cannot start a thread")
}

/// The tool has to keep up with a target that has many busy threads. Best effort.
pub fn set_thread_priority(nice: i32) {
    // SAFETY: no pointers. On Linux this affects the calling thread alone.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, nice) };
}
