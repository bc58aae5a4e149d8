//! pfaults's command line.

use super::overview::SavedFaults;
use super::{FaultPresenter, Options};
use crate::error::usage;
use crate::limits::Limits;
use crate::model::{Recall, ToolName};
use crate::report::format::Format::{self, *};
use crate::run::{Output, trace};
use crate::tools::common::args::modes::{of_check, only_with, options_of};
use crate::tools::common::args::{Common, OUTPUT, Only, TARGETS, only};
use crate::tools::common::tables::{Input, InputArgs};
use crate::tools::common::{Cli, units};
use std::time::Duration;

const FORMATS: &[Format] = &[Csv, Json, Stap, Text, Html];

const EXAMPLES: &str = "\
Examples:
  pfaults > log.csv                                every fault, until Ctrl-C
  pfaults -p 812 --major --mapping                 what one process waits for the disk on
  pfaults --slower 1ms -f json                     only the slow ones
  pfaults --summary --only -- make                 which files and regions cost a build the most
  pfaults --live                                   the same of every process, on a screen like top's";

/// Logs page faults, one row each
#[derive(clap::Parser)]
#[command(name = Self::NAME, version, after_help = EXAMPLES, mut_arg("format", only(FORMATS)))]
#[command(mut_args(of_check(&[options_of::<Only>(), options_of::<HookArgs>()])))]
#[command(mut_args(only_with::<Input>("input", &[])))]
pub struct Pfaults {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    only: Only,
    #[command(flatten)]
    hooks: HookArgs,
    #[command(flatten)]
    input: InputArgs,
}

/// What the BPF program records.
#[derive(clap::Args)]
struct HookArgs {
    /// Only faults that had to wait for I/O
    #[arg(long, help_heading = TARGETS)]
    major: bool,
    /// Only faults that took at least this long, such as 1ms or 50us
    #[arg(long, value_name = "TIME", value_parser = units::duration, help_heading = TARGETS)]
    slower: Option<Duration>,
    /// Add the file or region, and the offset in it
    #[arg(long, conflicts_with = "summary", help_heading = OUTPUT)]
    mapping: bool,
    /// Print totals and latency histograms by process and mapping, in place of rows
    #[arg(long, help_heading = OUTPUT)]
    summary: bool,
}

impl Cli for Pfaults {
    const TOOL: ToolName = ToolName::Pfaults;

    fn run(self) -> anyhow::Result<u8> {
        let Self {
            common,
            only,
            hooks,
            input,
        } = self;
        if !input.input.is_empty() {
            let input = Input {
                own: input,
                output: common.trace.output,
                log: common.trace.log,
            };
            return input.run::<SavedFaults>(Self::TOOL);
        }
        let HookArgs {
            major,
            slower,
            mapping,
            summary,
        } = hooks;
        let role = only.role(&common.trace.target)?;
        // The page and the live view are of totals.
        let summary = summary || common.trace.live || common.trace.output.is_page();
        if summary && mapping {
            return Err(usage(
                "--mapping adds columns to rows, and this is a summary; leave it out",
            ));
        }
        let formats: &[Format] = if summary {
            &[Text, Json, Csv, Html]
        } else {
            &[Csv, Json, Stap]
        };
        let mut run = common.into_run(Self::NAME, formats, role)?;
        run.streams = !summary;
        let says_when =
            run.interval.is_some() || run.recall == Recall::Interval || run.when_rss.is_some();
        if run.streams && (says_when || matches!(run.output, Output::Dir { .. })) {
            return Err(usage(
                "-i, --delta, --when-rss and --output-dir are for reports, and these are rows; \
                 add --summary",
            ));
        }
        if !mapping && !summary && run.limits.files != Limits::default().files {
            return Err(usage(
                "--max-files limits the files that faults are named by; add --mapping or --summary",
            ));
        }
        let options = Options {
            format: run.format,
            major,
            slower: slower.unwrap_or_default(),
            mapping,
            summary,
        };
        trace(
            &run,
            &options,
            FaultPresenter {
                options,
                log: run.log.clone(),
            },
        )
    }
}
