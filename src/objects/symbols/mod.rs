//! From addresses to names.

mod by_id;
mod debug_files;
mod debuginfod;
mod demangle;
mod dwarf;
mod kernel;
mod namer;
mod perf_map;

pub use by_id::NamerById;
pub use debug_files::DebugFiles;
pub use demangle::{demangle, demangle_bare};
pub use dwarf::Call;
#[cfg(test)]
pub use dwarf::calls_at;
pub use kernel::KernelSymbols;
pub use namer::{Namer, Naming};
