//! Reports, by the stages that one goes through. Each stage uses only those before it in this list.
//!
//! - `data` is the report itself, and `frames` is what the names in its stacks tell.
//! - `transform` hides, merges and ranks stacks.
//! - `build` makes a report from a trace, and `load` from saved files. Both merge stacks as they
//!   go.
//! - `gate` judges it.
//! - `overview` is what any kind of report comes to on a page or in the live view.
//! - `format` turns it into bytes, and `sink` delivers those.

mod build;
mod data;
pub mod explanation;
pub mod format;
mod frames;
pub mod gate;
mod load;
pub mod overview;
mod sink;
mod text_file;
mod transform;

pub use build::{Builder, StackSnapshot};
pub use data::*;
pub use frames::own_code;
pub use load::{SavedFiles, load, load_each, load_explanations, load_tables, name_saved};
pub use sink::{Archive, Pusher, Render, Series, Server, Sink, Token};
pub use transform::{
    Filter, FunctionFilter, FunctionRow, FunctionTable, Sameness, Suppressions, merge_reports,
    merge_stacks,
};

use frames::short;
