//! What the page and the live view show. Every kind of report is turned into this, so that neither
//! of them knows any kind.

mod tables;
mod tree;

pub use tree::{Label, Path, Tone, Tree};

use crate::text::{human_bytes, human_time};
use serde::Serialize;

#[derive(Default)]
pub struct Overview {
    pub title: String,
    /// The host, the time and the like.
    pub circumstances: Vec<String>,
    /// Sentences, the most telling first.
    pub finding: Vec<String>,
    /// The lines or holders that account for most of it.
    pub culprits: Vec<Culprit>,
    /// What else a reader should know, short of a warning.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    pub chart: Option<Chart>,
    /// The first is the one that the finding is about.
    pub trees: Vec<Tree>,
}

pub struct Culprit {
    pub share: String,
    pub amount: String,
    pub name: String,
    pub place: String,
    /// Who holds its blocks.
    pub holders: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case", tag = "of", content = "noun")]
pub enum Unit {
    Bytes,
    BytesPerSecond,
    Nanoseconds,
    /// The noun is in the singular.
    Count(&'static str),
}

impl Unit {
    /// Without the noun of a count.
    pub fn short(self, amount: i128) -> String {
        match self {
            Self::Bytes => human_bytes(amount),
            Self::BytesPerSecond => format!("{}/s", human_bytes(amount)),
            Self::Nanoseconds => human_time(amount),
            Self::Count(_) => amount.to_string(),
        }
    }

    pub fn text(self, amount: i128) -> String {
        match self {
            Self::Count(noun) if amount.abs() == 1 => format!("{amount} {noun}"),
            Self::Count(noun) => format!("{amount} {noun}s"),
            _ => self.short(amount),
        }
    }
}

/// Amounts over time.
#[derive(Clone, Serialize)]
pub struct Chart {
    pub title: &'static str,
    pub unit: Unit,
    /// Whether the amounts are for each second.
    pub is_rate: bool,
    /// Seconds: since 1970 if it `is_dated`, and otherwise since the trace began.
    pub times: Vec<f64>,
    pub is_dated: bool,
    /// The first is the total.
    pub curves: Vec<Curve>,
    /// Whether the paths of the trees say what they gained between each two times.
    pub has_spans: bool,
}

#[derive(Clone, Serialize)]
pub struct Curve {
    pub name: String,
    /// One for each time.
    pub values: Vec<Option<f64>>,
}

impl Curve {
    pub fn new(name: &str, values: impl IntoIterator<Item = Option<u64>>) -> Self {
        let values = values.into_iter().map(|it| it.map(|it| it as f64));
        Self {
            name: name.into(),
            values: values.collect(),
        }
    }
}

/// Of a trace.
pub fn length(seconds: f64) -> String {
    if seconds < 120.0 {
        return format!("{seconds:.1} s");
    }
    humantime::format_duration(std::time::Duration::from_secs(seconds as u64)).to_string()
}

/// Rounded down, so that only the whole is 100%.
pub fn percent(part: f64, whole: f64) -> String {
    let tenths = if whole > 0.0 {
        1000.0 * part / whole
    } else {
        0.0
    };
    format!("{:.1}%", (tenths + 1e-9).floor() / 10.0)
}
