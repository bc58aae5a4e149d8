//! What a session asks of a tool, and what it tells it.

use crate::bpf::{Losses, Program, Record, Setup};
use crate::limits::Limits;
use crate::notes::Notes;
use crate::report::Lost;
use crate::target::{Stop, Thread};
use anyhow::Result;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

/// When a tool needs its targets under ptrace.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Holding {
    Never,
    /// A started command, so that its unwind tables are loaded before its code runs.
    Commands,
    /// And new children under `--follow`, so that probes are in before they allocate.
    Children,
    Always,
}

/// What a tool wants done before loading.
pub struct Needs {
    pub setup: Setup,
    pub holding: Holding,
}

pub struct Context {
    pub program: Rc<Program>,
    pub notes: Notes,
    pub limits: Limits,
}

/// A tool's state in user space.
pub trait Collector {
    /// `at` is when the record was read, from the start of tracing.
    fn record(&mut self, record: Record<'_>, at: Duration);
    /// Called after each run of records.
    fn settle(&mut self) -> Result<()> {
        Ok(())
    }
    /// Tracing begins at this time on the monotonic clock.
    fn begin(&mut self, _monotonic: Duration) {}
    /// Fails if there is nothing to trace. `certain` is whether all the targets are known.
    fn describe(&self, certain: bool) -> Result<String>;
    fn tick(&mut self, _at: Duration) {}
    /// Returns whether the whole process is to be paused before the thread goes on.
    fn held(&mut self, _stop: &Stop) -> Result<bool> {
        Ok(false)
    }
    /// Called before the last records of a report are read, so that what leaves a map meanwhile is in those.
    fn read_maps(&mut self) -> Result<()> {
        Ok(())
    }
    fn to_pause_for_report(&self) -> Vec<i32> {
        Vec::new()
    }
    /// Returns false to ask for another pause, which it may do only if `may_retry`.
    fn paused(&mut self, _pause: &Pause<'_>, _may_retry: bool) -> bool {
        true
    }
    fn add_losses(&self, _losses: &mut Losses) {}
    /// Tracing is over; remove the probes.
    fn end(&mut self) {}
}

pub struct Pause<'a> {
    pub pid: i32,
    /// None if it is for a report.
    pub cause: Option<&'a Stop>,
    pub threads: Vec<Thread>,
    pub since: Instant,
}

/// What every report says about its trace.
pub struct Summary {
    pub target: String,
    pub start_time: SystemTime,
    pub duration: Duration,
    pub losses: Losses,
    /// By the brake.
    pub stopped_early: bool,
    /// Whether any process has matched the selection.
    pub(super) matched: bool,
}

impl Summary {
    pub fn seconds(&self) -> f64 {
        self.duration.as_millis() as f64 / 1e3
    }

    pub fn lost(&self) -> Lost {
        Lost { events: self.losses.events, stacks: self.losses.stacks }
    }

    pub fn why_empty(&self, tools_reason: &str) -> String {
        match self.matched {
            true => format!("the report is empty: {tools_reason}"),
            false => format!("the report is empty: no process was found for {}", self.target),
        }
    }
}
