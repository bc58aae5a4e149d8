//! `pfaults --summary`: totals and latencies by process and mapping.

use crate::model::{Bucket, Fault, Lost, Summary, ToolName, bucket_of};
use crate::report::SCHEMA;
use crate::report::format::{Format, csv, histogram, json_line};
use crate::text::printable;
use foldhash::HashMap;
use serde::Serialize;
use std::collections::BTreeMap;
use std::io::{Result, Write};

/// Beyond this many pairs of process and mapping, new ones share one row.
const MOST_GROUPS: usize = 200_000;

#[derive(Clone, Default)]
struct Group {
    minor: u64,
    major: u64,
    total_ns: u64,
    slowest_ns: u64,
    /// By microseconds.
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
    schema: u32,
    tool: ToolName,
    duration_s: f64,
    lost: Lost,
    mappings: Vec<Row<'a>>,
}

#[derive(Clone, Default)]
pub struct FaultSummary(HashMap<(u32, String, String), Group>);

impl FaultSummary {
    pub fn add(&mut self, fault: &Fault, comm: String, mapping: &str) {
        let mut key = (fault.pid, comm, mapping.to_string());
        if self.0.len() >= MOST_GROUPS && !self.0.contains_key(&key) {
            key = (0, "[other]".into(), "[other]".into());
        }
        let group = self.0.entry(key).or_default();
        if fault.major {
            group.major += 1;
        } else {
            group.minor += 1;
        }
        group.total_ns += fault.elapsed_ns;
        group.slowest_ns = group.slowest_ns.max(fault.elapsed_ns);
        *group.buckets.entry(bucket_of(fault.elapsed_ns / 1000)).or_default() += 1;
    }

    /// The most time first.
    fn rows(&self) -> Vec<Row<'_>> {
        let mut groups: Vec<_> = self.0.iter().collect();
        groups.sort_by_key(|(key, group)| (std::cmp::Reverse(group.total_ns), *key));
        let rows = groups.into_iter().map(|((pid, comm, mapping), group)| Row {
            pid: *pid,
            comm,
            mapping,
            minor: group.minor,
            major: group.major,
            total_us: group.total_ns as f64 / 1e3,
            max_us: group.slowest_ns as f64 / 1e3,
            histogram: group.buckets.iter().map(|(&us, &count)| Latency { us, count }).collect(),
        });
        rows.collect()
    }

    pub fn write(&self, format: Format, summary: &Summary, out: &mut dyn Write) -> Result<()> {
        let rows = self.rows();
        match format {
            Format::Json => json_line(
                &Json {
                    schema: SCHEMA,
                    tool: ToolName::Pfaults,
                    duration_s: summary.seconds(),
                    lost: summary.losses.lost,
                    mappings: rows,
                },
                out,
            ),
            Format::Csv => {
                writeln!(out, "pid,comm,mapping,minor,major,total_us,max_us")?;
                rows.iter().try_for_each(|Row { pid, comm, mapping, minor, major, total_us, max_us, .. }| {
                    writeln!(
                        out,
                        "{pid},{},{},{minor},{major},{total_us:.3},{max_us:.3}",
                        csv::field(comm),
                        csv::field(mapping)
                    )
                })
            }
            _ => write_text(&rows, summary, out),
        }
    }
}

fn write_text(rows: &[Row<'_>], summary: &Summary, out: &mut dyn Write) -> Result<()> {
    let totals = |rows: &[&Row<'_>]| {
        let (minor, major, us) =
            rows.iter().fold((0, 0, 0.0), |sum, row| (sum.0 + row.minor, sum.1 + row.major, sum.2 + row.total_us));
        format!("{minor} minor and {major} major faults in {:.3} ms", us / 1e3)
    };
    let (mut order, mut by_process) = (Vec::new(), HashMap::<_, Vec<&Row<'_>>>::default());
    for row in rows {
        let mappings = by_process.entry((row.pid, row.comm)).or_default();
        if mappings.is_empty() {
            order.push((row.pid, row.comm));
        }
        mappings.push(row);
    }
    for ((pid, comm), mappings) in order.iter().filter_map(|process| by_process.get_key_value(process)) {
        writeln!(out, "pid {pid} ({}): {}\n", printable(comm), totals(mappings))?;
        for row in mappings {
            writeln!(out, "  {}: {}, the slowest {:.1} us", printable(row.mapping), totals(&[row]), row.max_us)?;
            histogram::write(
                &row.histogram.iter().map(|it| Bucket { size: it.us, count: it.count }).collect::<Vec<_>>(),
                out,
            )?;
            writeln!(out)?;
        }
    }
    writeln!(out, "total: {}", totals(&rows.iter().collect::<Vec<_>>()))?;
    writeln!(out, "# over {:.1} s; the histograms are of microseconds", summary.seconds())?;
    summary.losses.warnings.iter().try_for_each(|warning| writeln!(out, "# warning: {warning}"))
}
