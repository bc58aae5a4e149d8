//! Which functions of a file are an allocator's, and where to probe or patch them.

mod calls;
mod catalog;
mod discover;
mod discovery;
mod file;
mod names;
mod patches;
mod plan;
mod pools;
mod rust;
mod signature;

pub use catalog::{Family, Rows};
pub use discovery::Gap;
pub use names::Catalog;
pub use patches::Patch;
pub use plan::{Method, Plan, Policy, Probe, Purpose, Site, SiteRole};
pub use pools::{PoolHook, Pools};
pub use signature::{Function, Role, Signature, Sizing};
