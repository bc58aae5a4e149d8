//! x86-64. Its twin is `bpf/arch/x86_64`.

mod boot;
mod cfi;
mod derive;
pub mod descriptor;
mod flow;
mod glue;
mod machine;
mod placement;
mod references;
mod rule;
#[cfg(test)]
mod tests;
mod values;

pub use boot::{AUDIT_ARCH, BootCall, StubPlace};
pub use cfi::rule_of_row;
pub use derive::derive_rules;
pub use flow::{Body, CodeFile, Destination, Disassembly};
pub use glue::*;
pub use machine::*;
pub use placement::{Exit, entry_spot, exits};
pub use references::{Reference, references};
pub use rule::{AllRegisters, Cfa, Cursor, ReturnAddress, Rule, Saved};
pub use values::{Value, run_on_paper};
