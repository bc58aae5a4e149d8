//! Reports: how the stack tools' is built, filtered and saved, the formats, and where any report goes.

mod build;
mod filter;
pub mod format;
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
fn read_text(path: &Path, limit: u64) -> Result<String> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(if path == Path::new("-") { Path::new("/dev/stdin") } else { path });
    let too_large = || format!("{} is larger than the limit of {}", path.display(), crate::text::human_bytes(limit));
    let file = file.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(file.metadata()?.len() <= limit, too_large());
    file.take(limit + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= limit, too_large());
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
