//! malloc-stacks's command line.

use super::{Counted, Options, Timing};
use crate::error::usage;
use crate::model::{Measure, ToolName};
use crate::report::format::Format::{self, *};
use crate::run::trace;
use crate::tools::common::args::{CommandRole, Common, TARGETS, only};
use crate::tools::common::counted_stacks::CountedPresenter;
use crate::tools::common::stack_args::{StackArgs, UserArgs};
use crate::tools::common::{Cli, modes, units};
use std::ffi::OsString;
use std::time::Duration;

const FORMATS: &[Format] = &[Text, Json, Csv, Folded, Svg, Pprof, Prometheus, Stap, Bpftrace];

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
#[command(mut_args(modes::of_check()), mut_args(modes::of_input()))]
pub struct MallocStacks {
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
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    stacks: StackArgs,
    #[command(flatten)]
    user: UserArgs,
}

impl Cli for MallocStacks {
    const TOOL: ToolName = ToolName::MallocStacks;

    fn run(self) -> anyhow::Result<u8> {
        let Self { process, source, major, slower, mut common, stacks, user } = self;
        if !user.allocator.is_empty() && source != Counted::Calls {
            return Err(usage("--allocator names functions to probe; add --source calls"));
        }
        if user.in_process && source != Counted::Calls {
            return Err(usage("--in-process samples allocator calls; add --source calls"));
        }
        if (major || slower.is_some()) && source != Counted::Faults {
            return Err(usage("--major and --slower choose among page faults; add --source faults"));
        }
        common.name = common.name.or(process);
        common.pushes = stacks.pushes();
        let mut run = common.into_run(Self::NAME, FORMATS, CommandRole::Target)?;
        run.count_by_intervals_if_forgetting();
        stacks.require_target(&run, "")?;
        let output = stacks.output(Self::TOOL, source.into(), &run)?;
        if !stacks.input.is_empty() {
            return stacks.render_saved(Self::TOOL, &run, output, user.debug_dirs()?);
        }
        let mut options = stacks.options(&mut run)?;
        user.apply(&mut options, &mut run)?;
        let is_timed = major || slower.is_some() || output.filter.weight == Some(Measure::Time);
        let timing = is_timed.then(|| Timing { major, slower: slower.unwrap_or_default() });
        let builder = match timing {
            Some(timing) => options.builder(Self::TOOL, source.into(), timing.scope(), &run.log).with_times(),
            None => options.builder(Self::TOOL, source.into(), Vec::new(), &run.log),
        };
        let if_empty = options.if_empty(timing.and_then(Timing::if_empty).unwrap_or(source.if_empty()));
        trace(&run, &Options { source, timing, stacks: options }, CountedPresenter { builder, if_empty, output })
    }
}
