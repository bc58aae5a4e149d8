//! The layouts of the SystemTap and bpftrace scripts that malloc-stacks replaces.

use super::marked_frames;
use crate::model::{Frame, Hex};
use crate::report::Report;
use crate::text::printable;
use std::io::{Result, Write};

/// The offset in the function, if the frame is named by one.
pub fn offset_in_function(frame: &Frame) -> Option<u64> {
    if frame.function.is_none() || frame.module.is_none() {
        return None;
    }
    Some(frame.symbol_offset.map_or(0, |Hex(offset)| offset))
}

pub fn stap(report: &Report, out: &mut dyn Write) -> Result<()> {
    for stack in &report.stacks {
        for frame in marked_frames(report, stack) {
            let offset = offset_in_function(&frame).map(|offset| format!("+{offset:#x}")).unwrap_or_default();
            let module = frame.module.as_ref().map(|module| format!(" [{module}]")).unwrap_or_default();
            writeln!(out, "{}", printable(&format!("{}{offset}{module}", frame.name())))?;
        }
        writeln!(out, "{}\n", stack.change(report.weight()))?;
    }
    Ok(())
}

pub fn bpftrace(report: &Report, out: &mut dyn Write) -> Result<()> {
    for stack in &report.stacks {
        writeln!(out, "@malloc_calls[")?;
        for frame in marked_frames(report, stack) {
            let offset = offset_in_function(&frame).map(|offset| format!("+{offset}")).unwrap_or_default();
            writeln!(out, "    {}{offset}", printable(&frame.name()))?;
        }
        writeln!(out, "]: {}", stack.change(report.weight()))?;
    }
    Ok(())
}
