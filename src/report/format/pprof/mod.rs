//! pprof's gzipped protocol buffer. The field numbers are those of its `profile.proto`.

mod plumbing;

use super::{TIME_MARK, marked_frames, title};
use crate::model::{Frame, Hex, Leak, Measure, ToolName};
use crate::report::{Report, Stack};
use indexmap::IndexSet;
use prost::Message;
use std::hash::Hash;
use std::io::{Result, Write};
use std::sync::Arc;

/// Declares prost messages, a line for each field. A `u64` that stands for text is an index in
/// `Profile::strings`.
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
        drop_frames: u64 = (uint64, tag = "7"),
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

/// Holds each value once, in the order of first use. pprof refers to an entry by its place,
/// counting from 1.
type Table<T> = IndexSet<T, foldhash::fast::RandomState>;

fn number<T: Eq + Hash>(table: &mut Table<T>, value: T) -> u64 {
    table.insert_full(value).0 as u64 + 1
}

/// What samples refer to by number. The `id` of each entry stays 0 until the end, so that equal
/// entries compare equal.
#[derive(Default)]
struct Tables {
    strings: Table<String>,
    mappings: Table<Mapping>,
    functions: Table<Function>,
    locations: Table<Location>,
}

impl Tables {
    /// pprof reserves the number 0 for the empty string.
    fn string(&mut self, text: &str) -> u64 {
        if text.is_empty() {
            0
        } else {
            number(&mut self.strings, crate::text::printable(text).into())
        }
    }

    fn optional_string(&mut self, text: &Option<Arc<str>>) -> u64 {
        self.string(text.as_deref().unwrap_or_default())
    }

    /// `calls` are one address's inlined calls and then their function. Addresses are the file's
    /// own.
    fn location(&mut self, calls: &[Arc<Frame>]) -> u64 {
        let mut location = Location::default();
        for frame in calls {
            let function = Function {
                id: 0,
                name: self.string(&frame.name()),
                file: self.optional_string(&frame.file),
            };
            location.lines.push(Line {
                function: number(&mut self.functions, function),
                line: frame.line.unwrap_or(0),
            });
            location.address = frame
                .offset
                .or(frame.address)
                .map_or(0, |Hex(address)| address);
            if frame.module.is_some() {
                location.mapping = self.mapping(frame);
            }
        }
        number(&mut self.locations, location)
    }

    /// The `has_` flags tell a viewer that the frames are named already, so that it does not look
    /// for the file.
    fn mapping(&mut self, frame: &Frame) -> u64 {
        let mapping = Mapping {
            id: 0,
            limit: u64::MAX,
            file: self.optional_string(&frame.module),
            build_id: self.optional_string(&frame.build_id),
            has_functions: true,
            has_files: true,
            has_lines: true,
            has_inlined: true,
        };
        number(&mut self.mappings, mapping)
    }

    fn sample(&mut self, report: &Report, stack: &Stack) -> Sample {
        let pid = stack.pid.map(|pid| pid.to_string());
        let leak = stack.leak.map(|leak| {
            if leak == Leak::Direct {
                "direct"
            } else {
                "indirect"
            }
        });
        let kernel_memory = super::facts::kernel_memory(stack);
        let mut sample = Sample::default();
        for (key, text) in [
            ("pid", pid.as_deref()),
            ("comm", stack.comm.as_deref()),
            ("leak", leak),
            ("kernel_memory", kernel_memory.as_deref()),
        ] {
            if let Some(text) = text {
                let key = self.string(key);
                sample.labels.push(Label {
                    key,
                    text: self.string(text),
                });
            }
        }
        // The sample types say what the unit is.
        let mut frames = marked_frames(report, stack);
        frames.retain(|frame| frame.function.as_deref() != Some(TIME_MARK));
        for calls in frames.split_inclusive(|frame| !frame.inlined) {
            sample.locations.push(self.location(calls));
        }
        let amount = if report.weight() == Measure::Time {
            Measure::Time
        } else {
            Measure::Bytes
        };
        sample.values = vec![
            stack.change(Measure::Count) as i64,
            stack.change(amount) as i64,
        ];
        sample
    }

    fn move_into(self, profile: &mut Profile) {
        profile.mappings = self
            .mappings
            .into_iter()
            .zip(1..)
            .map(|(mapping, id)| Mapping { id, ..mapping })
            .collect();
        profile.functions = self
            .functions
            .into_iter()
            .zip(1..)
            .map(|(function, id)| Function { id, ..function })
            .collect();
        profile.locations = self
            .locations
            .into_iter()
            .zip(1..)
            .map(|(location, id)| Location { id, ..location })
            .collect();
        profile.strings = vec![String::new()];
        profile.strings.extend(self.strings);
    }
}

fn start_time_ns(report: &Report) -> Option<u64> {
    let start = humantime::parse_rfc3339(report.start_time.as_ref()?).ok()?;
    Some(start.duration_since(std::time::UNIX_EPOCH).ok()?.as_nanos() as u64)
}

/// A profile that says what was measured and when, and has no samples yet.
fn empty_profile(report: &Report, title: &str, tables: &mut Tables) -> Profile {
    // The names for memory are those in Go's heap profiles, which viewers know.
    let names = match (report.weight(), report.tool) {
        (Measure::Time, _) => ["faults", "fault_time", "nanoseconds", "fault_time"],
        (_, ToolName::MemLeak) => ["inuse_objects", "inuse_space", "bytes", "space"],
        _ => ["alloc_objects", "alloc_space", "bytes", "space"],
    };
    let [events, amount, unit, period] = names.map(|name| tables.string(name));
    let count = tables.string("count");
    let comments = [
        vec![title.into()],
        report.provisos(),
        report.warnings.clone(),
    ]
    .concat();
    Profile {
        sample_types: vec![
            ValueType {
                name: events,
                unit: count,
            },
            ValueType { name: amount, unit },
        ],
        default_sample_type: if report.weight() == Measure::Count {
            events
        } else {
            amount
        },
        period_type: Some(ValueType { name: period, unit }),
        period: 1,
        time_ns: start_time_ns(report).unwrap_or(0),
        duration_ns: (report.duration_s * 1e9) as u64,
        comments: comments.iter().map(|line| tables.string(line)).collect(),
        ..Profile::default()
    }
}

/// For a report whose frames are no functions.
pub fn write_tree(report: &Report, title: &str, out: &mut dyn Write) -> Result<()> {
    compress(&encode_titled(report, title, ""), out)
}

pub fn compress(encoded: &[u8], out: &mut dyn Write) -> Result<()> {
    let mut zipped = flate2::write::GzEncoder::new(out, flate2::Compression::default());
    zipped.write_all(encoded)?;
    zipped.finish()?;
    Ok(())
}

pub fn encode(report: &Report) -> Vec<u8> {
    encode_titled(report, &title(report), &plumbing::pattern(report))
}

fn encode_titled(report: &Report, title: &str, drop_frames: &str) -> Vec<u8> {
    let mut tables = Tables::default();
    let mut profile = empty_profile(report, title, &mut tables);
    profile.drop_frames = tables.string(drop_frames);

    // Viewers take the first mapping for the program's, so a frame of the program is numbered
    // before any other.
    let mut frames = report.stacks.iter().flat_map(|stack| &stack.frames);
    let is_program = |module: &str| module.starts_with('/') && !module.contains(".so");
    if let Some(frame) = frames.find(|frame| frame.module.as_deref().is_some_and(is_program)) {
        tables.location(std::slice::from_ref(frame));
    }
    for stack in &report.stacks {
        profile.samples.push(tables.sample(report, stack));
    }
    tables.move_into(&mut profile);
    profile.encode_to_vec()
}
