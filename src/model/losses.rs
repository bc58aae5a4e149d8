//! What a trace dropped, and what every report says about its trace.

use crate::text::counted;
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
    /// Of the lost events, those of kernel hooks that the kernel skipped. Allocator probes never
    /// are.
    pub skipped: u64,
    /// Processes that ran for a while before their probes were in.
    pub late: u64,
    /// What may have allocated unseen, other than those. Each has its own warning.
    pub unwatched: Vec<String>,
    pub warnings: Vec<String>,
    /// Those of the warnings that begin with a count.
    tallies: Vec<Tally>,
}

#[derive(Clone)]
struct Tally {
    count: u64,
    /// What is counted, in the singular, unless `what` begins with that.
    noun: Option<&'static str>,
    what: String,
}

impl Tally {
    fn warning(&self) -> String {
        let count = self
            .noun
            .map_or(self.count.to_string(), |noun| counted(self.count, noun));
        format!("{count} {}", self.what)
    }
}

impl Losses {
    /// `what` follows the count in a warning, and names the cure.
    pub fn add(&mut self, kind: Loss, count: u64, what: &str) {
        match kind {
            Loss::Events => self.lost.events += count,
            Loss::Stacks => self.lost.stacks += count,
        }
        self.tally(count, None, what);
    }

    /// Warns of a count, unless it is zero.
    pub fn tally(&mut self, count: u64, noun: Option<&'static str>, what: &str) {
        if count > 0 {
            let tally = Tally {
                count,
                noun,
                what: what.into(),
            };
            self.warnings.push(tally.warning());
            self.tallies.push(tally);
        }
    }

    /// What has been lost since `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        let is_uncounted = |warning: &&String| {
            self.tallies
                .iter()
                .all(|tally| tally.warning() != **warning)
        };
        let mut new = Self {
            lost: Lost {
                events: self.lost.events.saturating_sub(earlier.lost.events),
                stacks: self.lost.stacks.saturating_sub(earlier.lost.stacks),
            },
            skipped: self.skipped.saturating_sub(earlier.skipped),
            late: self.late.saturating_sub(earlier.late),
            unwatched: self.unwatched.clone(),
            warnings: self.warnings.iter().filter(is_uncounted).cloned().collect(),
            tallies: Vec::new(),
        };
        for Tally { count, noun, what } in &self.tallies {
            let before = earlier
                .tallies
                .iter()
                .find(|tally| tally.what == *what)
                .map_or(0, |tally| tally.count);
            new.tally(count.saturating_sub(before), *noun, what);
        }
        new
    }
}

/// How much of a trace's past each report has.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Recall {
    #[default]
    Everything,
    /// A process is left out from the report after the one in which it ended.
    Living,
    /// Only what has happened since the report before.
    Interval,
}

#[derive(Clone)]
pub struct Summary {
    pub target: String,
    pub recall: Recall,
    /// Whether later reports are to leave out the processes that have ended by now.
    pub forgets_the_dead: bool,
    /// These two and the losses are of the time that the report covers.
    pub start_time: SystemTime,
    pub duration: Duration,
    pub end_time: SystemTime,
    /// Whether the trace has other reports than this.
    pub is_one_of_several: bool,
    /// Why it was made, if that was `--when-rss`.
    pub occasion: Option<String>,
    /// The estimated share of the targets' time that tracing takes.
    pub overhead: f64,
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

    pub fn is_delta(&self) -> bool {
        self.recall == Recall::Interval
    }

    /// The time of day, which is what tells one report of a trace from another.
    pub fn stamp(&self) -> Option<String> {
        self.is_one_of_several
            .then(|| humantime::format_rfc3339_millis(self.end_time).to_string())
    }

    /// The same as a line of text, with why the report was made.
    pub fn dateline(&self) -> Option<String> {
        Some(dateline(
            &self.stamp()?,
            self.is_delta(),
            self.occasion.as_deref(),
        ))
    }

    pub fn why_empty(&self, tools_reason: &str) -> String {
        if self.matched {
            format!("the report is empty: {tools_reason}")
        } else {
            format!(
                "the report is empty: no process was found for {}",
                self.target
            )
        }
    }
}

pub fn dateline(time: &str, is_delta: bool, occasion: Option<&str>) -> String {
    let span = if is_delta {
        "only the interval up to"
    } else {
        "at"
    };
    format!(
        "{span} {time}{}",
        occasion
            .map(|occasion| format!(", when {occasion}"))
            .unwrap_or_default()
    )
}
