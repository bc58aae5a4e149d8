//! What differs between processors: registers, instructions, and how a frame leads to its caller.

#[cfg(target_arch = "x86_64")]
mod x86_64;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;
