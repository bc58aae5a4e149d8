//! Changes the code of a paused process. The process is sound after every single step, since the
//! ptracer can be killed at any of them.

use super::protocol::Edit;
use crate::target::Memory;
use anyhow::{Context, Result, ensure};

pub fn write_code(memory: &Memory, address: u64, bytes: &[u8]) -> Result<()> {
    memory.write(address, bytes).context(
        "its code cannot be written; the kernel's proc_mem.force_override, or a security module, \
         forbids that",
    )
}

/// Makes the edits that have not been made yet. Every thread of the process must be stopped, or
/// bound to stop.
pub fn edit(threads: &[i32], edits: &[Edit]) -> Result<()> {
    let memory = Memory::writable(*threads.first().context("it has exited")?)?;
    let mut needed = Vec::new();
    for edit in edits {
        let mut found = vec![0; edit.old.len()];
        let is_readable = memory.read(edit.address, &mut found).is_ok();
        if is_readable && found == edit.old {
            needed.push(edit);
        } else {
            ensure!(
                edit.is_optional || found.starts_with(&edit.new),
                "its code at {:#x} has just changed, as if another tracer had probed it; stop \
                 that first",
                edit.address
            );
        }
    }
    for edit in needed {
        write_code(&memory, edit.address, &edit.new)?;
    }
    Ok(())
}
