//! Changes a report before it is shown: hides, merges and ranks its stacks, or adds them up by
//! function.

mod filter;
mod functions;
mod merge;
mod suppress;

pub use filter::Filter;
pub use functions::{FunctionFilter, FunctionRow, FunctionTable};
pub use merge::{Sameness, merge_reports, merge_stacks};
pub use suppress::Suppressions;
