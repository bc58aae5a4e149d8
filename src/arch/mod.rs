//! All that is specific to x86-64. Its twin is `bpf/arch.h`.

mod cfi;
mod derive;
mod flow;
mod machine;
mod placement;
#[cfg(test)]
mod tests;

pub use cfi::{ENTRY_RULE, rule_of_row};
pub use derive::derive_rules;
pub use flow::{Body, Destination, Disassembly, Neighbours};
pub use machine::*;
pub use placement::{Exit, entry_spot, exits};
