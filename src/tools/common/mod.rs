//! What several tools share.

pub mod args;
pub mod counted_stacks;
pub mod kernel_stacks;
pub mod presenter;
pub mod stack_options;
pub mod tables;
pub mod units;

use crate::model::ToolName;

/// A tool's command line.
pub trait Cli: clap::Parser {
    /// Which tool it is.
    const TOOL: ToolName;
    /// The name of its binary.
    const NAME: &'static str = Self::TOOL.as_str();

    /// Returns the exit status.
    fn run(self) -> anyhow::Result<u8>;
}
