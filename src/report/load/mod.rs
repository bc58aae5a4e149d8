//! Reads files of saved reports, as streams.

mod deltas;
mod explanations;
mod files;
mod inputs;
mod rename;
mod saved;
mod sharing;
mod tables;

pub use explanations::load_explanations;
pub use files::SavedFiles;
pub use rename::name_saved;
pub use tables::load_tables;

use crate::model::ToolName;
use crate::report::data::Report;
use crate::report::transform::merge_reports;
use anyhow::{Context, Result, anyhow, ensure};
use inputs::Inputs;
use saved::ReportOf;
use serde::Deserializer;
use serde_json::error::Category;
use std::io::{BufReader, Read};
use std::path::Path;

/// One report for each thing that was traced. Every one must be from `tool`. `keeps_history` is
/// whether a sum of deltas is to remember what each of them had.
pub fn load_each(
    files: SavedFiles<'_>,
    tool: ToolName,
    keeps_history: bool,
) -> Result<Vec<Report>> {
    let mut inputs = Inputs::new(keeps_history);
    files.read_each(|text, path| parse(text, path, tool, &mut inputs))?;
    inputs.into_reports().context("cannot merge the inputs")
}

/// All that one file has, as one report.
pub fn load(path: &Path, tool: ToolName) -> Result<Report> {
    merge_reports(load_each(SavedFiles::at(&[path.into()]), tool, false)?)
}

/// A file can have the reports of one trace, or those of several, one after another.
fn parse(text: impl Read, file: &Path, tool: ToolName, inputs: &mut Inputs) -> Result<()> {
    let mut json = serde_json::Deserializer::from_reader(BufReader::with_capacity(1 << 16, text));
    ensure!(
        has_more(&mut json)?,
        "the file is empty; save a report with -o NAME.json"
    );
    let mut previous: Option<Report> = None;
    loop {
        let report = json
            .deserialize_map(ReportOf(tool))
            .map_err(|error| explain(&error, previous.is_some()))?;
        if let Some(previous) = previous
            .take()
            .filter(|previous| !supersedes(&report, previous))
        {
            inputs.add(previous, file)?;
        }
        if !has_more(&mut json)? {
            return inputs.add(report, file);
        }
        previous = Some(report);
    }
}

/// Whether both are cumulative reports of one trace. Early releases gave a trace no id, so its
/// start has to tell.
fn supersedes(later: &Report, earlier: &Report) -> bool {
    let is_same_start =
        later.start_time == earlier.start_time && later.start_ms == earlier.start_ms;
    let is_same_target = later.host == earlier.host && later.target == earlier.target;
    !earlier.delta
        && earlier.trace.is_none()
        && later.trace.is_none()
        && is_same_start
        && is_same_target
}

/// Whether anything but white space is left.
fn has_more(
    json: &mut serde_json::Deserializer<serde_json::de::IoRead<impl Read>>,
) -> Result<bool> {
    match json.end() {
        Ok(()) => Ok(false),
        Err(error) if error.is_io() => Err(explain(&error, false)),
        Err(_) => Ok(true),
    }
}

/// Rewords serde's error so that it says what to do.
fn explain(error: &serde_json::Error, has_earlier_report: bool) -> anyhow::Error {
    let place = match (error.line(), error.column()) {
        // To find the end of a number, the parser has read the line break after it.
        (line @ 2.., 0) => format!("line {}, at its end", line - 1),
        (line, column) => format!("line {line}, column {column}"),
    };
    let cause = error.to_string();
    let cause = cause
        .rsplit_once(" at line ")
        .map_or(&*cause, |(cause, _)| cause);
    match error.classify() {
        Category::Eof if has_earlier_report => {
            anyhow!("{place}: the last report is cut short; delete it to use the one before")
        }
        Category::Eof => anyhow!("{place}: the report is cut short; save or copy it again"),
        Category::Data => anyhow!("{place}: {cause}"),
        Category::Syntax => {
            anyhow!("{place}: this is not JSON ({cause}); save a report with -o NAME.json")
        }
        Category::Io => {
            anyhow!("{cause}; the file may be cut short or damaged, so save or copy it again")
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::report::Filter;
    use crate::report::format::{Format, TextOptions, render};
    use proptest::prelude::*;

    const SAVED: &str =
        include_str!("../../../tests/fixtures/schema-1/mem-leak-unreachable-growing.json");

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_report_with_any_numbers_is_refused_with_its_place_or_rendered(
            changes in prop::collection::vec((0..120usize, "0|18446744073709551615|9223372036854775808|-1|1e308|null|\\[\\]"), 0..4),
        ) {
            let mut index = 0..;
            let text = regex::Regex::new(r":[0-9.]+").unwrap().replace_all(SAVED, |found: &regex::Captures<'_>| {
                let index = index.next();
                match changes.iter().find(|(place, _)| Some(*place) == index) {
                    Some((_, value)) => format!(":{value}"),
                    None => found[0].into(),
                }
            }).into_owned();
            let mut inputs = super::Inputs::default();
            match super::parse(text.as_bytes(), "saved.json".as_ref(), super::ToolName::MemLeak, &mut inputs) {
                Err(error) => prop_assert!(error.to_string().starts_with("line 1")),
                Ok(()) => {
                    let mut report = inputs.into_reports().unwrap().remove(0);
                    Filter { baseline: Some(report.clone()), depth: Some(2), ..Filter::default() }.apply(&mut report.clone());
                    Filter::default().apply(&mut report);
                    for format in [Format::Text, Format::Summary, Format::Html, Format::Json, Format::Folded, Format::Pprof] {
                        prop_assert!(render(&report, format, &TextOptions::default(), &mut Vec::new()).is_ok());
                    }
                }
            }
        }
    }
}
