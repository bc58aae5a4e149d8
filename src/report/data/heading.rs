//! The fields that the JSON reports of pfaults and mmfilepage begin with.

use super::SCHEMA;
use crate::log::Log;
use crate::model::{Lost, Summary, ToolName};

#[derive(serde::Serialize)]
pub struct Heading {
    schema: u32,
    tool: ToolName,
    duration_s: f64,
    lost: Lost,
    #[serde(skip_serializing_if = "Option::is_none")]
    end_time: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    occasion: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    delta: bool,
    target: String,
    host: Option<String>,
    warnings: Vec<String>,
}

/// The same as it is read again, from any release. `mmfilepage --cached` has a `time`.
#[derive(Default, serde::Deserialize)]
#[serde(default)]
pub struct SavedHeading {
    pub tool: String,
    pub duration_s: f64,
    pub lost: Lost,
    #[serde(alias = "time")]
    pub end_time: Option<String>,
    pub delta: bool,
    pub target: Option<String>,
    pub host: Option<String>,
    pub warnings: Vec<String>,
}

impl Heading {
    pub fn new(tool: ToolName, summary: &Summary, log: &Log) -> Self {
        Self {
            schema: SCHEMA,
            tool,
            duration_s: summary.seconds(),
            lost: summary.losses.lost,
            end_time: summary.stamp(),
            occasion: summary.occasion.clone(),
            delta: summary.is_delta(),
            target: summary.target.clone(),
            host: crate::target::host_name(),
            warnings: [log.warnings(false), summary.losses.warnings.clone()].concat(),
        }
    }
}
