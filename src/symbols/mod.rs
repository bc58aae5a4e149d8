//! From addresses to names.

mod debug_files;
mod debuginfod;
mod dwarf;
mod kernel;
mod namer;
mod perf_map;

pub use namer::{Namer, Naming};
