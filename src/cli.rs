//! The five command lines.

pub use crate::tools::common::Cli;
pub use crate::tools::kmalloc_top::KmallocTop;
pub use crate::tools::malloc_stacks::MallocStacks;
pub use crate::tools::mem_leak::MemLeak;
pub use crate::tools::mmfilepage::Mmfilepage;
pub use crate::tools::pfaults::Pfaults;

use crate::log::{Level, Log};
use std::process::ExitCode;

pub fn main<T: Cli>() -> ExitCode {
    // Left alone, glibc raises this threshold, and then keeps the large buffers of each file that was read.
    #[cfg(target_env = "gnu")]
    // SAFETY: no pointers, and no other thread yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 512 << 10);
    }
    crate::target::hold::allow_fork();
    ExitCode::from(T::parse().run().unwrap_or_else(|error| {
        Log::new(T::NAME, Level::Quiet).error(format!("{error:#}").trim_end());
        crate::error::status_of(&error)
    }))
}
