//! Plain data that the other modules pass between them. Nothing here knows of BPF.

mod event;
mod findings;
mod frame;
mod losses;
mod process;
mod usage;
mod weight;

pub use event::*;
pub use findings::*;
pub use frame::*;
pub use losses::*;
pub use process::*;
pub use usage::*;
pub use weight::*;
