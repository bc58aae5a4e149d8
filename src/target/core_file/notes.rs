//! What a core's notes say of its process: its name, its threads and the files that it had mapped.

use super::headers::span;
use crate::arch::dumped::General;
use crate::text::from_c_string;
use anyhow::{Context, Result};
use object::read::elf::NoteIterator;
use object::{LittleEndian as LE, elf};
use std::ops::Range;

const DAMAGED: &str = "its notes are damaged; save or copy it again";

pub struct Thread {
    pub tid: i32,
    pub general: General,
    pub floating_point: Vec<u64>,
    /// The wider vector registers.
    pub extended: Vec<u64>,
    /// Where the thread pointer has a note of its own.
    pub storage: Vec<u64>,
}

pub struct MappedFile {
    pub addresses: Range<u64>,
    pub offset: u64,
    /// With ` (deleted)` after it, if it was.
    pub path: Vec<u8>,
}

#[derive(Default)]
pub struct Notes {
    pub pid: i32,
    pub comm: String,
    pub is_forked: bool,
    pub threads: Vec<Thread>,
    /// What the kernel told the program as it started, as it lies on the stack.
    pub auxv: Vec<u64>,
    /// In the order of their addresses.
    pub files: Vec<MappedFile>,
}

pub fn words(bytes: &[u8]) -> Vec<u64> {
    let chunks = bytes.as_chunks().0.iter();
    chunks.map(|&word| u64::from_le_bytes(word)).collect()
}

fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

impl Notes {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut notes = Self::default();
        let mut all = NoteIterator::<elf::FileHeader64<LE>>::new(LE, 4, bytes)?;
        while let Some(note) = all.next().ok().context(DAMAGED)? {
            if [&b"CORE"[..], b"LINUX"].contains(&note.name()) {
                notes.add(note.n_type(LE), note.desc()).context(DAMAGED)?;
            }
        }
        anyhow::ensure!(
            !notes.threads.is_empty() && !notes.auxv.is_empty(),
            "it is not the core of a Linux process, or its notes are damaged"
        );
        Ok(notes)
    }

    /// A thread's other notes follow its status.
    fn add(&mut self, kind: elf::NoteType, bytes: &[u8]) -> Option<()> {
        match (kind, self.threads.last_mut()) {
            (elf::NT_PRSTATUS, _) => self.threads.push(thread(bytes)?),
            (elf::NT_PRPSINFO, _) => self.add_process(bytes)?,
            (elf::NT_AUXV, _) => self.auxv = words(bytes),
            (elf::NT_FILE, _) => self.files = files(bytes)?,
            (elf::NT_PRFPREG, Some(thread)) => thread.floating_point = words(bytes),
            (elf::NT_X86_XSTATE | elf::NT_ARM_SVE, Some(thread)) => thread.extended = words(bytes),
            (elf::NT_ARM_TLS, Some(thread)) => thread.storage = words(bytes),
            _ => {}
        }
        Some(())
    }

    /// From a `struct elf_prpsinfo`.
    fn add_process(&mut self, bytes: &[u8]) -> Option<()> {
        const FLAGS: usize = 8;
        const PID: usize = 24;
        const NAME: usize = 40;
        const PF_FORKNOEXEC: u64 = 0x40;
        self.is_forked = u64::from_le_bytes(bytes_at(bytes, FLAGS)?) & PF_FORKNOEXEC != 0;
        self.pid = i32::from_le_bytes(bytes_at(bytes, PID)?);
        self.comm = from_c_string(&bytes_at::<15>(bytes, NAME)?);
        Some(())
    }

    pub fn auxiliary(&self, kind: u64) -> Option<u64> {
        let mut pairs = self.auxv.as_chunks().0.iter();
        pairs.find_map(|&[its_kind, value]| (its_kind == kind).then_some(value))
    }
}

/// From a `struct elf_prstatus`.
fn thread(bytes: &[u8]) -> Option<Thread> {
    const TID: usize = 32;
    const REGISTERS: usize = 112;
    Some(Thread {
        tid: i32::from_le_bytes(bytes_at(bytes, TID)?),
        general: *words(bytes.get(REGISTERS..)?).first_chunk()?,
        floating_point: Vec::new(),
        extended: Vec::new(),
        storage: Vec::new(),
    })
}

/// The note has their number and the unit of their offsets, then a start, an end and an offset for
/// each, and then their paths.
fn files(bytes: &[u8]) -> Option<Vec<MappedFile>> {
    let count = u64::from_le_bytes(bytes_at(bytes, 0)?) as usize;
    let unit = u64::from_le_bytes(bytes_at(bytes, 8)?);
    let (table, paths) = bytes[16..].split_at_checked(count.checked_mul(24)?)?;
    let mut paths = paths.split(|&byte| byte == 0);
    let mut files = Vec::<MappedFile>::new();
    for &[start, end, offset] in words(table).as_chunks().0 {
        let is_in_order = files.last().is_none_or(|last| last.addresses.end <= start);
        let length = end.checked_sub(start).filter(|&it| it > 0 && is_in_order)?;
        files.push(MappedFile {
            addresses: span(start, length)?,
            // A device's can be any number.
            offset: offset.saturating_mul(unit).min(1 << 62),
            path: paths.next()?.to_vec(),
        });
    }
    Some(files)
}
