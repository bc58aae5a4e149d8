//! Keeps the tool from waiting for a process whose memory map is locked for good.
//!
//! A thread can hold that lock while it waits for a file system that no longer answers. Whoever
//! then reads the process's memory or its mappings waits too. So that is left to a *deputy*, a thread
//! that can be left behind.

use crate::sync::{lock, set_thread_priority, spawn};
use crate::task::{proc_path, stat};
use foldhash::HashMap;
use std::cell::Cell;
use std::fs::File;
use std::io::{Error, ErrorKind, Read, Result};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, TryRecvError, channel};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

/// The fork of a very large process holds the lock for about this long.
const PATIENCE: Duration = Duration::from_secs(2);

/// By the thread that was asked about. Each channel is closed once the deputy has had the lock.
static WAITING: LazyLock<Mutex<HashMap<i32, Receiver<i32>>>> = LazyLock::new(Mutex::default);

thread_local! {
    static DEPUTY: Cell<Option<Deputy>> = const { Cell::new(None) };
    /// The process in which `never_wait_for_map_locks` was called. A fork makes it void.
    static IMPATIENT_IN: Cell<u32> = const { Cell::new(0) };
}

struct Deputy {
    /// A child of a fork has no such thread.
    pid: u32,
    tid: i32,
    jobs: Sender<Box<dyn FnOnce() + Send>>,
    /// It is closed when the thread ends, which is after its last job once `jobs` is dropped.
    life: Receiver<i32>,
}

impl Deputy {
    fn start() -> Option<Self> {
        let (jobs, inbox) = channel::<Box<dyn FnOnce() + Send>>();
        let (alive, life) = channel();
        let work = move || {
            let _ = nix::sys::signal::SigSet::all().thread_block();
            // Its jobs are short, and held processes may be waiting for them.
            set_thread_priority(-10);
            let _ = alive.send(nix::unistd::gettid().as_raw());
            inbox.into_iter().for_each(|job| job());
        };
        spawn("memtap-deputy", work).ok()?;
        Some(Self {
            pid: std::process::id(),
            tid: life.recv().ok()?,
            jobs,
            life,
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum MapUse {
    Read,
    /// The kernel has to write to place a probe. While it waits for that, no process can fork.
    Write,
}

/// From now on, this thread leaves even a small read or write of another's memory to its deputy.
pub fn never_wait_for_map_locks() {
    IMPATIENT_IN.set(std::process::id());
}

/// For work that is in a hurry, on a process that has just stopped for us or passed
/// `check_map_lock`. On a busy machine, each turn of the deputy's has to wait for a processor.
pub fn without_deputy<T>(work: impl FnOnce() -> T) -> T {
    let before = IMPATIENT_IN.replace(0);
    let result = work();
    IMPATIENT_IN.set(before);
    result
}

pub(super) fn is_impatient() -> bool {
    let pid = IMPATIENT_IN.get();
    pid != 0 && pid == std::process::id()
}

fn locked() -> Error {
    let cause = "a thread that is stuck in the kernel has locked its memory map";
    Error::new(ErrorKind::TimedOut, cause)
}

fn is_known_to_be_locked(tid: i32) -> bool {
    let mut waiting = lock(&WAITING);
    waiting.retain(|_, life| life.try_recv() != Err(TryRecvError::Disconnected));
    waiting.contains_key(&tid)
}

/// Does a job that takes the thread's lock. Fails with `ErrorKind::TimedOut` if that cannot be had,
/// and after the first time at once, for as long as that lasts. The job is then still done when the
/// lock is free.
pub(super) fn by_deputy<T: Send + 'static>(
    tid: i32,
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if is_known_to_be_locked(tid) {
        return Err(locked());
    }
    let deputy = match DEPUTY.take() {
        Some(deputy) if deputy.pid == std::process::id() => Some(deputy),
        inherited => {
            std::mem::forget(inherited);
            Deputy::start()
        }
    };
    let Some(deputy) = deputy else {
        return job();
    };
    let (sender, answer) = channel();
    let _ = deputy.jobs.send(Box::new(move || drop(sender.send(job()))));
    loop {
        match answer.recv_timeout(PATIENCE) {
            Ok(answer) => {
                DEPUTY.set(Some(deputy));
                return answer;
            }
            Err(RecvTimeoutError::Disconnected) => return Err(Error::other("a thread has failed")),
            Err(_) if stat(deputy.tid).is_some_and(|stat| stat.state == 'D') => {
                lock(&WAITING).insert(tid, deputy.life);
                return Err(locked());
            }
            // It is only waiting for a processor.
            Err(_) => {}
        }
    }
}

/// Fails as `by_deputy` does. Call it before work that cannot be left to a deputy.
pub fn check_map_lock(tid: i32, map_use: MapUse) -> Result<()> {
    // A thread that runs, or has stopped, is not stuck. That spares most new processes the test.
    let is_free =
        || stat(tid).is_some_and(|it| it.num_threads == 1 && matches!(it.state, 'R' | 't'));
    if !is_known_to_be_locked(tid) && is_free() {
        return Ok(());
    }
    // At an address that is not mapped, `mem` takes the lock for writing, to grow a stack.
    let name = match map_use {
        MapUse::Read => "pagemap",
        MapUse::Write => "mem",
    };
    by_deputy(tid, move || {
        let _ = File::open(proc_path(tid, name)).and_then(|mut file| file.read(&mut [0; 8]));
        Ok(())
    })
}
