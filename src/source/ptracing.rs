//! Which processes are held with ptrace.

use crate::bpf::Program;
use crate::log::Log;
use crate::model::Transition;
use crate::target::ptracer::{
    Busy, Deadlines, Lineage, News, NoDeadlines, Ptracer, Scope, Witness,
};
use crate::target::{Selection, live_thread, tracer_of};
use anyhow::{Context, Result, bail};
use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::time::Duration;

/// When a tool needs its targets under ptrace.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum PtracePolicy {
    Never,
    /// A started command until its libraries are mapped, so that their unwind tables are loaded
    /// before its code runs.
    UntilLoaded,
    /// A started command and the targets of `--follow`, with their children, so that probes are in
    /// before they allocate. Any other process is held from when it gets probes.
    Children,
    /// Every target, so that it can be paused and scanned.
    Always,
}

/// The ptracer, which is started when a process first has to be held.
pub struct Ptracing {
    pub policy: PtracePolicy,
    pub busy: Busy,
    /// Whether the children of running targets are traced too, by `--follow`.
    pub follows: bool,
    /// The same by any means: a child also has its parent's name and cgroup.
    pub selects_children: bool,
    /// Whether a process can leave the selection and run on.
    pub can_leave: bool,
    is_of_command: bool,
    witness: Witness,
    ptracer: OnceCell<Ptracer>,
    patience: Duration,
    has_let_go: Cell<bool>,
    program: Rc<Program>,
    log: Log,
}

impl Ptracing {
    pub fn new(
        policy: PtracePolicy,
        witness: Witness,
        selection: &Selection,
        patience: Duration,
        program: Rc<Program>,
        log: &Log,
    ) -> Self {
        Self {
            policy,
            busy: Busy::default(),
            follows: matches!(selection, Selection::Pids { follow: true, .. }),
            selects_children: !matches!(selection, Selection::Pids { follow: false, .. }),
            can_leave: selection.is_open(),
            is_of_command: *selection == Selection::Command,
            witness,
            ptracer: OnceCell::new(),
            patience,
            has_let_go: Cell::new(false),
            program,
            log: log.clone(),
        }
    }

    /// There can be some even after the ptracer has let go. It fails, once, if the ptracer has died,
    /// since the processes must not keep their probes then.
    pub fn next_news(&self) -> Result<Option<News>> {
        match self.ptracer.get().map_or(Ok(None), Ptracer::next) {
            Err(_) if self.has_let_go.replace(true) => Ok(None),
            news => news,
        }
    }

    /// Has `take_lineage` return all that has happened until now.
    pub fn sync(&self) {
        if let Some(ptracer) = self.ptracer().filter(|_| self.is_witness()) {
            ptracer.sync();
        }
    }

    pub fn take_lineage(&self) -> Vec<Lineage> {
        self.ptracer
            .get()
            .map(Ptracer::take_lineage)
            .unwrap_or_default()
    }

    /// None before it is started, and after it has let go.
    pub fn ptracer(&self) -> Option<&Ptracer> {
        if self.has_let_go.get() {
            None
        } else {
            self.ptracer.get()
        }
    }

    /// Whether the ptracer's news is all that the tool hears of its processes.
    pub fn is_witness(&self) -> bool {
        self.witness > Witness::Nothing
    }

    pub fn holds(&self, pid: i32) -> bool {
        self.ptracer().is_some_and(|ptracer| ptracer.holds(pid))
    }

    pub fn start(&self) -> Result<&Ptracer> {
        if self.ptracer.get().is_none() {
            let deadlines: Box<dyn Deadlines> = if self.program.is_absent() || self.program.is_basic
            {
                Box::new(NoDeadlines)
            } else {
                Box::new(self.program.deadlines()?)
            };
            let ptracer = self
                .program
                .fork_ptracer(|| Ptracer::start(self.patience, deadlines, self.busy.clone()))?;
            let _ = self.ptracer.set(ptracer);
        }
        self.ptracer().context("tracing is over")
    }

    pub fn seize(&self, pid: i32, children: bool) -> Result<()> {
        self.start()?.seize(
            pid,
            Scope {
                children,
                scans: self.policy == PtracePolicy::Always,
                witness: self.witness,
            },
        )
    }

    /// Returns whether the process is held. Not to hold it costs something, but tracing goes on if
    /// it can.
    pub fn try_seize(&self, pid: i32, children: bool) -> Result<bool> {
        let Err(error) = self.seize(pid, children) else {
            return Ok(true);
        };
        if self.program.is_absent() {
            let cure = match live_thread(pid, 0).and_then(tracer_of) {
                Some(_) => "",
                None => {
                    ". Run the tool as root (with sudo), or in a container that has the capability \
                     SYS_PTRACE"
                }
            };
            bail!("cannot hold process {pid}, as a trace without BPF has to: {error}{cure}");
        }
        if self.policy == PtracePolicy::Always && !self.program.is_tracing() {
            return Err(error.context(format!(
                "--unreachable has to hold process {pid}, and cannot"
            )));
        }
        self.log.warn(format!("cannot hold process {pid}: {error}"));
        Ok(false)
    }

    pub fn hold_if_new(&self, transition: &Transition) -> Result<()> {
        let (Transition::Joined { pid }
        | Transition::Forked { pid, .. }
        | Transition::Executed {
            pid, is_new: true, ..
        }) = *transition
        else {
            return Ok(());
        };
        let must_hold = self.policy == PtracePolicy::Always && !self.is_of_command;
        if must_hold && !self.holds(pid) {
            self.try_seize(pid, self.selects_children)?;
        }
        Ok(())
    }

    pub fn let_go(&self) {
        if let Some(ptracer) = self.ptracer() {
            ptracer.let_go();
            self.has_let_go.set(true);
        }
    }
}

impl Drop for Ptracing {
    fn drop(&mut self) {
        self.let_go();
    }
}
