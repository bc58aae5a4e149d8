//! Renders a stack report, and holds what the other tools' formats share.

mod classic;
pub mod csv;
mod debug_info;
mod facts;
mod finding;
mod flame;
pub mod functions;
pub mod histogram;
mod labels;
pub mod metrics;
pub mod overview;
pub mod page;
pub(super) mod pprof;
mod screen;
pub mod stack_metrics;
mod terminal;
mod text;

use crate::model::{Frame, Measure, Source};
use crate::report::{Report, Stack};
use anyhow::Result;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Summary,
    Html,
    Json,
    Csv,
    Folded,
    Svg,
    Pprof,
    Stap,
    Bpftrace,
    Prometheus,
}

impl Format {
    /// The format that a file's name asks for.
    pub fn of_file(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let name = name
            .strip_suffix(".json.gz")
            .map_or(name.clone(), |stem| format!("{stem}.json"));
        let formats = [
            Self::Json,
            Self::Csv,
            Self::Folded,
            Self::Svg,
            Self::Html,
            Self::Pprof,
            Self::Prometheus,
        ];
        let found = formats
            .into_iter()
            .find(|format| name.ends_with(format.extension()));
        found.or(match name.rsplit_once('.')?.1 {
            "pprof" => Some(Self::Pprof),
            "htm" => Some(Self::Html),
            "jsonl" | "ndjson" => Some(Self::Json),
            _ => None,
        })
    }

    pub fn extension(self) -> &'static str {
        match self {
            Self::Text | Self::Summary | Self::Stap | Self::Bpftrace => ".txt",
            Self::Html => ".html",
            Self::Json => ".json",
            Self::Csv => ".csv",
            Self::Folded => ".folded",
            Self::Svg => ".svg",
            Self::Pprof => ".pb.gz",
            Self::Prometheus => ".prom",
        }
    }

    /// Whether one report after another still makes a valid file.
    pub fn can_repeat(self) -> bool {
        matches!(self, Self::Text | Self::Summary | Self::Json)
    }

    /// Whether it is only ever read by people, who are spared an interpreter's own frames.
    pub fn is_for_people(self) -> bool {
        matches!(self, Self::Text | Self::Summary | Self::Html | Self::Svg)
    }
}

#[derive(Clone, Default)]
pub struct TextOptions {
    pub terminal: bool,
    pub colour: bool,
    /// kmalloc-top's classic header repeats these filters.
    pub exclude: Vec<String>,
    pub top: Option<usize>,
    pub min: u64,
}

pub fn render(
    report: &Report,
    format: Format,
    options: &TextOptions,
    out: &mut dyn Write,
) -> Result<()> {
    match format {
        Format::Json => json_line(report, out)?,
        Format::Summary => terminal::summary(report, out)?,
        Format::Html => page::write(&overview::of(report), out)?,
        Format::Folded => flame::folded(report, out)?,
        Format::Svg => flame::svg(report, out)?,
        Format::Pprof => pprof::compress(&pprof::encode(report), out)?,
        Format::Stap => classic::stap(report, out)?,
        Format::Bpftrace => classic::bpftrace(report, out)?,
        Format::Text if options.terminal => terminal::write(report, options, out)?,
        // CSV and metrics have writers of their own, which need more than the report.
        Format::Text | Format::Csv | Format::Prometheus => text::write(report, options, out)?,
    }
    Ok(())
}

/// For a report whose stacks are the paths of some other tree, and whose frames are no functions.
pub fn render_tree(
    report: &Report,
    title: &str,
    format: Format,
    out: &mut dyn Write,
) -> Result<()> {
    match format {
        Format::Svg => flame::draw(report, title, &Default::default(), out),
        Format::Pprof => Ok(pprof::write_tree(report, title, out)?),
        _ => Ok(flame::folded(report, out)?),
    }
}

/// Also escapes the controls that JSON allows bare, since a terminal would act on them.
struct SafeJson;

impl serde_json::ser::Formatter for SafeJson {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if !text.contains(crate::text::is_unprintable) {
            return out.write_all(text.as_bytes());
        }
        for c in text.chars() {
            if crate::text::is_unprintable(c) {
                write!(out, "\\u{:04x}", c as u32)?;
            } else {
                write!(out, "{c}")?;
            }
        }
        Ok(())
    }
}

pub fn json_line(value: &impl serde::Serialize, out: &mut dyn Write) -> io::Result<()> {
    value.serialize(&mut serde_json::Serializer::with_formatter(
        &mut *out, SafeJson,
    ))?;
    writeln!(out)
}

/// A weight is a bare number in some formats, and their readers would take it for a count.
const TIME_MARK: &str = "[time in ns]";

/// The frames, then a mark for what the format has no other place to say.
fn marked_frames(report: &Report, stack: &Stack) -> Vec<Arc<Frame>> {
    let mut frames = stack.frames.clone();
    if report.weight() == Measure::Time {
        frames.push(Arc::new(Frame::label(TIME_MARK)));
    }
    if report.estimated {
        frames.push(Arc::new(Frame::label("[estimated]")));
    }
    if report.is_cut(stack) {
        frames.push(Arc::new(Frame::label("[truncated]")));
    }
    frames
}

/// What the report's `count` counts, in the singular.
fn noun(report: &Report) -> &'static str {
    match report.source() {
        Source::Faults => "fault",
        Source::Heap => "block",
        Source::Kernel => "object",
        Source::Syscalls | Source::Calls | Source::Kmalloc => "call",
    }
}

/// What the report's weight counts, in the plural.
fn unit(report: &Report) -> String {
    match report.weight() {
        Measure::Bytes => "bytes".into(),
        Measure::Count => format!("{}s", noun(report)),
        Measure::Time => "ns".into(),
    }
}

fn title(report: &Report) -> String {
    let what = match report.source() {
        Source::Heap => "memory not freed",
        Source::Kernel => "kernel memory not freed",
        Source::Calls => "allocator calls",
        Source::Faults if report.weight() == Measure::Time => "time in page faults",
        Source::Faults => "page faults",
        Source::Kmalloc => "kmalloc calls",
        Source::Syscalls => "anonymous memory gained",
    };
    let change = if report.baseline.is_some() {
        "change in "
    } else {
        ""
    };
    let target = report
        .target
        .as_ref()
        .map(|target| format!(", {target}"))
        .unwrap_or_default();
    let estimated = if report.estimated {
        " (estimated by sampling)"
    } else {
        ""
    };
    format!("{}: {change}{what}{target}{estimated}", report.tool)
}
