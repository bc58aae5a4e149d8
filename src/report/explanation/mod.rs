//! The report of `mem-leak --explain`: where the memory of the machine or of each process is, and
//! what to do next.

mod change;
mod change_text;
mod cut;
mod holders_text;
mod machine_text;
mod metrics;
mod overview;
mod picture;
mod runtime_text;
mod sums;
mod text;

pub use crate::model::Advice;
pub use cut::Cut;
pub use metrics::LABELS;

use super::SCHEMA;
use super::format::{Format, json_line, page};
use crate::model::{CgroupPartKind, CgroupUsage, MachineUsage, MemoryKind, ProcessUsage};
use anyhow::{Result, ensure};
use change::{Change, ProcessChange};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use std::io::Write;

/// What JSON has for its `tool`, by which `--input` tells it from a report of stacks.
pub const TOOL: &str = "mem-leak --explain";

pub const FORMATS: &[Format] = &[
    Format::Text,
    Format::Summary,
    Format::Html,
    Format::Json,
    Format::Folded,
    Format::Svg,
    Format::Pprof,
];

pub const MACHINE_FORMATS: &[Format] = &[
    Format::Text,
    Format::Summary,
    Format::Html,
    Format::Json,
    Format::Folded,
    Format::Svg,
    Format::Pprof,
    Format::Prometheus,
];

/// The processes under one that is explained, where they are large and are not explained too.
#[derive(Serialize, Deserialize)]
pub struct Descendants {
    pub count: u64,
    pub rss_bytes: u64,
    pub largest: Descendant,
}

#[derive(Serialize, Deserialize)]
pub struct Descendant {
    pub pid: i32,
    pub comm: String,
    pub rss_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Explained {
    #[serde(flatten)]
    pub usage: ProcessUsage,
    /// What the holders have that a cut has left out.
    #[serde(default)]
    pub omitted_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub descendants: Option<Descendants>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change: Option<ProcessChange>,
    #[serde(flatten)]
    pub advice: Advice,
}

impl Explained {
    pub fn new(usage: ProcessUsage, advice: Advice) -> Self {
        Self {
            usage,
            omitted_bytes: 0,
            descendants: None,
            change: None,
            advice,
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Explanation {
    pub target: String,
    /// Where and when the processes were read, if they were running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    /// Its place in a series, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub number: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cut: Option<Cut>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine: Option<MachineUsage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine_advice: Option<Advice>,
    /// Each part has its holders as `children`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub machine_change: Vec<Change<MemoryKind>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<CgroupUsage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup_advice: Option<Advice>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cgroup_change: Vec<Change<CgroupPartKind>>,
    /// Largest first.
    pub processes: Vec<Explained>,
    #[serde(default)]
    pub warnings: Vec<String>,
    /// For Prometheus.
    #[serde(skip)]
    pub labels: Vec<(String, String)>,
}

#[derive(Serialize)]
struct Json<'a> {
    schema: u32,
    tool: &'static str,
    #[serde(flatten)]
    explanation: &'a Explanation,
}

impl Explanation {
    pub fn write(&self, format: Format, out: &mut dyn Write) -> Result<()> {
        let json = Json {
            schema: SCHEMA,
            tool: TOOL,
            explanation: self,
        };
        match format {
            Format::Json => Ok(json_line(&json, out)?),
            Format::Text | Format::Summary => Ok(text::write(self, out)?),
            Format::Html => page::write(&self.overview(), out),
            Format::Prometheus => metrics::write(self, out),
            _ => picture::write(self, format, out),
        }
    }

    /// For a format that has room for only one: the latest of each target, side by side.
    pub fn combined(all: Vec<Self>) -> Result<Self> {
        let mut latest = IndexMap::new();
        for one in all {
            latest.insert((one.host.clone(), one.target.clone()), one);
        }
        ensure!(
            latest.len() == 1 || latest.values().all(|it| it.machine.is_none()),
            "this format has room for one machine's account, and nothing beside it; give that \
             alone, or use text or JSON"
        );
        let combined = latest.into_values().reduce(|mut sum, mut one| {
            sum.target = format!("{}, {}", sum.target, one.target);
            sum.host.take_if(|host| Some(&*host) != one.host.as_ref());
            sum.time = None;
            sum.processes.append(&mut one.processes);
            sum.warnings.append(&mut one.warnings);
            sum
        });
        Ok(combined.unwrap_or_default())
    }
}
