//! What `kmalloc-top` and `mem-leak --kernel` share: stacks of the kernel's allocations, which may
//! go on into the process.

use super::args::{DebugDirArgs, HoldArgs};
use super::stack_options::StackOptions;
use crate::bpf::{Hook, Setup};
use crate::error::usage;
use crate::limits::Limits;
use crate::run::Run;
use crate::source::{PtracePolicy, Request, Stacks};
use anyhow::Result;

/// The options that only a process's frames need.
pub struct FrameOptions {
    pub debug_dirs: DebugDirArgs,
    pub hold: HoldArgs,
    /// One that was given for the view.
    pub of_view: Option<&'static str>,
}

impl FrameOptions {
    /// Refuses them if there are to be no such frames.
    pub fn apply(
        &self,
        user_stacks: bool,
        options: &mut StackOptions,
        run: &mut Run,
    ) -> Result<()> {
        options.naming.debug_dirs = self.debug_dirs.checked()?;
        options.no_hold = !self.hold.apply(run)?;
        let debug_dir = (!options.naming.debug_dirs.is_empty()).then_some("--debug-dir");
        let max_files = (run.limits.files != Limits::default().files).then_some("--max-files");
        match self
            .hold
            .given()
            .or(debug_dir)
            .or(max_files)
            .or(self.of_view)
        {
            Some(option) if !user_stacks => Err(usage(format!(
                "{option} is for stacks that go on into a process; add --user-stacks, or leave it out"
            ))),
            _ => Ok(()),
        }
    }
}

pub fn request(mut setup: Setup, options: &StackOptions, user_stacks: bool) -> Request {
    setup.preallocate_stacks = true;
    setup.user_stacks = user_stacks;
    if !user_stacks {
        return Request {
            setup,
            stacks: Stacks::Kernel,
            ptrace_policy: PtracePolicy::Never,
            profiles: None,
        };
    }
    setup.hooks.push(Hook::CodeChange);
    Request {
        setup,
        stacks: Stacks::User,
        ptrace_policy: options.ptrace_policy(PtracePolicy::UntilLoaded),
        profiles: None,
    }
}
