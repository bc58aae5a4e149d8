//! Works out which part of each live thread's stack is out of use.
//!
//! That is mostly what lies below the stack pointer. But a coroutine's stack can be an array inside
//! the thread's own, and while it runs, the frames that wait for it are below. So the thread is
//! unwound, to see whose frames it is in.

use crate::analysis::threads::stack_block;
use crate::arch::{self, Cursor, Rule};
use crate::image::{Mapping, Memory, ProcessImage, ThreadState, WordReader};
use crate::model::{RawFrame, RawFrameKind, Region, StackEnd};
use crate::objects::unwind::{Code, StackCopy, replay};
use crate::objects::{Object, Objects};
use std::ops::Range;

/// No more of a stack than this is unwound.
const MOST_BYTES: u64 = 8 << 20;
const MOST_FRAMES: usize = 1 << 16;

/// The part of a stack below its thread's frames.
pub struct Unused {
    pub range: Range<u64>,
    pub revival: Revival,
}

/// Which pointers into it show that there are suspended frames, from there up.
#[derive(Clone, Copy, PartialEq)]
pub enum Revival {
    /// `main` has returned, so no frame will run again.
    Never,
    /// The thread is in its own frames. Only a stack pointer that is saved beside a code address
    /// counts.
    BySavedContext,
    /// It may be in a coroutine's, and nothing is known of how that has saved the thread's stack
    /// pointer.
    ByAnyPointer,
}

/// A process's code, and the files that it comes from.
pub struct ThreadStacks<'a> {
    memory: &'a dyn Memory,
    code: Vec<(Mapping, Option<(Region, &'a Object)>)>,
    /// The first thread's stack, up to its first frame.
    first_stack: Range<u64>,
}

impl<'a> ThreadStacks<'a> {
    pub fn new(
        process: &dyn ProcessImage,
        memory: &'a dyn Memory,
        objects: &'a Objects,
    ) -> anyhow::Result<Self> {
        let mappings = process.exact_mappings()?;
        let first_stack = match (
            mappings.iter().find(|it| it.path == b"[stack]"),
            process.stack_start(),
        ) {
            (Some(stack), Some(start)) => stack.range.start..start,
            _ => 0..0,
        };
        let with_object = |mapping: Mapping| {
            let is_its = |(region, object): &(&Region, &std::sync::Arc<Object>)| match region {
                Region::Vdso => mapping.path == b"[vdso]",
                _ => mapping.inode != 0 && object.is_mapped_by(&mapping.path, mapping.inode),
            };
            let object = objects
                .iter()
                .find(is_its)
                .map(|(&region, object)| (region, &**object));
            (mapping, object)
        };
        let code = mappings
            .into_iter()
            .filter(|mapping| mapping.allows(b'x'))
            .map(with_object)
            .collect();
        Ok(Self {
            memory,
            code,
            first_stack,
        })
    }

    pub fn code(&self) -> impl Iterator<Item = Range<u64>> {
        self.code.iter().map(|(mapping, _)| mapping.range.clone())
    }

    fn code_at(&self, address: u64) -> Result<Code, StackEnd> {
        let after = self
            .code
            .partition_point(|(mapping, _)| mapping.range.end <= address);
        let (mapping, object) = self
            .code
            .get(after)
            .filter(|it| it.0.range.contains(&address))
            .ok_or(StackEnd::NotCode)?;
        let offset = (address - mapping.range.start + mapping.offset) as u32;
        Ok(match object {
            Some((region, object)) => Code {
                region: *region,
                offset,
                rule: object.table.row_at(offset).rule,
            },
            None => Code {
                region: Region::Anonymous,
                offset,
                rule: Rule::default(),
            },
        })
    }

    /// A thread that waits in the C library has come there by a call, across which most vector
    /// registers mean nothing. They keep whatever was last copied through them, such as an
    /// allocator's list of blocks, for as long as it waits. Other code can have a system call
    /// inline, and a live pointer in any register.
    pub fn live_registers<'t>(&self, thread: &'t ThreadState) -> &'t [u64] {
        let is_in_libc = |(mapping, _): &(Mapping, _)| {
            let name = mapping
                .path
                .rsplit(|&byte| byte == b'/')
                .next()
                .unwrap_or_default();
            let names: [&[u8]; 4] = [b"libc.so", b"libc-2.", b"libpthread", b"ld-musl"];
            mapping.range.contains(&thread.cursor.ip)
                && names.iter().any(|start| name.starts_with(start))
        };
        thread
            .words_across_call
            .as_deref()
            .filter(|_| self.code.iter().any(is_in_libc))
            .unwrap_or(&thread.words)
    }

    /// None if the thread runs on another stack than its own, and so has left no sign of its depth
    /// there, or if its stack cannot be read.
    pub fn unused(
        &self,
        reader: &mut WordReader,
        thread: &ThreadState,
        is_exiting: bool,
    ) -> Option<Unused> {
        let sp = thread.cursor.sp;
        let top = thread.thread_pointer;
        let is_first = self.first_stack.contains(&sp);
        let stack = if is_first {
            self.first_stack.clone()
        } else {
            stack_block(reader, top)?.start..top
        };
        if !stack.contains(&sp) {
            return None;
        }
        let mut words = vec![0; ((stack.end - sp).min(MOST_BYTES) / 8) as usize];
        if self.memory.read_some(sp, arch::as_bytes(&mut words)) < size_of_val(&words[..]) {
            return None;
        }
        let (frames, end) = self.unwind(thread.cursor, &mut words);
        let frames: Vec<_> = frames.into_iter().map(|(frame, _)| frame).collect();
        if is_exiting && is_first && self.main_has_returned(&frames) {
            return Some(Unused {
                range: stack,
                revival: Revival::Never,
            });
        }
        // A coroutine's first frame can be marked as the outermost too. The thread's own is then
        // another such.
        let is_outermost = |address: &u64| {
            self.code_at(address.wrapping_sub(1))
                .is_ok_and(|it| it.rule == Rule::OUTERMOST)
        };
        let mask = arch::code_address_mask();
        let highest = words.iter().map(|word| word & mask).rfind(is_outermost);
        let is_own =
            end == StackEnd::Complete && frames.last().map(|frame| frame.address) == highest;
        let revival = if is_own {
            Revival::BySavedContext
        } else {
            Revival::ByAnyPointer
        };
        Some(Unused {
            range: stack.start..sp.saturating_sub(arch::RED_ZONE),
            revival,
        })
    }

    /// The words start at the stack pointer. Each frame comes with its own.
    pub fn unwind(&self, at: Cursor, words: &mut [u64]) -> (Vec<(RawFrame, u64)>, StackEnd) {
        let mut copy = StackCopy::default();
        let mut frames = Vec::new();
        copy.add(at.sp, arch::as_bytes(words));
        let end = replay(
            &copy,
            (at, RawFrameKind::Instruction),
            &mut frames,
            MOST_FRAMES,
            |at| self.code_at(at),
        );
        (frames, end)
    }

    /// Whether it was the C library that called `exit`. Then nothing of the program is left on the
    /// thread's stack or in its registers, and what looks like a pointer there is stale.
    fn main_has_returned(&self, frames: &[RawFrame]) -> bool {
        let name = |index: usize| {
            let frame = frames.get(index)?;
            let (_, object) = self
                .code
                .iter()
                .filter_map(|(_, object)| *object)
                .find(|it| it.0 == frame.region)?;
            let image = object.image.as_ref()?;
            Some(
                image
                    .symbols
                    .find(image.address_of(frame.offset.into())?)?
                    .name,
            )
        };
        let is_start = |index: usize| {
            let endings: [&[u8]; 3] = [b"_start_main", b"_start_main_impl", b"_stage2"];
            name(index).is_some_and(|name| endings.iter().any(|ending| name.ends_with(ending)))
        };
        let Some(exit) = (0..frames.len().min(8)).find(|&index| name(index) == Some(b"exit"))
        else {
            return false;
        };
        // The function that calls main has no symbol in a stripped library, but its caller has.
        is_start(exit + 1)
            || (is_start(exit + 2)
                && name(exit + 1).is_none_or(|it| it.ends_with(b"_call_main"))
                && frames[exit + 1].region == frames[exit].region)
    }
}
