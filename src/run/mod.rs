//! The one run loop of all five tools: start, ready, intervals, signals, stop, report.

mod brake;
mod output;
mod signals;

pub use output::Output;
pub use signals::hurry_flag;

use crate::bpf::Kernel;
use crate::format::Format;
use crate::limits::Limits;
use crate::notes::{Level, Notes};
use crate::session::{Collector, Context, Needs, Session, Summary, TICK};
use crate::target::{self, Child, Selection, Target};
use anyhow::Result;
use brake::Brake;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use signals::Signals;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

const STATUS_PERIOD: Duration = Duration::from_millis(500);

/// What every tool is told.
pub struct Run {
    pub target: Target,
    pub limits: Limits,
    pub duration: Option<Duration>,
    pub interval: Option<Duration>,
    pub format: Format,
    pub output: Option<PathBuf>,
    /// Rows are written as they come.
    pub streams: bool,
    pub check: bool,
    /// The share of the target's time that probes may take.
    pub max_overhead: Option<f64>,
    pub notes: Notes,
}

pub type Render<'a> = Box<dyn Fn(&mut dyn Write) -> Result<()> + 'a>;

/// A report that is ready to be written, and the failure that it calls for, if any.
pub struct Finished<'a> {
    pub render: Render<'a>,
    pub verdict: Result<()>,
}

/// How a collector's findings are written.
pub trait View<C> {
    /// What comes before any row or report. `pids` are the targets that are known by number.
    fn header(&self, _pids: &[i32]) -> String {
        String::new()
    }
    /// The rows that are waiting to be written.
    fn rows(&self, _collector: &mut C) -> Vec<u8> {
        Vec::new()
    }
    fn report<'a>(&'a self, collector: &'a mut C, summary: Summary, last: bool) -> Result<Finished<'a>>;
}

struct Runner<'a, C> {
    run: &'a Run,
    view: &'a dyn View<C>,
    session: Session<C>,
    output: Output,
    signals: Signals,
    braked: bool,
}

/// Returns the exit status.
pub fn trace<C: Collector>(
    run: &Run,
    view: &dyn View<C>,
    needs: impl FnOnce(&Kernel) -> Result<Needs>,
    collector: impl FnOnce(&Context) -> Result<C>,
) -> Result<u8> {
    let path = run.output.as_deref().filter(|_| !run.check);
    let output = Output::open(path, run.streams || run.interval.is_some(), run.format.can_repeat(), &run.notes)?;
    let signals = Signals::install()?;
    // There is a descriptor for each probed file of each process.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    let session = Session::attach(&run.target, run.limits, run.notes.clone(), needs, collector)?;
    target::raise_thread_priority(-10);

    let mut runner = Runner { run, view, session, output, signals, braked: false };
    let status = if run.check { runner.check() } else { runner.work() };
    runner.end_command();
    status
}

impl<C: Collector> Runner<'_, C> {
    fn check(&mut self) -> Result<u8> {
        let what = self.session.describe()?;
        let hooks: String = self.session.program.hooks().iter().map(|hook| format!("  {hook}\n")).collect();
        let text = format!("Ready to trace {}\nHooks in use:\n{hooks}", crate::text::printable(&what));
        self.output.write_rows(text.as_bytes()).map(|()| 0)
    }

    fn work(&mut self) -> Result<u8> {
        let what = self.session.begin(|| self.signals.stop_requested())?;
        let pids = match &self.run.target.selection {
            Selection::Command => self.session.child.iter().map(|child| child.pid.as_raw()).collect(),
            Selection::Pids { pids, .. } => pids.clone(),
            _ => Vec::new(),
        };
        self.output.go_live()?;
        let hint = if self.session.child.is_some() || self.run.duration.is_some() { "" } else { ". Ctrl-C ends." };
        self.run.notes.print(Level::Normal, &format!("Tracing {what}{hint}"));
        self.output.write_rows(self.view.header(&pids).as_bytes())?;
        self.session.release()?;

        // Whatever goes wrong from here on, what was gathered is still reported.
        let watched = self.watch();
        let mut status = self.command_status();
        if watched.is_err() && status == Some(127) {
            // It never started, so there is nothing to report.
            return watched.map(|()| 127);
        }
        let left = self.run.duration.map(|duration| duration.saturating_sub(self.session.elapsed()));
        let (since, stopped) = (Instant::now(), self.session.stop());
        if !self.braked {
            self.session.child.iter_mut().for_each(Child::terminate);
        }
        let verdict = self.report(true);
        if self.braked && status.is_none() && self.session.child.is_some() {
            // The brake is there to spare the target, so a command goes on to the end that it would have had.
            self.session.program.detach();
            self.run.notes.say("the command runs on, untraced");
            self.await_command(|runner| {
                runner.signals.stop_requested() || left.is_some_and(|left| since.elapsed() >= left)
            });
            status = self.command_status();
        }
        watched.and(stopped).and(verdict?).map(|()| status.unwrap_or(0))
    }

    /// If the tool stops first, the command's end is not its failure.
    fn command_status(&self) -> Option<u8> {
        self.session.child.as_ref().and_then(|child| child.status).filter(|_| !self.signals.stop_requested())
    }

    fn watch(&mut self) -> Result<()> {
        let (run, mut next_report) = (self.run, self.run.interval);
        let mut status = run.notes.shows_status().then_some((Duration::ZERO, 0));
        let mut brake = run.max_overhead.map(|limit| Brake::new(limit, &self.session));
        loop {
            let now = self.session.elapsed();
            let timed_out = run.duration.is_some_and(|end| now >= end);
            if timed_out || self.session.is_over() || self.signals.stop_requested() || self.output.is_closed() {
                return Ok(());
            }
            if let Some(reason) = brake.as_mut().and_then(|brake| brake.check(&self.session)) {
                run.notes.warn(reason);
                self.braked = true;
                return Ok(());
            }
            let due = next_report.filter(|&due| now >= due).zip(run.interval);
            if self.signals.take_report_request() || due.is_some() {
                self.session.prepare_report()?;
                // Only the last report decides the exit status.
                let _verdict = self.report(false)?;
            }
            if let Some((due, interval)) = due {
                // A report that takes longer than the interval must leave time for tracing.
                let now = self.session.elapsed();
                next_report = Some(if due + interval > now { due + interval } else { now + interval });
            }
            if let Some(last) = status.as_mut().filter(|(then, _)| now >= *then + STATUS_PERIOD) {
                *last = self.show_status(*last);
            }
            let deadline = run.duration.into_iter().chain(next_report).min();
            self.session.step(deadline.map_or(TICK, |deadline| deadline.saturating_sub(self.session.elapsed())))?;
            self.output.write_rows(&self.view.rows(&mut self.session.collector))?;
        }
    }

    fn show_status(&self, (then, before): (Duration, u64)) -> (Duration, u64) {
        let (now, events, losses) = (self.session.elapsed(), self.session.events(), self.session.losses());
        let rate = events.saturating_sub(before) as f64 / (now - then).as_secs_f64();
        self.run.notes.status(&format!(
            "{} s, {events} events ({rate:.0}/s), {} lost",
            now.as_secs(),
            losses.events + losses.stacks
        ));
        (now, events)
    }

    /// The outer error is a failure to report; the inner is the report's verdict.
    fn report(&mut self, last: bool) -> Result<Result<()>> {
        let mut summary = self.session.summary();
        summary.stopped_early = self.braked;
        summary.losses.warnings.iter().for_each(|warning| self.run.notes.print_warning(warning));
        self.output.write_rows(&self.view.rows(&mut self.session.collector))?;
        let Finished { render, verdict } = self.view.report(&mut self.session.collector, summary, last)?;
        if last && !self.run.streams {
            self.output.write_report(&render)?;
        } else if !self.run.streams {
            let mut report = Vec::new();
            render(&mut report)?;
            drop(render);
            self.output.write_interim(&report, || self.session.step(Duration::from_millis(1)))?;
        }
        Ok(verdict)
    }

    /// Gives a command that is still running a moment to act on SIGTERM.
    fn end_command(&mut self) {
        self.session.child.iter_mut().for_each(Child::terminate);
        let deadline = Instant::now() + Duration::from_secs(2);
        self.await_command(|_| Instant::now() > deadline);
    }

    fn await_command(&mut self, give_up: impl Fn(&Self) -> bool) {
        loop {
            self.session.let_go();
            if self.session.child.as_ref().is_none_or(|child| child.status.is_some()) || give_up(self) {
                return;
            }
            std::thread::park_timeout(TICK);
        }
    }
}
