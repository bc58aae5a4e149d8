//! How a mode, such as `--check` or `--input`, refuses the options that it does not use.
//!
//! A mode is a struct of the groups of options that it uses, and every other option of the tool
//! conflicts with its flag. A group that is added later is thus a usage error in every mode until
//! someone gives it to that mode's code.

use super::{
    CaptureArgs, DebugDirArgs, LabelArgs, LimitArgs, LogArgs, OutputArgs, TargetArgs, ViewArgs,
};
use clap::{Arg, Args, Command, Id};

/// What `--check` uses in any tool: whatever decides which programs are loaded, how large their
/// maps are, and to what they are attached.
#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    pub target: TargetArgs,
    #[command(flatten)]
    pub capture: CaptureArgs,
    #[command(flatten)]
    pub limits: LimitArgs,
    #[command(flatten)]
    pub log: LogArgs,
}

/// What `--input` uses in any tool.
#[derive(Args)]
pub struct Input {
    #[command(flatten)]
    pub view: ViewArgs,
    #[command(flatten)]
    pub debug_dirs: DebugDirArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub labels: LabelArgs,
    #[command(flatten)]
    pub log: LogArgs,
}

pub fn options_of<T: Args>() -> Vec<Id> {
    T::augment_args(Command::default())
        .get_arguments()
        .map(|arg| arg.get_id().clone())
        .collect()
}

/// For clap's `mut_args`: `flag` goes with the options of `Mode` and those in `more`, and with no
/// others. The tool need not have them all.
pub fn only_with<Mode: Args>(
    flag: &'static str,
    more: &[Vec<Id>],
) -> impl FnMut(Arg) -> Arg + use<Mode> {
    let mut used = options_of::<Mode>();
    used.extend(more.concat());
    used.push(flag.into());
    move |arg| {
        if used.contains(arg.get_id()) {
            arg
        } else {
            arg.conflicts_with(flag)
        }
    }
}

pub fn of_check(more: &[Vec<Id>]) -> impl FnMut(Arg) -> Arg + use<> {
    only_with::<Check>("check", more)
}

pub fn of_input(more: &[Vec<Id>]) -> impl FnMut(Arg) -> Arg + use<> {
    only_with::<Input>("input", more)
}
