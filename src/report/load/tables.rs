//! Reads the saved reports of pfaults and mmfilepage, which are tables and have no stacks.

use super::saved::{NOT_A_REPORT, check_schema};
use super::{SavedFiles, explain, has_more};
use crate::model::ToolName;
use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::io::{BufReader, Read};

struct Loaded<T> {
    table: T,
    is_delta: bool,
    /// Its host and target, and when it was made.
    origin: [String; 2],
    end_time: String,
}

/// Several are returned only if they are deltas, which add up.
pub fn load_tables<T: DeserializeOwned>(files: SavedFiles<'_>, tool: ToolName) -> Result<Vec<T>> {
    let mut all: Vec<Loaded<T>> = Vec::new();
    files.read_each(|text, _| parse(text, tool).map(|found| all.extend(found)))?;
    ensure!(
        all.len() == 1 || all.iter().all(|it| it.is_delta),
        "the reports may count the same things, so they cannot be added up; give one, or reports \
         that were saved with --delta"
    );
    let mut seen = foldhash::HashSet::default();
    all.retain(|it| seen.insert((it.origin.clone(), it.end_time.clone())));
    Ok(all.into_iter().map(|it| it.table).collect())
}

/// Of a trace's reports, each has all that the one before had, unless they are deltas.
fn parse<T: DeserializeOwned>(text: impl Read, tool: ToolName) -> Result<Vec<Loaded<T>>> {
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(text));
    let mut found: Vec<Loaded<T>> = Vec::new();
    while has_more(&mut json)? {
        let report =
            Value::deserialize(&mut json).map_err(|error| explain(&error, !found.is_empty()))?;
        ensure!(
            report.get("address").is_none(),
            "this is a log of faults, and no report; save one with --summary -o NAME.json"
        );
        let schema = report["schema"].as_u64().context(NOT_A_REPORT)?;
        let from = report["tool"].as_str().context(NOT_A_REPORT)?;
        check_schema(schema).map_err(anyhow::Error::msg)?;
        let own = from.split(' ').next().unwrap_or_default();
        ensure!(
            own == tool.as_str(),
            "the report is from {from}, not {tool}; open it with `{own} --input`"
        );
        let origin = ["host", "target"].map(|key| report[key].to_string());
        found.pop_if(|earlier| !earlier.is_delta && earlier.origin == origin);
        found.push(Loaded {
            is_delta: report["delta"] == true,
            origin,
            end_time: report["end_time"].to_string(),
            table: T::deserialize(report).map_err(|error| {
                anyhow!("the report is damaged ({error}); save or copy it again")
            })?,
        });
    }
    ensure!(
        !found.is_empty(),
        "the file is empty; save a report with -o NAME.json"
    );
    Ok(found)
}
