//! Prometheus's text format, and the series that every tool has in it.
//! node_exporter joins all the files in its directory, so a name has the same help in every tool.

use crate::model::{Lost, Summary, ToolName};
use crate::target;
use crate::text::printable;
use anyhow::Result;
use foldhash::HashMap;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{Encoder, TextEncoder};
use std::io::Write;
use std::time::UNIX_EPOCH;

/// How many functions or commands get series of their own.
pub const DEFAULT_TOP: usize = 20;
/// How many keep their counts, so that one which comes to the top has its whole count.
const MOST_REMEMBERED: usize = 4096;
/// `--label` may not use these.
pub const OWN_LABELS: [&str; 6] = ["tool", "source", "target", "function", "comm", "column"];

/// The series of one report.
pub struct Page {
    labels: Vec<(String, String)>,
    families: Vec<MetricFamily>,
}

impl Page {
    /// For a report of one moment, which has no losses and no counters. `labels` are the user's.
    pub fn new(tool: ToolName, labels: &[(String, String)], own: &[(&str, &str)]) -> Self {
        let mut labels = Exporter::new(tool, labels).labels;
        labels.extend(own.iter().map(|&(key, value)| (key.into(), value.into())));
        Self {
            labels,
            families: Vec::new(),
        }
    }

    /// A name that ends in `_total` is a counter's.
    pub fn add(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: f64) {
        let common = self
            .labels
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()));
        let pair = |(key, value): (&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(key.into());
            pair.set_value(printable(value).into());
            pair
        };
        let mut metric =
            Metric::from_label(common.chain(labels.iter().copied()).map(pair).collect());
        let mut counter = Counter::default();
        let mut gauge = Gauge::default();
        counter.set_value(value);
        gauge.set_value(value);
        metric.set_counter(counter);
        metric.set_gauge(gauge);
        match self
            .families
            .iter_mut()
            .find(|family| family.name() == name)
        {
            Some(family) => family.mut_metric().push(metric),
            None => {
                let mut family = MetricFamily::default();
                family.set_name(name.into());
                family.set_help(help.into());
                family.set_field_type(if name.ends_with("_total") {
                    MetricType::COUNTER
                } else {
                    MetricType::GAUGE
                });
                family.set_metric(vec![metric]);
                self.families.push(family);
            }
        }
    }

    pub fn write(&self, out: &mut dyn Write) -> Result<()> {
        let mut text = Vec::new();
        TextEncoder::new().encode(&self.families, &mut text)?;
        Ok(out.write_all(&text)?)
    }
}

/// What a report says of how far it can be trusted.
pub struct Health {
    pub lost: Lost,
    pub late: u64,
    pub warnings: usize,
    /// Whether the counts are only of the time since the report before.
    pub is_delta: bool,
}

/// What lasts from one report to the next.
pub struct Exporter {
    labels: Vec<(String, String)>,
    lost: Lost,
    late: u64,
}

impl Exporter {
    pub fn new(tool: ToolName, labels: &[(String, String)]) -> Self {
        let labels = [&[("tool".into(), tool.to_string())], labels].concat();
        Self {
            labels,
            lost: Lost::default(),
            late: 0,
        }
    }

    /// A page with the losses and the tool's own cost. A saved report has no `summary`, and so no
    /// cost.
    pub fn page(
        &mut self,
        labels: &[(&str, &str)],
        health: &Health,
        summary: Option<&Summary>,
    ) -> Page {
        if !health.is_delta {
            self.lost = Default::default();
            self.late = 0;
        }
        self.lost.events += health.lost.events;
        self.lost.stacks += health.lost.stacks;
        self.late += health.late;

        let mut page = Page {
            labels: self.labels.clone(),
            families: Vec::new(),
        };
        page.labels.extend(
            labels
                .iter()
                .map(|&(key, value)| (key.into(), value.into())),
        );
        let mut add = |name, help, value| page.add(name, help, &[], value);
        add(
            "memtap_lost_events_total",
            "Events that are missing from the totals.",
            self.lost.events as f64,
        );
        add(
            "memtap_lost_stacks_total",
            "Events that are counted, but may lack their frames.",
            self.lost.stacks as f64,
        );
        add(
            "memtap_late_processes_total",
            "Processes that ran for a while without probes.",
            self.late as f64,
        );
        add(
            "memtap_warnings",
            "Warnings in the last report.",
            health.warnings as f64,
        );
        if let Some(summary) = summary {
            let own = std::process::id() as i32;
            let time = summary.end_time.duration_since(UNIX_EPOCH);
            let cpu = target::cpu_time(own);
            let resident = target::resident_bytes(own);
            add(
                "memtap_report_timestamp_seconds",
                "When the last report was made.",
                time.unwrap_or_default().as_secs_f64(),
            );
            add(
                "memtap_running",
                "0 if the last report ended the trace.",
                f64::from(!summary.last),
            );
            add(
                "memtap_overhead_ratio",
                "The estimated share of the targets' time that tracing takes.",
                summary.overhead,
            );
            add(
                "memtap_cpu_seconds_total",
                "The tool's own CPU time.",
                cpu.unwrap_or_default().as_secs_f64(),
            );
            add(
                "memtap_resident_bytes",
                "The tool's own resident memory.",
                resident.unwrap_or(0) as f64,
            );
        }
        page
    }
}

/// The first `top` by weight, heaviest first. It forgets the lightest if there are too many, whose
/// counters start again.
pub fn heaviest<T: Copy>(
    counts: &mut HashMap<String, T>,
    top: usize,
    weight: impl Fn(T) -> u64,
) -> Vec<(String, T)> {
    let mut all: Vec<(String, T)> = counts.drain().collect();
    all.sort_by(|one, other| {
        weight(other.1)
            .cmp(&weight(one.1))
            .then(one.0.cmp(&other.0))
    });
    counts.extend(all.iter().take(MOST_REMEMBERED).cloned());
    all.truncate(top);
    all
}
