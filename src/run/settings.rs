//! What the command line tells the run loop.

use crate::limits::Limits;
use crate::log::Log;
use crate::model::Recall;
use crate::report::format::Format;
use crate::target::Target;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

pub enum Output {
    Stdout,
    File(PathBuf),
    Dir {
        path: PathBuf,
        extension: &'static str,
        keep: Option<NonZeroUsize>,
    },
    /// Reports are only pushed.
    Nowhere,
}

/// What every tool is told.
pub struct Run {
    pub tool: &'static str,
    pub target: Target,
    pub limits: Limits,
    pub duration: Option<Duration>,
    pub interval: Option<Duration>,
    pub format: Format,
    pub output: Output,
    pub recall: Recall,
    pub when_rss: Option<u64>,
    /// For Prometheus and Pyroscope.
    pub labels: Vec<(String, String)>,
    /// Rows are written as they come.
    pub streams: bool,
    pub check: bool,
    /// If so, `interval` is that of the screen, and the only report is the last.
    pub is_live: bool,
    /// The share of the targets' time beyond which the trace ends. A source that keeps to a budget
    /// by itself needs none.
    pub max_overhead: Option<f64>,
    /// Whether its reports can be judged by a gate, now or later, and so must say what they have
    /// not watched.
    pub can_be_judged: bool,
    pub log: Log,
}

impl Run {
    /// As it is with no options: one report of every process, as text on stdout.
    pub fn new(tool: &'static str, log: Log) -> Self {
        Self {
            tool,
            target: Target::default(),
            limits: Limits::default(),
            duration: None,
            interval: None,
            format: Format::Text,
            output: Output::Stdout,
            recall: Recall::Everything,
            when_rss: None,
            labels: Vec::new(),
            streams: false,
            check: false,
            is_live: false,
            max_overhead: None,
            can_be_judged: false,
            log,
        }
    }

    /// The time between reports, if there are to be several.
    pub fn report_interval(&self) -> Option<Duration> {
        self.interval.filter(|_| !self.is_live)
    }

    /// For a tool whose figures only add up. To count by intervals is the only way for it to forget
    /// a process.
    pub fn count_by_intervals_if_forgetting(&mut self) {
        if self.recall == Recall::Living {
            self.recall = Recall::Interval;
        }
    }
}
