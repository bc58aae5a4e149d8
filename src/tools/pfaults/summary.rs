//! `pfaults --summary`: totals and latencies by process and mapping.

use super::overview::SavedFaults;
use crate::log::Log;
use crate::model::{Bucket, Fault, Summary, ToolName, bucket_of};
use crate::report::Heading;
use crate::report::format::{Format, csv, histogram, json_line};
use crate::text::printable;
use crate::tools::common::tables::Table;
use foldhash::HashMap;
use serde::Serialize;
use std::collections::BTreeMap;
use std::io::{Result, Write};

/// Beyond this many pairs of process and mapping, new ones share one row.
const MOST_GROUPS: usize = 200_000;

/// The faults with one key make one row.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct GroupKey {
    pid: u32,
    comm: String,
    mapping: String,
}

#[derive(Clone, Default)]
struct Group {
    minor: u64,
    major: u64,
    total_ns: u64,
    slowest_ns: u64,
    /// The number of faults in each bucket of microseconds.
    buckets: BTreeMap<u64, u64>,
}

#[derive(Serialize)]
struct Latency {
    us: u64,
    count: u64,
}

#[derive(Serialize)]
struct Row<'a> {
    pid: u32,
    comm: &'a str,
    mapping: &'a str,
    minor: u64,
    major: u64,
    total_us: f64,
    max_us: f64,
    histogram: Vec<Latency>,
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    heading: Heading,
    mappings: Vec<Row<'a>>,
}

#[derive(Clone, Default)]
pub struct FaultSummary {
    groups: HashMap<GroupKey, Group>,
}

impl FaultSummary {
    pub fn add(&mut self, fault: &Fault, comm: String, mapping: &str) {
        let mut key = GroupKey {
            pid: fault.pid,
            comm,
            mapping: mapping.into(),
        };
        if self.groups.len() >= MOST_GROUPS && !self.groups.contains_key(&key) {
            key = GroupKey {
                pid: 0,
                comm: "[other]".into(),
                mapping: "[other]".into(),
            };
        }
        let group = self.groups.entry(key).or_default();
        if fault.major {
            group.major += 1;
        } else {
            group.minor += 1;
        }
        group.total_ns += fault.elapsed_ns;
        group.slowest_ns = group.slowest_ns.max(fault.elapsed_ns);
        *group
            .buckets
            .entry(bucket_of(fault.elapsed_ns / 1000))
            .or_default() += 1;
    }

    /// The most time first.
    fn rows(&self) -> Vec<Row<'_>> {
        let mut groups: Vec<_> = self.groups.iter().collect();
        groups.sort_by_key(|(key, group)| (std::cmp::Reverse(group.total_ns), *key));
        let rows = groups.into_iter().map(|(key, group)| Row {
            pid: key.pid,
            comm: &key.comm,
            mapping: &key.mapping,
            minor: group.minor,
            major: group.major,
            total_us: group.total_ns as f64 / 1e3,
            max_us: group.slowest_ns as f64 / 1e3,
            histogram: group
                .buckets
                .iter()
                .map(|(&us, &count)| Latency { us, count })
                .collect(),
        });
        rows.collect()
    }
}

pub struct FaultReport {
    pub faults: FaultSummary,
    pub summary: Summary,
    pub log: Log,
}

impl Table for FaultReport {
    type Saved = SavedFaults;

    fn write(&self, format: Format, out: &mut dyn Write) -> anyhow::Result<()> {
        let summary = &self.summary;
        let rows = self.faults.rows();
        Ok(match format {
            Format::Json => json_line(
                &Json {
                    heading: Heading::new(ToolName::Pfaults, summary, &self.log),
                    mappings: rows,
                },
                out,
            ),
            Format::Csv => write_csv(&rows, out),
            _ => write_text(&rows, summary, out),
        }?)
    }
}

fn write_csv(rows: &[Row<'_>], out: &mut dyn Write) -> Result<()> {
    writeln!(out, "pid,comm,mapping,minor,major,total_us,max_us")?;
    for Row {
        pid,
        comm,
        mapping,
        minor,
        major,
        total_us,
        max_us,
        ..
    } in rows
    {
        let comm = csv::field(comm);
        let mapping = csv::field(mapping);
        writeln!(
            out,
            "{pid},{comm},{mapping},{minor},{major},{total_us:.3},{max_us:.3}"
        )?;
    }
    Ok(())
}

fn describe_totals<'a>(rows: impl IntoIterator<Item = &'a Row<'a>>) -> String {
    let mut minor = 0;
    let mut major = 0;
    let mut total_us = 0.0;
    for row in rows {
        minor += row.minor;
        major += row.major;
        total_us += row.total_us;
    }
    format!(
        "{minor} minor and {major} major faults in {:.3} ms",
        total_us / 1e3
    )
}

struct ProcessRows<'a> {
    pid: u32,
    comm: &'a str,
    rows: Vec<&'a Row<'a>>,
}

/// The processes come in the order of their first rows.
fn by_process<'a>(rows: &'a [Row<'a>]) -> Vec<ProcessRows<'a>> {
    let mut processes = Vec::new();
    let mut index_of_process = HashMap::default();
    for row in rows {
        let index = *index_of_process
            .entry((row.pid, row.comm))
            .or_insert(processes.len());
        if index == processes.len() {
            processes.push(ProcessRows {
                pid: row.pid,
                comm: row.comm,
                rows: Vec::new(),
            });
        }
        processes[index].rows.push(row);
    }
    processes
}

fn write_text(rows: &[Row<'_>], summary: &Summary, out: &mut dyn Write) -> Result<()> {
    for ProcessRows { pid, comm, rows } in by_process(rows) {
        writeln!(
            out,
            "pid {pid} ({}): {}\n",
            printable(comm),
            describe_totals(rows.iter().copied())
        )?;
        for row in rows {
            writeln!(
                out,
                "  {}: {}, the slowest {:.1} us",
                printable(row.mapping),
                describe_totals([row]),
                row.max_us
            )?;
            let buckets: Vec<Bucket> = row
                .histogram
                .iter()
                .map(|&Latency { us, count }| Bucket { size: us, count })
                .collect();
            histogram::write(&buckets, out)?;
            writeln!(out)?;
        }
    }
    writeln!(out, "total: {}", describe_totals(rows))?;
    writeln!(
        out,
        "# over {:.1} s; the histograms are of microseconds",
        summary.seconds()
    )?;
    if let Some(dateline) = summary.dateline() {
        writeln!(out, "# {}", printable(&dateline))?;
    }
    for warning in &summary.losses.warnings {
        writeln!(out, "# warning: {}", printable(warning))?;
    }
    Ok(())
}
