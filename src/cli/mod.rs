//! The five command lines.

mod common;
mod kmalloc_top;
mod malloc_stacks;
mod mem_leak;
mod mmfilepage;
mod pfaults;
mod stacks;
mod units;

pub use kmalloc_top::KmallocTop;
pub use malloc_stacks::MallocStacks;
pub use mem_leak::MemLeak;
pub use mmfilepage::Mmfilepage;
pub use pfaults::Pfaults;

use crate::notes::{Level, Notes};
use std::process::ExitCode;

pub trait Cli: clap::Parser {
    const NAME: &'static str;

    /// Returns the exit status.
    fn run(self) -> anyhow::Result<u8>;
}

pub fn main<T: Cli>() -> ExitCode {
    // Left alone, glibc raises this threshold, and then keeps the large buffers of each file that was read.
    #[cfg(target_env = "gnu")]
    // SAFETY: no pointers, and no other thread yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 512 << 10);
    }
    ExitCode::from(T::parse().run().unwrap_or_else(|error| {
        Notes::new(T::NAME, Level::Quiet).error(format!("{error:#}").trim_end());
        crate::error::status_of(&error)
    }))
}
