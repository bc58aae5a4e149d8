//! One trace, from loading to detaching. It feeds a tool's collector, and prints no report.

mod collector;

pub use collector::{Collector, Context, Holding, Needs, Pause, Summary};

use crate::bpf::types::{change, counter, process_record, process_state};
use crate::bpf::{Kernel, Losses, Program, Record, Ring};
use crate::limits::Limits;
use crate::notes::Notes;
use crate::target::{self, Child, Holder, Reason, Selection, Stop, Target};
use anyhow::{Context as _, Result, ensure};
use foldhash::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

/// How often a collector gets to sample.
pub const TICK: Duration = Duration::from_millis(50);

pub struct Session<C> {
    pub collector: C,
    pub child: Option<Child>,
    pub program: Rc<Program>,
    notes: Notes,
    selection: Selection,
    target: String,
    holding: Holding,
    holder: Holder,
    ring: Ring,
    /// The PID of each traced process that has not exited, by serial number.
    live: HashMap<u32, i32>,
    /// The command's libraries are not all mapped yet.
    loading: bool,
    matched: bool,
    started: (Instant, SystemTime),
    stopped: Option<Instant>,
    last_tick: Instant,
}

impl<C: Collector> Session<C> {
    /// Loads and attaches. Nothing is counted, and no command runs, until `begin`.
    pub fn attach(
        target: &Target,
        limits: Limits,
        notes: Notes,
        needs: impl FnOnce(&Kernel) -> Result<Needs>,
        collector: impl FnOnce(&Context) -> Result<C>,
    ) -> Result<Self> {
        let kernel = Kernel::probe()?;
        let Needs { mut setup, holding } = needs(&kernel)?;
        target.selection.configure(&mut setup, holding != Holding::Never)?;
        let existing = target.selection.existing();
        limits.configure(&mut setup);
        setup.sizes.push(("wanted", existing.len() as u32 + 1));
        let program = Rc::new(Program::load(&setup, &kernel)?);
        drop(kernel);

        let mut session = Self {
            ring: Ring::start(&program, limits.queue_bytes())?,
            collector: collector(&Context { program: program.clone(), notes: notes.clone(), limits })?,
            child: target.command.as_ref().map(|command| command.spawn()).transpose()?,
            program,
            notes,
            selection: target.selection.clone(),
            target: target.describe(),
            holding,
            holder: Holder::default(),
            live: HashMap::default(),
            loading: false,
            matched: false,
            started: (Instant::now(), SystemTime::now()),
            stopped: None,
            last_tick: Instant::now(),
        };
        session.select(&existing)?;
        Ok(session)
    }

    fn select(&mut self, existing: &[i32]) -> Result<()> {
        let wanted = self.program.map::<i32, u32>("wanted")?;
        existing.iter().try_for_each(|pid| wanted.set(pid, &process_state::PROCESS_TRACED.0))?;
        let command =
            self.child.as_ref().map(|child| child.pid.as_raw()).filter(|_| self.selection == Selection::Command);
        if let Some(pid) = command {
            wanted.set(&pid, &process_state::PROCESS_ARMED.0)?;
            self.loading = self.holding != Holding::Never && self.seize(pid, true)?;
        }
        if self.holding >= Holding::Children && matches!(self.selection, Selection::Pids { follow: true, .. }) {
            existing.iter().try_for_each(|&pid| self.seize(pid, true).map(drop))?;
        }
        self.program.seed()?;
        self.catch_up()?;
        if self.selection.is_finite() {
            self.live.retain(|_, pid| target::live_thread(*pid, 0).is_some());
            ensure!(
                !self.live.is_empty(),
                "{} exited while the tool was attaching; start it with -c to trace it whole",
                self.target
            );
            for pid in existing.iter().filter(|pid| !self.live.values().any(|live| live == *pid)) {
                self.notes.warn(format!("process {pid} exited while the tool was attaching"));
            }
        }
        Ok(())
    }

    fn seize(&mut self, pid: i32, children: bool) -> Result<bool> {
        let Err(error) = self.holder.seize(pid, children) else { return Ok(true) };
        if self.holding == Holding::Always && !self.program.is_tracing() {
            return Err(error.context(format!("--unreachable has to hold process {pid}, and cannot")));
        }
        self.notes.warn(format!("cannot hold process {pid}: {error}"));
        Ok(false)
    }

    /// Starts counting, and lets a command run up to its first instruction outside the loader.
    /// Returns what is being traced.
    pub fn begin(&mut self, cancelled: impl Fn() -> bool) -> Result<String> {
        if self.selection != Selection::Command {
            self.describe()?;
        }
        self.started = (Instant::now(), SystemTime::now());
        self.collector.begin(nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC)?.into());
        self.program.set_tracing(true)?;
        if !self.loading {
            return self.describe();
        }
        self.release()?;
        loop {
            self.serve()?;
            if !self.loading || cancelled() {
                return self.describe();
            }
            std::thread::park_timeout(TICK);
        }
    }

    /// Lets a command that is not held run. Call it once the `Tracing` line is out.
    pub fn release(&mut self) -> Result<()> {
        self.child.as_mut().map_or(Ok(()), Child::release)
    }

    pub fn describe(&self) -> Result<String> {
        let waiting = self.child.as_ref().is_some_and(|child| child.status.is_none() && !child.command.uses_shell)
            && !self.live.is_empty();
        let certain = self.selection.is_finite() || (self.selection == Selection::Command && waiting && !self.loading);
        Ok(format!("{}: {}", self.target, self.collector.describe(certain)?))
    }

    /// Does what is due, then waits for more, for `patience` at most.
    pub fn step(&mut self, patience: Duration) -> Result<()> {
        self.serve()?;
        self.consume(self.ring.queued().min(16))?;
        if self.ring.queued() > 0 {
            return Ok(());
        }
        if self.last_tick.elapsed() >= TICK {
            self.last_tick = Instant::now();
            self.collector.tick(self.elapsed());
            // Should the notice of an exit be lost, the trace still ends.
            if self.selection.is_finite() && self.live.values().all(|&pid| target::stat(pid).is_none()) {
                let known: Vec<u32> = self.live.keys().copied().collect();
                self.catch_up()?;
                self.live.retain(|serial, _| !known.contains(serial));
            }
        }
        if !self.is_over() {
            std::thread::park_timeout(patience.min(TICK));
        }
        Ok(())
    }

    pub fn is_over(&self) -> bool {
        self.child.as_ref().is_some_and(|child| child.status.is_some())
            || (self.selection.is_finite() && self.live.is_empty())
    }

    fn catch_up(&mut self) -> Result<()> {
        self.consume(self.ring.catch_up())
    }

    fn consume(&mut self, batches: usize) -> Result<()> {
        for _ in 0..batches {
            let Some(batch) = self.ring.next() else { break };
            let at = batch.read_at.saturating_duration_since(self.started.0);
            for record in batch.records() {
                // The collector goes first, so that a process seized only now does not pass for one held from birth.
                let notice = if let Record::Process(notice) = record { Some(notice) } else { None };
                self.collector.record(record, at);
                notice.iter().try_for_each(|notice| self.note_process(notice))?;
            }
        }
        self.collector.settle()
    }

    fn note_process(&mut self, notice: &process_record) -> Result<()> {
        let (serial, pid) = (notice.process.serial, notice.process.pid as i32);
        match change(notice.change) {
            change::CHANGE_JOIN | change::CHANGE_FORK | change::CHANGE_EXEC => {
                let is_new = self.live.insert(serial, pid).is_none();
                self.matched = true;
                let inherited = self.selection == Selection::Command || self.holder.holds(pid);
                if is_new && self.holding == Holding::Always && !inherited && self.stopped.is_none() {
                    self.seize(pid, matches!(self.selection, Selection::Pids { follow: true, .. }))?;
                }
            }
            change::CHANGE_EXIT | change::CHANGE_LEAVE | change::CHANGE_REAPED => drop(self.live.remove(&serial)),
            _ => {}
        }
        Ok(())
    }

    /// Deals with the threads that have stopped for us, and with the command's exit.
    fn serve(&mut self) -> Result<()> {
        let deadline = Instant::now() + TICK;
        while self.waits_for_children()
            && let Some(stop) = self.holder.next()
        {
            let is_command = self.child.as_ref().is_some_and(|child| child.pid.as_raw() == stop.tid);
            if let Reason::Reaped(status) = stop.reason {
                if let Some(child) = self.child.as_mut().filter(|_| is_command) {
                    (child.status, self.loading) = (Some(status), false);
                    child.check_started()?;
                }
                continue;
            }
            self.catch_up()?;
            if self.collector.held(&stop)? {
                self.pause(stop.pid, Some(&stop), false)?;
                if stop.reason == Reason::ThreadExit {
                    self.holder.see_off(stop);
                    continue;
                }
            }
            if self.loading && is_command && stop.reason == Reason::Loaded {
                self.loading = false;
                // The command stays stopped until the tool has said what it traces, or has refused.
                self.holder.postpone(stop);
                break;
            }
            self.holder.resume(stop);
            // A build can keep this busy for ever, and the caller has a clock and signals to mind.
            if Instant::now() > deadline {
                std::thread::current().unpark();
                break;
            }
        }
        Ok(())
    }

    fn pause(&mut self, pid: i32, cause: Option<&Stop>, may_retry: bool) -> Result<bool> {
        let since = Instant::now();
        let threads = self.holder.pause(pid, cause.map(|stop| stop.tid));
        self.catch_up()?;
        Ok(self.collector.paused(&Pause { pid, cause, threads, since }, may_retry))
    }

    /// Brings the collector up to date for a report.
    pub fn prepare_report(&mut self) -> Result<()> {
        self.collector.read_maps()?;
        self.catch_up()?;
        for pid in self.collector.to_pause_for_report() {
            for tries_left in (0..10).rev() {
                let done = !self.holder.holds(pid) || self.pause(pid, None, tries_left > 0)?;
                self.serve()?;
                if done {
                    break;
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    /// Ends the trace and lets every process go. The collector keeps what it has.
    pub fn stop(&mut self) -> Result<()> {
        let scanned = if self.holding == Holding::Always { self.prepare_report() } else { Ok(()) };
        self.program.set_tracing(false).context("cannot stop tracing")?;
        self.stopped = Some(Instant::now());
        self.collector.end();
        self.let_go();
        self.collector.read_maps()?;
        self.catch_up()?;
        self.collector.tick(self.elapsed());
        scanned
    }

    pub fn elapsed(&self) -> Duration {
        self.stopped.unwrap_or_else(Instant::now) - self.started.0
    }

    pub fn events(&self) -> u64 {
        self.program.count(counter::COUNT_EVENTS)
    }

    pub fn processes(&self) -> impl Iterator<Item = i32> {
        self.live.values().copied()
    }

    pub fn losses(&self) -> Losses {
        let mut losses = Losses::of(&self.program);
        self.collector.add_losses(&mut losses);
        losses
    }

    pub fn summary(&self) -> Summary {
        let (target, matched) = (self.target.clone(), self.matched || self.selection == Selection::All);
        let (start_time, duration, losses) = (self.started.1, self.elapsed(), self.losses());
        Summary { target, start_time, duration, losses, stopped_early: false, matched }
    }
}

impl<C> Session<C> {
    /// Otherwise the thread's children are an embedding program's own business.
    fn waits_for_children(&self) -> bool {
        self.child.is_some() || self.holding >= Holding::Children
    }

    /// Also notes the command's exit, if that has happened.
    pub fn let_go(&mut self) {
        if !self.waits_for_children() {
            return;
        }
        for stop in self.holder.let_go() {
            if let (Some(child), Reason::Reaped(status)) = (&mut self.child, stop.reason) {
                child.status = child.status.or((child.pid.as_raw() == stop.tid).then_some(status));
            }
        }
    }
}
