//! The report, as JSON holds it. docs/formats.md describes each field.
//! Fields may be added, with a default; none may be renamed, removed or given a new meaning.

use crate::text::{file_name, human_bytes};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::sync::Arc;

pub const SCHEMA: u32 = 1;
pub const OVERFLOW_LABEL: &str = "[stack table full]";

/// A number that JSON holds as `"0x1f"`, since many readers lose the low bits of a large one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Hex(pub u64);

impl Serialize for Hex {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:#x}", self.0))
    }
}

impl<'de> Deserialize<'de> for Hex {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let value = text.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
        value
            .map(Self)
            .ok_or_else(|| serde::de::Error::custom(format!("expected a number such as \"0x1f\", found {text:?}")))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    pub address: Option<Hex>,
    pub function: Option<Arc<str>>,
    pub module: Option<Arc<str>>,
    pub offset: Option<Hex>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    pub inlined: bool,
    pub kernel: bool,
    pub build_id: Option<Arc<str>>,
    pub symbol_offset: Option<Hex>,
    pub symbol_size: Option<Hex>,
}

impl Frame {
    pub fn label(text: &str) -> Self {
        Self { function: Some(text.into()), ..Self::default() }
    }

    /// The function, or else `module+offset`, or else the address.
    pub fn name(&self) -> String {
        match (&self.function, &self.module, self.offset, self.address) {
            (Some(function), ..) => function.to_string(),
            (_, Some(module), Some(Hex(offset)), _) => format!("{}+{offset:#x}", file_name(module)),
            (.., Some(Hex(address))) => format!("{address:#x}"),
            _ => "[unknown]".into(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub bytes: u64,
    pub count: u64,
}

impl Totals {
    pub fn of(self, weight: Weight) -> u64 {
        if weight == Weight::Bytes { self.bytes } else { self.count }
    }
}

impl std::ops::Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes.saturating_add(other.bytes), count: self.count.saturating_add(other.count) }
    }
}

impl std::iter::Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), std::ops::Add::add)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Weight {
    Bytes,
    Count,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Leak {
    Direct,
    Indirect,
}

/// Blocks of at least `size` bytes and fewer than twice that.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bucket {
    pub size: u64,
    pub count: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Growth {
    pub bytes_per_s: f64,
    /// Seconds, and the bytes outstanding then.
    pub series: Vec<(f64, u64)>,
}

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
    pub growth: Option<Growth>,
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
    pub fn change(&self, weight: Weight) -> i128 {
        i128::from(self.totals().of(weight)) - i128::from(self.baseline.unwrap_or_default().of(weight))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lost {
    pub events: u64,
    pub stacks: u64,
}

/// What was tracked in a process, beside what the kernel says it gained.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessGrowth {
    pub pid: i32,
    pub comm: String,
    pub tracked_bytes: u64,
    pub rss_growth_bytes: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused_s: Option<f64>,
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
    pub tool: String,
    #[serde(default)]
    pub duration_s: f64,
    pub totals: Totals,
    #[serde(default)]
    pub lost: Lost,
    #[serde(default)]
    pub joined_late: u64,
    #[serde(default)]
    pub source: Option<String>,
    #[serde(default)]
    pub weight: Option<Weight>,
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
    pub fn source(&self) -> &str {
        self.source.as_deref().unwrap_or(match &*self.tool {
            "mem-leak" => "heap",
            "kmalloc-top" => "kmalloc",
            _ => "syscalls",
        })
    }

    pub fn weight(&self) -> Weight {
        self.weight.unwrap_or(if matches!(self.source(), "calls" | "faults" | "kmalloc") {
            Weight::Count
        } else {
            Weight::Bytes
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
