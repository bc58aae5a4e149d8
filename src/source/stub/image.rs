//! The stub's file: what was built with the project, plus the header and the glue for one allocator in one process.

use crate::arch::{self, GlueSpec, JUMP_BYTES, Passing, Prologue, Routines};
use crate::objects::allocators::{Patch, Role, Sizing, Throws};
use crate::objects::elf::Image;
use crate::source::bpf::{Jump, StubFunction, StubHeader};
use crate::target::hold::Edit;
use anyhow::{Context, Result, ensure};
use std::ops::Range;

const BUILT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stub"));

/// Where things are in the stub. Its addresses are its offsets in the file.
pub struct Template {
    pub trap: u64,
    /// Tells this release's stub from another's, whose data may be laid out otherwise.
    pub version: u64,
    pub boot_routine: &'static [u8],
    routines: Routines,
    glue: Range<u64>,
}

/// A stub that is ready to be written.
pub struct Stub {
    pub file: Vec<u8>,
    /// What puts it in front of each function, with that function's role.
    pub edits: Vec<(Role, Edit)>,
}

impl Template {
    pub fn new() -> Result<Self> {
        let image = Image::from_bytes(BUILT, 1 << 20)?;
        let symbol = |name: &str| {
            let symbol = image.symbols.iter().find(|symbol| symbol.name == name.as_bytes());
            symbol.map(|it| it.address..it.address + it.size).with_context(|| format!("the stub has no {name}"))
        };
        let mut checksum = flate2::Crc::new();
        checksum.update(BUILT);
        Ok(Self {
            trap: symbol("memtap_trap")?.start,
            version: checksum.sum().into(),
            boot_routine: &BUILT[symbol("memtap_boot")?.start as usize..symbol("memtap_boot_end")?.start as usize],
            routines: Routines {
                count: symbol("memtap_count")?.start,
                filter: symbol("memtap_filter")?.start,
                intercept: symbol("memtap_intercept")?.start,
            },
            glue: symbol("memtap_glue")?,
        })
    }

    pub fn code_bytes(&self) -> u64 {
        (BUILT.len() as u64).next_multiple_of(procfs::page_size())
    }

    /// For a stub at `address` whose data is at `data`. `bias` turns the patches' addresses into the target's.
    pub fn fill(&self, patches: &[Patch], bias: u64, address: u64, data: u64) -> Result<Stub> {
        let Routines { count, filter, intercept } = self.routines;
        let routines = Routines { count: address + count, filter: address + filter, intercept: address + intercept };
        let (mut all_glue, mut functions, mut edits) = (Vec::new(), Vec::new(), Vec::new());
        for (patch, index) in patches.iter().zip(0..) {
            let prologue = Prologue { address: patch.prologue.address.wrapping_add(bias), ..patch.prologue.clone() };
            let register = |argument: Option<u8>| argument.map(|argument| arch::ARGUMENTS[usize::from(argument)]);
            let (role, pointer) = (patch.signature.role, register(patch.signature.pointer));
            let (size, count) = (register(patch.signature.size), register(patch.signature.count));
            let twin = if let Throws::HasTwin(twin) = patch.throws { Some(twin.wrapping_add(bias)) } else { None };
            let sizing = patch.signature.sizing;
            // The glue reads only a plain size and a plain pointer.
            let needs_c = sizing != Sizing::Bytes
                || matches!(role, Role::ReleaseChain | Role::ReleaseAll | Role::ResizeInto | Role::Unreadable);
            let passing = match (patch.tail_calls, twin) {
                _ if needs_c => Passing::Intercepted,
                (false, _) => Passing::Straight,
                (true, None) => Passing::Called,
                (true, Some(_)) => Passing::Intercepted,
            };
            let released = if role == Role::AllocateInto { None } else { pointer };
            let spec = GlueSpec { index, prologue: &prologue, pointer: released, size, count, passing };
            let glue = arch::glue(&spec, &routines, address + self.glue.start + all_glue.len() as u64)
                .with_context(|| format!("{} cannot be patched", patch.name))?;
            all_glue.extend(glue.bytes);

            let jump = Jump {
                address: prologue.address,
                bytes: glue.jump,
                original: prologue.bytes[..JUMP_BYTES].try_into()?,
            };
            let (entry, resume, tail_calls) = (patch.entry.wrapping_add(bias), glue.resume, patch.tail_calls);
            functions.push(StubFunction { jump, entry, resume, twin, role, sizing, size, count, pointer, tail_calls });
            let edit = Edit {
                address: jump.address,
                old: prologue.bytes,
                new: jump.bytes.into(),
                moves: glue.moves,
                is_optional: false,
            };
            edits.push((role, edit));
        }
        // A twin's own calls are no business of the stub's when the stub is the caller.
        let resumes: Vec<(u64, u64)> = functions.iter().map(|function| (function.entry, function.resume)).collect();
        for twin in functions.iter_mut().filter_map(|function| function.twin.as_mut()) {
            *twin = resumes.iter().find(|(entry, _)| entry == twin).map_or(*twin, |&(_, resume)| resume);
        }

        ensure!(all_glue.len() as u64 <= self.glue.end - self.glue.start, "it has too many allocator functions");
        let header = StubHeader::encode(self.version, data, address + self.trap, &functions)?;
        let mut file = BUILT.to_vec();
        file[StubHeader::OFFSET as usize..][..header.len()].copy_from_slice(&header);
        file[self.glue.start as usize..][..all_glue.len()].copy_from_slice(&all_glue);
        Ok(Stub { file, edits })
    }
}
