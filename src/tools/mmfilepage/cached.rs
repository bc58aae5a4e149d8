//! `mmfilepage --cached`: what is in the page cache now, at once and with no trace.

use super::overview::SavedPages;
use crate::error::usage;
use crate::log::Log;
use crate::model::ToolName;
use crate::report::SCHEMA;
use crate::report::format::{Format, csv, json_line};
use crate::run::{self, Destination, Round, Run, Terminal};
use crate::source::machine::{CachedFile, Scope, cached_files};
use crate::target::{self, Selection};
use crate::text::{counted, human_bytes, printable};
use crate::tools::common::args::{LogArgs, NameArgs, OUTPUT, OutputArgs, PidArgs, TARGETS, select};
use crate::tools::common::tables::Table;
use anyhow::{Result, ensure};
use clap::Args;
use std::io::{IsTerminal, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::SystemTime;

const TOOL: ToolName = ToolName::Mmfilepage;
const FORMATS: &[Format] = &[Format::Text, Format::Csv, Format::Json, Format::Html];
/// How many files a terminal gets, unless `-t` says otherwise.
const ON_A_TERMINAL: usize = 20;

/// The options that only `--cached` has.
#[derive(Args)]
pub struct CachedArgs {
    /// List what is in the page cache now, by file, and trace nothing; with PATH, only under that
    #[arg(long, value_name = "PATH", num_args = 0..=1, help_heading = TARGETS)]
    cached: Option<Option<PathBuf>>,
    /// With --cached: only the N files that have the most pages [default: 20 on a terminal]
    #[arg(short, long, value_name = "N", help_heading = OUTPUT)]
    top: Option<NonZeroUsize>,
}

impl CachedArgs {
    pub fn is_wanted(&self) -> Result<bool> {
        if self.cached.is_none() && self.top.is_some() {
            return Err(usage("-t is for --cached; add that, or leave it out"));
        }
        Ok(self.cached.is_some())
    }
}

#[derive(Args)]
pub struct Cached {
    #[command(flatten)]
    pub own: CachedArgs,
    #[command(flatten)]
    pub pids: PidArgs,
    #[command(flatten)]
    pub names: NameArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub log: LogArgs,
}

/// The sums are of all the files that were found, including those that `-t` has left out.
#[derive(serde::Serialize)]
struct Report {
    schema: u32,
    tool: &'static str,
    host: Option<String>,
    time: String,
    unit: &'static str,
    page_bytes: u64,
    file_count: u64,
    cached: u64,
    dirty: u64,
    files: Vec<CachedFile>,
    warnings: Vec<String>,
    /// How many of the files text has room for.
    #[serde(skip)]
    in_text: usize,
}

fn scope_of(selection: &Selection, path: Option<PathBuf>, log: &Log) -> Result<Scope> {
    selection.check(false)?;
    let mut scope = Scope {
        path,
        ..Scope::default()
    };
    match selection {
        Selection::All | Selection::Command => {}
        Selection::Pids { .. } | Selection::Name(_) => {
            let pids = selection.existing();
            ensure!(
                !pids.is_empty(),
                "no process has that name; `ps -e` lists them"
            );
            scope.pids = Some(pids);
        }
        Selection::Cgroup(path) => {
            let dir = target::memory_cgroup_dir(path)?;
            scope.cgroup_id = target::memory_cgroup_id(&dir);
            if scope.cgroup_id.is_none() {
                log.warn(format!(
                    "{} is not charged for memory, so these are the files that its processes have \
                     open or mapped; add +memory to its parent's cgroup.subtree_control",
                    dir.display()
                ));
                scope.pids = Some(target::cgroup_members(&dir));
            }
        }
    }
    Ok(scope)
}

impl Cached {
    pub fn run(self, is_live: bool) -> Result<u8> {
        let mut run = Run::new(TOOL.as_str(), self.log.log(TOOL.as_str()));
        self.output.apply(&mut run, FORMATS, false)?;
        let selection = select(self.pids.selection(false), &self.names)?;
        let scope = scope_of(&selection, self.own.cached.flatten(), &run.log)?;
        let is_for_a_reader = run.format == Format::Text
            && matches!(run.output, crate::run::Output::Stdout)
            && std::io::stdout().is_terminal();
        let top = self.own.top.map(NonZeroUsize::get);
        let in_text = if is_for_a_reader && top.is_none() {
            ON_A_TERMINAL
        } else {
            usize::MAX
        };
        let look = || {
            anyhow::Ok(Report::of(
                cached_files(&scope, &run.log)?,
                top,
                in_text,
                &run.log,
            ))
        };
        if is_live {
            let round = || Ok(Round::Report(look()?.into_moment()?.into()));
            run::repeat_live(&run, Terminal::claim()?, round)?;
        } else {
            let destination = Destination::open(&run)?;
            destination.write_only(&look()?.into_render(run.format), &run.log)?;
        }
        Ok(0)
    }
}

/// As `/proc` marks it.
fn mark(file: &CachedFile) -> &'static str {
    if file.deleted { " (deleted)" } else { "" }
}

/// As `"{number:>width$} "`, whose padding takes as long as all the rest of a listing's text.
fn write_cell(number: u64, width: usize, out: &mut dyn Write) -> std::io::Result<()> {
    let mut cell = [b' '; 21];
    let mut digits = itoa::Buffer::new();
    let digits = digits.format(number).as_bytes();
    let end = width.max(digits.len());
    cell[end - digits.len()..end].copy_from_slice(digits);
    out.write_all(&cell[..=end])
}

impl Table for Report {
    type Saved = SavedPages;

    fn write(&self, format: Format, out: &mut dyn Write) -> Result<()> {
        Ok(match format {
            Format::Json => json_line(self, out),
            Format::Csv => self.csv(out),
            _ => self.text(out),
        }?)
    }
}

impl Report {
    fn of(mut files: Vec<CachedFile>, top: Option<usize>, in_text: usize, log: &Log) -> Self {
        let file_count = files.len() as u64;
        let cached = files.iter().map(|file| file.cached).sum();
        let dirty = files.iter().map(|file| file.dirty).sum();
        // Equal files stay in the kernel's order, newest first. To compare a million paths would
        // take longer than to find them.
        files.sort_by_key(|file| std::cmp::Reverse(file.cached));
        files.truncate(top.unwrap_or(usize::MAX));
        Self {
            schema: SCHEMA,
            tool: "mmfilepage --cached",
            host: target::host_name(),
            time: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            unit: "pages",
            page_bytes: procfs::page_size(),
            file_count,
            cached,
            dirty,
            files,
            warnings: log.warnings(false),
            in_text,
        }
    }

    fn csv(&self, out: &mut dyn Write) -> std::io::Result<()> {
        writeln!(out, "path,cached,dirty,size_bytes")?;
        for file in &self.files {
            let path = [&file.path, mark(file)].concat();
            let path = csv::field(&path);
            writeln!(
                out,
                "{path},{},{},{}",
                file.cached, file.dirty, file.size_bytes
            )?;
        }
        Ok(())
    }

    fn text(&self, out: &mut dyn Write) -> std::io::Result<()> {
        writeln!(out, "   Cached    Dirty      Pages File")?;
        writeln!(out, "   ------    -----      ----- ----")?;
        let listed = &self.files[..self.in_text.min(self.files.len())];
        for file in listed {
            write_cell(file.cached, 9, out)?;
            write_cell(file.dirty, 8, out)?;
            write_cell(file.size_bytes.div_ceil(self.page_bytes), 10, out)?;
            for text in [&printable(&file.path), mark(file), "\n"] {
                out.write_all(text.as_bytes())?;
            }
        }
        writeln!(
            out,
            "# {} ({}) in {}, and {} dirty",
            counted(self.cached, "page"),
            human_bytes(self.cached * self.page_bytes),
            counted(self.file_count, "file"),
            self.dirty
        )?;
        if self.file_count > listed.len() as u64 {
            writeln!(out, "# these are the first {}; -t lists more", listed.len())?;
        }
        for warning in &self.warnings {
            writeln!(out, "# warning: {}", printable(warning))?;
        }
        Ok(())
    }
}
