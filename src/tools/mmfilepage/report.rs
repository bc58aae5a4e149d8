//! mmfilepage's report, in its three formats.

use super::Options;
use crate::model::{Lost, Summary, ToolName};
use crate::report::SCHEMA;
use crate::report::format::{Format, csv, json_line};
use crate::text::printable;
use serde::ser::{Serialize, SerializeMap, Serializer};
use std::io::{Result, Write};

/// Each column's name in JSON and CSV, its heading and its width. In the order of `ProcessPages::counts`.
pub const COLUMNS: [(&str, &str, usize); 8] = [
    ("alloc", "Alloc", 9),
    ("free", "Free", 9),
    ("cache_add", "CacheAdd", 8),
    ("cache_del", "CacheDel", 8),
    ("f_fault", "F_fault", 8),
    ("f_cow", "F_cow", 8),
    ("f_kunmap", "F_kunmap", 8),
    ("f_uunmap", "F_uunmap", 8),
];

pub struct ProcessRow {
    pub pid: u32,
    pub comm: String,
    /// None where this kernel cannot supply the column.
    pub columns: Vec<Option<u64>>,
}

impl Serialize for ProcessRow {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("pid", &self.pid)?;
        map.serialize_entry("comm", &self.comm)?;
        COLUMNS.iter().zip(&self.columns).try_for_each(|((name, ..), value)| map.serialize_entry(name, value))?;
        map.end()
    }
}

impl ProcessRow {
    fn cells(&self) -> impl Iterator<Item = String> {
        self.columns.iter().map(|value| value.map_or("-".into(), |value| value.to_string()))
    }
}

#[derive(serde::Serialize)]
pub struct FileRow {
    pub path: String,
    pub cache_add: u64,
    pub cache_del: u64,
}

#[derive(serde::Serialize)]
struct Json<'a> {
    schema: u32,
    tool: ToolName,
    duration_s: f64,
    lost: Lost,
    unit: &'static str,
    processes: &'a [ProcessRow],
    #[serde(skip_serializing_if = "Option::is_none")]
    files: Option<&'a [FileRow]>,
}

pub struct PageReport {
    /// How many of the columns are shown.
    pub width: usize,
    pub processes: Vec<ProcessRow>,
    pub files: Option<Vec<FileRow>>,
}

impl PageReport {
    pub fn write(&self, options: &Options, summary: &Summary, out: &mut dyn Write) -> Result<()> {
        match options.format {
            Format::Json => {
                let (duration_s, unit) = (summary.seconds(), if options.events { "events" } else { "pages" });
                let (processes, files) = (&self.processes[..], self.files.as_deref());
                json_line(
                    &Json {
                        schema: SCHEMA,
                        tool: ToolName::Mmfilepage,
                        duration_s,
                        lost: summary.losses.lost,
                        unit,
                        processes,
                        files,
                    },
                    out,
                )
            }
            Format::Csv => self.csv(out),
            _ => self.text(summary, out),
        }
    }

    fn csv(&self, out: &mut dyn Write) -> Result<()> {
        if let Some(files) = &self.files {
            writeln!(out, "path,cache_add,cache_del")?;
            return files.iter().try_for_each(|file| {
                writeln!(out, "{},{},{}", csv::field(&file.path), file.cache_add, file.cache_del)
            });
        }
        writeln!(out, "pid,comm,{}", COLUMNS.map(|(name, ..)| name)[..self.width].join(","))?;
        let mut rows = self.processes.iter();
        rows.try_for_each(|row| {
            writeln!(out, "{},{},{}", row.pid, csv::field(&row.comm), row.cells().collect::<Vec<_>>().join(","))
        })
    }

    fn text(&self, summary: &Summary, out: &mut dyn Write) -> Result<()> {
        let line = |comm: &str, pid: &str, cells: &mut dyn Iterator<Item = String>| {
            let cells: String =
                cells.zip(&COLUMNS[..self.width]).map(|(cell, (_, _, width))| format!(" {cell:>width$}")).collect();
            format!("{:<16} {pid:>6}{cells}", printable(comm))
        };
        if summary.last {
            writeln!(out, "Terminating data collection")?;
        } else {
            writeln!(out, "# after {:.1} s", summary.seconds())?;
        }
        writeln!(out, "{}", line("Command", "Pid", &mut COLUMNS.iter().map(|(_, heading, _)| heading.to_string())))?;
        writeln!(
            out,
            "{}",
            line("-------", "---", &mut COLUMNS.iter().map(|(_, heading, _)| "-".repeat(heading.len())))
        )?;
        self.processes
            .iter()
            .try_for_each(|row| writeln!(out, "{}", line(&row.comm, &row.pid.to_string(), &mut row.cells())))?;
        if let Some(files) = &self.files {
            writeln!(out, "\nCacheAdd CacheDel File\n-------- -------- ----")?;
            files.iter().try_for_each(|file| {
                writeln!(out, "{:>8} {:>8} {}", file.cache_add, file.cache_del, printable(&file.path))
            })?;
        }
        summary.losses.warnings.iter().try_for_each(|warning| writeln!(out, "# warning: {warning}"))?;
        if summary.last { Ok(()) } else { writeln!(out) }
    }
}
