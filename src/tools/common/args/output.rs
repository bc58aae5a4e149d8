//! The options that say where a report is written, in what format, and how much is said beside it.

use super::{OUTPUT, SERVICE};
use crate::error::usage;
use crate::log::{Level, Log};
use crate::report::format::Format;
use crate::run::{Output, Run};
use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, Args, ValueEnum};
use std::io::IsTerminal;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Extensions that name a format which no tool writes. Any other, such as a date, is taken for no
/// more than a name.
#[rustfmt::skip]
const FOREIGN_FORMATS: &[&str] = &[
    // Pages and documents
    "xhtml", "pdf", "ps", "eps", "md", "markdown", "rst", "tex", "rtf", "doc", "docx", "odt",
    // Pictures and graphs
    "png", "jpg", "jpeg", "gif", "webp", "bmp", "tif", "tiff", "dot", "gv",
    // Data
    "xml", "yaml", "yml", "toml", "tsv", "xls", "xlsx", "ods", "sql", "sqlite", "sqlite3", "db", "parquet", "arrow",
    "avro", "cbor", "msgpack", "json5", "sarif", "junit", "tap",
    // Other profilers'
    "pb", "proto", "prof", "heap", "hprof", "jfr", "perf", "data", "pftrace", "perfetto", "otlp", "speedscope",
    "cpuprofile", "heapprofile", "heapsnapshot", "callgrind", "massif", "heaptrack", "collapsed",
];
const COMPRESSED: &[&str] = &[
    "gz", "tgz", "svgz", "bz2", "xz", "lz4", "lzma", "zst", "zstd", "br", "zip", "7z", "tar",
];

/// These go with any mode.
#[derive(Args)]
pub struct LogArgs {
    /// Print only warnings and errors on stderr
    #[arg(short, long, conflicts_with = "verbose")]
    quiet: bool,
    /// Also print what is loaded and probed, and why stacks were cut
    #[arg(short, long)]
    verbose: bool,
}

impl LogArgs {
    pub fn log(&self, tool: &'static str) -> Log {
        let level = if self.verbose {
            Level::Verbose
        } else {
            Level::Normal
        };
        Log::new(tool, if self.quiet { Level::Quiet } else { level })
    }
}

#[derive(Args)]
pub struct OutputArgs {
    /// The format; without it, the output file's extension decides
    #[arg(short, long, help_heading = OUTPUT)]
    format: Option<Format>,
    /// Write to this file, not to stdout
    #[arg(short, long, value_name = "FILE", help_heading = OUTPUT)]
    pub output: Option<PathBuf>,
    /// Write each report to a file of its own, named by tool, host and time; .json.gz unless -f
    /// says otherwise
    #[arg(long, value_name = "DIR", conflicts_with = "output", help_heading = SERVICE)]
    output_dir: Option<PathBuf>,
}

impl OutputArgs {
    /// The first of `formats` is the default. `pushes` is whether reports also go to a server.
    pub fn apply(&self, run: &mut Run, formats: &[Format], pushes: bool) -> Result<()> {
        let (output, format) = self.choose(formats[0], pushes);
        if !formats.contains(&format) {
            let known = formats
                .iter()
                .map(format_name)
                .collect::<Vec<_>>()
                .join(", ");
            return Err(usage(format!(
                "there is no {} output here; use -f, or a file name, for one of: {known}",
                format_name(&format)
            )));
        }
        if let Output::File(path) = &output {
            check_extension(path, self.format, format)?;
        }
        if matches!(output, Output::Stdout) && std::io::stdout().is_terminal() {
            check_for_terminal(format)?;
        }
        run.output = output;
        run.format = format;
        Ok(())
    }

    pub fn is_page(&self) -> bool {
        self.choose(Format::Text, false).1 == Format::Html
    }

    fn choose(&self, default: Format, pushes: bool) -> (Output, Format) {
        match (&self.output_dir, &self.output) {
            (Some(path), _) => {
                let extension = self.format.map_or(".json.gz", Format::extension);
                (
                    Output::Dir {
                        path: path.clone(),
                        extension,
                        keep: None,
                    },
                    self.format.unwrap_or(Format::Json),
                )
            }
            (None, Some(path)) if path.as_os_str() != "-" => (
                Output::File(path.clone()),
                self.format.or(Format::of_file(path)).unwrap_or(default),
            ),
            (None, None) if pushes && self.format.is_none() => (Output::Nowhere, Format::Json),
            _ => (Output::Stdout, self.format.unwrap_or(default)),
        }
    }
}

fn check_for_terminal(format: Format) -> Result<()> {
    let why = match format {
        Format::Pprof => "pprof is binary",
        Format::Html => "the page is for a browser",
        _ => return Ok(()),
    };
    Err(usage(format!(
        "{why}; write it to a file with -o NAME{}",
        format.extension()
    )))
}

/// Also under another name, such as `/dev/stdout`.
pub fn is_stdout(output: &Output) -> bool {
    let identity = |path: &Path| {
        path.metadata()
            .ok()
            .map(|metadata| (metadata.dev(), metadata.ino()))
    };
    match output {
        Output::Stdout => true,
        Output::File(path) => {
            let stdout = identity("/proc/self/fd/1".as_ref());
            stdout.is_some() && identity(path) == stdout && path != Path::new("/dev/null")
        }
        Output::Dir { .. } | Output::Nowhere => false,
    }
}

fn format_name(format: &Format) -> String {
    format
        .to_possible_value()
        .map(|value| value.get_name().into())
        .unwrap_or_default()
}

/// Narrows `--format` to a tool's own.
pub fn only(formats: &'static [Format]) -> impl Fn(Arg) -> Arg {
    move |arg| {
        let names = PossibleValuesParser::new(formats.iter().filter_map(Format::to_possible_value));
        arg.value_parser(names.try_map(|name| Format::from_str(&name, false)))
    }
}

/// Refuses a file name that promises something else than will be in the file. `-f` overrules any
/// format that the name has, but it cannot make us compress.
fn check_extension(path: &Path, chosen: Option<Format>, format: Format) -> Result<()> {
    let Some(extension) = path
        .extension()
        .map(|it| it.to_string_lossy().to_lowercase())
    else {
        return Ok(());
    };
    let is_kept = Format::of_file(path) == Some(Format::Json)
        || (extension == "gz" && format == Format::Pprof);
    if COMPRESSED.contains(&&*extension) && !is_kept {
        return Err(usage(format!(
            "{} would not be compressed; only .json.gz and .pb.gz are, so use one of those or a \
             pipe",
            path.display()
        )));
    }
    if chosen.is_none() && FOREIGN_FORMATS.contains(&&*extension) {
        return Err(usage(format!(
            "there is no {extension} output; choose a format with -f, or by a name such as \
             NAME.txt, NAME.html or NAME.json"
        )));
    }
    Ok(())
}
