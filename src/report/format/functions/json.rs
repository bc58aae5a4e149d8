//! The functions in JSON. They come with the whole report, so that `--input` can open it.

use crate::model::{FrameKind, Rate, Totals};
use crate::report::format::json_line;
use crate::report::{FunctionRow, FunctionTable, Report};
use serde::Serialize;
use std::io::{Result, Write};

#[derive(Serialize)]
struct WithFunctions<'a> {
    #[serde(flatten)]
    report: &'a Report,
    total_functions: usize,
    functions: Vec<Function<'a>>,
}

#[derive(Serialize)]
struct Function<'a> {
    function: String,
    /// Of an interpreted function, whose name alone is often shared.
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'a str>,
    module: Option<&'a str>,
    kernel: bool,
    #[serde(flatten)]
    figures: Figures,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes_low: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes_high: Option<u64>,
    #[serde(flatten)]
    rate: Option<Rate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    baseline: Option<Figures>,
}

#[derive(Serialize)]
struct Figures {
    bytes: u64,
    count: u64,
    self_bytes: u64,
    self_count: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    time_ns: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    self_time_ns: Option<u64>,
}

impl Figures {
    fn new(with_callees: Totals, alone: Totals, has_times: bool) -> Self {
        Self {
            bytes: with_callees.bytes,
            count: with_callees.count,
            self_bytes: alone.bytes,
            self_count: alone.count,
            time_ns: has_times.then_some(with_callees.time_ns),
            self_time_ns: has_times.then_some(alone.time_ns),
        }
    }
}

fn function<'a>(report: &Report, row: &'a FunctionRow) -> Function<'a> {
    let (bytes_low, bytes_high) = row.bytes_interval(report).unzip();
    Function {
        function: row.frame.name(),
        file: row
            .frame
            .file
            .as_deref()
            .filter(|_| row.frame.is_interpreted()),
        module: row.module.as_deref(),
        kernel: row.frame.kind == FrameKind::Kernel,
        figures: Figures::new(row.with_callees.now, row.alone.now, report.has_times()),
        bytes_low,
        bytes_high,
        rate: row.rate,
        baseline: report
            .baseline
            .map(|old| Figures::new(row.with_callees.before, row.alone.before, old.time_ns > 0)),
    }
}

pub fn write(report: &Report, table: &FunctionTable, out: &mut dyn Write) -> Result<()> {
    let functions = table.rows.iter().map(|row| function(report, row)).collect();
    json_line(
        &WithFunctions {
            report,
            total_functions: table.total_functions,
            functions,
        },
        out,
    )
}
