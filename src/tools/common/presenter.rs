//! Filters and renders a stack report, whether it was just traced or was saved.

use crate::log::Log;
use crate::model::Summary;
use crate::report::format::stack_metrics::StackMetrics;
use crate::report::format::{self, Format, TextOptions};
use crate::report::gate::{Filtered, judge};
use crate::report::{Filter, FunctionFilter, Pusher, Render, Report};
use crate::run::{Finished, Moment};
use anyhow::Result;

pub struct StackOutput {
    pub filter: Filter,
    /// Set by `--by-function`.
    pub functions: Option<FunctionFilter>,
    pub format: Format,
    pub text: TextOptions,
    /// Set if the format is Prometheus's.
    pub metrics: Option<StackMetrics>,
    pub pusher: Option<Pusher>,
    pub fail_over: Option<u64>,
    pub log: Log,
}

impl StackOutput {
    /// A saved report has no `summary`.
    pub fn finish(&mut self, mut report: Report, summary: Option<&Summary>) -> Finished<'_> {
        let had_stacks = !report.stacks.is_empty();
        let known = report.warnings.len();
        let was_partial = report.is_partial();
        if was_partial {
            report.warnings.push(
                "the input was filtered before it was saved, so some of its stacks are missing"
                    .into(),
            );
        }
        // A server gets what is outstanding, so the filters must not go by what has changed.
        if self.metrics.is_some() && report.is_of_changes() {
            report.forget_changes();
        }
        let outstanding = (self.pusher.is_some() && report.is_of_changes())
            .then(|| self.outstanding(report.clone()));
        let undecided_bytes = self
            .fail_over
            .map_or(0, |_| self.filter.undecided_bytes(&report));
        let doubt = self.filter.doubt(&report);
        if let Some(doubt) = &doubt {
            self.log.say(&doubt.to_string());
        }
        let filtered = Filtered {
            bytes: self.filter.apply(&mut report).bytes,
            undecided_bytes,
            was_partial,
            doubt,
        };
        if had_stacks && report.stacks.is_empty() {
            report
                .warnings
                .push("the report is empty because the filters removed every stack".into());
        }
        for warning in &report.warnings[known..] {
            self.log.print_warning(warning);
        }
        let verdict = self
            .fail_over
            .map_or(Ok(()), |limit| judge(&report, filtered, limit));
        let pushed = self.push(outstanding.as_ref().unwrap_or(&report), summary);
        Finished {
            render: Some(self.renderer(report, summary)),
            verdict: verdict.and(pushed),
        }
    }

    /// For the live view. What it saves is not filtered, since that can be done later.
    pub fn moment(&self, report: Report) -> Moment {
        let mut shown = report.clone();
        self.filter.apply(&mut shown);
        Moment::new(format::overview::of(&shown), move |format, out| {
            let mut report = report.clone();
            Filter::default().apply(&mut report);
            format::render(&report, format, &TextOptions::default(), out)
        })
    }

    fn outstanding(&self, mut delta: Report) -> Report {
        delta.forget_changes();
        self.filter.apply(&mut delta);
        delta
    }

    /// Only the loss of a run's one report is a failure.
    fn push(&mut self, report: &Report, summary: Option<&Summary>) -> Result<()> {
        let Some(pusher) = &mut self.pusher else {
            return Ok(());
        };
        match summary.filter(|summary| summary.is_one_of_several) {
            Some(summary) => pusher.push_later(report, summary.last),
            None => pusher.push_now(report)?,
        }
        Ok(())
    }

    fn renderer(&mut self, mut report: Report, summary: Option<&Summary>) -> Render<'_> {
        if let Some(metrics) = &mut self.metrics {
            let page = metrics.page(&report, summary);
            return Box::new(move |out| page.write(out));
        }
        // A report of an interval has only what has changed.
        if report.delta {
            report
                .stacks
                .retain(|stack| stack.baseline != Some(stack.totals()) || stack.steps.len() > 1);
        }
        let Some(functions) = self.functions else {
            return Box::new(move |out| format::render(&report, self.format, &self.text, out));
        };
        let table = functions.table_of(&report);
        for warning in &table.warnings {
            self.log.print_warning(warning);
        }
        Box::new(move |out| {
            Ok(format::functions::render(
                &report,
                &table,
                self.format,
                &self.text,
                out,
            )?)
        })
    }
}
