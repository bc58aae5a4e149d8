//! `mem-leak --explain`: where the memory of the machine or of a process is,
//! at once and with no trace.

mod advice;
mod args;
mod core;
mod family;
mod look;
mod machine;
mod pauses;
mod running;
mod view;
mod watch;

pub use args::{Explain, ExplainArgs, render_saved};
