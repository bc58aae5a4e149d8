//! pprof's gzipped protocol buffer. The field numbers are those of its `profile.proto`.

use super::{marked_frames, title};
use crate::model::{Frame, Hex, Leak, Measure, ToolName};
use crate::report::Report;
use foldhash::HashMap;
use prost::Message;
use std::hash::Hash;
use std::io::{Result, Write};
use std::sync::Arc;

macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty = ($($wire:tt)*),)* })*) => {$(
        #[derive(Clone, PartialEq, Eq, Hash, Message)]
        struct $name { $(#[prost($($wire)*)] $field: $type,)* }
    )*};
}

messages! {
    Profile {
        sample_types: Vec<ValueType> = (message, repeated, tag = "1"),
        samples: Vec<Sample> = (message, repeated, tag = "2"),
        mappings: Vec<Mapping> = (message, repeated, tag = "3"),
        locations: Vec<Location> = (message, repeated, tag = "4"),
        functions: Vec<Function> = (message, repeated, tag = "5"),
        strings: Vec<String> = (string, repeated, tag = "6"),
        time_ns: u64 = (uint64, tag = "9"),
        duration_ns: u64 = (uint64, tag = "10"),
        period_type: Option<ValueType> = (message, optional, tag = "11"),
        period: u64 = (uint64, tag = "12"),
        comments: Vec<u64> = (uint64, repeated, tag = "13"),
        default_sample_type: u64 = (uint64, tag = "14"),
    }
    ValueType {
        name: u64 = (uint64, tag = "1"),
        unit: u64 = (uint64, tag = "2"),
    }
    Sample {
        locations: Vec<u64> = (uint64, repeated, tag = "1"),
        values: Vec<i64> = (int64, repeated, tag = "2"),
        labels: Vec<Label> = (message, repeated, tag = "3"),
    }
    Label {
        key: u64 = (uint64, tag = "1"),
        text: u64 = (uint64, tag = "2"),
    }
    Mapping {
        id: u64 = (uint64, tag = "1"),
        limit: u64 = (uint64, tag = "3"),
        file: u64 = (uint64, tag = "5"),
        build_id: u64 = (uint64, tag = "6"),
        has_functions: bool = (bool, tag = "7"),
        has_files: bool = (bool, tag = "8"),
        has_lines: bool = (bool, tag = "9"),
        has_inlined: bool = (bool, tag = "10"),
    }
    Location {
        id: u64 = (uint64, tag = "1"),
        mapping: u64 = (uint64, tag = "2"),
        address: u64 = (uint64, tag = "3"),
        lines: Vec<Line> = (message, repeated, tag = "4"),
    }
    Line {
        function: u64 = (uint64, tag = "1"),
        line: u32 = (uint32, tag = "2"),
    }
    Function {
        id: u64 = (uint64, tag = "1"),
        name: u64 = (uint64, tag = "2"),
        file: u64 = (uint64, tag = "4"),
    }
}

/// Gives equal values one number, from 1.
struct Numbered<T>(HashMap<T, u64>);

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T: Eq + Hash> Numbered<T> {
    fn of(&mut self, value: T) -> u64 {
        let next = self.0.len() as u64 + 1;
        *self.0.entry(value).or_insert(next)
    }

    fn in_order(self) -> impl Iterator<Item = (T, u64)> {
        let mut all: Vec<_> = self.0.into_iter().collect();
        all.sort_by_key(|(_, number)| *number);
        all.into_iter()
    }
}

#[derive(Default)]
struct Tables {
    strings: Numbered<String>,
    mappings: Numbered<Mapping>,
    functions: Numbered<Function>,
    locations: Numbered<Location>,
}

impl Tables {
    fn string(&mut self, text: &str) -> u64 {
        if text.is_empty() { 0 } else { self.strings.of(crate::text::printable(text).into()) }
    }

    fn optional(&mut self, text: &Option<Arc<str>>) -> u64 {
        self.string(text.as_deref().unwrap_or_default())
    }

    /// `calls` are one address's inlined calls and then their function. Addresses are the file's own.
    fn location(&mut self, calls: &[Arc<Frame>]) -> u64 {
        let mut location = Location::default();
        for frame in calls {
            let function = Function { id: 0, name: self.string(&frame.name()), file: self.optional(&frame.file) };
            location.lines.push(Line { function: self.functions.of(function), line: frame.line.unwrap_or(0) });
            location.address = frame.offset.or(frame.address).map_or(0, |Hex(address)| address);
            if frame.module.is_some() {
                let (file, build_id) = (self.optional(&frame.module), self.optional(&frame.build_id));
                let (has_functions, has_files, has_lines, has_inlined) = (true, true, true, true);
                let mapping = Mapping {
                    id: 0,
                    limit: u64::MAX,
                    file,
                    build_id,
                    has_functions,
                    has_files,
                    has_lines,
                    has_inlined,
                };
                location.mapping = self.mappings.of(mapping);
            }
        }
        self.locations.of(location)
    }
}

pub fn write(report: &Report, out: &mut dyn Write) -> Result<()> {
    let (mut tables, mut profile) = (Tables::default(), Profile::default());
    let kind = if report.tool == ToolName::MemLeak { "inuse" } else { "alloc" };
    let [objects, space] = ["objects", "space"].map(|what| tables.string(&format!("{kind}_{what}")));
    let [count, bytes] = ["count", "bytes"].map(|unit| tables.string(unit));
    profile.sample_types = vec![ValueType { name: objects, unit: count }, ValueType { name: space, unit: bytes }];
    profile.default_sample_type = if report.weight() == Measure::Bytes { space } else { objects };
    (profile.period_type, profile.period) = (Some(ValueType { name: tables.string("space"), unit: bytes }), 1);
    let start = report.start_time.as_ref().and_then(|time| humantime::parse_rfc3339(time).ok());
    profile.time_ns =
        start.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok()).unwrap_or_default().as_nanos() as u64;
    profile.duration_ns = (report.duration_s * 1e9) as u64;
    profile.comments = [title(report)]
        .iter()
        .chain(&report.provisos())
        .chain(&report.warnings)
        .map(|line| tables.string(line))
        .collect();

    // Viewers take the first mapping for the program's.
    let mut frames = report.stacks.iter().flat_map(|stack| &stack.frames);
    let is_program = |module: &str| module.starts_with('/') && !module.contains(".so");
    if let Some(frame) = frames.find(|frame| frame.module.as_deref().is_some_and(is_program)) {
        tables.location(std::slice::from_ref(frame));
    }
    for stack in &report.stacks {
        let leak = stack.leak.map(|leak| if leak == Leak::Direct { "direct" } else { "indirect" }.into());
        let labels = [("pid", stack.pid.map(|pid| pid.to_string())), ("comm", stack.comm.clone()), ("leak", leak)];
        let labels = labels
            .into_iter()
            .filter_map(|(key, text)| Some(Label { key: tables.string(key), text: tables.string(&text?) }));
        profile.samples.push(Sample {
            labels: labels.collect(),
            locations: marked_frames(report, stack)
                .split_inclusive(|frame| !frame.inlined)
                .map(|calls| tables.location(calls))
                .collect(),
            values: [Measure::Count, Measure::Bytes].map(|weight| stack.change(weight) as i64).into(),
        });
    }
    profile.mappings = tables.mappings.in_order().map(|(mapping, id)| Mapping { id, ..mapping }).collect();
    profile.functions = tables.functions.in_order().map(|(function, id)| Function { id, ..function }).collect();
    profile.locations = tables.locations.in_order().map(|(location, id)| Location { id, ..location }).collect();
    profile.strings = [String::new()].into_iter().chain(tables.strings.in_order().map(|(text, _)| text)).collect();

    let mut zipped = flate2::write::GzEncoder::new(out, flate2::Compression::default());
    zipped.write_all(&profile.encode_to_vec())?;
    zipped.finish().map(drop)
}
