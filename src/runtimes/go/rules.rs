//! Unwind rules from the table of functions. Go's DWARF has the same sizes of frames, but is gone
//! from a stripped file, and says nothing of the functions that change stacks.

#[cfg_attr(target_arch = "x86_64", path = "rules/x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "rules/aarch64.rs")]
mod native;

use super::table::{Function, Table};
use crate::arch::Rule;
use crate::objects::elf::Image;
pub use native::caller_of;

/// Each rule holds up to the next. There are none for code that is not Go's.
pub fn of_function(table: &Table<'_>, function: &Function, image: &Image) -> Vec<(u64, Rule)> {
    let sizes = table.frame_sizes(function);
    let mut rows: Vec<_> = sizes
        .map(|(code, size)| (code.start, native::of_frame(size)))
        .collect();
    let only = |rule| vec![(function.code.start, rule)];
    if rows.is_empty() {
        return rows;
    } else if table.is_outermost(function) {
        return only(Rule::OUTERMOST);
    } else if !table.switches_stacks(function) {
        return rows;
    }
    // A frame, if the function has one, is made before the stack is changed.
    let with_frame = rows.iter().find(|(_, rule)| *rule != Rule::AT_ENTRY);
    let with_frame = with_frame.map(|&(address, _)| address);
    let name = table.name(function).unwrap_or_default();
    let switched = match name.strip_prefix("runtime.").unwrap_or_default() {
        // The scheduler works for no goroutine.
        "mcall" => return only(Rule::OUTERMOST),
        // It makes the goroutine's stack look as if it had been called from there.
        "cgocallback" => return rows,
        "asmcgocall" => native::of_call_to_c(function, with_frame, image),
        "systemstack" | "nanotime1" | "walltime" | "vgetrandom1" => {
            native::by_frame_pointer(table, function, with_frame)
        }
        _ => None,
    };
    let Some((start, rule)) = switched else {
        return only(Rule::UNSUPPORTED);
    };
    rows.retain(|&(address, _)| address < start);
    rows.push((start, rule));
    rows
}
