//! Gathers saved reports, which may be of one trace's intervals, of several hosts, or both.

use super::deltas;
use crate::model::{Hex, Source};
use crate::report::data::{Report, Span};
use crate::text::counted;
use anyhow::{Result, bail};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// A week of intervals would not fit in memory, so they are added up whenever this many have come.
const BATCH: usize = 64;

#[derive(Default)]
pub struct Inputs {
    keeps_history: bool,
    /// Each has the deltas of one host and target, or else a single report.
    groups: Vec<Vec<Report>>,
    unsummed: usize,
    /// By trace: the numbers of the reports that have come.
    numbers: BTreeMap<Hex, BTreeSet<u64>>,
    /// The traces that report by intervals.
    of_deltas: BTreeSet<Hex>,
    repeated: u64,
    /// By host, and then by trace. The reports of one trace are known not to count anything twice.
    counted: BTreeMap<Option<String>, BTreeMap<Option<Hex>, Vec<Counted>>>,
}

/// What one of the inputs has counted.
struct Counted {
    file: PathBuf,
    source: Source,
    span: Span,
}

impl Inputs {
    pub fn new(keeps_history: bool) -> Self {
        Self {
            keeps_history,
            ..Self::default()
        }
    }

    /// A report that has come before is left out. One that may count some of the same blocks as
    /// another is refused.
    pub fn add(&mut self, mut report: Report, file: &Path) -> Result<()> {
        if self.keeps_history {
            report.begin_history();
        }
        if let Some((trace, number)) = report.trace.zip(report.number) {
            if !self.numbers.entry(trace).or_default().insert(number) {
                self.repeated += 1;
                return Ok(());
            }
            self.of_deltas.extend(report.delta.then_some(trace));
        } else if self.groups.iter().flatten().any(|known| *known == report) {
            self.repeated += 1;
            return Ok(());
        }
        self.check_overlap(&report, file)?;
        let belongs_with = |first: &Report| match report.delta {
            true => first.delta && (&first.host, &first.target) == (&report.host, &report.target),
            false => report.trace.is_some() && first.trace == report.trace,
        };
        match self.groups.iter_mut().find(|group| belongs_with(&group[0])) {
            None => self.groups.push(vec![report]),
            Some(group) if report.delta => {
                group.push(report);
                self.unsummed += 1;
            }
            // A cumulative report has all that the earlier ones of its trace had.
            Some(group) if report.number > group[0].number => group[0] = report,
            Some(_) => {}
        }
        if self.unsummed == BATCH {
            self.unsummed = 0;
            for group in &mut self.groups {
                *group = vec![deltas::add_up(std::mem::take(group))?];
            }
        }
        Ok(())
    }

    fn check_overlap(&mut self, report: &Report, file: &Path) -> Result<()> {
        let spans = Span::all_of(report);
        for span in &spans {
            let traces = self.counted.get(&span.host).into_iter().flatten();
            let others = traces
                .filter(|(trace, _)| trace.is_none() || **trace != report.trace)
                .flat_map(|(_, all)| all);
            for other in others.filter(|other| other.source == report.source()) {
                if let Some(what) = span.overlap(&other.span) {
                    bail!(
                        "this report and one in {} both cover {what} at the same time, so their \
                         sum would count its allocations twice; leave one out, or compare them \
                         with --baseline",
                        other.file.display()
                    );
                }
            }
        }
        for span in spans {
            let of_trace = self
                .counted
                .entry(span.host.clone())
                .or_default()
                .entry(report.trace)
                .or_default();
            of_trace.push(Counted {
                file: file.into(),
                source: report.source(),
                span,
            });
        }
        Ok(())
    }

    /// One report for each thing that was traced. The first has the warnings about the inputs as a
    /// whole.
    pub fn into_reports(self) -> Result<Vec<Report>> {
        let warnings = self.warnings();
        let mut reports = self
            .groups
            .into_iter()
            .map(deltas::add_up)
            .collect::<Result<Vec<_>>>()?;
        if let Some(first) = reports.first_mut() {
            first.warnings.extend(warnings);
        }
        Ok(reports)
    }

    fn warnings(&self) -> Vec<String> {
        let gaps = |numbers: &BTreeSet<u64>| {
            Some(numbers.last()? - numbers.first()? - (numbers.len() as u64 - 1))
        };
        let missing = self
            .of_deltas
            .iter()
            .filter_map(|trace| gaps(&self.numbers[trace]))
            .fold(0, u64::saturating_add);
        let mut warnings = Vec::new();
        if missing > 0 {
            warnings.push(format!(
                "the sum lacks {} between the first and the last",
                counted(missing, "interval")
            ));
        }
        if self.repeated > 0 {
            warnings.push(format!(
                "left out {} that had been given before",
                counted(self.repeated, "report")
            ));
        }
        warnings
    }
}
