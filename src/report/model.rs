//! The report, as JSON holds it. docs/formats.md describes each field.
//! Fields may be added, with a default; none may be renamed, removed or given a new meaning.

use crate::model::{Bucket, Frame, Leak, Lost, Measure, ProcessGrowth, Source, ToolName, Totals, Trend};
use crate::text::human_bytes;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

pub const SCHEMA: u32 = 1;
pub const OVERFLOW_LABEL: &str = "[stack table full]";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stack {
    pub pid: Option<i32>,
    pub comm: Option<String>,
    pub bytes: u64,
    pub count: u64,
    pub complete: bool,
    pub frames: Vec<Arc<Frame>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub histogram: Vec<Bucket>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oldest_s: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub growth: Option<Trend>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leak: Option<Leak>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_be_overstated: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Totals>,
}

impl Stack {
    pub fn totals(&self) -> Totals {
        Totals { bytes: self.bytes, count: self.count }
    }

    /// Against the baseline, or against nothing if there is none.
    pub fn change(&self, weight: Measure) -> i128 {
        i128::from(self.totals().of(weight)) - i128::from(self.baseline.unwrap_or_default().of(weight))
    }
}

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
    pub totals: Totals,
    #[serde(default)]
    pub lost: Lost,
    #[serde(default)]
    pub joined_late: u64,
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
    #[serde(default)]
    pub estimated: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sample: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stopped_early: bool,
    #[serde(default)]
    pub total_stacks: u64,
    /// What limits the blocks or calls that the totals cover, in words.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scope: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub depth: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Totals>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub processes: Vec<ProcessGrowth>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub suppressed: Vec<Suppressed>,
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

    pub fn weight(&self) -> Measure {
        self.weight.unwrap_or(match self.source() {
            Source::Calls | Source::Faults | Source::Kmalloc => Measure::Count,
            Source::Syscalls | Source::Heap | Source::Kernel => Measure::Bytes,
        })
    }

    /// What a reader must know before trusting the totals.
    pub fn provisos(&self) -> Vec<String> {
        let sampled =
            self.sample.map(|size| format!("figures are estimates, from one sample in {}", human_bytes(size)));
        let stopped = self.stopped_early.then(|| "stopped early by --max-overhead".into());
        self.scope.iter().cloned().chain(sampled).chain(stopped).collect()
    }

    pub fn shown(&self) -> Totals {
        self.stacks.iter().map(Stack::totals).sum()
    }

    /// Whether a filter has removed stacks.
    pub fn is_partial(&self) -> bool {
        self.shown() != self.totals
    }

    /// Whether the frames that are shown stop short of those that were wanted.
    pub fn is_cut(&self, stack: &Stack) -> bool {
        let is_overflow = stack.frames.first().is_some_and(|frame| frame.function.as_deref() == Some(OVERFLOW_LABEL));
        !stack.complete && !is_overflow && self.depth.is_none_or(|depth| stack.frames.len() < depth)
    }
}
