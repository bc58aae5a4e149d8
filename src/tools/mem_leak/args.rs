//! mem-leak's command line.

use super::explain::explain;
use super::report::LeakPresenter;
use super::{Options, Reporter};
use crate::error::usage;
use crate::model::{Recall, Source, ToolName};
use crate::report::Suppressions;
use crate::report::format::Format::{self, *};
use crate::run::{Run, trace};
use crate::source::{relatives, restore_process};
use crate::target::Selection;
use crate::text::counted;
use crate::tools::common::args::{CommandRole, Common, OUTPUT, TARGETS, only};
use crate::tools::common::modes::{self, only_with};
use crate::tools::common::stack_args::{FILTERS, StackArgs, UserArgs};
use crate::tools::common::{Cli, units};
use std::path::PathBuf;
use std::time::Duration;

const FORMATS: &[Format] = &[Text, Json, Csv, Folded, Svg, Pprof, Prometheus];
const LEAK_OR_CACHE: &str = "Telling a leak from a cache";

const WITH_EXPLAIN: &[&str] = &["pid", "name", "cgroup", "format", "output", "output_dir", "no_hold", "max_hold"];
const WITH_RESTORE: &[&str] = &["pid"];

/// The options that are about the inside of a process.
const NOT_WITH_KERNEL: [&str; 10] = [
    "mmap",
    "unreachable",
    "allocator",
    "in_process",
    "no_return_probes",
    "no_hold",
    "max_hold",
    "max_depth",
    "max_files",
    "debug_dir",
];

const EXAMPLES: &str = "\
Examples:
  mem-leak --explain -p 812                        why a process is big, at once and with no trace
  mem-leak -p 812 -d 60s -t 5                      what a server allocated and kept, in a minute
  mem-leak -p 812 -d 60s -t 5 --in-process         the same on a busy one, for a few percent of its CPU
  mem-leak -p 812 -d 60s --by-function -t 20       the functions that hold it, where many stacks share it
  mem-leak -p 812 -d 5m --growing -t 3             what grows steadily, ahead of caches and pools
  mem-leak -p 812 -d 60s --unreachable             what nothing points to any more
  mem-leak --unreachable --fail-over 0 -- ./test   fail a build on any leak
  mem-leak --name app -i 5m --delta --output-dir reports --keep 2000
  mem-leak --kernel -d 60s --older 30s -t 10       kernel objects that stay
  mem-leak --input new.json --baseline old.json -o change.svg";

/// Shows what was allocated while tracing and never freed, and why a process is big
#[derive(clap::Parser)]
#[command(name = Self::NAME, version, after_help = EXAMPLES, mut_arg("format", only(FORMATS)))]
#[command(mut_args(modes::of_check()), mut_args(modes::of_input()))]
#[command(mut_args(only_with("explain", WITH_EXPLAIN)), mut_args(only_with("restore", WITH_RESTORE)))]
pub struct MemLeak {
    #[command(flatten)]
    common: Common,
    /// Say at once what the target's memory is and why, from before the tool came too; traces nothing
    #[arg(long, help_heading = TARGETS)]
    explain: bool,
    /// Also the program's own anonymous and shared mappings
    #[arg(long, help_heading = TARGETS)]
    mmap: bool,
    /// The kernel's kmalloc and slab objects: all, or those that the target allocates
    #[arg(long, conflicts_with_all = NOT_WITH_KERNEL, help_heading = TARGETS)]
    kernel: bool,
    /// Use no return probes. None is ever used.
    #[arg(long, conflicts_with = "input", hide = true)]
    no_return_probes: bool,
    /// Only blocks that have been outstanding this long
    #[arg(long, value_name = "TIME", value_parser = units::duration, help_heading = LEAK_OR_CACHE)]
    older: Option<Duration>,
    /// Rank stacks by steady growth over the trace
    #[arg(long, conflicts_with_all = ["baseline", "delta"], help_heading = LEAK_OR_CACHE)]
    growing: bool,
    /// Only blocks that nothing points to; pauses the target for each report
    #[arg(long, conflicts_with_all = ["sample", "no_hold", "in_process"], help_heading = LEAK_OR_CACHE)]
    unreachable: bool,
    /// The stacks that held memory when the tracked total was highest
    #[arg(long, conflicts_with_all = ["older", "growing", "unreachable", "delta"], help_heading = LEAK_OR_CACHE)]
    peak: bool,
    /// Take out what --in-process left in a process when its tool was killed, and trace nothing
    #[arg(long, requires = "pid", help_heading = TARGETS)]
    restore: bool,
    /// Hide stacks that match a leak:PATTERN rule in this file
    #[arg(long, value_name = "FILE", help_heading = FILTERS)]
    suppress: Vec<PathBuf>,
    /// Exit with status 3 if more bytes than this are reported
    #[arg(long, value_name = "SIZE", value_parser = units::size, conflicts_with_all = ["sample", "delta"], help_heading = OUTPUT)]
    fail_over: Option<u64>,
    #[command(flatten)]
    stacks: StackArgs,
    #[command(flatten)]
    user: UserArgs,
}

impl Cli for MemLeak {
    const TOOL: ToolName = ToolName::MemLeak;

    fn run(self) -> anyhow::Result<u8> {
        let Self { mut common, stacks, user, mmap, kernel, growing, peak, unreachable, .. } = self;
        common.pushes = stacks.pushes();
        let mut run = common.into_run(Self::NAME, FORMATS, CommandRole::Target)?;
        // These two need the processes that have exited.
        if peak || self.fail_over.is_some() {
            run.recall = Recall::Everything;
        }
        if self.restore {
            return restore(&run);
        }
        if self.explain {
            let may_hold = user.apply_holding(&mut run)?;
            return explain(&run, may_hold);
        }
        if !kernel {
            stacks.require_target(&run, ", --kernel")?;
        }
        let mut output = stacks.output(Self::TOOL, if kernel { Source::Kernel } else { Source::Heap }, &run)?;
        if growing && !stacks.shows_ranking(&run) {
            return Err(usage("--growing ranks stacks, and this output has no order; use text or JSON, or add -t"));
        }
        output.filter.suppressions = Suppressions::load(&self.suppress)?;
        output.fail_over = self.fail_over;
        if !stacks.input.is_empty() {
            return stacks.render_saved(Self::TOOL, &run, output, user.debug_dirs()?);
        }
        let mut stacks = stacks.options(&mut run)?;
        user.apply(&mut stacks, &mut run)?;
        if !stacks.in_process && !kernel && !unreachable && run.target.selection.is_finite() {
            run.cheaper_way = Some("--in-process samples inside the target, for a few percent");
        }
        let older = self.older.unwrap_or_default();
        let options = Options { stacks, older, growing, peak, unreachable, mmap, kernel };
        run.can_be_judged = true;
        let pids = if run.target.selection.is_finite() { run.target.selection.existing() } else { Vec::new() };
        trace(&run, &options, LeakPresenter { reporter: Reporter::new(&options, &run.log), output, pids })
    }
}

fn restore(run: &Run) -> anyhow::Result<u8> {
    run.target.selection.check(true)?;
    let Selection::Pids { pids, .. } = &run.target.selection else { return Ok(0) };
    // Relatives are listed only once the process is restored, since it may fork until then.
    let with_relatives = |&pid: &i32| std::iter::once(pid).chain(std::iter::once(pid).flat_map(relatives));
    for pid in pids.iter().flat_map(with_relatives) {
        match restore_process(pid)? {
            0 => run.log.say(&format!("process {pid} is not patched")),
            count => run.log.say(&format!("restored {} of process {pid}", counted(count as u64, "function"))),
        }
    }
    Ok(0)
}
