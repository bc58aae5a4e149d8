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

/// A frame's line, such that `stackcollapse-stap.pl` is left with its name. That script drops the
/// line's last `+` and what follows, and all before a ` : `. It takes a bare number for the weight,
/// joins the names with `;`, and gives them to `printf` as its format.
fn stap_line(frame: &Frame) -> String {
    let name = printable(&frame.name())
        .replace(';', ":")
        .replace(" : ", ": ")
        .replace('%', "\\x25");
    let needs_offset = name.contains('+') || name.trim().chars().all(|c| c.is_ascii_digit());
    let offset = match offset_in_function(frame) {
        Some(offset) => format!("+{offset:#x}"),
        None if needs_offset => "+0x0".into(),
        None => String::new(),
    };
    match &frame.module {
        Some(module) => format!(
            "{name}{offset} [{}]",
            printable(module).replace('+', "\\x2b")
        ),
        None => format!("{name}{offset}"),
    }
}

pub fn stap(report: &Report, out: &mut dyn Write) -> Result<()> {
    for stack in &report.stacks {
        for frame in marked_frames(report, stack) {
            writeln!(out, "{}", stap_line(&frame))?;
        }
        writeln!(out, "{}\n", stack.change(report.weight()))?;
    }
    Ok(())
}

pub fn bpftrace(report: &Report, out: &mut dyn Write) -> Result<()> {
    for stack in &report.stacks {
        writeln!(out, "@malloc_calls[")?;
        for frame in marked_frames(report, stack) {
            let offset = offset_in_function(&frame)
                .map(|offset| format!("+{offset}"))
                .unwrap_or_default();
            writeln!(out, "    {}{offset}", printable(&frame.name()))?;
        }
        writeln!(out, "]: {}", stack.change(report.weight()))?;
    }
    Ok(())
}
