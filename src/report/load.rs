//! Reads a saved report.

use super::{Report, SCHEMA, read_text};
use crate::model::ToolName;
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::error::Category;
use std::path::Path;

const SIZE_LIMIT: u64 = 2 << 30;
/// How a gzip file starts, once it has been decoded as if it were text.
const GZIP_AS_TEXT: &str = "\x1f\u{fffd}";
const STACK_TOOLS: [ToolName; 3] = [ToolName::MallocStacks, ToolName::MemLeak, ToolName::KmallocTop];

/// Read first, because the rest of a report from another schema or tool may have any shape.
#[derive(Deserialize)]
#[serde(expecting = "a report, which is a JSON object")]
struct Header {
    schema: Option<u64>,
    tool: Option<String>,
}

/// The last report in the file, which must be from `tool`.
pub fn load(path: &Path, tool: ToolName) -> Result<Report> {
    parse(read_text(path, SIZE_LIMIT)?.into_bytes(), tool).map_err(|error| anyhow!("{}: {error}", path.display()))
}

fn parse(mut text: Vec<u8>, tool: ToolName) -> Result<Report> {
    ensure!(
        !text.starts_with(GZIP_AS_TEXT.as_bytes()),
        "this is a compressed file; only JSON reports, saved with -o NAME.json, can be read"
    );
    let start = find_last_report(&text, tool)?;
    // The earlier reports are blanked and not cut off, so that the line numbers in an error stay true.
    for byte in &mut text[..start] {
        if *byte != b'\n' {
            *byte = b' ';
        }
    }
    let mut report: Report = serde_json::from_slice(&text).map_err(|error| explain(&error, false))?;
    report.total_stacks = report.total_stacks.max(report.stacks.len() as u64);
    Ok(report)
}

/// Checks the header of every report in the text, and returns the offset at which the last one starts.
fn find_last_report(text: &[u8], tool: ToolName) -> Result<usize> {
    let mut headers = serde_json::Deserializer::from_slice(text).into_iter::<Header>();
    let mut last_start = None;
    let mut start = 0;
    while let Some(header) = headers.next() {
        let header = header.map_err(|error| explain(&error, last_start.is_some()))?;
        if let Err(error) = check_header(header, tool) {
            bail!("line {}: {error}", line_of_report(text, start));
        }
        last_start = Some(start);
        start = headers.byte_offset();
    }
    last_start.context("the file is empty; save a report with -o NAME.json")
}

fn check_header(header: Header, tool: ToolName) -> Result<()> {
    if let Some(schema) = header.schema
        && schema > SCHEMA.into()
    {
        bail!("the report has schema {schema}, and this release reads up to {SCHEMA}; upgrade memtap");
    }
    let Header { schema: Some(1..), tool: Some(from) } = header else {
        bail!("this is not a memtap report, as it has no \"schema\" and \"tool\"");
    };
    if from == tool.as_str() {
        return Ok(());
    }
    if STACK_TOOLS.iter().any(|known| from == known.as_str()) {
        bail!("the report is from {from}, not {tool}; open it with `{from} --input`");
    }
    bail!("the report is from {from}, which {tool} cannot read")
}

/// The number of the line on which the first text after `start` is.
fn line_of_report(text: &[u8], start: usize) -> usize {
    let blanks = text[start..].iter().take_while(|byte| byte.is_ascii_whitespace()).count();
    1 + text[..start + blanks].iter().filter(|&&byte| byte == b'\n').count()
}

/// Rewords serde's error so that it says what to do.
fn explain(error: &serde_json::Error, has_earlier_report: bool) -> anyhow::Error {
    let place = format!("line {}, column {}", error.line(), error.column());
    let cause = error.to_string();
    let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
    match error.classify() {
        Category::Eof if has_earlier_report => {
            anyhow!("{place}: the last report is cut short; delete it to use the one before")
        }
        Category::Eof => anyhow!("{place}: the report is cut short; save or copy it again"),
        Category::Data => anyhow!("{place}: {cause}"),
        _ => anyhow!("{place}: this is not JSON ({cause}); save a report with -o NAME.json"),
    }
}

#[cfg(test)]
mod tests {
    use crate::report::Filter;
    use crate::report::format::{Format, TextOptions, render};
    use proptest::prelude::*;

    const SAVED: &str = include_str!("../../tests/fixtures/schema-1/mem-leak-unreachable-growing.json");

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
            match super::parse(text.into_bytes(), super::ToolName::MemLeak) {
                Err(error) => prop_assert!(error.to_string().starts_with("line 1")),
                Ok(mut report) => {
                    Filter { baseline: Some(report.clone()), depth: Some(2), ..Filter::default() }.apply(&mut report.clone());
                    Filter::default().apply(&mut report);
                    for format in [Format::Text, Format::Json, Format::Folded, Format::Pprof] {
                        prop_assert!(render(&report, format, &TextOptions::default(), &mut Vec::new()).is_ok());
                    }
                }
            }
        }
    }
}
