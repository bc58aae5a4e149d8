//! malloc-stacks's command line.

use super::{Counted, Options, Timing};
use crate::error::usage;
use crate::model::{Measure, ToolName};
use crate::report::format::Format::{self, *};
use crate::run::trace;
use crate::target::Selection;
use crate::tools::common::args::modes::{of_check, of_input, options_of};
use crate::tools::common::args::{
    CommandRole, Common, StackArgs, TARGETS, UserArgs, WeightArgs, only, require_target,
};
use crate::tools::common::counted_stacks::CountedPresenter;
use crate::tools::common::{Cli, units};
use std::ffi::OsString;
use std::time::Duration;

const FORMATS: &[Format] = &[
    Text, Summary, Html, Json, Csv, Folded, Svg, Pprof, Prometheus, Stap, Bpftrace,
];

const EXAMPLES: &str = "\
Examples:
  malloc-stacks -p 812 -d 30s -o grow.svg          who makes the process grow, as a flame graph
  malloc-stacks --source faults -p 812 -t 5        who touches new memory; for Go and Java too
  malloc-stacks --source faults -p 812 --major --weight time    who waits for the disk
  malloc-stacks --source calls -- ./app --fast     who calls the allocator, from the first instruction
  malloc-stacks -f stap sqlite3                    every sqlite3, now or later, for stackcollapse-stap.pl
  malloc-stacks --input new.json --baseline old.json";

/// Shows who asks for memory, by stack
#[derive(clap::Parser)]
#[command(name = Self::NAME, version, after_help = EXAMPLES, mut_arg("format", only(FORMATS)))]
#[command(mut_args(of_check(&[options_of::<SubjectArgs>(), options_of::<UserArgs>(), options_of::<WeightArgs>()])))]
#[command(mut_args(of_input(&[])))]
pub struct MallocStacks {
    #[command(flatten)]
    subject: SubjectArgs,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    stacks: StackArgs,
    #[command(flatten)]
    user: UserArgs,
}

/// Whose events are recorded, and which.
#[derive(clap::Args)]
struct SubjectArgs {
    /// The same as --name
    #[arg(value_name = "NAME", conflicts_with = "name")]
    process: Option<OsString>,
    /// What to count
    #[arg(long, value_enum, default_value_t, help_heading = TARGETS)]
    source: Counted,
    /// With --source faults: only those that had to wait for I/O
    #[arg(long, help_heading = TARGETS)]
    major: bool,
    /// With --source faults: only those that took at least this long, such as 1ms or 50us
    #[arg(long, value_name = "TIME", value_parser = units::duration, help_heading = TARGETS)]
    slower: Option<Duration>,
}

impl Cli for MallocStacks {
    const TOOL: ToolName = ToolName::MallocStacks;

    fn run(self) -> anyhow::Result<u8> {
        let Self {
            subject,
            mut common,
            stacks,
            user,
        } = self;
        let SubjectArgs {
            process,
            source,
            major,
            slower,
        } = subject;
        if !user.allocator.is_empty() && source != Counted::Calls {
            return Err(usage(
                "--allocator names functions to probe; add --source calls",
            ));
        }
        if let Some(option) = user.way_given().filter(|_| source != Counted::Calls) {
            return Err(usage(format!(
                "{option} is for allocator calls; add --source calls"
            )));
        }
        if (major || slower.is_some()) && source != Counted::Faults {
            return Err(usage(
                "--major and --slower choose among page faults; add --source faults",
            ));
        }
        if process.is_some() {
            common.trace.target.names.name = process;
        }
        common.trace.pushes = stacks.view.pushes();
        let mut run = common.into_run(Self::NAME, FORMATS, CommandRole::Target)?;
        run.count_by_intervals_if_forgetting();
        if stacks.input.is_empty() {
            require_target(&run, "")?;
        }
        if let Some(option) = user.hold.given()
            && source != Counted::Calls
            && run.target.selection != Selection::Command
        {
            return Err(usage(format!(
                "{option} would have no effect, since this trace holds no process; it is for \
                 --source calls, or for a command that is traced"
            )));
        }
        let output = stacks.output(Self::TOOL, source.into(), &run)?;
        if !stacks.input.is_empty() {
            return stacks.view.render_saved(
                &stacks.input,
                Self::TOOL,
                &run,
                output,
                user.debug_dirs.checked()?,
            );
        }
        let mut options = stacks.options(&mut run)?;
        user.apply(&mut options, &mut run)?;
        if source == Counted::Calls {
            options.means = user.choose_means(false, &mut run);
        }
        let is_timed = major || slower.is_some() || output.filter.weight == Some(Measure::Time);
        let timing = is_timed.then(|| Timing {
            major,
            slower: slower.unwrap_or_default(),
        });
        let builder = match timing {
            Some(timing) => options
                .builder(Self::TOOL, source.into(), timing.scope(), &run.log)
                .with_times(),
            None => options.builder(Self::TOOL, source.into(), Vec::new(), &run.log),
        };
        let if_empty = options.if_empty(
            timing
                .and_then(Timing::if_empty)
                .unwrap_or(source.if_empty()),
        );
        trace(
            &run,
            &Options {
                source,
                timing,
                stacks: options,
            },
            CountedPresenter {
                builder,
                if_empty,
                output,
            },
        )
    }
}
