//! Reports: building, filtering and loading those of the stack tools, the formats, and where any report is written.

mod build;
mod filter;
pub mod format;
pub mod gate;
mod interval;
mod load;
mod merge;
mod model;
mod sink;
mod suppress;

pub use build::{Builder, StackSnapshot};
pub use filter::Filter;
pub use load::load;
pub use merge::{Sameness, merge_reports, merge_stacks};
pub use model::*;
pub use sink::{Render, Sink};
pub use suppress::Suppressions;

use anyhow::{Context, Result, ensure};
use std::io::Read;
use std::path::Path;

/// A text file as editors and shells save it: UTF-8 or UTF-16, with or without a byte order mark.
/// The path `-` means standard input.
fn read_text(path: &Path, limit: u64) -> Result<String> {
    let cannot_read = || format!("cannot read {}", path.display());
    let too_large = || format!("{} is larger than the limit of {}", path.display(), crate::text::human_bytes(limit));

    let source = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    let file = std::fs::File::open(source).with_context(cannot_read)?;
    ensure!(file.metadata()?.len() <= limit, too_large());

    // A pipe has no length to check beforehand, so one byte past the limit is read to see whether there is more.
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes).with_context(cannot_read)?;
    ensure!(bytes.len() as u64 <= limit, too_large());

    // `decode` follows a byte order mark if there is one, and otherwise assumes UTF-8.
    let (text, _encoding, _had_errors) = encoding_rs::UTF_8.decode(&bytes);
    Ok(text.into_owned())
}
