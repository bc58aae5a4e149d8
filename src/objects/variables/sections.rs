//! The sections of DWARF that describe variables and types, held in memory.

use crate::objects::elf::{Elf, Image, section};
use anyhow::{Result, ensure};
use object::{CompressionFormat, Object, ObjectSection};
use std::cell::Cell;
use std::os::unix::fs::FileExt;

/// Reading a sound file takes about one step for each byte of its entries.
const STEPS_PER_BYTE: u64 = 16;
const SPARE_STEPS: u64 = 50_000_000;

/// What may still be spent on one file. The file comes from the target, and a few bytes of it can
/// ask for any amount of work. Once the allowance is used up, nothing more is learned from it.
pub struct Allowance {
    bytes: Cell<u64>,
    steps: Cell<u64>,
}

impl Allowance {
    pub fn new(bytes: u64) -> Self {
        Self {
            bytes: Cell::new(bytes),
            steps: Cell::new(SPARE_STEPS),
        }
    }

    pub fn keep(&self, bytes: usize) -> Option<()> {
        spend(&self.bytes, bytes)
    }

    pub fn work(&self, steps: usize) -> Option<()> {
        spend(&self.steps, steps)
    }

    pub fn is_used_up(&self) -> bool {
        self.bytes.get() == 0 || self.steps.get() == 0
    }
}

fn spend(account: &Cell<u64>, amount: usize) -> Option<()> {
    let left = account.get().checked_sub(amount as u64);
    account.set(left.unwrap_or(0));
    left.map(drop)
}

#[derive(Default)]
pub struct Sections {
    pub info: Vec<u8>,
    /// The type units of DWARF 4.
    pub types: Vec<u8>,
    pub abbreviations: Vec<u8>,
    pub addresses: Vec<u8>,
    pub lines: Vec<u8>,
    pub line_strings: Vec<u8>,
    pub strings: Vec<u8>,
    pub string_offsets: Vec<u8>,
}

impl Sections {
    pub fn read(image: &Image, allowance: &Allowance) -> Result<Self> {
        image.read(|elf| {
            let read = |name| read_section(image, elf, name, allowance);
            Ok(Self {
                info: read(".debug_info")?,
                types: read(".debug_types")?,
                abbreviations: read(".debug_abbrev")?,
                addresses: read(".debug_addr")?,
                lines: read(".debug_line")?,
                line_strings: read(".debug_line_str")?,
                strings: read(".debug_str")?,
                string_offsets: read(".debug_str_offsets")?,
            })
        })
    }
}

fn read_section(
    image: &Image,
    elf: &Elf<'_>,
    name: &str,
    allowance: &Allowance,
) -> Result<Vec<u8>> {
    let Some(header) = elf.section_by_name(name) else {
        return Ok(Vec::new());
    };
    let range = header.compressed_file_range()?;
    let size = range.uncompressed_size;
    ensure!(
        allowance.keep(size as usize).is_some(),
        "{name} is too large; raise --max-memory"
    );
    let earned = size.saturating_mul(STEPS_PER_BYTE);
    allowance.steps.update(|it| it.saturating_add(earned));
    if range.format != CompressionFormat::None {
        let contents = section(elf, name)?.map(|(_, data)| data.into_owned());
        return Ok(contents.unwrap_or_default());
    }
    // Through `elf`, there would be two copies for a while.
    let mut bytes = vec![0; size as usize];
    image.file.read_exact_at(&mut bytes, range.offset)?;
    Ok(bytes)
}
