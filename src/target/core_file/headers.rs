//! Checks that a file is a core that can be read here, and finds its segments and notes.

use crate::arch::dumped;
use crate::text::human_bytes;
use anyhow::{Context, Result, bail, ensure};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache, elf};
use procfs::process::MMPermissions;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Enough for tens of thousands of threads.
const MOST_NOTE_BYTES: u64 = 512 << 20;
/// Many times the kernel's default limit of mappings.
const MOST_SEGMENTS: u32 = 1 << 22;
/// What lies above is the kernel's.
const ADDRESS_LIMIT: u64 = 1 << 56;

/// How compressed files begin, and the commands that unpack them.
const COMPRESSED: [(&[u8], &str); 4] = [
    (b"\x28\xb5\x2f\xfd", "zstd -dc --sparse"),
    (b"\xfd7zXZ\0", "xz -dc"),
    (b"\x04\x22\x4d\x18", "lz4 -dc --sparse"),
    (b"\x1f\x8b", "gzip -dc"),
];

/// One of the process's mappings.
pub struct Segment {
    pub addresses: Range<u64>,
    pub permissions: MMPermissions,
    /// Where in the file its bytes were to be written. That is all of them, none, or the first page
    /// of an ELF file.
    pub place: Range<u64>,
}

pub struct Headers {
    /// In the order of their addresses.
    pub segments: Vec<Segment>,
    pub notes: Vec<u8>,
    /// The kernel writes the notes first, and gdb writes them last.
    pub is_kernels: bool,
    /// The length that the file has, and the length that it should have.
    pub length: u64,
    pub whole_length: u64,
}

pub fn permissions(flags: elf::ProgramFlags) -> MMPermissions {
    let mut permissions = MMPermissions::NONE;
    permissions.set(MMPermissions::READ, flags.contains(elf::PF_R));
    permissions.set(MMPermissions::WRITE, flags.contains(elf::PF_W));
    permissions.set(MMPermissions::EXECUTE, flags.contains(elf::PF_X));
    permissions
}

/// It is not unpacked here, since that could take more room than the disk has.
fn check_start(file: &File, path: &Path) -> Result<()> {
    let mut start = [0; 6];
    let read = file.read_at(&mut start, 0)?;
    ensure!(read > 0, "it is empty; `ulimit -c` may have been 0");
    if let Some((_, command)) = COMPRESSED
        .iter()
        .find(|(magic, _)| start.starts_with(magic))
    {
        let path = path.to_string_lossy();
        bail!(
            "it is compressed; unpack it with `{command} {} > unpacked.core`",
            shlex::try_quote(&path)?
        );
    }
    ensure!(
        start.starts_with(b"\x7fELF"),
        "it is not a core file; `gcore PID` makes one, and `coredumpctl dump -o FILE` fetches one"
    );
    ensure!(
        read < start.len() || start.ends_with(&[2, 1]),
        "it is of a 32-bit or big-endian program, whose heap memtap cannot read"
    );
    Ok(())
}

fn check_header(header: &elf::FileHeader64<LE>) -> Result<()> {
    ensure!(
        header.e_type(LE) == elf::ET_CORE,
        "it is a program or a library, and not a core file; give only the core"
    );
    let machine = match header.e_machine(LE) {
        dumped::MACHINE => return Ok(()),
        machine if machine == elf::EM_X86_64 => "x86-64",
        machine if machine == elf::EM_AARCH64 => "arm64",
        _ => bail!("it is from a kind of processor that memtap does not know"),
    };
    bail!("it is from an {machine} machine; read it with memtap on one of those")
}

impl Headers {
    pub fn read(file: &File, path: &Path) -> Result<Self> {
        const CUT_SHORT: &str = "it is cut short or damaged in its headers; save or copy it again";
        check_start(file, path)?;
        let length = file.metadata()?.len();
        let cache = ReadCache::new(file);
        let header = elf::FileHeader64::<LE>::parse(&cache)
            .ok()
            .context(CUT_SHORT)?;
        check_header(header)?;
        let count = header.phnum(LE, &cache).ok().context(CUT_SHORT)?;
        ensure!(count <= MOST_SEGMENTS, CUT_SHORT);
        let all = header.program_headers(LE, &cache).ok().context(CUT_SHORT)?;

        let mut segments = Vec::new();
        for header in all.iter().filter(|it| it.p_type(LE) == elf::PT_LOAD) {
            if header.p_vaddr(LE) < ADDRESS_LIMIT && header.p_memsz(LE) > 0 {
                segments.push(segment(header).context(CUT_SHORT)?);
            }
        }
        check_order(&segments)?;

        let notes = all.iter().find(|it| it.p_type(LE) == elf::PT_NOTE);
        let notes = notes.context("it has no notes, so it is not the core of a process")?;
        let notes = span(notes.p_offset(LE), notes.p_filesz(LE)).context(CUT_SHORT)?;
        let end_of_memory = segments.iter().map(|it| it.place.end).max().unwrap_or(0);
        let whole_length = end_of_memory.max(notes.end);
        ensure!(
            notes.end <= length,
            "it is cut short at {} of {}, before the notes that say what its memory is; save or \
             copy it again",
            human_bytes(length),
            human_bytes(whole_length)
        );
        ensure!(notes.end - notes.start <= MOST_NOTE_BYTES, CUT_SHORT);
        let mut bytes = vec![0; (notes.end - notes.start) as usize];
        file.read_exact_at(&mut bytes, notes.start)?;
        Ok(Self {
            segments,
            notes: bytes,
            is_kernels: notes.end <= end_of_memory,
            length,
            whole_length,
        })
    }
}

pub fn span(start: u64, length: u64) -> Option<Range<u64>> {
    let end = start.checked_add(length)?;
    (end <= ADDRESS_LIMIT).then_some(start..end)
}

fn segment(header: &elf::ProgramHeader64<LE>) -> Option<Segment> {
    let size = header.p_memsz(LE);
    let dumped = header.p_filesz(LE);
    (dumped <= size).then_some(Segment {
        addresses: span(header.p_vaddr(LE), size)?,
        permissions: permissions(header.p_flags(LE)),
        place: span(header.p_offset(LE), dumped)?,
    })
}

/// No byte of the file is then read for two addresses, so the work is bounded by its length.
fn check_order(segments: &[Segment]) -> Result<()> {
    let addresses = segments.iter().map(|it| &it.addresses);
    let places = segments
        .iter()
        .map(|it| &it.place)
        .filter(|it| !it.is_empty());
    ensure!(
        addresses.flat_map(|it| [it.start, it.end]).is_sorted()
            && places.flat_map(|it| [it.start, it.end]).is_sorted(),
        "it is damaged, as its segments overlap; save or copy it again"
    );
    Ok(())
}
