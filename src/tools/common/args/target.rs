//! The options that choose the processes.

use super::TARGETS;
use crate::error::usage;
use crate::target::{Command, Selection, Target};
use anyhow::Result;
use clap::{Args, value_parser};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

#[derive(Args)]
pub struct PidArgs {
    /// A running process, with all its threads; repeat it, or give a comma list
    #[arg(short, long, value_name = "PID", value_delimiter = ',', value_parser = value_parser!(i32).range(1..), help_heading = TARGETS)]
    pid: Vec<i32>,
}

impl PidArgs {
    /// In order, and each once.
    pub fn sorted(&self) -> Vec<i32> {
        let mut pids = self.pid.clone();
        pids.sort_unstable();
        pids.dedup();
        pids
    }

    pub fn selection(&self, follow: bool) -> Option<Selection> {
        (!self.pid.is_empty()).then(|| Selection::Pids {
            pids: self.sorted(),
            follow,
        })
    }
}

#[derive(Args)]
pub struct NameArgs {
    /// Processes of this name, running now or started later
    #[arg(long, help_heading = TARGETS)]
    pub name: Option<OsString>,
    /// Everything in this cgroup v2 subtree
    #[arg(long, value_name = "PATH", help_heading = TARGETS)]
    cgroup: Option<PathBuf>,
}

/// The one kind of target that was given, or all processes if none was. `others` are those given by
/// PID or as a command.
pub fn select(others: impl IntoIterator<Item = Selection>, names: &NameArgs) -> Result<Selection> {
    let name = names
        .name
        .clone()
        .map(|name| Selection::Name(name.into_vec()));
    let cgroup = names.cgroup.clone().map(Selection::Cgroup);
    let mut given = others.into_iter().chain(name).chain(cgroup);
    let selection = given.next().unwrap_or_default();
    if given.next().is_some() {
        return Err(usage(
            "choose one kind of target: -p, --name, --cgroup or a command",
        ));
    }
    Ok(selection)
}

#[derive(Args)]
pub struct TargetArgs {
    #[command(flatten)]
    pub pids: PidArgs,
    /// With -p: also the children that it starts from now on; with --explain, those that it has
    #[arg(long, requires = "pid", help_heading = TARGETS)]
    pub follow: bool,
    /// Start this command line, and trace until it exits; a shell runs it if it has shell syntax
    #[arg(short, long, value_name = "CMD", conflicts_with = "words", help_heading = TARGETS)]
    command: Option<String>,
    /// Start this command, and trace until it exits
    #[arg(last = true, value_name = "CMD")]
    words: Vec<OsString>,
    // `--check` uses the rest of this group, but it waits for nothing.
    /// Trace until the command's last descendant exits, such as a daemon that it leaves behind
    #[arg(long, conflicts_with = "check", help_heading = TARGETS)]
    wait_all: bool,
    /// Run the command as this user
    #[arg(long, value_name = "NAME", help_heading = TARGETS)]
    user: Option<String>,
    #[command(flatten)]
    pub names: NameArgs,
}

/// What a started command means to a tool.
#[derive(Clone, Copy, PartialEq)]
pub enum CommandRole {
    Target,
    /// It only sets how long to trace.
    Timer,
}

impl TargetArgs {
    fn has_command(&self) -> bool {
        self.command.is_some() || !self.words.is_empty()
    }

    pub fn target(&self, role: CommandRole) -> Result<Target> {
        let mut command = match &self.command {
            Some(line) => Some(Command::from_line(line)?),
            None => self
                .has_command()
                .then(|| Command::from_words(self.words.clone())),
        };
        match &mut command {
            Some(command) => {
                (command.user, command.waits_for_all) = (self.user.clone(), self.wait_all)
            }
            None if self.user.is_some() => {
                return Err(usage(
                    "--user is for a started command; add -c 'CMD' or -- CMD",
                ));
            }
            None => {}
        }
        if self.wait_all && (command.is_none() || role == CommandRole::Timer) {
            let cure = if command.is_none() {
                "-c 'CMD' or -- CMD"
            } else {
                "--only"
            };
            return Err(usage(format!(
                "--wait-all is for a command that is traced; add {cure}"
            )));
        }
        let started =
            (command.is_some() && role == CommandRole::Target).then_some(Selection::Command);
        let selection = select(
            self.pids.selection(self.follow).into_iter().chain(started),
            &self.names,
        )?;
        Ok(Target { selection, command })
    }
}

/// For the tools that trace everything unless told otherwise.
#[derive(Args)]
pub struct Only {
    /// Trace only the started command, which otherwise just sets how long to trace
    #[arg(long, help_heading = TARGETS)]
    only: bool,
}

impl Only {
    pub fn role(&self, target: &TargetArgs) -> Result<CommandRole> {
        if self.only && !target.has_command() {
            return Err(usage(
                "--only limits the trace to a started command; add -c 'CMD' or -- CMD",
            ));
        }
        Ok(if self.only {
            CommandRole::Target
        } else {
            CommandRole::Timer
        })
    }
}
