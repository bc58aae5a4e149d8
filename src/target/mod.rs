//! Which processes are traced, and how they are started and held.

mod command;
mod freezer;
pub mod hold;
mod memory;
mod pages;
mod proc;
mod selection;

pub use command::{Child, Command, is_ignored};
pub use freezer::is_frozen;
pub use memory::Memory;
pub use pages::{BYTES_PER_READ, Page, PageMap, WordReader, as_bytes};
pub use proc::*;
pub use selection::{Selection, Target, cgroup_dir, cgroup_id, cgroup_members};
