//! Reads saved explanations.

use super::saved::{NOT_A_REPORT, check_schema};
use super::{SavedFiles, explain, has_more};
use crate::report::explanation::{Explanation, TOOL};
use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::Value;
use std::io::{BufReader, Read};

/// In the order of the files, and within each. There is at least one for each file.
pub fn load_explanations(files: SavedFiles<'_>) -> Result<Vec<Explanation>> {
    let mut all = Vec::new();
    files.read_each(|text, _| parse(text).map(|found| all.extend(found)))?;
    Ok(all)
}

fn parse(text: impl Read) -> Result<Vec<Explanation>> {
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(text));
    let mut found = Vec::new();
    while has_more(&mut json)? {
        let value =
            Value::deserialize(&mut json).map_err(|error| explain(&error, !found.is_empty()))?;
        check_kind(&value)?;
        let explanation = Explanation::deserialize(value)
            .map_err(anyhow::Error::from)
            .and_then(|explanation| explanation.check_sums().map(|()| explanation))
            .map_err(|error| {
                let number = found.len() + 1;
                anyhow!("explanation {number} is damaged ({error}); save or copy it again")
            })?;
        found.push(explanation);
    }
    ensure!(
        !found.is_empty(),
        "the file is empty; save an explanation with --explain -o NAME.json"
    );
    Ok(found)
}

fn check_kind(report: &Value) -> Result<()> {
    let schema = report["schema"].as_u64().context(NOT_A_REPORT)?;
    let tool = report["tool"].as_str().context(NOT_A_REPORT)?;
    check_schema(schema).map_err(anyhow::Error::msg)?;
    ensure!(
        tool == TOOL,
        "the report is from {tool}, and is not an explanation; save one with --explain -o NAME.json"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::Log;
    use crate::report::explanation::Cut;
    use crate::report::format::Format;
    use proptest::prelude::*;

    const SAVED: &str = include_str!("../../../tests/fixtures/explained/holders.json");

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_explanation_with_any_numbers_is_refused_or_rendered(
            changes in prop::collection::vec((0..90usize, "0|1|18446744073709551615|9223372036854775808|-1|1e308|null"), 0..3),
        ) {
            let mut index = 0..;
            let text = regex::Regex::new(r": [0-9.]+").unwrap().replace_all(SAVED, |found: &regex::Captures<'_>| {
                let index = index.next();
                let change = changes.iter().find(|(place, _)| Some(*place) == index);
                change.map_or(found[0].into(), |(_, value)| format!(":{value}"))
            });
            if let Ok(mut found) = parse(text.as_bytes()) {
                let baseline = parse(SAVED.as_bytes()).unwrap().remove(0);
                let mut explanation = found.remove(0);
                explanation.compare_with(&baseline, &Log::default());
                explanation.cut_to(Cut { depth: Some(3), ..Cut::default() });
                for format in [Format::Text, Format::Html, Format::Json, Format::Folded, Format::Pprof] {
                    prop_assert!(explanation.write(format, &mut Vec::new()).is_ok());
                }
            }
        }
    }
}
