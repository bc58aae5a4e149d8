//! The groups of options that only mem-leak has.

use crate::model::Recall;
use crate::report::Suppressions;
use crate::run::Run;
use crate::tools::common::args::{FILTERS, OUTPUT, TARGETS};
use crate::tools::common::presenter::StackOutput;
use crate::tools::common::units;
use anyhow::Result;
use clap::Args;
use std::path::PathBuf;
use std::time::Duration;

/// Its options are in two groups, so each says where it comes.
const LEAK_OR_CACHE: &str = "Telling a leak from a cache";

/// What is watched in a process, beside its allocator's calls.
#[derive(Args)]
pub struct HeapArgs {
    /// Also the program's own anonymous and shared mappings
    #[arg(long, help_heading = TARGETS)]
    pub mmap: bool,
    /// Use no return probes. None is ever used.
    #[arg(long, hide = true)]
    no_return_probes: bool,
    /// Only blocks that nothing points to; pauses the target for each report
    #[arg(long, conflicts_with_all = ["sample", "no_hold", "live"], display_order = 3, help_heading = LEAK_OR_CACHE)]
    pub unreachable: bool,
}

/// How a trace chooses and orders the blocks that it has seen.
#[derive(Args)]
pub struct RankingArgs {
    /// Only blocks that have been outstanding this long
    #[arg(long, value_name = "TIME", value_parser = units::duration, display_order = 1, help_heading = LEAK_OR_CACHE)]
    pub older: Option<Duration>,
    /// Rank stacks by steady growth over the trace
    #[arg(long, conflicts_with_all = ["baseline", "delta"], display_order = 2, help_heading = LEAK_OR_CACHE)]
    pub growing: bool,
    /// The stacks that held memory when the tracked total was highest
    #[arg(long, conflicts_with_all = ["older", "growing", "unreachable", "delta"], display_order = 4, help_heading = LEAK_OR_CACHE)]
    pub peak: bool,
    /// Give each stack the variable that holds its blocks; reads the whole heap for each report
    #[arg(long, conflicts_with_all = ["kernel", "peak", "unreachable", "no_hold", "by_function", "live"], display_order = 5, help_heading = LEAK_OR_CACHE)]
    pub holders: bool,
}

/// What makes a report fail a build.
#[derive(Args)]
pub struct GateArgs {
    /// Hide stacks that match a leak:PATTERN rule in this file
    #[arg(long, value_name = "FILE", help_heading = FILTERS)]
    suppress: Vec<PathBuf>,
    /// Exit with status 3 if more bytes than this are reported
    #[arg(long, value_name = "SIZE", value_parser = units::size, conflicts_with_all = ["sample", "delta"], help_heading = OUTPUT)]
    fail_over: Option<u64>,
}

impl GateArgs {
    /// One of these options, if any was given.
    pub fn given(&self) -> Option<&'static str> {
        let suppress = (!self.suppress.is_empty()).then_some("--suppress");
        suppress.or(self.fail_over.map(|_| "--fail-over"))
    }

    pub fn can_fail(&self) -> bool {
        self.fail_over.is_some()
    }

    pub fn apply(&self, run: &mut Run, output: &mut StackOutput) -> Result<()> {
        // What a process leaked counts after it has exited, too.
        if self.fail_over.is_some() {
            run.recall = Recall::Everything;
        }
        output.filter.suppressions = Suppressions::load(&self.suppress)?;
        output.fail_over = self.fail_over;
        Ok(())
    }
}
