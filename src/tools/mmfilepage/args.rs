//! mmfilepage's command line.

use super::cached::{Cached, CachedArgs};
use super::metrics::PageMetrics;
use super::overview::SavedPages;
use super::{Options, PagePresenter};
use crate::error::usage;
use crate::limits::Limits;
use crate::model::{Recall, ToolName};
use crate::report::format::Format::{self, *};
use crate::report::format::metrics::Exporter;
use crate::run::trace;
use crate::target::Selection;
use crate::tools::common::Cli;
use crate::tools::common::args::modes::{of_check, only_with, options_of};
use crate::tools::common::args::{CommandRole, Common, OUTPUT, TraceArgs, only};
use crate::tools::common::tables::{Input, InputArgs};

const FORMATS: &[Format] = &[Text, Csv, Json, Html, Prometheus];

const EXAMPLES: &str = "\
Examples:
  mmfilepage --cached                              which files are in the page cache now
  mmfilepage --cached /var/lib/app                 the same, under one directory
  mmfilepage -d 10s                                every process, for ten seconds
  mmfilepage -p 812 --by-file                      which files one process brings into the cache
  mmfilepage --by-command -- make                  a row for all the compilers, and not one for each
  mmfilepage --wide -o pages.csv -- make           with faults, copies and unmaps of file pages";

/// Counts pages and page cache by process, and lists the files that are cached
#[derive(clap::Parser)]
#[command(name = Self::NAME, version, after_help = EXAMPLES, mut_arg("format", only(FORMATS)))]
#[command(mut_args(of_check(&[options_of::<HookArgs>()])))]
#[command(mut_args(only_with::<Cached>("cached", &[vec!["live".into()]])))]
#[command(mut_args(only_with::<Input>("input", &[])))]
pub struct Mmfilepage {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    cached: CachedArgs,
    #[command(flatten)]
    hooks: HookArgs,
    /// Merge the processes of one name; with --by-file, CSV has a row for each file and command
    #[arg(long, help_heading = OUTPUT)]
    by_command: bool,
    #[command(flatten)]
    input: InputArgs,
}

/// What the BPF program records.
#[derive(clap::Args)]
struct HookArgs {
    /// Count each kernel event as 1, whatever its number of pages
    #[arg(long, help_heading = OUTPUT)]
    events: bool,
    /// Add faults on, copies of and unmaps of file pages
    #[arg(long, help_heading = OUTPUT)]
    wide: bool,
    // The help has it after --by-command.
    /// List the cache columns by file, with the commands that added each file's pages
    #[arg(long, display_order = 100, help_heading = OUTPUT)]
    by_file: bool,
}

impl Cli for Mmfilepage {
    const TOOL: ToolName = ToolName::Mmfilepage;

    fn run(self) -> anyhow::Result<u8> {
        let Self {
            common,
            cached,
            hooks,
            by_command,
            input,
        } = self;
        if !input.input.is_empty() {
            let input = Input {
                own: input,
                output: common.trace.output,
                log: common.trace.log,
            };
            return input.run::<SavedPages>(Self::TOOL);
        }
        if cached.is_wanted()? {
            let TraceArgs {
                target,
                output,
                log,
                live,
                ..
            } = common.trace;
            let cached = Cached {
                own: cached,
                pids: target.pids,
                names: target.names,
                output,
                log,
            };
            return cached.run(live);
        }
        let HookArgs {
            events,
            wide,
            by_file,
        } = hooks;
        let mut run = common.into_run(Self::NAME, FORMATS, CommandRole::Target)?;
        if run.format == Prometheus && (events || by_file || by_command) {
            return Err(usage(
                "Prometheus gets pages, by command; leave out --events, --by-file and \
                 --by-command, or use -f json",
            ));
        }
        if run.format == Csv && by_file && wide {
            return Err(usage(
                "with --by-file, CSV has only the files' cache columns; leave out --wide, or use \
                 -f json",
            ));
        }
        if !by_file && run.limits.files != Limits::default().files {
            return Err(usage(
                "--max-files limits the rows of --by-file; add that, or leave it out",
            ));
        }
        run.count_by_intervals_if_forgetting();
        let metrics = (run.format == Prometheus)
            .then(|| PageMetrics::new(Exporter::new(Self::TOOL, &run.labels)));
        let subset = match run.target.selection {
            Selection::Name(_) | Selection::Cgroup(_) => Some(run.target.describe()),
            _ => None,
        };
        let options = Options {
            format: run.format,
            events,
            wide,
            by_command,
            by_file,
            is_delta: run.recall == Recall::Interval,
        };
        trace(
            &run,
            &options,
            PagePresenter {
                options,
                subset,
                metrics,
                log: run.log.clone(),
            },
        )
    }
}
