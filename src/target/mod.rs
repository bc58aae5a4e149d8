//! Which processes are traced, and how they are started and held.

mod command;
mod holder;
mod interruption;
mod memory;
mod proc;
mod selection;

pub use command::{Child, Command};
pub use holder::{Holder, Reason, Stop, Thread, ThreadState};
pub use memory::Memory;
pub use proc::*;
pub use selection::{Selection, Target, cgroup_id};
