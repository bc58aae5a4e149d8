//! Filters and renders a stack report, whether it was just traced or was saved.

use crate::log::Log;
use crate::report::format::{self, Format, TextOptions};
use crate::report::gate::judge;
use crate::report::{Filter, FunctionFilter, Render, Report};
use crate::run::Finished;

pub struct StackOutput {
    pub filter: Filter,
    /// Set by `--by-function`.
    pub functions: Option<FunctionFilter>,
    pub format: Format,
    pub text: TextOptions,
    pub fail_over: Option<u64>,
    pub log: Log,
}

impl StackOutput {
    pub fn finish(&self, mut report: Report) -> Finished<'_> {
        let (had_stacks, known) = (!report.stacks.is_empty(), report.warnings.len());
        let is_partial = report.is_partial();
        if is_partial {
            report
                .warnings
                .push("the input was filtered before it was saved, so some of its stacks are missing".into());
        }
        let passed = self.filter.apply(&mut report);
        if had_stacks && report.stacks.is_empty() {
            report.warnings.push("the report is empty because the filters removed every stack".into());
        }
        for warning in &report.warnings[known..] {
            self.log.print_warning(warning);
        }
        let verdict = self.fail_over.map_or(Ok(()), |limit| judge(&report, is_partial, passed.bytes, limit));
        Finished { render: Some(self.renderer(report)), verdict }
    }

    fn renderer(&self, report: Report) -> Render<'_> {
        let Some(functions) = self.functions else {
            return Box::new(move |out| format::render(&report, self.format, &self.text, out));
        };
        let table = functions.table_of(&report);
        for warning in &table.warnings {
            self.log.print_warning(warning);
        }
        Box::new(move |out| Ok(format::functions::render(&report, &table, self.format, &self.text, out)?))
    }
}
