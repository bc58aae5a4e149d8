//! A folder for each tool: its arguments, and how it wires a source to the analysis and a report.

pub mod common;
pub mod kmalloc_top;
pub mod malloc_stacks;
pub mod mem_leak;
pub mod mmfilepage;
pub mod pfaults;
