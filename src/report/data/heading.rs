//! The fields that the JSON reports of pfaults and mmfilepage begin with.

use super::SCHEMA;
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
}

impl Heading {
    pub fn new(tool: ToolName, summary: &Summary) -> Self {
        Self {
            schema: SCHEMA,
            tool,
            duration_s: summary.seconds(),
            lost: summary.losses.lost,
            end_time: summary.stamp(),
            occasion: summary.occasion.clone(),
            delta: summary.is_delta(),
        }
    }
}
