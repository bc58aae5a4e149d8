//! Starts the ptracer process.
//!
//! The five tools fork it: they know their own threads, and their allocator is safe across a fork.
//! A program that has this library in it gives no such promise, since one of its threads may hold a
//! lock that the child would need. So there the ptracer is a new run of the same program, which a
//! constructor takes over before any of the program's code runs.

use super::server;
use super::waits::{Deadlines, NoDeadlines, WaitDeadlines};
use anyhow::{Context, Result, ensure};
use nix::sys::prctl;
use nix::sys::signal::SigSet;
use nix::unistd::{ForkResult, Pid, fork};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// Tells a new run that it is the ptracer. Its value is the patience in nanoseconds, a space, and
/// whether there is a map of deadlines. The socket to the tool is standard input, and the map is
/// standard output.
const VARIABLE: &str = "MEMTAP_PTRACER";

static MAY_FORK: AtomicBool = AtomicBool::new(false);

/// For a program that is all our own.
pub fn allow_fork() {
    MAY_FORK.store(true, Relaxed);
}

pub fn start(tool: UnixStream, patience: Duration, deadlines: Box<dyn Deadlines>) -> Result<Pid> {
    if !MAY_FORK.load(Relaxed) {
        return run_anew(tool, patience, deadlines.as_ref());
    }
    // SAFETY: the child shares nothing with the other threads but the C library's allocator, which
    // is safe across fork.
    match unsafe { fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => server::run(tool, patience, deadlines),
    }
}

fn run_anew(tool: UnixStream, patience: Duration, deadlines: &dyn Deadlines) -> Result<Pid> {
    // Without the constructor, the new run would be the program's own `main` all over again.
    let program =
        crate::target::stat(nix::unistd::gettid().as_raw()).context("/proc is not mounted")?;
    let constructor = *std::hint::black_box(&TAKE_OVER) as usize as u64;
    ensure!(
        (program.startcode..program.endcode).contains(&constructor),
        "memtap has to be linked into the program itself, not into a shared library; run mem-leak \
         instead"
    );
    // SAFETY: the descriptor stays open as long as `deadlines`.
    let map = deadlines
        .descriptor()
        .map(|map| unsafe { BorrowedFd::borrow_raw(map) }.try_clone_to_owned());
    let map = map.transpose()?;

    let mut command = Command::new("/proc/self/exe");
    command.arg0("memtap-holder").env(
        VARIABLE,
        format!("{} {}", patience.as_nanos(), map.is_some()),
    );
    command
        .stdin(OwnedFd::from(tool))
        .stdout(map.map_or_else(Stdio::null, Stdio::from))
        .stderr(Stdio::null());
    let prepare = || {
        // A thread that some library starts as it is loaded must not take the ptracer's signals.
        SigSet::all().thread_set_mask()?;
        Ok(prctl::set_no_new_privs()?)
    };
    // SAFETY: it makes two system calls, and neither allocates nor locks.
    let child = unsafe { command.pre_exec(prepare) }.spawn()?;
    Ok(Pid::from_raw(child.id() as i32))
}

/// The number puts it before the program's own constructors.
#[used]
#[unsafe(link_section = ".init_array.00101")]
static TAKE_OVER: extern "C" fn() = take_over;

extern "C" fn take_over() {
    let Ok(settings) = std::env::var(VARIABLE) else {
        return;
    };
    // Anyone can set a variable for a program that is setuid or has file capabilities, and must not
    // get a ptracer with those privileges. With no_new_privs, the program has none that its caller
    // lacked.
    if prctl::get_no_new_privs() != Ok(true) {
        return;
    }
    let Some((patience, has_map)) = settings.split_once(' ') else {
        return;
    };
    let Ok(patience) = patience.parse() else {
        return;
    };
    // SAFETY: `run_anew` has put these there, and nothing else in this process will use them.
    let own = |descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) };
    let deadlines: Box<dyn Deadlines> = if has_map == "true" {
        Box::new(WaitDeadlines(own(1)))
    } else {
        Box::new(NoDeadlines)
    };
    server::run(own(0).into(), Duration::from_nanos(patience), deadlines)
}
