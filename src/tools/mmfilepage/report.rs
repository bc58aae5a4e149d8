//! mmfilepage's report, in its three formats.

use super::Options;
use super::overview::SavedPages;
use crate::log::Log;
use crate::model::{Summary, ToolName};
use crate::report::Heading;
use crate::report::format::{Format, csv, json_line};
use crate::text::printable;
use crate::tools::common::tables::Table;
use serde::ser::{Serialize, SerializeMap, Serializer};
use std::io::{Result, Write};

pub struct Column {
    /// In JSON and CSV.
    pub name: &'static str,
    /// In text, as is the width.
    heading: &'static str,
    width: usize,
}

/// In the order of `ProcessPages::counts`.
pub const COLUMNS: [Column; 8] = [
    Column {
        name: "alloc",
        heading: "Alloc",
        width: 9,
    },
    Column {
        name: "free",
        heading: "Free",
        width: 9,
    },
    Column {
        name: "cache_add",
        heading: "CacheAdd",
        width: 8,
    },
    Column {
        name: "cache_del",
        heading: "CacheDel",
        width: 8,
    },
    Column {
        name: "f_fault",
        heading: "F_fault",
        width: 8,
    },
    Column {
        name: "f_cow",
        heading: "F_cow",
        width: 8,
    },
    Column {
        name: "f_kunmap",
        heading: "F_kunmap",
        width: 8,
    },
    Column {
        name: "f_uunmap",
        heading: "F_uunmap",
        width: 8,
    },
];

/// A page counts as freed by whoever frees it, as when another process reads it from a pipe.
pub const NOT_WHAT_IS_KEPT: &str =
    "Alloc less Free is not what a process keeps; `mem-leak --explain` shows that";

/// Whose counts a row has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Pid(u32),
    /// With `--by-command`: this many processes of one name.
    Processes(u64),
}

impl Owner {
    /// What text and CSV have beside the name.
    pub fn number(self) -> u64 {
        match self {
            Self::Pid(pid) => pid.into(),
            Self::Processes(count) => count,
        }
    }
}

pub struct ProcessRow {
    pub owner: Owner,
    pub comm: String,
    /// None where this kernel cannot supply the column.
    pub columns: Vec<Option<u64>>,
}

impl Serialize for ProcessRow {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        match self.owner {
            Owner::Pid(pid) => map.serialize_entry("pid", &pid)?,
            Owner::Processes(count) => {
                map.serialize_entry("pid", &None::<u32>)?;
                map.serialize_entry("process_count", &count)?;
            }
        }
        map.serialize_entry("comm", &self.comm)?;
        for (column, value) in COLUMNS.iter().zip(&self.columns) {
            map.serialize_entry(column.name, value)?;
        }
        map.end()
    }
}

impl ProcessRow {
    fn cells(&self) -> impl Iterator<Item = String> {
        self.columns
            .iter()
            .map(|value| value.map_or("-".into(), |value| value.to_string()))
    }
}

#[derive(serde::Serialize)]
pub struct FileRow {
    pub path: String,
    pub deleted: bool,
    pub cache_add: u64,
    pub cache_del: u64,
    /// Largest first. They add up to the file's own counts.
    pub commands: Vec<CommandPart>,
}

impl FileRow {
    /// For text and CSV, which mark a deleted file as `/proc` does.
    fn marked_path(&self) -> String {
        format!(
            "{}{}",
            self.path,
            if self.deleted { " (deleted)" } else { "" }
        )
    }
}

#[derive(serde::Serialize)]
pub struct CommandPart {
    pub comm: String,
    pub cache_add: u64,
    pub cache_del: u64,
}

#[derive(serde::Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    heading: Heading,
    unit: &'static str,
    processes: &'a [ProcessRow],
    #[serde(skip_serializing_if = "Option::is_none")]
    files: Option<&'a [FileRow]>,
}

pub struct PageReport {
    /// How many of `COLUMNS` are shown, from the first.
    pub shown_columns: usize,
    pub processes: Vec<ProcessRow>,
    /// None without `--by-file`.
    pub files: Option<Vec<FileRow>>,
}

/// A report, with all else that its formats say.
pub struct PageTable {
    pub report: PageReport,
    pub options: Options,
    pub summary: Summary,
    pub log: Log,
}

impl Table for PageTable {
    type Saved = SavedPages;

    fn write(&self, format: Format, out: &mut dyn Write) -> anyhow::Result<()> {
        let Self {
            report,
            options,
            summary,
            log,
        } = self;
        let heading = || Heading::new(ToolName::Mmfilepage, summary, log);
        Ok(match format {
            Format::Json => report.json(options, heading(), out),
            Format::Csv => report.csv(options, out),
            _ => report.text(options, summary, out),
        }?)
    }
}

impl PageReport {
    fn columns(&self) -> &'static [Column] {
        &COLUMNS[..self.shown_columns]
    }

    fn json(&self, options: &Options, heading: Heading, out: &mut dyn Write) -> Result<()> {
        let json = Json {
            heading,
            unit: if options.events { "events" } else { "pages" },
            processes: &self.processes,
            files: self.files.as_deref(),
        };
        json_line(&json, out)
    }

    /// CSV holds one table, so the files take the place of the processes.
    fn csv(&self, options: &Options, out: &mut dyn Write) -> Result<()> {
        if let Some(files) = &self.files {
            return files_csv(files, options.by_command, out);
        }
        let owner = if options.by_command {
            "process_count"
        } else {
            "pid"
        };
        let names: Vec<&str> = self.columns().iter().map(|column| column.name).collect();
        writeln!(out, "{owner},comm,{}", names.join(","))?;
        for row in &self.processes {
            let cells: Vec<String> = row.cells().collect();
            writeln!(
                out,
                "{},{},{}",
                row.owner.number(),
                csv::field(&row.comm),
                cells.join(",")
            )?;
        }
        Ok(())
    }

    fn text(&self, options: &Options, summary: &Summary, out: &mut dyn Write) -> Result<()> {
        if summary.last {
            writeln!(out, "Terminating data collection")?;
        } else {
            writeln!(out, "# after {:.1} s", summary.seconds())?;
        }
        let headings = self
            .columns()
            .iter()
            .map(|column| column.heading.to_string());
        let underlines = self
            .columns()
            .iter()
            .map(|column| "-".repeat(column.heading.len()));
        let owner = if options.by_command { "Procs" } else { "Pid" };
        writeln!(out, "{}", text_line("Command", owner, headings))?;
        writeln!(
            out,
            "{}",
            text_line("-------", &"-".repeat(owner.len()), underlines)
        )?;
        for row in &self.processes {
            writeln!(
                out,
                "{}",
                text_line(&row.comm, &row.owner.number().to_string(), row.cells())
            )?;
        }
        if !self.processes.is_empty() {
            writeln!(out, "# {NOT_WHAT_IS_KEPT}")?;
        }
        if let Some(files) = &self.files {
            writeln!(out, "\nCacheAdd CacheDel File\n-------- -------- ----")?;
            for file in files {
                writeln!(
                    out,
                    "{:>8} {:>8} {}",
                    file.cache_add,
                    file.cache_del,
                    printable(&file.marked_path())
                )?;
                write_adders(file, out)?;
            }
        }
        if let Some(dateline) = summary.dateline() {
            writeln!(out, "# {}", printable(&dateline))?;
        }
        for warning in &summary.losses.warnings {
            writeln!(out, "# warning: {}", printable(warning))?;
        }
        if !summary.last {
            writeln!(out)?;
        }
        Ok(())
    }
}

/// Scripts that read the table of files pass over this line, as it starts with `#`.
fn write_adders(file: &FileRow, out: &mut dyn Write) -> Result<()> {
    let adders = file.commands.iter().filter(|part| part.cache_add > 0);
    let adders: Vec<String> = adders
        .map(|part| format!("{} ({})", printable(&part.comm), part.cache_add))
        .collect();
    if adders.is_empty() {
        return Ok(());
    }
    writeln!(out, "{:<18}added by {}", "#", adders.join(", "))
}

/// Scripts take the columns by their place, so these stay three unless `--by-command` asks for the
/// fourth.
fn files_csv(files: &[FileRow], by_command: bool, out: &mut dyn Write) -> Result<()> {
    writeln!(
        out,
        "path,cache_add,cache_del{}",
        if by_command { ",comm" } else { "" }
    )?;
    for file in files {
        let path = file.marked_path();
        let path = csv::field(&path);
        if by_command {
            for part in &file.commands {
                writeln!(
                    out,
                    "{path},{},{},{}",
                    part.cache_add,
                    part.cache_del,
                    csv::field(&part.comm)
                )?;
            }
        } else {
            writeln!(out, "{path},{},{}", file.cache_add, file.cache_del)?;
        }
    }
    Ok(())
}

fn text_line(comm: &str, owner: &str, cells: impl Iterator<Item = String>) -> String {
    let cells: String = cells
        .zip(&COLUMNS)
        .map(|(cell, Column { width, .. })| format!(" {cell:>width$}"))
        .collect();
    format!("{:<16} {owner:>6}{cells}", printable(comm))
}
