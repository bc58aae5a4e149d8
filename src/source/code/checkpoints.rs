//! Keeps probes and the stub out of a process that saves images of itself.
//!
//! An image would have the breakpoints in it, the stub's too, and whatever was restarted from it
//! would die of the first one. A checkpointer that works from outside, such as CRIU, needs ptrace,
//! which the tool's hold denies it.

use crate::source::capture::Allocators;
use crate::source::look::Look;
use crate::target::Mapping;
use anyhow::{Result, anyhow};

pub fn is_checkpointer(mapping: &Mapping) -> bool {
    mapping.path.ends_with(b"/libdmtcp.so")
}

pub fn leave_alone(look: &Look<'_>, allocators: &mut Allocators) -> Result<()> {
    let Allocators { capture, coverage } = allocators;
    let pid = look.process.pid;
    // The launcher's probes outlast its exec, and the program's own allocator is seen before the
    // library is loaded.
    capture.close(look.process.space.id);
    capture.forget(pid);
    coverage.note_left_alone(look.process.space.id);
    // The warning says why that is not probed.
    coverage.note_has_allocator(pid);
    let error = anyhow!(
        "process {pid} runs under DMTCP, and could not be restarted from a checkpoint that had \
         the tool's breakpoints in it; use `mem-leak --explain` or `malloc-stacks --source faults`"
    );
    let what = format!("process {pid} is not probed");
    coverage.refuse(error, what, coverage.is_first(look))
}
