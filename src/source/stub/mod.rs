//! A stub in front of the allocator's functions, which takes their calls inside the target. Its own
//! source is in `code`.

mod allocator;
mod attempt;
mod capture;
mod checks;
mod clerk;
mod feed;
mod hooks;
mod image;
mod install;
mod journals;
mod mapper;
mod placement;
mod pools;
mod rate;
mod rescue;
mod restore;
mod retries;
mod steering;
mod teacher;
mod watch;

use allocator::Allocator;
pub use capture::{Refusal, StubCapture, Withdrawal};
pub use checks::is_in_use;
pub use clerk::{Clerk, Question, copy_stack};
pub use journals::Journals;
pub use rescue::rescue;
pub use restore::{is_patched, relatives, restore_process};

/// What a tool asks of the stub.
#[derive(Clone, Copy)]
pub struct StubOptions {
    /// If not, only calls are counted, and releases are left alone.
    pub tracks_blocks: bool,
    /// With no `sample`, the rate adapts.
    pub sizes: crate::bpf::SizeFilter,
    /// Every call is told, whatever that costs.
    pub is_exact: bool,
    /// Events at different addresses have to be in order too.
    pub is_strict: bool,
    /// The stub must leave no copy of a pointer on the stack.
    pub wipes_stack: bool,
    /// It also goes in front of the pools in which a runtime keeps small objects.
    pub sees_pools: bool,
}
