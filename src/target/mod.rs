//! Which processes are traced, and how they are started and held.

mod command;
mod holder;
mod interruption;
mod process;
mod selection;

pub use command::{Child, Command};
pub use holder::{Holder, Reason, Stop, Thread};
pub use process::*;
pub use selection::{Selection, Target};
