//! arm64.

mod call_watch;
mod cfi;
mod derive;
pub mod descriptor;
mod detour;
pub mod dumped;
pub mod globals;
mod glue;
pub(super) mod instruction;
mod machine;
mod placement;
mod pools;
mod references;
mod registers;
mod rule;
#[cfg(test)]
mod tests;
pub(super) mod values;

pub use call_watch::CallWatch;
pub use cfi::{VENDOR, rule_of_row};
pub use derive::derive_rules;
pub use detour::{any_jump, detour, runs_anywhere};
pub use glue::*;
pub use machine::*;
pub use placement::{entry_spot, exits};
pub use pools::{capacity_tests, hook_glue};
pub use references::references;
pub use registers::Registers;
pub use rule::{AllRegisters, Cfa, Cursor, ReturnAddress, Rule};
