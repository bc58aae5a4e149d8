//! Allocator probes: which functions, at which instructions, in which processes.

mod attach;
mod catalog;
mod cost;
mod links;
mod plan;

pub use attach::Probes;
pub use catalog::{Catalog, Function};
pub use cost::Costs;
pub use plan::{Plan, Policy, Purpose};
