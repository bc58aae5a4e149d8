//! Which functions of a file are an allocator's, and where to probe or patch them.

mod catalog;
mod patches;
mod plan;

pub use catalog::{Catalog, Function, Role};
pub use patches::{Patch, Throws};
pub use plan::{Method, Plan, Policy, Probe, Purpose, Site, SiteRole};
