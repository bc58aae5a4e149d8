//! Reads the stack of a thread that is held on its way out.

use super::{Object, Recorder, Space};
use crate::bpf::types::{frame_flag, stack_end};
use crate::target::{self, Thread, proc_path};
use crate::unwind::{StackCopy, replay};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

/// `exit` and its handlers use a small part of this.
const COPY_BYTES: usize = 16 << 10;

impl Recorder {
    /// Whether it was the C library that called `exit`. Then nothing of the program is left on
    /// the thread's stack or in its registers, and what looks like a pointer there is stale.
    pub fn main_has_returned(&mut self, space: &Space, thread: &Thread) -> Option<bool> {
        let (at, objects) = (thread.registers.as_ref()?.cursor(), self.objects.as_mut()?);
        let (mut bytes, mut copy) = (vec![0; COPY_BYTES], StackCopy::default());
        let length = std::fs::File::open(proc_path(thread.tid, "mem")).ok()?.read_at(&mut bytes, at.sp).ok()?;
        copy.add(at.sp, &bytes[..length]);

        let code = target::mappings(thread.tid).ok()?.into_iter().filter(|it| it.allows(b'x') && it.inode != 0);
        let code: Vec<(target::Mapping, Rc<Object>)> = code
            .filter_map(|it| objects.add_mapped(thread.tid, &it, space).ok().map(|(object, _)| (it, object)))
            .collect();
        let code_at = |address: u64| {
            let index = code.iter().position(|(it, _)| it.range.contains(&address)).ok_or(stack_end::END_NOT_CODE)?;
            let (mapping, object) = &code[index];
            let offset = (address - mapping.range.start + mapping.offset) as u32;
            Ok((index as u32, offset, object.table.rule_at(offset)))
        };
        let mut frames = Vec::new();
        replay(&copy, (at, true), &mut frames, 8, code_at);

        let name = |index: usize| {
            let (frame, image) =
                frames.get(index).and_then(|it| Some((it, code[it.file as usize].1.image.as_ref()?)))?;
            Some(image.symbols.find(image.address_of((frame.offset & !frame_flag::FRAME_EXACT.0).into())?)?.name)
        };
        let exit = (0..frames.len()).find(|&index| name(index) == Some(b"exit"))?;
        // The function that calls main has no symbol in a stripped library, but its caller has.
        let is_start = |index: usize| {
            name(index).is_some_and(|it| {
                it.ends_with(b"_start_main") || it.ends_with(b"_start_main_impl") || it.ends_with(b"_stage2")
            })
        };
        Some(
            is_start(exit + 1)
                || (is_start(exit + 2)
                    && name(exit + 1).is_none_or(|it| it.ends_with(b"_call_main"))
                    && frames[exit + 1].file == frames[exit].file),
        )
    }
}
