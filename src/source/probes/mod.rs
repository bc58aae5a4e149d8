//! Allocator probes in live processes.

mod attach;
mod cost;
mod coverage;
mod links;

pub use coverage::{Coverage, Mapped};
