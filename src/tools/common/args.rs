//! The options of every tool.

use super::service_args::ServiceArgs;
use super::units;
use crate::error::usage;
use crate::limits::Limits;
use crate::log::{Level, Log};
use crate::model::Recall;
use crate::report::format::Format;
use crate::run::{Output, Run};
use crate::target::{Command, Selection, Target};
use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, Args, ValueEnum, value_parser};
use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const TARGETS: &str = "What to trace";
pub const OUTPUT: &str = "Output";
pub const LIMITS: &str = "Limits";

/// Extensions that name a format which no tool writes. Any other, such as a date, is taken for no more than a name.
#[rustfmt::skip]
const FOREIGN_FORMATS: &[&str] = &[
    // Pages and documents
    "html", "htm", "xhtml", "pdf", "ps", "eps", "md", "markdown", "rst", "tex", "rtf", "doc", "docx", "odt",
    // Pictures and graphs
    "png", "jpg", "jpeg", "gif", "webp", "bmp", "tif", "tiff", "dot", "gv",
    // Data
    "xml", "yaml", "yml", "toml", "tsv", "xls", "xlsx", "ods", "sql", "sqlite", "sqlite3", "db", "parquet", "arrow",
    "avro", "cbor", "msgpack", "json5", "sarif", "junit", "tap",
    // Other profilers'
    "pb", "proto", "prof", "heap", "hprof", "jfr", "perf", "data", "pftrace", "perfetto", "otlp", "speedscope",
    "cpuprofile", "heapprofile", "heapsnapshot", "callgrind", "massif", "heaptrack", "collapsed",
];
const COMPRESSED: &[&str] = &["gz", "tgz", "svgz", "bz2", "xz", "lz4", "lzma", "zst", "zstd", "br", "zip", "7z", "tar"];

#[derive(Args)]
pub struct Common {
    /// A running process, with all its threads; repeat it, or give a comma list
    #[arg(short, long, value_name = "PID", value_delimiter = ',', value_parser = value_parser!(i32).range(1..), help_heading = TARGETS)]
    pub pid: Vec<i32>,
    /// With -p: also the children that it starts from now on
    #[arg(long, requires = "pid", help_heading = TARGETS)]
    follow: bool,
    /// Start this command line, and trace until it exits; a shell runs it if it has shell syntax
    #[arg(short, long, value_name = "CMD", conflicts_with = "words", help_heading = TARGETS)]
    command: Option<String>,
    /// Start this command, and trace until it exits
    #[arg(last = true, value_name = "CMD")]
    words: Vec<OsString>,
    /// Trace until the command's last descendant exits, such as a daemon that it leaves behind
    #[arg(long, help_heading = TARGETS)]
    wait_all: bool,
    /// Run the command as this user
    #[arg(long, value_name = "NAME", help_heading = TARGETS)]
    user: Option<String>,
    /// Processes of this name, running now or started later
    #[arg(long, help_heading = TARGETS)]
    pub name: Option<OsString>,
    /// Everything in this cgroup v2 subtree
    #[arg(long, value_name = "PATH", help_heading = TARGETS)]
    cgroup: Option<PathBuf>,
    /// Stop after this long: 30s, 500ms, 5m, 2h
    #[arg(short, long, value_name = "TIME", value_parser = units::period, help_heading = TARGETS)]
    duration: Option<Duration>,
    /// Load and attach, say which kernel hooks are in use, and exit
    #[arg(long)]
    pub check: bool,

    /// Also report this often; SIGUSR1 asks for one report now
    #[arg(short, long, value_name = "TIME", value_parser = units::period, help_heading = OUTPUT)]
    interval: Option<Duration>,
    /// The format; without it, the output file's extension decides
    #[arg(short, long, help_heading = OUTPUT)]
    format: Option<Format>,
    /// Write to this file, not to stdout
    #[arg(short, long, value_name = "FILE", help_heading = OUTPUT)]
    pub output: Option<PathBuf>,
    /// Print only warnings and errors on stderr
    #[arg(short, long, conflicts_with = "verbose")]
    quiet: bool,
    /// Also print what is loaded and probed, and why stacks were cut
    #[arg(short, long)]
    verbose: bool,

    #[command(flatten)]
    service: ServiceArgs,
    /// Whether reports go to a server.
    #[arg(skip)]
    pub pushes: bool,

    /// The tool's memory; at the cap it goes on, and says what it no longer tracks [default: 2G]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = LIMITS)]
    max_memory: Option<u64>,
    /// The ring buffer from the kernel [default: 2M a CPU, from 4M to 64M]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = LIMITS)]
    buffer_size: Option<u64>,
    /// Processes that can be traced at once
    #[arg(long, value_name = "N", default_value_t = Limits::default().processes, value_parser = capacity(), help_heading = LIMITS)]
    max_processes: u32,
    /// Threads that can be traced at once
    #[arg(long, value_name = "N", default_value_t = Limits::default().threads, value_parser = capacity(), help_heading = LIMITS)]
    max_threads: u32,
    /// Files that can be told apart
    #[arg(long, value_name = "N", default_value_t = Limits::default().files, value_parser = capacity(), help_heading = LIMITS)]
    max_files: u32,
}

pub fn capacity() -> impl TypedValueParser<Value = u32> {
    value_parser!(u32).range(1..=1 << 24)
}

fn format_name(format: &Format) -> String {
    format.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

/// Narrows `--format` to a tool's own.
pub fn only(formats: &'static [Format]) -> impl Fn(Arg) -> Arg {
    move |arg| {
        let names = PossibleValuesParser::new(formats.iter().filter_map(Format::to_possible_value));
        arg.value_parser(names.try_map(|name| Format::from_str(&name, false)))
    }
}

/// Refuses a file name that promises something else than will be in the file. `-f` overrules any format that the name
/// has, but it cannot make us compress.
fn check_extension(path: &Path, chosen: Option<Format>, format: Format) -> Result<()> {
    let Some(extension) = path.extension().map(|it| it.to_string_lossy().to_lowercase()) else { return Ok(()) };
    let is_kept = Format::of_file(path) == Some(Format::Json) || (extension == "gz" && format == Format::Pprof);
    if COMPRESSED.contains(&&*extension) && !is_kept {
        return Err(usage(format!(
            "{} would not be compressed; only .json.gz and .pb.gz are, so use one of those or a pipe",
            path.display()
        )));
    }
    if chosen.is_none() && FOREIGN_FORMATS.contains(&&*extension) {
        return Err(usage(format!(
            "there is no {extension} output; choose a format with -f, or by a name such as NAME.txt or NAME.json \
             (a browser opens the stack tools' NAME.svg)"
        )));
    }
    Ok(())
}

/// What a started command means to a tool.
#[derive(Clone, Copy, PartialEq)]
pub enum CommandRole {
    Target,
    /// It only sets how long to trace.
    Timer,
}

impl Common {
    fn log(&self, tool: &'static str) -> Log {
        let level = if self.verbose { Level::Verbose } else { Level::Normal };
        Log::new(tool, if self.quiet { Level::Quiet } else { level })
    }

    pub fn has_command(&self) -> bool {
        self.command.is_some() || !self.words.is_empty()
    }

    /// The first of `formats` is the default.
    pub fn into_run(self, tool: &'static str, formats: &[Format], role: CommandRole) -> Result<Run> {
        let (output, format) = self.output(formats[0]);
        if !formats.contains(&format) {
            let known = formats.iter().map(format_name).collect::<Vec<_>>().join(", ");
            return Err(usage(format!(
                "there is no {} output here; use -f, or a file name, for one of: {known}",
                format_name(&format)
            )));
        }
        if let Output::File(path) = &output {
            check_extension(path, self.format, format)?;
        }
        if format == Format::Pprof && matches!(output, Output::Stdout) && std::io::stdout().is_terminal() {
            return Err(usage("pprof is binary; write it to a file with -o NAME.pb.gz"));
        }
        let mut target = self.target(role)?;
        if let Some(command) = &mut target.command {
            let identity = |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
            let is_stdout =
                |path: &Path| identity(path).is_some_and(|it| Some(it) == identity("/proc/self/fd/1".as_ref()));
            let to_stdout = match &output {
                Output::Stdout => true,
                Output::File(path) => is_stdout(path) && path != "/dev/null",
                Output::Dir { .. } | Output::Nowhere => false,
            };
            command.stdout_to_stderr = to_stdout && format != Format::Text;
        }
        if self.service.when_rss.is_some() && target.selection == Selection::All {
            return Err(usage("--when-rss watches the size of a target; add -p PID, --name NAME or --cgroup PATH"));
        }
        let (labels, is_for_server) = (self.service.labels()?, self.pushes || format == Format::Prometheus);
        if !labels.is_empty() && !is_for_server {
            return Err(usage("--label is for a server; add -f prometheus or --push, or leave it out"));
        }
        let recall = match self.service.delta {
            true => Recall::Interval,
            false if is_for_server => Recall::Living,
            false => Recall::Everything,
        };
        let (duration, interval, check, log) = (self.duration, self.interval, self.check, self.log(tool));
        Ok(Run {
            tool,
            target,
            recall,
            labels,
            when_rss: self.service.when_rss,
            limits: self.limits()?,
            duration,
            interval,
            format,
            output,
            streams: false,
            check,
            max_overhead: None,
            cheaper_way: None,
            can_be_judged: false,
            log,
        })
    }

    fn output(&self, default: Format) -> (Output, Format) {
        match (&self.service.output_dir, &self.output) {
            (Some(path), _) => {
                let extension = self.format.map_or(".json.gz", Format::extension);
                (
                    Output::Dir { path: path.clone(), extension, keep: self.service.keep },
                    self.format.unwrap_or(Format::Json),
                )
            }
            (None, Some(path)) if path.as_os_str() != "-" => {
                (Output::File(path.clone()), self.format.or(Format::of_file(path)).unwrap_or(default))
            }
            (None, None) if self.pushes && self.format.is_none() => (Output::Nowhere, Format::Json),
            _ => (Output::Stdout, self.format.unwrap_or(default)),
        }
    }

    fn target(&self, role: CommandRole) -> Result<Target> {
        let mut command = match &self.command {
            Some(line) => Some(Command::from_line(line)?),
            None => self.has_command().then(|| Command::from_words(self.words.clone())),
        };
        match &mut command {
            Some(command) => (command.user, command.waits_for_all) = (self.user.clone(), self.wait_all),
            None if self.user.is_some() => {
                return Err(usage("--user is for a started command; add -c 'CMD' or -- CMD"));
            }
            None => {}
        }
        if self.wait_all && (command.is_none() || role == CommandRole::Timer) {
            let cure = if command.is_none() { "-c 'CMD' or -- CMD" } else { "--only" };
            return Err(usage(format!("--wait-all is for a command that is traced; add {cure}")));
        }
        let mut pids = self.pid.clone();
        pids.sort_unstable();
        pids.dedup();
        let selections = [
            (!pids.is_empty()).then_some(Selection::Pids { pids, follow: self.follow }),
            self.name.clone().map(|name| Selection::Name(name.into_vec())),
            self.cgroup.clone().map(Selection::Cgroup),
            (command.is_some() && role == CommandRole::Target).then_some(Selection::Command),
        ];
        let mut chosen = selections.into_iter().flatten();
        match (chosen.next(), chosen.next()) {
            (selection, None) => Ok(Target { selection: selection.unwrap_or_default(), command }),
            _ => Err(usage("choose one kind of target: -p, --name, --cgroup or a command")),
        }
    }

    fn limits(&self) -> Result<Limits> {
        let default = Limits::default();
        let (memory, buffer) = (self.max_memory.unwrap_or(default.memory), self.buffer_size.unwrap_or(default.buffer));
        if !(4096..=1 << 30).contains(&buffer) || memory < 1 << 20 {
            return Err(usage("--buffer-size is from 4k to 1G, and --max-memory is at least 1M"));
        }
        let (processes, threads, files) = (self.max_processes, self.max_threads, self.max_files);
        Ok(Limits {
            memory,
            buffer: buffer.next_power_of_two().max(procfs::page_size()),
            processes,
            threads,
            files,
            ..default
        })
    }
}

/// For the tools that trace everything unless told otherwise.
#[derive(Args)]
pub struct Only {
    /// Trace only the started command, which otherwise just sets how long to trace
    #[arg(long, help_heading = TARGETS)]
    only: bool,
}

impl Only {
    pub fn role(&self, common: &Common) -> Result<CommandRole> {
        if self.only && !common.has_command() {
            return Err(usage("--only limits the trace to a started command; add -c 'CMD' or -- CMD"));
        }
        Ok(if self.only { CommandRole::Target } else { CommandRole::Timer })
    }
}
