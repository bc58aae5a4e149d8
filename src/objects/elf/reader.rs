//! Reads an ELF file piece by piece, within a budget. It is never mapped, because a file
//! that shrinks under a mapping kills the reader with SIGBUS.

use crate::files::KeptFile;
use anyhow::{Result, anyhow, ensure};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ReadCache, ReadRef};
use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Range;

pub struct Reader<'file> {
    file: &'file KeptFile,
    cache: ReadCache<&'file KeptFile>,
    /// The bytes that may still be read.
    budget: Cell<u64>,
}

impl<'file> Reader<'file> {
    pub fn new(file: &'file KeptFile, budget: u64) -> Self {
        Self {
            file,
            cache: ReadCache::new(file),
            budget: Cell::new(budget),
        }
    }

    fn spend(&self, bytes: u64) -> Result<(), ()> {
        let left = self.budget.get().checked_sub(bytes).ok_or(())?;
        self.budget.set(left);
        Ok(())
    }
}

impl<'a> ReadRef<'a> for &'a Reader<'_> {
    fn len(self) -> Result<u64, ()> {
        (&self.cache).len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        self.spend(size)?;
        (&self.cache).read_bytes_at(offset, size)
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        // The length of a string is not known beforehand, so each is charged the same.
        self.spend(256)?;
        (&self.cache).read_bytes_at_until(range, delimiter)
    }
}

pub type Elf<'a> = ElfFile64<'a, LittleEndian, &'a Reader<'a>>;

/// A section's address and contents, decompressed. None if it is missing or empty.
pub fn section<'a>(elf: &Elf<'a>, name: &str) -> Result<Option<(u64, Cow<'a, [u8]>)>> {
    let Some(section) = elf.section_by_name(name) else {
        return Ok(None);
    };
    let too_large = || format!("{name} is too large; raise --max-memory");
    ensure!(
        section.file_range().map_or(0, |(_, size)| size) <= elf.data().budget.get(),
        too_large()
    );
    let damaged = |error: object::Error| anyhow!("{name}: {error}");
    let range = section.compressed_file_range().map_err(damaged)?;
    let data = if range.format == object::CompressionFormat::None {
        Cow::Borrowed(section.data().map_err(damaged)?)
    } else {
        ensure!(
            elf.data().spend(range.uncompressed_size).is_ok(),
            too_large()
        );
        // The reader's own cache would keep the compressed bytes for as long as the file is read.
        let cache = ReadCache::new(elf.data().file);
        Cow::Owned(
            range
                .data(&cache)
                .and_then(|data| data.decompress())
                .map_err(damaged)?
                .into_owned(),
        )
    };
    Ok(if data.is_empty() {
        None
    } else {
        Some((section.address(), data))
    })
}
