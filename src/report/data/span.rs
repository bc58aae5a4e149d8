//! Whose allocations a report has counted, and when. Two reports that share some of that cannot be
//! added up.

use super::Report;
use crate::model::Hex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::time::UNIX_EPOCH;

/// A report's start and its duration are each cut to whole milliseconds, so its trace may have
/// ended this much later than they say. A busy process allocates a lot in that time.
const ROUNDING_MS: u64 = 2;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Span {
    pub host: Option<String>,
    pub pid_namespace: Option<Hex>,
    pub trace: Option<Hex>,
    pub target: Option<String>,
    /// Milliseconds since 1970.
    pub from_ms: u64,
    pub until_ms: u64,
    /// None if its stacks do not say whose they are, as the kernel's and merged ones do not.
    pub pids: Option<BTreeSet<i32>>,
}

impl Span {
    /// One for each report that it was merged from. It has none if it counts nothing, or does not
    /// say when.
    pub fn all_of(report: &Report) -> Vec<Self> {
        if report.merged_from.is_empty() {
            Vec::from_iter(Self::of_trace(report))
        } else {
            report.merged_from.clone()
        }
    }

    fn of_trace(report: &Report) -> Option<Self> {
        if report.stacks.is_empty() {
            return None;
        }
        let start = humantime::parse_rfc3339(report.start_time.as_ref()?).ok();
        let times_ms = match start.and_then(|start| start.duration_since(UNIX_EPOCH).ok()) {
            Some(start) => {
                let from_ms = start.as_millis() as u64 + u64::from(report.start_ms.unwrap_or(0));
                // Even the shortest trace overlaps a copy of itself.
                let duration_ms = ((report.duration_s * 1e3).round() as u64).max(1);
                // A report that gives only the second of its start is taken at its word, since no
                // margin could tell its neighbours from its rivals.
                let margin_ms = report.start_ms.map_or(0, |_| ROUNDING_MS);
                from_ms..from_ms.saturating_add(duration_ms.saturating_add(margin_ms))
            }
            // Another program has rewritten the time, so it could be any.
            None => 0..u64::MAX,
        };
        let mut pids: BTreeSet<i32> = report.stacks.iter().filter_map(|stack| stack.pid).collect();
        pids.extend(report.processes.iter().map(|process| process.pid));
        if pids.is_empty() {
            pids.extend(report.target.iter().flat_map(|target| listed_pids(target)));
        }
        Some(Self {
            host: report.host.clone(),
            pid_namespace: report.pid_namespace,
            trace: report.trace,
            target: report.target.clone(),
            from_ms: times_ms.start,
            until_ms: times_ms.end,
            pids: (!pids.is_empty()).then_some(pids),
        })
    }

    /// What both may have counted, in words.
    pub fn overlap(&self, other: &Self) -> Option<String> {
        // Each delta of a trace begins just where the one before it ended.
        let is_one_trace = self.trace.is_some() && self.trace == other.trace;
        let margin_ms = if is_one_trace { ROUNDING_MS } else { 0 };
        let starts_before_end =
            |one: &Self, other: &Self| one.from_ms.saturating_add(margin_ms) < other.until_ms;
        let is_same_time = starts_before_end(self, other) && starts_before_end(other, self);
        // Containers and cloned machines can share a host's name.
        let is_other_namespace = self
            .pid_namespace
            .zip(other.pid_namespace)
            .is_some_and(|(one, other)| one != other);
        if !is_same_time || self.host != other.host || is_other_namespace {
            return None;
        }
        match (&self.pids, &other.pids) {
            (Some(one), Some(other)) => one
                .intersection(other)
                .next()
                .map(|pid| format!("process {pid}")),
            _ if self
                .target
                .as_ref()
                .zip(other.target.as_ref())
                .is_some_and(|(one, other)| are_apart(one, other)) =>
            {
                None
            }
            _ => Some("what may be the same processes".into()),
        }
    }

    /// Of several reports. Those of one trace become one, so that a week of intervals takes no more
    /// room than one.
    pub fn of_merged(reports: &[Report]) -> Vec<Self> {
        let mut spans: Vec<Self> = Vec::new();
        for span in reports.iter().flat_map(Self::all_of) {
            match spans
                .last_mut()
                .filter(|last| last.trace.is_some() && last.trace == span.trace)
            {
                Some(last) => last.extend(span),
                None => spans.push(span),
            }
        }
        spans
    }

    fn extend(&mut self, other: Self) {
        self.from_ms = self.from_ms.min(other.from_ms);
        self.until_ms = self.until_ms.max(other.until_ms);
        match (&mut self.pids, other.pids) {
            (Some(pids), Some(more)) => pids.extend(more),
            _ => self.pids = None,
        }
    }
}

/// From a target such as `pid 812 (app), 813 (app)`.
fn listed_pids(target: &str) -> impl Iterator<Item = i32> {
    let entries = target
        .strip_prefix("pid ")
        .into_iter()
        .flat_map(|list| list.split(", "));
    entries.filter_map(|entry| entry.split(' ').next()?.parse().ok())
}

/// Whether two targets are sure to have no process in common: two names, commands or cgroups,
/// neither within the other.
fn are_apart(one: &str, other: &str) -> bool {
    let are_both = |kind: &str| one.starts_with(kind) && other.starts_with(kind);
    let is_within = |inner: &str, outer: &str| std::path::Path::new(inner).starts_with(outer);
    let is_nested = is_within(one, other) || is_within(other, one);
    one != other
        && (are_both("processes named ") || are_both("`") || (are_both("cgroup ") && !is_nested))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_are_apart_only_if_they_cannot_share_a_process() {
        assert!(are_apart("processes named app", "processes named app2"));
        assert!(are_apart(
            "cgroup /system.slice/a",
            "cgroup /system.slice/ab"
        ));
        assert!(!are_apart("cgroup /system.slice", "cgroup /system.slice/a"));
        assert!(!are_apart("all processes", "processes named app"));
        assert!(!are_apart("`make`", "`make`"));
    }

    #[test]
    fn a_target_lists_its_pids() {
        assert_eq!(
            Vec::from_iter(listed_pids("pid 812 (app), 9 (a b) and new children")),
            [812, 9]
        );
        assert_eq!(listed_pids("processes named 7").count(), 0);
    }
}
