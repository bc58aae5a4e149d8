//! The report of `mem-leak --explain`: why each process is big, and what to do next.

mod text;

use super::SCHEMA;
use super::format::{Format, json_line};
use crate::model::{CgroupUsage, ProcessUsage};
use serde::Serialize;
use std::io::Write;

#[derive(Serialize)]
pub struct Advice {
    pub cause: String,
    pub next: String,
}

#[derive(Serialize)]
pub struct Explained {
    #[serde(flatten)]
    pub usage: ProcessUsage,
    #[serde(flatten)]
    pub advice: Advice,
}

#[derive(Serialize)]
pub struct Explanation {
    pub target: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<CgroupUsage>,
    #[serde(skip)]
    pub cgroup_advice: Option<Advice>,
    /// Largest first.
    pub processes: Vec<Explained>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
struct Json<'a> {
    schema: u32,
    /// It is not `mem-leak`, since `--input` must not take this for a report of stacks.
    tool: &'static str,
    #[serde(flatten)]
    explanation: &'a Explanation,
}

impl Explanation {
    pub fn has_format(format: Format) -> bool {
        matches!(format, Format::Text | Format::Json)
    }

    pub fn write(&self, format: Format, out: &mut dyn Write) -> std::io::Result<()> {
        match format {
            Format::Json => json_line(
                &Json {
                    schema: SCHEMA,
                    tool: "mem-leak --explain",
                    explanation: self,
                },
                out,
            ),
            _ => text::write(self, out),
        }
    }
}
