//! The options of the three stack tools.

use super::limits::capacity;
use super::view::ViewArgs;
use super::{LIMITS, SAVED, TARGETS};
use crate::bpf::SizeFilter;
use crate::error::usage;
use crate::limits::Limits;
use crate::model::{Source, ToolName};
use crate::objects::symbols::Naming;
use crate::run::{Run, hurry_flag};
use crate::target::Selection;
use crate::tools::common::presenter::StackOutput;
use crate::tools::common::stack_options::StackOptions;
use crate::tools::common::units;
use anyhow::Result;
use clap::Args;
use std::path::PathBuf;

#[derive(Args)]
pub struct StackArgs {
    #[command(flatten)]
    pub view: ViewArgs,
    // The help has it before --baseline, which is in `view`.
    /// Render a saved JSON report, without privileges; several merge into one
    #[arg(long, value_name = "FILE", num_args = 1.., display_order = 0, help_heading = SAVED)]
    pub input: Vec<PathBuf>,
    /// The share of the target's time that tracing may take, such as 20%, or none; beyond it, probes
    /// give way to the stub, or the tool detaches and reports [default: 10% for probes on a running
    /// process, and otherwise none]
    #[arg(long, value_name = "PERCENT", value_parser = units::percent, help_heading = LIMITS)]
    pub max_overhead: Option<f64>,
    #[command(flatten)]
    pub capture: CaptureArgs,
}

impl StackArgs {
    /// For `--input` if it is given, and otherwise for a trace of `source`.
    pub fn output(&self, tool: ToolName, source: Source, run: &Run) -> Result<StackOutput> {
        if self.input.is_empty() {
            self.view.output_of_trace(tool, source, run)
        } else {
            self.view.output_of_saved(tool, source, run)
        }
    }

    pub fn options(&self, run: &mut Run) -> Result<StackOptions> {
        run.max_overhead = self.max_overhead;
        self.capture.options(run)
    }
}

/// Which allocations the BPF programs record, and how many stacks they have room for.
#[derive(Args)]
pub struct CaptureArgs {
    /// Only allocations of at least this size
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = TARGETS)]
    min_size: Option<u64>,
    /// Only allocations of at most this size
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = TARGETS)]
    max_size: Option<u64>,
    /// Take one sample in about this many bytes, and report estimates
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = TARGETS)]
    sample: Option<u64>,
    /// Distinct stacks that can be kept; the rest share one labelled row
    #[arg(long, value_name = "N", default_value_t = Limits::default().stacks, value_parser = capacity(), help_heading = LIMITS)]
    max_stacks: u32,
}

impl CaptureArgs {
    pub fn options(&self, run: &mut Run) -> Result<StackOptions> {
        let min_size = self.min_size.unwrap_or(0);
        if self.max_size.is_some_and(|max| max < min_size) {
            return Err(usage(
                "--max-size is below --min-size, so nothing could be counted",
            ));
        }
        if self
            .sample
            .is_some_and(|sample| !(1..=1 << 32).contains(&sample))
        {
            return Err(usage("--sample is from 1 byte to 4G"));
        }
        run.limits.stacks = self.max_stacks;
        let naming = Naming {
            hurry: hurry_flag(),
            ..Naming::default()
        };
        let sizes = SizeFilter {
            min: min_size,
            max: self.max_size,
            sample: self.sample,
        };
        Ok(StackOptions {
            naming,
            sizes,
            ..StackOptions::default()
        })
    }
}

/// For a trace that cannot be of every process. `alternative` is a further choice for the message
/// to list.
pub fn require_target(run: &Run, alternative: &str) -> Result<()> {
    if run.target.selection == Selection::All && !run.check {
        return Err(usage(format!(
            "say what to trace: -p PID, -- COMMAND, --name NAME{alternative} or --cgroup PATH"
        )));
    }
    Ok(())
}
