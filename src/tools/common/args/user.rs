//! The options of the tools that look inside processes.

use super::{LIMITS, OUTPUT, TARGETS};
use crate::error::usage;
use crate::limits::Limits;
use crate::objects::allocators::Function;
use crate::run::Run;
use crate::tools::common::stack_options::StackOptions;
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
    /// Sample calls with a stub inside the target, for a few percent of its CPU; this changes its
    /// code until the tool stops
    #[arg(long, conflicts_with = "no_hold", help_heading = TARGETS)]
    pub in_process: bool,
    #[command(flatten)]
    pub hold: HoldArgs,
}

impl UserArgs {
    pub fn apply(&self, options: &mut StackOptions, run: &mut Run) -> Result<()> {
        options.allocator = self.allocator.clone();
        options.naming.debug_dirs = self.debug_dirs.checked()?;
        options.in_process = self.in_process;
        options.no_hold = self.hold.no_hold;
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
