//! Puts a stack together from its records, and finishes the walk if BPF deferred it.

use crate::arch::{AllRegisters, Cursor, Rule};
use crate::bpf::{CodeRange, Ending, StackHead};
use crate::model::{
    InterpretedFrame, RawFrame, RawFrameKind, RawStack, Region, Space, SpaceId, StackEnd,
};
use crate::objects::Objects;
use crate::objects::unwind::{Code, DisplacedReturn, StackCopy, replay};
use foldhash::HashMap;
use rangemap::RangeMap;
use std::sync::Arc;

/// The parts of a stack that have come before its head.
#[derive(Default)]
struct Parts {
    /// Each with its stack pointer.
    frames: Vec<(RawFrame, u64)>,
    copy: StackCopy,
}

/// For each range of code, what is mapped there, and what to add to an address to get the offset in
/// it.
type CodeMap = RangeMap<u64, (Region, u64)>;

pub struct Assembler {
    /// By thread.
    parts: HashMap<u32, Parts>,
    code: HashMap<SpaceId, CodeMap>,
    max_depth: usize,
    /// The frames at which the kernel cuts its own stacks.
    kernel_depth: usize,
}

impl Assembler {
    pub fn new(max_depth: usize, kernel_depth: usize) -> Self {
        Self {
            parts: HashMap::default(),
            code: HashMap::default(),
            max_depth,
            kernel_depth,
        }
    }

    pub fn add_code(
        &mut self,
        CodeRange {
            space,
            range,
            region,
            mut offset,
            is_moved,
        }: CodeRange,
        objects: &Objects,
    ) {
        if is_moved && let Some(object) = objects.get(&region) {
            offset = offset.wrapping_add(object.code_offset() as u32);
        }
        if !range.is_empty() {
            let bias = u64::from(offset).wrapping_sub(range.start);
            self.code
                .entry(space)
                .or_default()
                .insert(range, (region, bias));
        }
    }

    pub fn forget(&mut self, space: SpaceId) {
        self.code.remove(&space);
    }

    /// `first` is the depth of the first of them. Whatever lies beyond it is left from a stack that
    /// was lost.
    pub fn add_frames(&mut self, tid: u32, first: usize, frames: Vec<(RawFrame, u64)>) {
        let parts = self.parts.entry(tid).or_default();
        parts.frames.truncate(first);
        parts.frames.extend(frames);
    }

    pub fn add_bytes(&mut self, tid: u32, address: u64, bytes: &[u8]) {
        self.parts.entry(tid).or_default().copy.add(address, bytes);
    }

    pub fn add_displaced(&mut self, tid: u32, displaced: DisplacedReturn) {
        self.parts
            .entry(tid)
            .or_default()
            .copy
            .displaced
            .push(displaced);
    }

    pub fn add_registers(&mut self, tid: u32, registers: AllRegisters) {
        self.parts.entry(tid).or_default().copy.registers = Some(registers);
    }

    /// A whole walk over a copy, from the innermost frame on. Each frame has its stack pointer.
    pub fn walk(
        &self,
        space: SpaceId,
        copy: &StackCopy,
        from: Cursor,
        objects: &Objects,
    ) -> (Vec<(RawFrame, u64)>, StackEnd) {
        let mut frames = Vec::new();
        let code_at = |address| code_at(self.code.get(&space), objects, address);
        let start = (from, RawFrameKind::Instruction);
        let end = replay(copy, start, &mut frames, self.max_depth, code_at);
        (frames, end)
    }

    /// None if some of its frames were lost on the way. `interpreted` gives the frames of any
    /// interpreter, given the stack pointer of each native one. `has_generated_code` if a runtime
    /// steps through the frames that have no rule.
    pub fn finish(
        &mut self,
        head: &StackHead,
        space: Option<Arc<Space>>,
        objects: &Objects,
        has_generated_code: bool,
        interpreted: impl FnOnce(&[u64]) -> Vec<InterpretedFrame>,
    ) -> Option<RawStack> {
        let Parts { mut frames, copy } = self.parts.remove(&head.tid).unwrap_or_default();
        if frames.len() < head.depth {
            return None;
        }
        frames.truncate(head.depth);
        let mut end = match head.ending {
            Ending::At(end) => end,
            Ending::Deferred(cursor, kind) => {
                let code_at = |address| {
                    let code = code_at(self.code.get(&head.space), objects, address)?;
                    // Only BPF can step through those. A guess could skip some of them unnoticed.
                    if has_generated_code && code.rule == Rule::default() {
                        return Err(StackEnd::NoTable);
                    }
                    Ok(code)
                };
                replay(&copy, (cursor, kind), &mut frames, self.max_depth, code_at)
            }
        };
        if head.kernel.len() >= self.kernel_depth.max(1) {
            end = StackEnd::TooDeep;
        }
        if head.is_interpreted_cut && end == StackEnd::Complete {
            let is_too_deep = head.interpreted_records >= self.max_depth;
            end = if is_too_deep {
                StackEnd::TooDeep
            } else {
                StackEnd::Unreadable
            };
        }
        // A signal handler can interrupt a call that the stub has made. Elsewhere the frame that it
        // has borrowed for that is what shows a call to be the allocator's own.
        let interrupted = frames
            .iter()
            .skip(1)
            .position(|it| it.0.kind == RawFrameKind::Instruction);
        if let Some(depth) = interrupted {
            frames
                .extract_if(depth + 1.., |it| is_borrowed(&it.0, objects))
                .for_each(drop);
        }
        let (mut user, depths): (Vec<_>, Vec<_>) = frames.into_iter().unzip();
        let mut interpreted = interpreted(&depths);
        interpreted.sort_by_key(|frame| frame.before);
        join_generated(&mut user, &mut interpreted);
        Some(RawStack {
            space,
            kernel: head.kernel[..].into(),
            user: user.into(),
            interpreted: interpreted.into(),
            end,
            at_entry: head.at_entry,
            memory: head.memory.clone(),
        })
    }
}

/// Makes one frame of each run of generated ones, whose length depends on what is inlined just now.
fn join_generated(user: &mut Vec<RawFrame>, interpreted: &mut [InterpretedFrame]) {
    if !user.contains(&RawFrame::GENERATED) {
        return;
    }
    let mut joined = Vec::new();
    let mut places = Vec::with_capacity(user.len());
    for &frame in user.iter() {
        if frame != RawFrame::GENERATED || joined.last() != Some(&frame) {
            joined.push(frame);
        }
        places.push(joined.len() - 1);
    }
    for frame in interpreted {
        frame.before = places.get(frame.before).copied().unwrap_or(joined.len());
    }
    *user = joined;
}

/// Whether only the stub could have made the frame, in imitation of its function's.
fn is_borrowed(frame: &RawFrame, objects: &Objects) -> bool {
    let borrowed_offset = || {
        let object = objects.get(&frame.region)?;
        let address = object.plan.frame.as_ref()?.return_address;
        object.image.as_ref()?.offset_of(address - 1)
    };
    frame.kind == RawFrameKind::Call && borrowed_offset() == Some(frame.offset.into())
}

fn code_at(code: Option<&CodeMap>, objects: &Objects, address: u64) -> Result<Code, StackEnd> {
    let &(region, bias) = code
        .and_then(|code| code.get(&address))
        .ok_or(StackEnd::NotCode)?;
    if region == Region::Anonymous {
        return Ok(Code {
            region,
            offset: 0,
            rule: Rule::default(),
        });
    }
    let offset = address.wrapping_add(bias) as u32;
    Ok(Code {
        region,
        offset,
        rule: objects
            .get(&region)
            .ok_or(StackEnd::NoTable)?
            .table
            .row_at(offset)
            .rule,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Totals;

    fn frames(addresses: &[u64]) -> Vec<(RawFrame, u64)> {
        let frame = |&address| {
            (
                RawFrame {
                    kind: RawFrameKind::Call,
                    address,
                    region: Region::Anonymous,
                    offset: 0,
                },
                0,
            )
        };
        addresses.iter().map(frame).collect()
    }

    fn finish(
        assembler: &mut Assembler,
        tid: u32,
        depth: usize,
        ending: Ending,
    ) -> Option<(Vec<u64>, StackEnd)> {
        let kernel = Vec::new();
        let first = Totals::default();
        let head = StackHead {
            id: 2,
            tid,
            space: 1,
            depth,
            ending,
            interpreted_records: 0,
            is_interpreted_cut: false,
            generated_records: 0,
            kernel,
            at_entry: false,
            memory: None,
            is_for_stub: false,
            first,
            key: None,
        };
        let stack = assembler.finish(&head, None, &Objects::default(), false, |_| Vec::new())?;
        Some((
            stack.user.iter().map(|frame| frame.address).collect(),
            stack.end,
        ))
    }

    #[test]
    fn threads_interleave_and_a_lost_part_loses_only_its_own_stack() {
        let assembler = &mut Assembler::new(256, 127);
        assembler.add_frames(7, 0, frames(&[90, 91, 92]));
        assembler.add_frames(7, 0, frames(&[1, 2]));
        assembler.add_frames(8, 0, frames(&[5]));
        assembler.add_frames(7, 2, frames(&[3]));
        let complete = || Ending::At(StackEnd::Complete);
        assert_eq!(finish(assembler, 8, 2, complete()), None);
        assert_eq!(
            finish(assembler, 7, 3, complete()),
            Some((vec![1, 2, 3], StackEnd::Complete))
        );
    }

    #[test]
    fn a_deferred_walk_goes_on_over_the_copy_until_a_table_is_missing() {
        let assembler = &mut Assembler::new(256, 127);
        assembler.add_code(
            CodeRange {
                space: 1,
                range: 0x1000..0x2000,
                region: Region::Anonymous,
                offset: 0,
                is_moved: false,
            },
            &Objects::default(),
        );
        assembler.add_code(
            CodeRange {
                space: 1,
                range: 0x2000..0x3000,
                region: Region::File(16),
                offset: 0,
                is_moved: false,
            },
            &Objects::default(),
        );
        assembler.add_frames(7, 0, frames(&[1]));
        // Two frames that are chained by frame pointer: each has the next one's, then its return
        // address.
        assembler.add_bytes(
            7,
            0x8000,
            [0x8010u64, 0x1200, 0x8020, 0x2100]
                .map(u64::to_ne_bytes)
                .as_flattened(),
        );
        let from = Ending::Deferred(
            Cursor {
                ip: 0x1100,
                sp: 0x8000,
                bp: 0x8000,
                ..Cursor::default()
            },
            RawFrameKind::Call,
        );
        assert_eq!(
            finish(assembler, 7, 1, from),
            Some((vec![1, 0x1100, 0x1200], StackEnd::NoTable))
        );
    }
}
