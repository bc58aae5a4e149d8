//! What a trace dropped, and what every report says about its trace.

use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime};

#[derive(Clone, Copy, PartialEq)]
pub enum Loss {
    /// The totals are off.
    Events,
    /// The totals are right, but these events have no stack.
    Stacks,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lost {
    pub events: u64,
    pub stacks: u64,
}

#[derive(Clone, Default)]
pub struct Losses {
    pub lost: Lost,
    /// Of the lost events, those of kernel hooks that the kernel skipped. Allocator probes never are.
    pub skipped: u64,
    /// Processes that ran for a while before their probes were in.
    pub late: u64,
    /// What may have allocated unseen, other than those. Each has its own warning.
    pub unwatched: Vec<String>,
    pub warnings: Vec<String>,
}

impl Losses {
    /// `what` follows the count in a warning, and names the cure.
    pub fn add(&mut self, kind: Loss, count: u64, what: &str) {
        if count == 0 {
            return;
        }
        match kind {
            Loss::Events => self.lost.events += count,
            Loss::Stacks => self.lost.stacks += count,
        }
        self.warnings.push(format!("{count} {what}"));
    }
}

pub struct Summary {
    pub target: String,
    pub start_time: SystemTime,
    pub duration: Duration,
    pub losses: Losses,
    /// If the stub has sampled: the most bytes for each sample.
    pub sample: Option<u64>,
    /// By the brake.
    pub stopped_early: bool,
    /// Whether any process has matched the selection.
    pub matched: bool,
    /// Whether tracing is over.
    pub last: bool,
}

impl Summary {
    pub fn seconds(&self) -> f64 {
        self.duration.as_millis() as f64 / 1e3
    }

    pub fn why_empty(&self, tools_reason: &str) -> String {
        if self.matched {
            format!("the report is empty: {tools_reason}")
        } else {
            format!("the report is empty: no process was found for {}", self.target)
        }
    }
}
