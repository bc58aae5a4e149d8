//! Each tool's side in user space: what it loads, what it gathers, and its report.

pub mod counted_stacks;
pub mod mem_leak;
pub mod mmfilepage;
pub mod pfaults;
pub mod presenter;

mod fault_rows;
mod fault_summary;
mod mounts;
mod page_table;
mod stack_report;

pub use stack_report::Tracing;
