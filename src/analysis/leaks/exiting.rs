//! Reads the stack of a thread that is held on its way out.

use crate::arch::Cursor;
use crate::model::{RawFrame, RawFrameKind, StackEnd};
use crate::objects::Objects;
use crate::objects::unwind::{Code, StackCopy, replay};
use crate::target::hold::Thread;
use crate::target::{self, proc_path};
use std::os::unix::fs::FileExt;

/// `exit` and its handlers use a small part of this.
const COPY_BYTES: usize = 16 << 10;

fn innermost_frames(tid: i32, at: Cursor, objects: &Objects) -> Option<Vec<RawFrame>> {
    let (mut bytes, mut copy) = (vec![0; COPY_BYTES], StackCopy::default());
    let length = std::fs::File::open(proc_path(tid, "mem")).ok()?.read_at(&mut bytes, at.sp).ok()?;
    copy.add(at.sp, &bytes[..length]);

    let mappings = target::mappings(tid).ok()?;
    let code_at = |address: u64| {
        let mapping = mappings.iter().find(|it| it.range.contains(&address) && it.allows(b'x'))?;
        let (&region, object) = objects.iter().find(|(_, object)| object.is_mapped_by(&mapping.path, mapping.inode))?;
        let offset = (address - mapping.range.start + mapping.offset) as u32;
        Some(Code { region, offset, rule: object.table.row_at(offset).rule })
    };
    let mut frames = Vec::new();
    replay(&copy, (at, RawFrameKind::Instruction), &mut frames, 8, |address| code_at(address).ok_or(StackEnd::NotCode));
    Some(frames)
}

/// Whether it was the C library that called `exit`. Then nothing of the program is left on
/// the thread's stack or in its registers, and what looks like a pointer there is stale.
pub fn main_has_returned(thread: &Thread, objects: &Objects) -> bool {
    let Some(state) = &thread.state else { return false };
    let frames = innermost_frames(thread.tid, state.cursor, objects).unwrap_or_default();
    let name = |index: usize| {
        let frame = frames.get(index)?;
        let image = objects.get(&frame.region)?.image.as_ref()?;
        Some(image.symbols.find(image.address_of(frame.offset.into())?)?.name)
    };
    let is_start = |index: usize| {
        let endings: [&[u8]; 3] = [b"_start_main", b"_start_main_impl", b"_stage2"];
        name(index).is_some_and(|name| endings.iter().any(|ending| name.ends_with(ending)))
    };
    let Some(exit) = (0..frames.len()).find(|&index| name(index) == Some(b"exit")) else { return false };
    // The function that calls main has no symbol in a stripped library, but its caller has.
    is_start(exit + 1)
        || (is_start(exit + 2)
            && name(exit + 1).is_none_or(|it| it.ends_with(b"_call_main"))
            && frames[exit + 1].region == frames[exit].region)
}
