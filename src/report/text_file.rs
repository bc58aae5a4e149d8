//! Reads the files that a user names: saved reports, suppressions and tokens.

use crate::text::human_bytes;
use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

/// A text file as editors and shells save it, in UTF-8 or UTF-16, with or without a byte order
/// mark. It reads as UTF-8. It may be compressed with gzip. The path `-` means standard input.
pub fn open_text(path: &Path) -> Result<impl Read + use<>> {
    let source = if path == Path::new("-") {
        Path::new("/dev/stdin")
    } else {
        path
    };
    /// No text starts with it.
    const FIRST_BYTE_OF_GZIP: u8 = 0x1f;
    let cannot_read = || format!("cannot read {}", path.display());
    let mut file = BufReader::new(std::fs::File::open(source).with_context(cannot_read)?);
    let is_gzip = file.fill_buf().with_context(cannot_read)?.first() == Some(&FIRST_BYTE_OF_GZIP);
    let bytes: Box<dyn Read> = if is_gzip {
        Box::new(MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    };
    Ok(DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding_rs::UTF_8))
        .bom_override(true)
        .build(bytes))
}

/// The whole of such a file.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    // One byte past the limit is read, to see whether there is more.
    let mut bytes = Vec::new();
    open_text(path)?
        .take(limit + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= limit,
        "{} is larger than the limit of {}",
        path.display(),
        human_bytes(limit)
    );
    Ok(String::from_utf8(bytes)?)
}
