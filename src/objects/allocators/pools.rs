//! The pools in which a language's runtime keeps small objects, and how the stub gets to see them.
//!
//! Such an allocator is inlined into its callers, so a jump at its entry would miss calls. The
//! callers first look at a table of function pointers, which is there for profilers, and the stub
//! goes into that.

use super::signature::Signature;
use crate::arch::Jump;

/// Addresses are the file's own.
pub struct Pools {
    pub hooks: Vec<PoolHook>,
    /// A larger request goes on to `malloc`, and is seen there.
    pub largest: u32,
    /// A runtime also keeps some dead objects on free lists, and the next user of one would pass
    /// for whoever first allocated it. These changes make it take those lists for full.
    pub closings: Vec<Jump>,
}

/// One pointer in a table.
pub struct PoolHook {
    pub slot: u64,
    pub function: u64,
    pub signature: Signature,
}
