//! Plain data that the other modules pass between them. Nothing here knows of BPF.

mod event;
mod findings;
mod frame;
mod holders;
mod interval;
mod kernel_memory;
mod losses;
mod machine;
mod process;
mod profile;
mod rate;
mod runtime;
mod timeline;
mod usage;
mod weight;

pub use event::*;
pub use findings::*;
pub use frame::*;
pub use holders::*;
pub use interval::*;
pub use kernel_memory::*;
pub use losses::*;
pub use machine::*;
pub use process::*;
pub use profile::*;
pub use rate::*;
pub use runtime::*;
pub use timeline::*;
pub use usage::*;
pub use weight::*;
