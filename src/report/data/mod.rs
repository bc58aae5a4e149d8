//! The report, as JSON holds it. docs/formats.md describes each field.
//! Fields may be added, with a default; none may be renamed, removed or given a new meaning.

mod heading;
pub(super) mod history;
mod span;

pub use heading::{Heading, SavedHeading};
pub(super) use span::Span;

use crate::model::{
    Bucket, Frame, HeldPart, Hex, KernelCounter, KernelKind, Leak, Lost, Measure, ProcessGrowth,
    Source, StackHolder, Timeline, ToolName, Totals, Trend, dateline, interval,
};
use crate::text::human_bytes;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

pub const SCHEMA: u32 = 1;
/// The only frame of the stack that stands for all those that did not fit in the table.
pub const OVERFLOW_LABEL: &str = "[stack table full]";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stack {
    /// None for a stack of the kernel alone, and where stacks of several processes were merged.
    pub pid: Option<i32>,
    pub comm: Option<String>,
    pub bytes: u64,
    pub count: u64,
    /// If page faults were timed: how long they took.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_ns: Option<u64>,
    /// In a sampled report: the 95% interval of `bytes`, and the variance from which it comes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_low: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_high: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_variance: Option<f64>,
    /// Whether unwinding reached the thread's outermost frame.
    pub complete: bool,
    /// Innermost first.
    pub frames: Vec<Arc<Frame>>,
    /// The number of blocks of each size.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub histogram: Vec<Bucket>,
    /// The age of the oldest block, in seconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oldest_s: Option<f64>,
    /// Set by `--growing`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub growth: Option<Trend>,
    /// Set by `--unreachable`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leak: Option<Leak>,
    /// What `held_by` calls this stack. It is set only if one does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<Hex>,
    /// For a stack that is lost indirectly: its blocks, by what leads to them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub held_by: Vec<HeldPart>,
    /// Set by `--holders`. Largest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<StackHolder>,
    /// The freed memory beside its blocks that stays resident. Set only if the process's growth is
    /// unexplained.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pinned_bytes: Option<u64>,
    /// Set by `--kernel`: what kind of memory it is, and for slab objects, from which cache. Each is
    /// None where stacks that differ in it were merged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<KernelKind>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache: Option<String>,
    /// Whether some of this stack's frees could not be seen. Only earlier releases set it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_be_overstated: bool,
    /// This stack's totals in the baseline, if the report was compared with one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Totals>,
    #[serde(skip)]
    pub steps: Vec<history::Step>,
}

/// Of all of a report's stacks, before filtering.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GrandTotal {
    pub bytes: u64,
    pub count: u64,
    /// If page faults were timed: how long they took.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_ns: Option<u64>,
    /// In a sampled report: the 95% interval of `bytes`, and the variance from which it comes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_low: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_high: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_variance: Option<f64>,
}

impl GrandTotal {
    pub fn new(
        Totals {
            bytes,
            count,
            time_ns,
        }: Totals,
        has_times: bool,
        bytes_variance: Option<f64>,
    ) -> Self {
        Self {
            bytes,
            count,
            time_ns: has_times.then_some(time_ns),
            bytes_variance,
            ..Self::default()
        }
    }

    pub fn plain(self) -> Totals {
        Totals {
            bytes: self.bytes,
            count: self.count,
            time_ns: self.time_ns.unwrap_or(0),
        }
    }
}

impl Stack {
    pub fn totals(&self) -> Totals {
        Totals {
            bytes: self.bytes,
            count: self.count,
            time_ns: self.time_ns.unwrap_or(0),
        }
    }

    /// How much the stack grew since the baseline. Without a baseline, that is its whole weight.
    pub fn change(&self, weight: Measure) -> i128 {
        i128::from(self.totals().of(weight))
            - i128::from(self.baseline.unwrap_or_default().of(weight))
    }
}

/// What one suppression rule hid.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Suppressed {
    pub rule: String,
    pub bytes: u64,
    pub count: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub schema: u32,
    pub tool: ToolName,
    #[serde(default)]
    pub duration_s: f64,
    /// Of all stacks, before filtering.
    pub totals: GrandTotal,
    #[serde(default)]
    pub lost: Lost,
    /// The number of processes that ran for a while without probes.
    #[serde(default)]
    pub joined_late: u64,
    /// A saved report may lack this and `weight`. The methods of the same names supply the
    /// defaults.
    #[serde(default)]
    pub source: Option<Source>,
    #[serde(default)]
    pub weight: Option<Measure>,
    #[serde(default)]
    pub target: Option<String>,
    #[serde(default)]
    pub host: Option<String>,
    #[serde(default)]
    pub start_time: Option<String>,
    /// The milliseconds that `start_time` leaves out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_ms: Option<u16>,
    /// Reports that agree in this mean the same process by a PID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid_namespace: Option<Hex>,
    /// If it is the sum of several reports: what each has counted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub merged_from: Vec<Span>,
    /// When it was made, if its trace has other reports too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end_time: Option<String>,
    /// If so: a random number that they share, and its own place among them, from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace: Option<Hex>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub number: Option<u64>,
    /// Why it was made, if that was `--when-rss`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub occasion: Option<String>,
    /// Whether it covers only the time since the report before. For blocks, that report is its
    /// baseline.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub delta: bool,
    /// Whether the totals come from sampling.
    #[serde(default)]
    pub estimated: bool,
    /// The bytes allocated for each sample taken.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sample: Option<u64>,
    /// Whether `--max-overhead` ended the trace.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stopped_early: bool,
    /// With `--peak`: when the total was highest. The stacks and the totals are as they were then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_s: Option<f64>,
    /// With a sampled `--peak`: the most that the total may have been at any moment.
    /// `totals.bytes_high` is no less.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_bytes_high: Option<u64>,
    /// What may have allocated unseen, besides the processes that joined late.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unwatched: Vec<String>,
    /// The number of stacks before filtering.
    #[serde(default)]
    pub total_stacks: u64,
    /// What limits the blocks or calls that the totals cover, in words.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scope: Vec<String>,
    /// The number of frames that `--depth` kept of each stack.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub depth: Option<usize>,
    /// The baseline's totals, if the report was compared with one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Totals>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub processes: Vec<ProcessGrowth>,
    /// Set by `--kernel`: what is tracked, beside the growth of the whole machine.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kernel_counters: Vec<KernelCounter>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub suppressed: Vec<Suppressed>,
    /// With `--unreachable`: the stacks of blocks that only a doubtful word keeps, each with all
    /// that its blocks lead to. They are in no total, and no filter removes them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub doubtful: Vec<Stack>,
    /// Of all that mem-leak has tracked, whatever the filters. A delta has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeline: Option<Timeline>,
    #[serde(skip)]
    pub intervals: Vec<history::Interval>,
    /// What its source of events cannot show.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    #[serde(default)]
    pub warnings: Vec<String>,
    pub stacks: Vec<Stack>,
}

impl Report {
    pub fn source(&self) -> Source {
        self.source.unwrap_or(match self.tool {
            ToolName::MemLeak => Source::Heap,
            ToolName::KmallocTop => Source::Kmalloc,
            _ => Source::Syscalls,
        })
    }

    /// Works each interval out from its variance, which merging may have changed.
    pub fn update_intervals(&mut self) {
        let sample = self.sample.unwrap_or(0);
        let limits = |bytes: u64, variance: Option<f64>| {
            variance.map(|it| interval(bytes, it, sample)).unzip()
        };
        (self.totals.bytes_low, self.totals.bytes_high) =
            limits(self.totals.bytes, self.totals.bytes_variance);
        self.totals.bytes_high = self
            .totals
            .bytes_high
            .map(|high| high.max(self.peak_bytes_high.unwrap_or(0)));
        for stack in &mut self.stacks {
            (stack.bytes_low, stack.bytes_high) = limits(stack.bytes, stack.bytes_variance);
        }
    }

    pub fn weight(&self) -> Measure {
        self.weight.unwrap_or(match self.source() {
            Source::Calls | Source::Faults | Source::Kmalloc => Measure::Count,
            Source::Syscalls | Source::Heap | Source::Kernel => Measure::Bytes,
        })
    }

    /// Whether page faults were timed, so that the weight can be time.
    pub fn has_times(&self) -> bool {
        self.totals.time_ns.is_some()
    }

    pub(super) fn note_on_source(&self) -> Option<String> {
        let note = match self.source() {
            Source::Faults => {
                "these stacks touched each page first, and need not be the code that keeps it"
            }
            Source::Kernel => {
                "these stacks allocated the memory; another process may hold it, which `mem-leak \
                 --explain` shows"
            }
            _ => return None,
        };
        Some(note.into())
    }

    /// What a reader must know before trusting the totals.
    pub fn provisos(&self) -> Vec<String> {
        let mut provisos = self.scope.clone();
        provisos.extend(self.note_on_source());
        provisos.extend(self.end_time.as_ref().map(|time| {
            if self.delta && !self.merged_from.is_empty() {
                format!("the sum of several intervals, until {time}")
            } else {
                dateline(time, self.delta, self.occasion.as_deref())
            }
        }));
        if let Some(size) = self.sample {
            provisos.push(format!(
                "figures are estimates, from one sample in {}",
                human_bytes(size)
            ));
        }
        if let Some(time) = self.peak_s {
            provisos.push(format!("the peak was at {time:.2} s"));
        }
        if self.stopped_early {
            provisos.push("stopped early by --max-overhead".into());
        }
        provisos
    }

    /// The totals of the stacks that are left after filtering.
    pub fn shown(&self) -> Totals {
        self.stacks.iter().map(Stack::totals).sum()
    }

    /// Whether it is a delta of blocks. Once that is saved, it lacks the stacks that have not
    /// changed.
    pub fn is_of_changes(&self) -> bool {
        self.delta && self.baseline.is_some()
    }

    /// Makes a delta of blocks that has just been traced a report of what is outstanding.
    pub fn forget_changes(&mut self) {
        self.baseline = None;
        self.stacks
            .retain_mut(|stack| stack.baseline.take().is_none() || stack.count > 0);
    }

    /// Whether a filter has removed stacks.
    pub fn is_partial(&self) -> bool {
        let Some(before) = self.baseline.filter(|_| self.delta) else {
            return self.shown() != self.totals.plain();
        };
        // The stacks that did not change are left out, so it is the changes that have to add up.
        let shown_before: Totals = self.stacks.iter().filter_map(|stack| stack.baseline).sum();
        self.shown() + before != self.totals.plain() + shown_before
    }

    /// Whether the frames that are shown stop short of those that were wanted.
    pub fn is_cut(&self, stack: &Stack) -> bool {
        let is_overflow = stack
            .frames
            .first()
            .is_some_and(|frame| frame.function.as_deref() == Some(OVERFLOW_LABEL));
        !stack.complete && !is_overflow && self.depth.is_none_or(|depth| stack.frames.len() < depth)
    }
}
