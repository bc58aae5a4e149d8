//! The files that hold the targets' code: their unwind tables, their allocator functions and their
//! names. Nothing here needs privileges or a live process.

pub mod allocators;
mod code_tables;
pub mod elf;
mod moves;
mod object;
pub mod symbols;
pub mod unwind;
pub mod variables;

pub use code_tables::CodeTables;
pub use object::{Object, Objects, RuntimeBuild};
