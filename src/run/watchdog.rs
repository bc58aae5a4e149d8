//! Ends a trace on time even if one of its threads is stuck in the kernel.
//!
//! What might wait for a target's file system or for its memory map is left to a child or a thread
//! that can be left behind. That would be too slow for the many reads of a heap, before which the
//! tool only asks whether the map can be locked. This is for a lock that is taken just afterwards.

use super::signals;
use crate::apart;
use crate::error::FAILED;
use crate::files;
use crate::log::Log;
use crate::sync::{lock, spawn};
use crate::target::{self, Memory, Status, proc_path};
use crate::text::{from_bytes, until_nul};
use anyhow::Result;
use foldhash::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(500);
/// A thread that has been in one sleep for this long is stuck.
const STUCK: Duration = Duration::from_secs(4);
/// For putting back the code of the processes that can still be reached.
const LONGEST_RESCUE: Duration = Duration::from_secs(10);

/// It watches for as long as this lives.
pub struct Watchdog {
    /// When the trace is to end, if that is known.
    end: Arc<Mutex<Option<Instant>>>,
}

impl Watchdog {
    /// The time that it takes to attach counts toward `duration` here, since that may be what never
    /// ends.
    pub fn start(duration: Option<Duration>, log: &Log) -> Result<Self> {
        let end = duration.and_then(|duration| Instant::now().checked_add(duration));
        let end = Arc::new(Mutex::new(end));
        let shared = Arc::downgrade(&end);
        let log = log.clone();
        target::never_wait_for_map_locks();
        spawn("memtap-watchdog", move || watch(&shared, &log))?;
        Ok(Self { end })
    }

    /// For work that has no time of its own to fill, and so is given up as soon as it is stuck.
    pub fn for_one_look(log: &Log) -> Result<Self> {
        Self::start(Some(Duration::ZERO), log)
    }

    pub fn end_is_due(&self) {
        *lock(&self.end) = Some(Instant::now());
    }
}

fn watch(end: &Weak<Mutex<Option<Instant>>>, log: &Log) {
    // It may have been started before the thread that takes the signals.
    let _ = nix::sys::signal::SigSet::all().thread_block();
    // By thread: the count of its sleeps, and when that was first seen.
    let mut sleeps = HashMap::<i32, (i64, Instant)>::default();
    loop {
        std::thread::sleep(PERIOD);
        let Some(end) = end.upgrade().map(|end| *lock(&end)) else {
            return;
        };
        for tid in target::threads(std::process::id() as i32) {
            let Some(count) = sleeps_if_needed(tid) else {
                continue;
            };
            let now = Instant::now();
            let (known, since) = sleeps.entry(tid).or_insert((count, now));
            if std::mem::replace(known, count) != count {
                *since = now;
            }
            let is_stuck = since.elapsed() >= STUCK;
            let is_first = tid as u32 == std::process::id();
            let awaited = || awaited_by(tid).or_else(|| awaited_by_probes().filter(|_| is_first));
            let Some(what) = is_stuck.then(awaited).flatten() else {
                continue;
            };
            if signals::is_stopping() || end.is_some_and(|end| now >= end) {
                give_up(&what, log);
            }
            log.warn(format!(
                "the tool has had to wait for {what}, and may miss events meanwhile"
            ));
        }
    }
}

/// Only for a thread without which there is no report.
fn sleeps_if_needed(tid: i32) -> Option<i64> {
    let status = Status::of(tid)?;
    let is_needed = tid as u32 == std::process::id() || status.field("Name")? == "memtap-writer";
    let sleeps = |status: Status| status.number("voluntary_ctxt_switches");
    // The thread may be waiting for the children that place and remove probes, so whatever they do
    // counts as its own progress.
    let progress = |child| i64::from(child) + Status::of(child).and_then(sleeps).unwrap_or(0);
    let own = sleeps(status).filter(|_| is_needed)?;
    Some(own + apart::awaited().into_iter().map(progress).sum::<i64>())
}

/// The kernel locks the memory map of every process that has a probed file. Its other waits, as for
/// a grace period, can be long too, but they end.
fn awaited_by_probes() -> Option<String> {
    let is_asleep = |&child: &i32| target::stat(child).is_some_and(|stat| stat.state == 'D');
    let is_at_lock = |&child: &i32| {
        let place = std::fs::read_to_string(proc_path(child, "wchan")).unwrap_or_default();
        // The last is where a real-time kernel waits for any lock.
        ["register_for_each_vma", "rwsem_down_write", "rt_mutex"]
            .iter()
            .any(|it| place.contains(it))
    };
    let children = apart::awaited();
    let what = "the kernel to place or remove a probe, since a stuck thread of some process with \
                that file has locked its memory map";
    (children.iter().all(is_asleep) && children.iter().any(is_at_lock)).then(|| what.into())
}

/// What the thread waits for, unless that is a wait that may rightly be long, such as for a pipe or
/// a busy disk.
fn awaited_by(tid: i32) -> Option<String> {
    let read = |name| std::fs::read_to_string(proc_path(tid, name)).ok();
    // A request to FUSE can be interrupted at first, so it does not show as a wait for I/O.
    // Some older kernels always leave `wchan` at 0, and only root can read `stack`.
    let place = read("wchan")
        .filter(|it| it != "0")
        .or_else(|| read("stack"));
    let is_in_fuse = place.is_some_and(|it| it.contains("request_wait_answer"));
    if !is_in_fuse && target::stat(tid)?.state != 'D' {
        return None;
    }
    let call = read("syscall")?;
    let mut words = call.split_whitespace();
    let number: i64 = words.next()?.parse().ok()?;
    let mut arguments = words.map_while(|it| u64::from_str_radix(it.strip_prefix("0x")?, 16).ok());
    let descriptor = arguments.next()? as i32;
    let path = match number {
        libc::SYS_openat | libc::SYS_openat2 | libc::SYS_readlinkat | libc::SYS_statx => {
            text_at(tid, arguments.next()?)?
        }
        libc::SYS_read | libc::SYS_pread64 | libc::SYS_ioctl | libc::SYS_fstatfs => String::new(),
        _ => return is_in_fuse.then(|| "a file system that does not answer".into()),
    };
    let path = if !path.is_empty() {
        path
    } else if files::is_on_disk(descriptor) {
        return None;
    } else {
        let link = std::fs::read_link(format!("/proc/self/fd/{descriptor}")).ok()?;
        link.to_str().filter(|it| it.starts_with('/'))?.into()
    };
    Some(
        match path
            .strip_prefix("/proc/")
            .and_then(|it| it.split_once('/'))
        {
            Some((pid, _)) if pid != "self" && !is_in_fuse => {
                format!("{path}, since a stuck thread of process {pid} has locked its memory map")
            }
            _ => format!("{path}, whose file system does not answer"),
        },
    )
}

fn text_at(tid: i32, address: u64) -> Option<String> {
    let mut bytes = [0; 4096];
    let read = crate::image::Memory::read_some(&Memory::of(tid).ok()?, address, &mut bytes);
    Some(from_bytes(until_nul(&bytes[..read])))
}

fn give_up(what: &str, log: &Log) -> ! {
    log.error(&format!(
        "gave up waiting for {what}; the report may be missing or cut short"
    ));
    let (sender, result) = std::sync::mpsc::channel();
    let _ = spawn("memtap-rescue", move || {
        sender.send(crate::source::rescue())
    });
    match result.recv_timeout(LONGEST_RESCUE) {
        Ok(left) => {
            for pid in left {
                log.warn(format!(
                    "process {pid} may still have the stub, with which it runs correctly; once it \
                     is no longer stuck, run `mem-leak --restore -p {pid}`"
                ));
            }
        }
        Err(_) => log.warn("the targets may still have the stub; run `mem-leak --restore` on them"),
    }
    // While the kernel waits to change a probe, no process can fork. But the child that waits there
    // keeps our files already.
    if awaited_by_probes().is_some() {
        files::close_channels();
    } else {
        files::leave_closing_to_child();
    }
    // SAFETY: ends the process. The kernel removes the probes, and the ptracer lets the targets go.
    unsafe { libc::_exit(FAILED.into()) }
}
