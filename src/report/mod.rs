//! The report of the three stack tools: plain data, and what can be done to it.

mod filter;
mod load;
mod merge;
mod model;
mod suppress;

pub use filter::Filter;
pub use load::load;
pub use merge::{Sameness, merge_reports, merge_stacks};
pub use model::*;
pub use suppress::Suppressions;

use anyhow::{Context, Result, ensure};
use std::io::Read;
use std::path::Path;

/// A text file as editors and shells save it: UTF-8 or UTF-16, with or without a byte order mark.
fn read_text(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(if path == Path::new("-") { Path::new("/dev/stdin") } else { path });
    let too_large = || format!("{} is larger than the limit of {}", path.display(), crate::text::human_bytes(limit));
    let file = file.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(file.metadata()?.len() <= limit, too_large());
    file.take(limit + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= limit, too_large());
    let decode = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&units.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>()).into_bytes()
    };
    Ok(match &bytes[..] {
        [0xff, 0xfe, units @ ..] => decode(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => decode(units, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, ..] => bytes.split_off(3),
        _ => bytes,
    })
}
