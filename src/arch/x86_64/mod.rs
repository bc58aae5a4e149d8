//! x86-64.

mod cfi;
mod derive;
pub mod descriptor;
mod detour;
pub mod dumped;
pub mod globals;
mod glue;
pub(super) mod instruction;
mod machine;
#[cfg(test)]
mod patch_tests;
mod placement;
mod pools;
mod prologue;
mod references;
mod rewind;
mod rule;
mod surroundings;
#[cfg(test)]
mod tests;
pub(super) mod values;

pub use cfi::{VENDOR, rule_of_row};
pub use derive::derive_rules;
pub use detour::{any_jump, detour, runs_anywhere};
pub use glue::*;
pub use machine::*;
pub use placement::{entry_spot, exits};
pub use pools::{capacity_tests, hook_glue};
pub use prologue::{Prologue, prologue};
pub use references::references;
pub use rule::{AllRegisters, Cfa, Cursor, ReturnAddress, Rule};
