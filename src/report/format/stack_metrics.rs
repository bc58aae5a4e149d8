//! The stack tools' series for Prometheus.

use super::metrics::{DEFAULT_TOP, Exporter, Health, Page, heaviest};
use crate::model::{Frame, Source, Summary, Totals};
use crate::report::{Report, own_code, short};
use crate::text::printable;
use foldhash::HashMap;
use std::sync::Arc;

pub struct StackMetrics {
    exporter: Exporter,
    top: usize,
    total: Totals,
    by_function: HashMap<String, Totals>,
}

impl StackMetrics {
    pub fn new(exporter: Exporter, top: Option<usize>) -> Self {
        Self {
            exporter,
            top: top.unwrap_or(DEFAULT_TOP),
            total: Totals::default(),
            by_function: HashMap::default(),
        }
    }

    /// Each stack counts for the innermost function of the program's own, as in a terminal's
    /// summary.
    fn add(&mut self, report: &Report) {
        let mut owners = HashMap::<*const Frame, _>::default();
        let mut by_frame = HashMap::<Option<&Arc<Frame>>, Totals>::default();
        for stack in report.stacks.iter().filter(|stack| stack.count > 0) {
            let owner = |frame: &Arc<Frame>| {
                *owners
                    .entry(Arc::as_ptr(frame))
                    .or_insert_with(|| own_code::owner(frame))
            };
            *by_frame
                .entry(own_code::own_frame(stack, owner))
                .or_default() += stack.totals();
        }
        for (frame, totals) in by_frame {
            let name = frame.map_or("[unknown]".into(), |frame| short::distinct_name(frame));
            *self
                .by_function
                .entry(printable(&name).chars().take(200).collect())
                .or_default() += totals;
            self.total += totals;
        }
    }

    pub fn page(&mut self, report: &Report, summary: Option<&Summary>) -> Page {
        let is_level = matches!(report.source(), Source::Heap | Source::Kernel);
        if is_level || !report.delta {
            self.total = Default::default();
            self.by_function = Default::default();
        }
        self.add(report);

        let source = report.source().to_string();
        let target = report.target.as_deref().unwrap_or_default();
        let health = Health {
            lost: report.lost,
            late: report.joined_late,
            warnings: report.warnings.len(),
            is_delta: report.delta,
        };
        let mut page =
            self.exporter
                .page(&[("source", &source), ("target", target)], &health, summary);
        page.add(
            "memtap_estimated",
            "1 if the figures come from sampling.",
            &[],
            f64::from(report.estimated),
        );
        let [bytes, count] = match is_level {
            true if report.peak_s.is_some() => [
                (
                    "peak_bytes",
                    "Bytes that were outstanding when their total was highest",
                ),
                (
                    "peak_blocks",
                    "Blocks that were outstanding when their total was highest",
                ),
            ],
            true => [
                (
                    "outstanding_bytes",
                    "Bytes that were allocated while tracing and are not freed",
                ),
                (
                    "outstanding_blocks",
                    "Blocks that were allocated while tracing and are not freed",
                ),
            ],
            false => [
                (
                    "allocated_bytes_total",
                    "Bytes that were asked for or touched",
                ),
                ("events_total", "Calls or page faults"),
            ],
        };
        let mut add = |prefix: &str, suffix: &str, labels: &[(&str, &str)], totals: Totals| {
            let mut figures = vec![(bytes, totals.bytes as f64), (count, totals.count as f64)];
            if report.has_times() {
                figures.push((
                    ("fault_seconds_total", "Time in page faults"),
                    totals.time_ns as f64 / 1e9,
                ));
            }
            for ((name, help), value) in figures {
                page.add(
                    &format!("memtap_{prefix}{name}"),
                    &format!("{help}{suffix}."),
                    labels,
                    value,
                );
            }
        };
        add("", "", &[], self.total);
        for (function, totals) in heaviest(&mut self.by_function, self.top, |totals| {
            totals.of(report.weight())
        }) {
            add(
                "function_",
                ", for the top functions",
                &[("function", &function)],
                totals,
            );
        }
        page
    }
}
