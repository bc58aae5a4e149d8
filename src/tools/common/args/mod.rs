//! The options that several tools share.
//!
//! They come in groups, and the options of a group are used by the same modes: `modes` says why.
//! Under each heading, `--help` has them in the order in which they are declared.

mod limits;
pub mod modes;
mod output;
mod server;
mod stacks;
mod target;
mod user;
mod view;
mod view_checks;

pub use limits::{LimitArgs, MemoryCapArgs};
pub use output::{LogArgs, OutputArgs, only};
pub use server::LabelArgs;
pub use stacks::{CaptureArgs, StackArgs, require_target};
pub use target::{CommandRole, NameArgs, Only, PidArgs, TargetArgs, select};
pub use user::{DebugDirArgs, HoldArgs, UserArgs};
pub use view::{ViewArgs, WeightArgs};

use super::units;
use crate::error::usage;
use crate::model::Recall;
use crate::report::format::Format;
use crate::run::{Output, Run};
use crate::target::Selection;
use anyhow::Result;
use clap::Args;
use std::num::NonZeroUsize;
use std::time::Duration;

pub const TARGETS: &str = "What to trace";
pub const OUTPUT: &str = "Output";
pub const FILTERS: &str = "Filters";
const LIMITS: &str = "Limits";
pub const SAVED: &str = "Saved reports";
const SERVICE: &str = "Leaving it running";

/// The options of every tool.
#[derive(Args)]
pub struct Common {
    /// Load and attach, say which kernel hooks are in use, and exit
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub trace: TraceArgs,
}

impl Common {
    /// The first of `formats` is the default.
    pub fn into_run(
        self,
        tool: &'static str,
        formats: &[Format],
        role: CommandRole,
    ) -> Result<Run> {
        Ok(Run {
            check: self.check,
            ..self.trace.into_run(tool, formats, role)?
        })
    }
}

/// What any trace is told: its target, how long it lasts, and when and where it reports.
#[derive(Args)]
pub struct TraceArgs {
    #[command(flatten)]
    pub target: TargetArgs,
    /// Stop after this long: 30s, 500ms, 5m, 2h
    #[arg(short, long, value_name = "TIME", value_parser = units::period, help_heading = TARGETS)]
    pub duration: Option<Duration>,
    /// Also report this often; SIGUSR1 asks for one report now
    #[arg(short, long, value_name = "TIME", value_parser = units::period, help_heading = OUTPUT)]
    pub interval: Option<Duration>,
    /// Watch it on a screen like top's, until q; -i then says how often that is brought up to date
    #[arg(long, conflicts_with_all = ["delta", "output_dir", "keep", "when_rss"], help_heading = OUTPUT)]
    pub live: bool,
    /// Report only what has happened since the report before
    #[arg(long, help_heading = SERVICE)]
    delta: bool,
    #[command(flatten)]
    pub output: OutputArgs,
    /// Remove the oldest files that this run has written, so that N are left
    #[arg(long, value_name = "N", requires = "output_dir", conflicts_with = "output", help_heading = SERVICE)]
    pub keep: Option<NonZeroUsize>,
    /// Also report when a target's RSS passes this size, and at each further tenth of it
    #[arg(long, value_name = "SIZE", value_parser = nonzero_size, help_heading = SERVICE)]
    when_rss: Option<u64>,
    #[command(flatten)]
    pub labels: LabelArgs,
    #[command(flatten)]
    pub log: LogArgs,
    #[command(flatten)]
    pub limits: LimitArgs,
    /// Whether reports go to a server.
    #[arg(skip)]
    pub pushes: bool,
}

fn nonzero_size(text: &str) -> Result<u64, String> {
    Some(units::size(text)?)
        .filter(|&size| size > 0)
        .ok_or("the size must be more than zero".into())
}

impl TraceArgs {
    /// The first of `formats` is the default.
    pub fn into_run(
        self,
        tool: &'static str,
        formats: &[Format],
        role: CommandRole,
    ) -> Result<Run> {
        let mut run = Run::new(tool, self.log.log(tool));
        self.output.apply(&mut run, formats, self.pushes)?;
        if let Output::Dir { keep, .. } = &mut run.output {
            *keep = self.keep;
        }
        run.target = self.target.target(role)?;
        if let Some(command) = &mut run.target.command {
            command.stdout_to_stderr = output::is_stdout(&run.output) && run.format != Format::Text;
        }
        if self.when_rss.is_some() && run.target.selection == Selection::All {
            return Err(usage(
                "--when-rss watches the size of a target; add -p PID, --name NAME or --cgroup PATH",
            ));
        }
        self.labels.apply(&mut run, self.pushes)?;
        if self.live && (self.pushes || run.format == Format::Prometheus) {
            return Err(usage(
                "--live makes one report, at its end, and a server needs one for each interval; \
                 leave it out",
            ));
        }
        if self.delta {
            run.recall = Recall::Interval;
        }
        run.limits = self.limits.limits()?;
        run.duration = self.duration;
        run.interval = self.interval;
        run.is_live = self.live;
        run.when_rss = self.when_rss;
        Ok(run)
    }
}
