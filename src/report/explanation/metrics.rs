//! The account of the machine as series for Prometheus.

use super::{Explanation, TOOL};
use crate::model::{MachinePart, ToolName};
use crate::report::format::metrics::Page;
use anyhow::{Context, Result};
use indexmap::IndexMap;
use std::cmp::Reverse;
use std::io::Write;
use std::time::UNIX_EPOCH;

/// For each part, unless `-t` says otherwise.
const MOST_HOLDERS: usize = 5;

/// The labels that these series have, beside those of every tool.
pub const LABELS: [&str; 2] = ["kind", "holder"];

/// Without the PIDs, so that a restart goes on with the same series.
fn by_name(part: &MachinePart) -> IndexMap<(String, &str), u64> {
    let mut sums = IndexMap::<_, u64>::new();
    for holder in &part.holders {
        let comm = holder.comm.as_deref().unwrap_or_default();
        *sums.entry((holder.what(), comm)).or_default() += holder.bytes;
    }
    sums.sort_by_key(|_, &bytes| Reverse(bytes));
    sums
}

pub fn write(explanation: &Explanation, out: &mut dyn Write) -> Result<()> {
    let machine = explanation.machine.as_ref().with_context(|| {
        format!("Prometheus gets only the machine's account; save one with `{TOOL}` and no target")
    })?;
    let own = [("source", "machine"), ("target", &explanation.target)];
    let mut page = Page::new(ToolName::MemLeak, &explanation.labels, &own);
    let mut add = |name, help, labels: &[(&str, &str)], value: u64| {
        page.add(name, help, labels, value as f64);
    };
    let help = "Warnings in the last report.";
    add(
        "memtap_warnings",
        help,
        &[],
        explanation.warnings.len() as u64,
    );
    let time = explanation.time.as_deref().map(humantime::parse_rfc3339);
    if let Some(since) = time.and_then(|it| it.ok()?.duration_since(UNIX_EPOCH).ok()) {
        let help = "When the last report was made.";
        add(
            "memtap_report_timestamp_seconds",
            help,
            &[],
            since.as_secs(),
        );
    }
    let help = "The kernel's estimate of the memory that programs could still take.";
    add(
        "memtap_machine_available_bytes",
        help,
        &[],
        machine.available_bytes,
    );
    let top = explanation.cut.and_then(|cut| cut.top);
    for part in &machine.parts {
        let kind = serde_json::to_value(part.kind)?;
        let kind = ("kind", kind.as_str().unwrap_or_default());
        let help = "The machine's memory, by part. The parts add up to all of it.";
        add("memtap_machine_bytes", help, &[kind], part.bytes);
        let help = "What the kernel can take back of each part.";
        add(
            "memtap_machine_reclaimable_bytes",
            help,
            &[kind],
            part.reclaimable_bytes,
        );
        for ((name, comm), &bytes) in by_name(part).iter().take(top.unwrap_or(MOST_HOLDERS)) {
            let help = "The largest holders of each part.";
            let labels = [kind, ("holder", name), ("comm", comm)];
            add("memtap_machine_holder_bytes", help, &labels, bytes);
        }
    }
    page.write(out)
}
