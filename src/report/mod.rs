//! Reports: building, filtering and loading those of the stack tools, the formats, and where any report is written.

mod build;
mod filter;
pub mod format;
mod functions;
pub mod gate;
mod interval;
mod load;
mod merge;
mod model;
pub mod own_code;
mod runtimes;
mod saved;
mod sharing;
mod short;
mod sink;
mod suppress;

pub use build::{Builder, StackSnapshot};
pub use filter::Filter;
pub use functions::{FunctionFilter, FunctionRow, FunctionTable};
pub use load::load;
pub use merge::{Sameness, merge_reports, merge_stacks};
pub use model::*;
pub use runtimes::python_pools;
pub use sink::{Render, Sink};
pub use suppress::Suppressions;

use crate::text::human_bytes;
use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::io::Read;
use std::path::Path;

/// A text file as editors and shells save it, in UTF-8 or UTF-16, with or without a byte order mark. It reads as UTF-8.
/// The path `-` means standard input.
fn open_text(path: &Path) -> Result<impl Read + use<>> {
    let source = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    let file = std::fs::File::open(source).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(DecodeReaderBytesBuilder::new().encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(file))
}

/// The whole of such a file.
fn read_text(path: &Path, limit: u64) -> Result<String> {
    // One byte past the limit is read, to see whether there is more.
    let mut bytes = Vec::new();
    open_text(path)?
        .take(limit + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= limit, "{} is larger than the limit of {}", path.display(), human_bytes(limit));
    Ok(String::from_utf8(bytes)?)
}
