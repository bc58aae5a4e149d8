//! `mem-leak --explain`: why a process is big, at once and with no trace.

mod advice;
mod args;
mod core;
mod family;
mod look;
mod pauses;
mod running;
mod view;
mod watch;

pub use args::{Explain, ExplainArgs, render_saved};
