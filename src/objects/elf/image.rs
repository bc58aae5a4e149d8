//! An open ELF file, with the little of it that is kept in memory.

use super::loaded::Loaded;
use super::reader::{Elf, Reader};
use super::symbols::Symbols;
use crate::files::KeptFile;
use anyhow::{Result, ensure};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, Object, ObjectSection, elf};
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

// The file comes from the target, so nothing in it may decide how much memory we use.
const MOST_SEGMENTS: usize = 64;
const LONGEST_BUILD_ID: usize = 64;

/// A part of the file that is mapped executable.
#[derive(Clone, Copy)]
pub struct Segment {
    /// As the file was linked, wherever it is loaded.
    pub address: u64,
    /// In the file.
    pub offset: u64,
    pub size: u64,
}

/// The name and CRC-32 of a separate debug file.
pub struct DebugLink {
    pub name: Vec<u8>,
    pub checksum: u32,
}

pub struct Image {
    pub file: KeptFile,
    pub segments: Vec<Segment>,
    /// The addresses that hold instructions, sorted.
    pub code: Vec<Range<u64>>,
    /// The address of the program's first instruction.
    pub entry: u64,
    /// Empty if it has none.
    pub build_id: Vec<u8>,
    pub debug_link: Option<DebugLink>,
    pub symbols: Symbols,
    /// Whether it has section headers that can be read.
    pub has_sections: bool,
    /// The most that one reading of the file may hold in memory.
    pub budget: u64,
    version: Version,
}

/// Changes when the file is overwritten.
#[derive(PartialEq)]
struct Version {
    size: u64,
    modified_s: i64,
    modified_ns: i64,
}

fn version(file: &KeptFile) -> std::io::Result<Version> {
    let metadata = file.metadata()?;
    Ok(Version {
        size: metadata.size(),
        modified_s: metadata.mtime(),
        modified_ns: metadata.mtime_nsec(),
    })
}

impl Image {
    /// False for a JIT's file, or one of 32-bit code.
    pub fn is_elf64(file: &impl FileExt) -> bool {
        let mut magic = [0; 5];
        file.read_exact_at(&mut magic, 0).is_ok() && magic == *b"\x7fELF\x02"
    }

    pub fn open(file: impl Into<KeptFile>, budget: u64) -> Result<Self> {
        let file = file.into();
        let version = version(&file)?;
        let reader = Reader::new(&file, budget);
        let header = elf::FileHeader64::<LE>::parse(&reader)?;
        let entry = header.e_entry(LE);
        let segments = executable_segments(header.program_headers(LE, &reader)?);
        // The loader needs no sections, so they can be broken. `read` then says how.
        let elf = Elf::parse(&reader).ok();
        let elf = elf.as_ref();
        let code = code_ranges(elf, &segments);
        let with_sections = elf.filter(|elf| !elf.elf_section_table().is_empty());
        let has_sections = with_sections.is_some();
        let symbols = match with_sections {
            Some(elf) => Symbols::read(elf)?,
            None => Symbols::read_dynamic(&Loaded::parse(&reader)?)?,
        };
        let build_id = elf
            .and_then(|elf| elf.build_id().ok()?)
            .filter(|id| id.len() <= LONGEST_BUILD_ID)
            .unwrap_or_default()
            .to_vec();
        let debug_link = elf
            .and_then(|elf| elf.gnu_debuglink().ok()?)
            .map(|(name, checksum)| DebugLink {
                name: name.to_vec(),
                checksum,
            });
        Ok(Self {
            file,
            segments,
            code,
            entry,
            build_id,
            debug_link,
            symbols,
            has_sections,
            budget,
            version,
        })
    }

    pub fn from_bytes(bytes: &[u8], budget: u64) -> Result<Self> {
        let mut file = File::from(nix::sys::memfd::memfd_create(
            "memtap",
            nix::sys::memfd::MFdFlags::MFD_CLOEXEC,
        )?);
        file.write_all(bytes)?;
        Self::open(file, budget)
    }

    /// Parses the file again; what `work` reads is dropped when it returns.
    pub fn read<T>(&self, work: impl FnOnce(&Elf<'_>) -> Result<T>) -> Result<T> {
        ensure!(
            version(&self.file)? == self.version,
            "it was overwritten after it was mapped"
        );
        work(&Elf::parse(&Reader::new(&self.file, self.budget))?)
    }

    /// The same, by its program headers alone.
    pub fn read_loaded<T>(&self, work: impl FnOnce(&Loaded<'_>) -> Result<T>) -> Result<T> {
        ensure!(
            version(&self.file)? == self.version,
            "it was overwritten after it was mapped"
        );
        work(&Loaded::parse(&Reader::new(&self.file, self.budget))?)
    }

    pub fn is_code(&self, address: u64) -> bool {
        self.code.iter().any(|range| range.contains(&address))
    }

    /// The address of an offset in the file. The offset just past a segment's end has one too.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        let segment = self
            .segments
            .iter()
            .find(|part| offset.wrapping_sub(part.offset) <= part.size)?;
        Some(segment.address + (offset - segment.offset))
    }

    fn segment_at(&self, address: u64) -> Option<&Segment> {
        self.segments
            .iter()
            .find(|part| address.wrapping_sub(part.address) < part.size)
    }

    pub fn offset_of(&self, address: u64) -> Option<u64> {
        self.segment_at(address)
            .map(|segment| segment.offset + (address - segment.address))
    }

    /// Up to `length` bytes of code.
    pub fn bytes(&self, address: u64, length: u64) -> Vec<u8> {
        let Some(segment) = self.segment_at(address) else {
            return Vec::new();
        };
        let skipped = address - segment.address;
        let mut bytes = vec![0; length.min(segment.size - skipped) as usize];
        let mut done = 0;
        let start = segment.offset + skipped;
        while done < bytes.len()
            && let Ok(count @ 1..) = self.file.read_at(&mut bytes[done..], start + done as u64)
        {
            done += count;
        }
        bytes.truncate(done);
        bytes
    }
}

fn executable_segments(headers: &[elf::ProgramHeader64<LE>]) -> Vec<Segment> {
    headers
        .iter()
        .filter(|header| {
            header.p_type(LE) == elf::PT_LOAD && header.p_flags(LE).contains(elf::PF_X)
        })
        .map(|header| Segment {
            address: header.p_vaddr(LE),
            offset: header.p_offset(LE),
            size: header.p_filesz(LE),
        })
        // Rows and frames keep offsets in 31 bits.
        .filter(|segment| {
            segment.offset.saturating_add(segment.size) < 1 << 31 && segment.address < 1 << 62
        })
        .take(MOST_SEGMENTS)
        .collect()
}

/// An executable segment can hold data too, so this goes by the sections of code if the file has
/// any.
fn code_ranges(elf: Option<&Elf<'_>>, segments: &[Segment]) -> Vec<Range<u64>> {
    let segments: Vec<Range<u64>> = segments
        .iter()
        .map(|segment| segment.address..segment.address + segment.size)
        .collect();
    let mut code = Vec::new();
    if let Some(elf) = elf {
        for section in elf
            .sections()
            .filter(|section| section.kind() == object::SectionKind::Text)
        {
            let range = section.address()..section.address().saturating_add(section.size());
            if segments
                .iter()
                .any(|segment| segment.start <= range.start && range.end <= segment.end)
            {
                code.push(range);
            }
        }
    }
    if code.is_empty() {
        code = segments;
    }
    code.sort_by_key(|range| range.start);
    // Of ranges that overlap, only the first is kept.
    code.dedup_by(|next, previous| next.start < previous.end);
    code
}
