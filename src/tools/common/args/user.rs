//! The options of the tools that look inside processes.

use super::{LIMITS, OUTPUT, TARGETS};
use crate::error::usage;
use crate::limits::Limits;
use crate::objects::allocators::Function;
use crate::run::Run;
use crate::target::Selection;
use crate::tools::common::stack_options::{Means, StackOptions};
use crate::tools::common::units;
use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use std::path::PathBuf;
use std::time::Duration;

const MAX_HOLD_VARIABLE: &str = "MEMTAP_MAX_HOLD";

#[derive(Args)]
pub struct UserArgs {
    /// A function of the target's own allocator, such as 'alloc:pool_get(_,size)' or
    /// 'free:pool_put(_,ptr)'
    #[arg(long, value_name = "KIND:NAME(ARGS)", help_heading = TARGETS)]
    pub allocator: Vec<Function>,
    #[command(flatten)]
    pub debug_dirs: DebugDirArgs,
    /// The frames of a user stack that are kept
    #[arg(long, value_name = "N", default_value_t = Limits::default().depth, value_parser = value_parser!(u32).range(2..=16_384), help_heading = LIMITS)]
    max_depth: u32,
    /// Count every call, whatever that costs, by the stub or else by probes; a started command,
    /// --unreachable and --fail-over imply it
    #[arg(long, conflicts_with = "sample", help_heading = TARGETS)]
    exact: bool,
    /// Use only probes, and so never write into the target
    #[arg(long, conflicts_with = "in_process", help_heading = TARGETS)]
    probes: bool,
    /// Use only the stub, from the start; it changes the target's code until the tool stops
    #[arg(long, conflicts_with = "no_hold", help_heading = TARGETS)]
    in_process: bool,
    #[command(flatten)]
    pub hold: HoldArgs,
}

/// The share of a running process's time that probes may take, unless `--max-overhead` is given.
const DEFAULT_BUDGET: f64 = 0.1;

impl UserArgs {
    /// One of the options that say how an allocator's calls are captured, if any was given.
    pub fn way_given(&self) -> Option<&'static str> {
        let all = [
            (self.exact, "--exact"),
            (self.probes, "--probes"),
            (self.in_process, "--in-process"),
        ];
        all.into_iter()
            .find_map(|(is_given, name)| is_given.then_some(name))
    }

    /// The option that keeps the tool from writing into a target, if one was given.
    pub fn forbids_writing(&self) -> Option<&'static str> {
        let no_hold = self.hold.no_hold.then_some("--no-hold");
        self.probes.then_some("--probes").or(no_hold)
    }

    /// For a trace of an allocator's calls. `needs_every_call` is whether the report would be
    /// worthless with fewer.
    pub fn choose_means(&self, needs_every_call: bool, run: &mut Run) -> Means {
        let is_command = run.target.selection == Selection::Command;
        let is_exact = self.exact || needs_every_call || (is_command && !self.in_process);
        let may_patch = !self.probes && !self.hold.no_hold;
        if self.in_process {
            return Means::Stub { is_exact };
        }
        if is_exact {
            return if may_patch {
                Means::Exact
            } else {
                Means::Probes { budget: None }
            };
        }
        // The source keeps to this for each process, so the run loop must not.
        let budget = run.max_overhead.take().unwrap_or(DEFAULT_BUDGET);
        if may_patch && budget.is_finite() {
            Means::Adaptive { budget }
        } else {
            let budget = budget.is_finite().then_some(budget);
            Means::Probes { budget }
        }
    }

    pub fn apply(&self, options: &mut StackOptions, run: &mut Run) -> Result<()> {
        options.allocator = self.allocator.clone();
        options.naming.debug_dirs = self.debug_dirs.checked()?;
        options.no_hold = self.hold.no_hold;
        options.forbids_writing = self.forbids_writing();
        if self.hold.no_hold {
            run.log.say(
                "with --no-hold, a new process runs a while before its probes are in, and one \
                 that copies its code to huge pages is killed by probes in that code",
            );
        }
        run.limits.depth = self.max_depth;
        self.hold.apply(run)?;
        Ok(())
    }
}

#[derive(Args)]
pub struct DebugDirArgs {
    /// Also look here for separate debug files; with --input, name the report's frames from them
    #[arg(long, value_name = "DIR", help_heading = OUTPUT)]
    debug_dir: Vec<PathBuf>,
}

impl DebugDirArgs {
    pub fn checked(&self) -> Result<Vec<PathBuf>> {
        for dir in &self.debug_dir {
            ensure!(
                dir.is_dir(),
                "--debug-dir {} is not a directory",
                dir.display()
            );
        }
        Ok(self.debug_dir.clone())
    }
}

#[derive(Args, Default)]
pub struct HoldArgs {
    /// Use no ptrace, for a target that needs it itself; a new process then runs
    /// a while before its probes are in, and one that copies its probed code can die
    #[arg(long, help_heading = TARGETS)]
    no_hold: bool,
    /// The longest that a held process waits for the tool [default: MEMTAP_MAX_HOLD, or 200ms]
    #[arg(long, value_name = "TIME", value_parser = units::period, conflicts_with = "no_hold", help_heading = LIMITS)]
    max_hold: Option<Duration>,
}

impl HoldArgs {
    /// The option that was given, if one was.
    pub fn given(&self) -> Option<&'static str> {
        if self.no_hold {
            Some("--no-hold")
        } else {
            self.max_hold.map(|_| "--max-hold")
        }
    }

    /// Returns whether a target may be held.
    pub fn apply(&self, run: &mut Run) -> Result<bool> {
        // clap would take the variable for the option itself, and refuse it wherever the option has
        // no use.
        let from_environment = || {
            let text = std::env::var(MAX_HOLD_VARIABLE)
                .ok()
                .filter(|text| !text.is_empty())?;
            Some(
                units::period(&text)
                    .map_err(|error| usage(format!("{MAX_HOLD_VARIABLE}: {error}"))),
            )
        };
        run.limits.hold = self
            .max_hold
            .map(Ok)
            .or_else(from_environment)
            .unwrap_or(Ok(run.limits.hold))?;
        Ok(!self.no_hold)
    }
}
