//! Which processes are traced, and how they are started and held.

mod access;
mod cgroup_usage;
mod command;
pub mod core_file;
mod freezer;
mod kernel_usage;
mod live;
mod map_lock;
mod memory;
mod proc;
pub mod ptracer;
mod selection;
mod spare_memory;

pub use crate::image::Mapping;
pub use crate::task::{Status, proc_path, stat};
pub use access::is_closed;
pub use cgroup_usage::{cgroup_usage, memory_cgroup_dir, memory_cgroup_id};
pub use command::{Child, Command, OffTerminal, is_ignored};
pub use freezer::is_frozen;
pub use kernel_usage::kernel_usage;
pub use live::{Live, LiveProcesses};
pub use map_lock::{MapUse, check_map_lock, never_wait_for_map_locks, without_deputy};
pub use memory::Memory;
pub use proc::*;
pub use selection::{Selection, Target, cgroup_dir, cgroup_id, cgroup_members, has_name};
pub use spare_memory::spare_memory;
