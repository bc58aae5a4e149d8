//! The functions in CSV. The first six columns are always there, and the report decides which
//! follow.

use crate::model::{Measure, Rate};
use crate::report::format::csv::field;
use crate::report::{FunctionRow, FunctionTable, Report};
use std::io::{Result, Write};

struct Column {
    name: &'static str,
    cell: fn(&Report, &FunctionRow) -> String,
}

const ALWAYS: &[Column] = &[
    Column {
        name: "function",
        cell: |_, row| field(&row.name).into(),
    },
    Column {
        name: "bytes",
        cell: |_, row| row.with_callees.now.bytes.to_string(),
    },
    Column {
        name: "count",
        cell: |_, row| row.with_callees.now.count.to_string(),
    },
    Column {
        name: "self_bytes",
        cell: |_, row| row.alone.now.bytes.to_string(),
    },
    Column {
        name: "self_count",
        cell: |_, row| row.alone.now.count.to_string(),
    },
    Column {
        name: "module",
        cell: |_, row| field(row.module.as_deref().unwrap_or_default()).into(),
    },
];

const TIMES: &[Column] = &[
    Column {
        name: "time_ns",
        cell: |_, row| row.with_callees.now.time_ns.to_string(),
    },
    Column {
        name: "self_time_ns",
        cell: |_, row| row.alone.now.time_ns.to_string(),
    },
];

const BASELINE: &[Column] = &[
    Column {
        name: "baseline_bytes",
        cell: |_, row| row.with_callees.before.bytes.to_string(),
    },
    Column {
        name: "baseline_count",
        cell: |_, row| row.with_callees.before.count.to_string(),
    },
    Column {
        name: "baseline_self_bytes",
        cell: |_, row| row.alone.before.bytes.to_string(),
    },
    Column {
        name: "baseline_self_count",
        cell: |_, row| row.alone.before.count.to_string(),
    },
];

const BASELINE_TIMES: &[Column] = &[
    Column {
        name: "baseline_time_ns",
        cell: |_, row| row.with_callees.before.time_ns.to_string(),
    },
    Column {
        name: "baseline_self_time_ns",
        cell: |_, row| row.alone.before.time_ns.to_string(),
    },
];

const GROWTH: &[Column] = &[Column {
    name: "bytes_per_s",
    cell: |_, row| rate_cell(row, |rate| rate.bytes_per_s),
}];

const ESTIMATED_GROWTH: &[Column] = &[
    Column {
        name: "bytes_per_s_low",
        cell: |_, row| rate_cell(row, |rate| rate.bytes_per_s_low),
    },
    Column {
        name: "bytes_per_s_high",
        cell: |_, row| rate_cell(row, |rate| rate.bytes_per_s_high),
    },
];

fn rate_cell(row: &FunctionRow, figure: fn(Rate) -> Option<f64>) -> String {
    row.rate
        .and_then(figure)
        .map(|rate| format!("{rate:.0}"))
        .unwrap_or_default()
}

/// Not every way of sampling gives an interval, so the mark has a column of its own.
const ESTIMATES: &[Column] = &[
    Column {
        name: "estimated",
        cell: |_, _| "true".into(),
    },
    Column {
        name: "bytes_low",
        cell: |report, row| if_known(row.bytes_interval(report).map(|(low, _)| low)),
    },
    Column {
        name: "bytes_high",
        cell: |report, row| if_known(row.bytes_interval(report).map(|(_, high)| high)),
    },
];

fn if_known(number: Option<u64>) -> String {
    number.map(|number| number.to_string()).unwrap_or_default()
}

fn columns_of(report: &Report) -> Vec<&'static Column> {
    let has_growth = report.stacks.iter().any(|stack| stack.growth.is_some());
    let groups = [
        (ALWAYS, true),
        (TIMES, report.has_times()),
        (BASELINE, report.baseline.is_some()),
        (
            BASELINE_TIMES,
            report.baseline.is_some() && report.weight() == Measure::Time,
        ),
        (GROWTH, has_growth),
        (ESTIMATES, report.estimated),
        (ESTIMATED_GROWTH, has_growth && report.estimated),
    ];
    groups
        .into_iter()
        .filter(|(_, is_shown)| *is_shown)
        .flat_map(|(columns, _)| columns)
        .collect()
}

pub fn write(report: &Report, table: &FunctionTable, out: &mut dyn Write) -> Result<()> {
    let columns = columns_of(report);
    let names: Vec<&str> = columns.iter().map(|column| column.name).collect();
    writeln!(out, "{}", names.join(","))?;
    for row in &table.rows {
        let cells: Vec<String> = columns
            .iter()
            .map(|column| (column.cell)(report, row))
            .collect();
        writeln!(out, "{}", cells.join(","))?;
    }
    Ok(())
}
