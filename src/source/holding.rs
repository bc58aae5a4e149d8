//! Which processes are held with ptrace, and what is done while each is stopped.

use super::{Observer, Pause, Tracer};
use crate::model::{Event, SpaceEvent, Transition};
use crate::target::{self, Reason, Selection, Stop, Thread};
use anyhow::Result;
use std::time::{Duration, Instant};

/// A build can keep `serve` busy for ever, and its caller has a clock and signals to mind.
const LONGEST_TURN: Duration = Duration::from_millis(50);

/// When a tool needs its targets under ptrace.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Holding {
    Never,
    /// A started command, so that its unwind tables are loaded before its code runs.
    Commands,
    /// And new children under `--follow`, so that probes are in before they allocate.
    Children,
    /// Every target, so that it can be paused and scanned.
    Always,
}

/// A process that has been reaped, and its status as a shell gives it.
pub type Reaped = (i32, u8);

impl Tracer {
    fn follows(&self) -> bool {
        matches!(self.selection, Selection::Pids { follow: true, .. })
    }

    pub(super) fn hold_first(&mut self, existing: &[i32], command: Option<i32>) -> Result<()> {
        if let Some(pid) = command
            && self.holding != Holding::Never
            && self.seize(pid, true)?
        {
            self.loading = command;
        }
        if self.holding >= Holding::Children && self.follows() {
            for &pid in existing {
                self.seize(pid, true)?;
            }
        }
        Ok(())
    }

    pub(super) fn hold_if_new(&mut self, transition: &Transition) -> Result<()> {
        let (Transition::Joined { pid } | Transition::Forked { pid } | Transition::Executed { pid, is_new: true, .. }) =
            *transition
        else {
            return Ok(());
        };
        let inherited = self.selection == Selection::Command || self.holder.holds(pid);
        if self.holding == Holding::Always && !inherited && !self.has_stopped() {
            self.seize(pid, self.follows())?;
        }
        Ok(())
    }

    fn seize(&mut self, pid: i32, children: bool) -> Result<bool> {
        let Err(error) = self.holder.seize(pid, children) else { return Ok(true) };
        if self.holding == Holding::Always && !self.program.is_tracing() {
            return Err(error.context(format!("--unreachable has to hold process {pid}, and cannot")));
        }
        self.log.warn(format!("cannot hold process {pid}: {error}"));
        Ok(false)
    }

    pub fn is_loading(&self) -> bool {
        self.loading.is_some()
    }

    pub fn may_hold_children(&self) -> bool {
        self.holding >= Holding::Children
    }

    /// Deals with the threads that have stopped for us, and with this thread's children that have exited.
    pub fn serve(&mut self, observer: &mut dyn Observer) -> Result<Vec<Reaped>> {
        let (deadline, mut reaped) = (Instant::now() + LONGEST_TURN, Vec::new());
        while let Some(stop) = self.holder.next() {
            let is_loading = self.loading == Some(stop.tid);
            if let Reason::Reaped(status) = stop.reason {
                reaped.push((stop.tid, status));
                if is_loading {
                    self.loading = None;
                }
                continue;
            }
            self.catch_up(observer)?;
            if is_loading && stop.reason == Reason::Loaded {
                // The command stays stopped until the tool has said what it traces, or has refused.
                self.look_at(stop.pid)?;
                self.loading = None;
                self.holder.postpone(stop);
                break;
            }
            self.serve_one(stop, observer)?;
            if Instant::now() > deadline {
                std::thread::current().unpark();
                break;
            }
        }
        Ok(reaped)
    }

    fn look_at(&mut self, pid: i32) -> Result<()> {
        match (&mut self.code, self.processes.get(pid)) {
            (Some(code), Some(process)) => code.look_at(process, true),
            _ => Ok(()),
        }
    }

    fn serve_one(&mut self, stop: Stop, observer: &mut dyn Observer) -> Result<()> {
        let Some(process) = self.processes.get(stop.pid).cloned() else {
            self.holder.resume(stop);
            return Ok(());
        };
        let (space, is_owner) = (process.space.id, process.space.pid == stop.pid);
        match stop.reason {
            Reason::NewCode | Reason::Loaded => self.look_at(stop.pid)?,
            Reason::ThreadExit => {
                if is_owner && let Some(sp) = stop.sp() {
                    observer.event(
                        Event::Space(SpaceEvent::ThreadExiting { space, sp }),
                        self.elapsed(),
                        self.objects(),
                    );
                }
                if let Some(coverage) = self.code.as_mut().and_then(|code| code.coverage.as_mut())
                    && coverage.probes.is_anchor(stop.pid, stop.tid)
                {
                    self.holder.pause(stop.pid, Some(stop.tid));
                    coverage.move_anchor(stop.pid);
                    self.holder.finish_exit(stop);
                    return Ok(());
                }
            }
            Reason::Exit => {
                if let Some(code) = &self.code {
                    code.warn_if_unprobed(&process);
                }
                if is_owner {
                    observer.event(Event::Space(SpaceEvent::Exiting(space)), self.elapsed(), self.objects());
                }
                if self.holding == Holding::Always {
                    self.pause(stop.pid, Some(stop.tid), false, observer)?;
                }
            }
            Reason::Reaped(_) => {}
        }
        self.holder.resume(stop);
        Ok(())
    }

    /// `exiting` is the thread that has stopped already. Returns false if the observer wants another pause.
    fn pause(&mut self, pid: i32, exiting: Option<i32>, may_retry: bool, observer: &mut dyn Observer) -> Result<bool> {
        let since = Instant::now();
        let threads: Vec<Thread> = self.holder.pause(pid, exiting);
        self.catch_up(observer)?;
        let Some(process) = self.processes.get(pid).filter(|process| process.space.pid == pid) else { return Ok(true) };
        let losses = self.program.losses();
        let lossless = losses.lost.events == losses.skipped;
        let pause =
            Pause { pid, space: process.space.id, threads, exiting: exiting.is_some(), may_retry, lossless, since };
        Ok(observer.paused(&pause, self.objects()))
    }

    /// With `Holding::Always`, pauses each process in turn.
    pub fn pause_all(&mut self, observer: &mut dyn Observer) -> Result<Vec<Reaped>> {
        let mut reaped = Vec::new();
        if self.holding != Holding::Always {
            return Ok(reaped);
        }
        let pids: Vec<i32> = self.processes.live().map(|process| process.pid).collect();
        for pid in pids.into_iter().filter(|&pid| target::live_thread(pid, 0).is_some()) {
            for tries_left in (0..10).rev() {
                let done = !self.holder.holds(pid) || self.pause(pid, None, tries_left > 0, observer)?;
                reaped.extend(self.serve(observer)?);
                if done {
                    break;
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(reaped)
    }

    pub fn let_go(&mut self) -> Vec<Reaped> {
        let status =
            |stop: Stop| if let Reason::Reaped(status) = stop.reason { Some((stop.tid, status)) } else { None };
        self.holder.let_go().into_iter().filter_map(status).collect()
    }
}
