//! Reads one report from a stream, in a single pass, since a pipe cannot be read twice.
//!
//! `Report`'s own `Deserialize` does the work. `Fields` stands between it and the JSON, to refuse a
//! report of another schema or tool as soon as that shows, and to read the stacks with their frames
//! shared.

use super::sharing::SharedStacks;
use crate::model::ToolName;
use crate::report::data::{Report, SCHEMA, Stack};
use crate::report::explanation;
use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqDeserializer};
use serde::de::{DeserializeSeed, Error, IntoDeserializer, MapAccess, Visitor};

const STACK_TOOLS: [ToolName; 3] = [
    ToolName::MallocStacks,
    ToolName::MemLeak,
    ToolName::KmallocTop,
];
pub const NOT_A_REPORT: &str = "this is not a memtap report, as it has no \"schema\" and \"tool\"";

/// Accepts a report that this tool saved.
pub struct ReportOf(pub ToolName);

impl<'de> Visitor<'de> for ReportOf {
    type Value = Report;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("a report, which is a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, json: A) -> Result<Report, A::Error> {
        let mut fields = Fields {
            json,
            tool: self.0,
            key: String::new(),
            has_schema: false,
            has_tool: false,
            stacks: Vec::new(),
        };
        let report = Report::deserialize(MapAccessDeserializer::new(&mut fields))?;
        let total_stacks = report.total_stacks.max(fields.stacks.len() as u64);
        Ok(Report {
            stacks: fields.stacks,
            total_stacks,
            ..report
        })
    }
}

struct Fields<A> {
    json: A,
    tool: ToolName,
    /// The name of the field whose value comes next.
    key: String,
    has_schema: bool,
    has_tool: bool,
    stacks: Vec<Stack>,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Fields<A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        reader: K,
    ) -> Result<Option<K::Value>, A::Error> {
        match self.json.next_key()? {
            Some(key) => {
                self.key = key;
                reader
                    .deserialize(self.key.as_str().into_deserializer())
                    .map(Some)
            }
            None if self.has_schema && self.has_tool => Ok(None),
            None => Err(Error::custom(NOT_A_REPORT)),
        }
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(
        &mut self,
        reader: V,
    ) -> Result<V::Value, A::Error> {
        match self.key.as_str() {
            "schema" => {
                let schema: u64 = self.json.next_value()?;
                check_schema(schema).map_err(A::Error::custom)?;
                self.has_schema = true;
                reader.deserialize(schema.into_deserializer())
            }
            "tool" => {
                let from: String = self.json.next_value()?;
                check_tool(&from, self.tool).map_err(A::Error::custom)?;
                self.has_tool = true;
                reader.deserialize(from.into_deserializer())
            }
            "stacks" => {
                // The report gets an empty list for now, and these once it is whole.
                SharedStacks(self.stacks) = self.json.next_value()?;
                reader.deserialize(SeqDeserializer::new(std::iter::empty::<()>()))
            }
            _ => self.json.next_value_seed(reader),
        }
    }
}

pub fn check_schema(schema: u64) -> Result<(), String> {
    if schema == 0 {
        return Err("this is not a memtap report, as there is no schema 0".into());
    }
    if schema > SCHEMA.into() {
        return Err(format!(
            "the report has schema {schema}, and this release reads up to {SCHEMA}; upgrade memtap"
        ));
    }
    Ok(())
}

fn check_tool(from: &str, tool: ToolName) -> Result<(), String> {
    if from == tool.as_str() {
        return Ok(());
    }
    if from == explanation::TOOL {
        return Err(format!(
            "the report is from {from}, and does not go with reports of stacks; open it alone, \
             with `mem-leak --input`"
        ));
    }
    if STACK_TOOLS.iter().any(|known| from == known.as_str()) {
        return Err(format!(
            "the report is from {from}, not {tool}; open it with `{from} --input`"
        ));
    }
    Err(format!(
        "the report is from {from}, which {tool} cannot read"
    ))
}
