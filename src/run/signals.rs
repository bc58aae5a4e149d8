//! Takes signals on a thread of their own, so that they count even while a write is blocked.

use crate::log::to_stderr;
use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

/// `timeout` and `sudo` can deliver one signal twice, to the process and to its group.
const ECHO: Duration = Duration::from_millis(50);

static STOP: AtomicBool = AtomicBool::new(false);
static REPORT: AtomicBool = AtomicBool::new(false);
static HURRY: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Set by a second Ctrl-C.
pub fn hurry_flag() -> Arc<AtomicBool> {
    HURRY.clone()
}

/// Whether a signal has asked for the end.
pub fn is_stopping() -> bool {
    STOP.load(Relaxed)
}

pub struct Signals(());

impl Signals {
    /// Call it before any thread is started, since each inherits the mask. Unparks the caller on
    /// every signal.
    pub fn install() -> Result<Self> {
        let mut set = SigSet::from_iter([
            Signal::SIGINT,
            Signal::SIGTERM,
            Signal::SIGUSR1,
            Signal::SIGCHLD,
        ]);
        // SAFETY: no handler is installed. An ignored SIGCHLD would discard the command's status.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
        // Under nohup it stays ignored.
        if !crate::target::is_ignored(Signal::SIGHUP) {
            set.add(Signal::SIGHUP);
        }
        set.thread_block()?;
        let main = std::thread::current();
        let listen = move || {
            crate::sync::set_thread_priority(-20);
            let mut last: Option<Instant> = None;
            while let Ok(signal) = set.wait() {
                match signal {
                    Signal::SIGCHLD => {}
                    Signal::SIGUSR1 => REPORT.store(true, Relaxed),
                    _ if last.is_some_and(|last| last.elapsed() < ECHO) => {}
                    _ => {
                        last = Some(Instant::now());
                        insist();
                    }
                }
                main.unpark();
            }
        };
        crate::sync::spawn("memtap-signals", listen)?;
        Ok(Self(()))
    }

    pub fn stop_requested(&self) -> bool {
        is_stopping()
    }

    pub fn take_report_request(&self) -> bool {
        REPORT.swap(false, Relaxed)
    }
}

fn insist() {
    if !STOP.swap(true, Relaxed) {
        return;
    }
    if !HURRY.swap(true, Relaxed) {
        return to_stderr(
            "\nFinishing the report without further debug information. Once more gives it up.\n",
        );
    }
    to_stderr("\nGave up; the report is missing or cut short.\n");
    // SAFETY: ends the process. The kernel removes the probes and lets the targets go.
    unsafe { libc::_exit(crate::error::FAILED.into()) }
}
