//! Which processes are held with ptrace, and what is done while each is stopped.

use super::bpf::{Program, WaitDeadlines};
use super::{Observer, Pause, Tracer};
use crate::log::Log;
use crate::model::{Event, Process, SpaceEvent, Transition};
use crate::target::hold::{Busy, Failure, Holder, News, Reason, Scope, Stop, Then};
use crate::target::{self, Selection};
use anyhow::{Context, Result};
use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

/// A build can keep `serve` busy for ever, and its caller has a clock and signals to mind.
const LONGEST_TURN: Duration = Duration::from_millis(50);

/// When a tool needs its targets under ptrace.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Holding {
    Never,
    /// A started command until its libraries are mapped, so that their unwind tables are loaded before its code runs.
    UntilLoaded,
    /// A started command and the targets of `--follow`, with their children, so that probes are in before they allocate.
    Children,
    /// Every target, so that it can be paused and scanned.
    Always,
}

/// The holder, which is started when a process first has to be held.
pub struct Holds {
    pub holding: Holding,
    pub busy: Busy,
    holder: OnceCell<Holder>,
    patience: Duration,
    has_let_go: Cell<bool>,
    program: Rc<Program>,
    log: Log,
}

impl Holds {
    pub fn new(holding: Holding, patience: Duration, program: Rc<Program>, log: &Log) -> Self {
        let (busy, holder, has_let_go) = Default::default();
        Self { holding, busy, holder, patience, has_let_go, program, log: log.clone() }
    }

    /// None before it is started, and after it has let go.
    pub fn holder(&self) -> Option<&Holder> {
        if self.has_let_go.get() { None } else { self.holder.get() }
    }

    pub fn holds(&self, pid: i32) -> bool {
        self.holder().is_some_and(|holder| holder.holds(pid))
    }

    pub fn start(&self) -> Result<&Holder> {
        if self.holder.get().is_none() {
            let deadlines: Box<WaitDeadlines> = self.program.deadlines()?.into();
            let holder = self.program.fork_holder(|| Holder::start(self.patience, deadlines, self.busy.clone()))?;
            let _ = self.holder.set(holder);
        }
        self.holder().context("tracing is over")
    }

    pub fn seize(&self, pid: i32, children: bool) -> Result<()> {
        self.start()?.seize(pid, Scope { children, scans: self.holding == Holding::Always })
    }

    /// Returns whether the process is held. Not to hold it costs something, but tracing goes on if it can.
    fn try_seize(&self, pid: i32, children: bool) -> Result<bool> {
        let Err(error) = self.seize(pid, children) else { return Ok(true) };
        if self.holding == Holding::Always && !self.program.is_tracing() {
            return Err(error.context(format!("--unreachable has to hold process {pid}, and cannot")));
        }
        self.log.warn(format!("cannot hold process {pid}: {error}"));
        Ok(false)
    }

    fn let_go(&self) {
        if let Some(holder) = self.holder() {
            holder.let_go();
            self.has_let_go.set(true);
        }
    }
}

impl Drop for Holds {
    fn drop(&mut self) {
        self.let_go();
    }
}

/// How far a started command that is held has come.
pub enum Start {
    Loading(i32),
    /// It stays stopped until the tool has said what it traces, or has refused.
    Loaded(Stop),
    Running,
}

impl Tracer {
    fn follows(&self) -> bool {
        matches!(self.selection, Selection::Pids { follow: true, .. })
    }

    pub(super) fn hold_first(&mut self, existing: &[i32], command: Option<i32>) -> Result<()> {
        let holding = self.holds.holding;
        if let Some(pid) = command
            && holding != Holding::Never
            && self.holds.try_seize(pid, holding >= Holding::Children)?
        {
            self.start = Start::Loading(pid);
        }
        if holding >= Holding::Children && self.follows() {
            for &pid in existing {
                self.holds.try_seize(pid, true)?;
            }
        }
        Ok(())
    }

    pub(super) fn hold_if_new(&mut self, transition: &Transition) -> Result<()> {
        let (Transition::Joined { pid }
        | Transition::Forked { pid, .. }
        | Transition::Executed { pid, is_new: true, .. }) = *transition
        else {
            return Ok(());
        };
        let must_hold = self.holds.holding == Holding::Always && self.selection != Selection::Command;
        if must_hold && !self.has_stopped() && !self.holds.holds(pid) {
            self.holds.try_seize(pid, self.follows())?;
        }
        Ok(())
    }

    /// Whether a started command is held, and has libraries yet to map.
    pub fn is_loading(&self) -> bool {
        matches!(self.start, Start::Loading(_))
    }

    /// Lets a command that is loaded run.
    pub fn release_command(&mut self) {
        let Start::Loaded(stop) = std::mem::replace(&mut self.start, Start::Running) else { return };
        if self.holds.holding == Holding::UntilLoaded {
            return self.holds.let_go();
        }
        self.resume(stop);
    }

    /// Deals with the threads that have stopped for us.
    pub fn serve(&mut self, observer: &mut dyn Observer) -> Result<()> {
        let deadline = Instant::now() + LONGEST_TURN;
        while let Some(news) = self.holds.holder.get().and_then(Holder::next) {
            // The scan at an exit has no second chance, and to work through the events before it is a part of it.
            let is_last_scan = self.holds.holding == Holding::Always
                && matches!(news, News::Stopped(Stop { reason: Reason::Exit, .. }));
            if is_last_scan {
                self.holds.busy.clone().during(|| self.catch_up(observer))?;
            } else {
                self.catch_up(observer)?;
            }
            match news {
                News::Stopped(_) if self.holds.holder().is_none() => {}
                News::Stopped(stop) => self.serve_stop(stop, observer)?,
                News::Missed(missed) => {
                    if matches!(self.start, Start::Loading(pid) if pid == missed.pid) {
                        self.start = Start::Running;
                    }
                    if let Some(code) = &mut self.code {
                        code.missed(&missed, &self.processes)?;
                    }
                }
            }
            if Instant::now() > deadline && self.holds.holder().is_some() {
                std::thread::current().unpark();
                break;
            }
        }
        if self.holds.holding == Holding::UntilLoaded && matches!(self.start, Start::Running) {
            self.holds.let_go();
        }
        Ok(())
    }

    /// The events until the stop have been read by now, so the process's new code has been dealt with.
    fn serve_stop(&mut self, stop: Stop, observer: &mut dyn Observer) -> Result<()> {
        let holds = self.holds.clone();
        let (Some(holder), Some(process)) = (holds.holder(), self.processes.get(stop.pid).cloned()) else {
            self.resume(stop);
            return Ok(());
        };
        let is_command = matches!(self.start, Start::Loading(pid) if pid == stop.pid);
        match stop.reason {
            Reason::Loaded if is_command => {
                self.start = Start::Loaded(stop);
                return Ok(());
            }
            Reason::NewCode if is_command => {
                holder.resume(stop, Then::StopWhenLoaded);
                return Ok(());
            }
            Reason::ThreadExit => {
                if let Some(coverage) = self.code.as_mut().and_then(|code| code.coverage.as_mut())
                    && coverage.probes.is_anchor(stop.pid, stop.tid)
                {
                    holder.pause(process.pid);
                    holds.busy.during(|| coverage.move_anchor(process.pid));
                    holder.resume(stop, Then::FinishExit);
                    holder.unpause(process.pid);
                    return Ok(());
                }
            }
            // BPF notices only the move of a program's own code.
            Reason::CodeMoved => {
                if let Some(code) = &mut self.code {
                    code.code_moved(process.pid);
                    code.catch_up(&self.processes)?;
                }
            }
            Reason::Exit => {
                if let Some(code) = &mut self.code {
                    code.warn_if_unprobed(&process);
                }
                self.tell_owner(&process, SpaceEvent::Exiting { space: process.space.id, held: stop.tid }, observer);
                if holds.holding == Holding::Always {
                    self.pause(&process, true, false, observer)?;
                }
            }
            Reason::Born | Reason::Forking | Reason::NewCode | Reason::Loaded => {}
        }
        self.resume(stop);
        Ok(())
    }

    /// A process that needs ptrace for itself is let go, once its probes are in.
    fn resume(&mut self, stop: Stop) {
        let Some(holder) = self.holds.holder() else { return };
        let needs_ptrace = self.code.as_ref().is_some_and(|code| code.needs_ptrace(stop.pid));
        let then = match stop.reason {
            _ if !needs_ptrace || self.holds.holding == Holding::Always => Then::Run,
            Reason::NewCode => Then::StopWhenLoaded,
            _ => Then::Release,
        };
        holder.resume(stop, then);
    }

    /// A vfork child's exit is nothing to the space that it has borrowed.
    fn tell_owner(&self, process: &Process, event: SpaceEvent, observer: &mut dyn Observer) {
        if process.space.pid == process.pid {
            observer.event(Event::Space(event), self.elapsed(), self.objects());
        }
    }

    /// Returns false if another pause is needed.
    fn pause(
        &mut self,
        process: &Process,
        exiting: bool,
        may_retry: bool,
        observer: &mut dyn Observer,
    ) -> Result<bool> {
        let (holds, pid, space) = (self.holds.clone(), process.pid, process.space.id);
        let Some(holder) = holds.holder() else { return Ok(true) };
        if process.space.pid != pid {
            return Ok(true);
        }
        let since = Instant::now();
        let threads = holder.pause(pid);
        // Its registers may have the only pointer to a block. At an exit they no longer matter.
        if !exiting && let Some(thread) = threads.iter().find(|thread| thread.state.is_none()) {
            holder.unpause(pid);
            let is_only_slow = target::stat(thread.tid).is_none_or(|stat| stat.state != 'D');
            if is_only_slow && may_retry {
                return Ok(false);
            }
            self.log.warn(format!("process {pid} is not scanned: {}", Failure::Stuck));
            return Ok(true);
        }
        let used = holds.busy.during(|| -> Result<bool> {
            self.catch_up(observer)?;
            let losses = self.program.losses();
            let lossless = losses.lost.events == losses.skipped;
            let is_empty = threads.is_empty();
            let pause = Pause { pid, space, threads, exiting, may_retry, lossless, since };
            Ok(is_empty || observer.paused(&pause, self.objects()))
        });
        if !holder.unpause(pid) {
            observer.event(Event::Space(SpaceEvent::RanWhilePaused(space)), self.elapsed(), self.objects());
            return used.map(|_| false);
        }
        used
    }

    /// With `Holding::Always`, pauses each process in turn.
    pub fn pause_all(&mut self, observer: &mut dyn Observer) -> Result<()> {
        if self.holds.holding != Holding::Always {
            return Ok(());
        }
        for process in self.processes.live().cloned().collect::<Vec<_>>() {
            for tries_left in (0..10).rev() {
                self.serve(observer)?;
                let is_there = target::live_thread(process.pid, 0).is_some() && self.holds.holds(process.pid);
                if !is_there || self.pause(&process, false, tries_left > 0, observer)? {
                    break;
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    /// Lets every process go for good, and counts what the holder had missed.
    pub fn let_go(&mut self, observer: &mut dyn Observer) -> Result<()> {
        if let Some(code) = &mut self.code {
            code.end();
        }
        self.holds.let_go();
        self.serve(observer)
    }
}
