//! Which functions of a file are an allocator's, and where to probe them.

mod catalog;
mod plan;

pub use catalog::{Catalog, Function, Role};
pub use plan::{Plan, Policy, Probe, Purpose, Site, SiteRole};
