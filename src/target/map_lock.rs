//! Whether a process's memory map is locked for good.
//!
//! A thread can hold that lock while it waits for a file system that no longer answers. Whoever
//! then reads the process's memory or its mappings waits too. So a thread that can be left behind
//! goes first.

use crate::sync::{lock, spawn};
use crate::task::{proc_path, stat};
use foldhash::HashMap;
use std::fs::File;
use std::io::{Error, ErrorKind, Read, Result};
use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError, channel};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

/// The fork of a very large process holds the lock for about this long.
const PATIENCE: Duration = Duration::from_secs(2);

/// By the thread that was asked about. Each channel is closed once our own thread has had the lock.
static WAITING: LazyLock<Mutex<HashMap<i32, Receiver<i32>>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy, PartialEq)]
pub enum MapUse {
    Read,
    /// The kernel has to write to place a probe. While it waits for that, no process can fork.
    Write,
}

/// Fails with `ErrorKind::TimedOut` if the lock cannot be had. After the first time, it fails at
/// once for as long as that lasts.
pub fn check_map_lock(tid: i32, map_use: MapUse) -> Result<()> {
    let locked = || {
        let cause = "a thread that is stuck in the kernel has locked its memory map";
        Err(Error::new(ErrorKind::TimedOut, cause))
    };
    let mut waiting = lock(&WAITING);
    waiting.retain(|_, done| done.try_recv() != Err(TryRecvError::Disconnected));
    if waiting.contains_key(&tid) {
        return locked();
    }
    drop(waiting);
    // A thread that runs, or has stopped, is not stuck. That spares most new processes the test.
    if stat(tid).is_some_and(|it| it.num_threads == 1 && matches!(it.state, 'R' | 't')) {
        return Ok(());
    }

    // At an address that is not mapped, `mem` takes the lock for writing, to grow a stack.
    let name = match map_use {
        MapUse::Read => "pagemap",
        MapUse::Write => "mem",
    };
    let (sender, done) = channel();
    let take_lock = move || {
        let _ = sender.send(nix::unistd::gettid().as_raw());
        let _ = File::open(proc_path(tid, name)).and_then(|mut file| file.read(&mut [0; 8]));
    };
    let Some(own) = spawn("memtap-lock", take_lock)
        .ok()
        .and_then(|_| done.recv().ok())
    else {
        return Ok(());
    };
    while done.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
        // Otherwise it is only waiting for a processor.
        if stat(own).is_some_and(|stat| stat.state == 'D') {
            lock(&WAITING).insert(tid, done);
            return locked();
        }
    }
    Ok(())
}
