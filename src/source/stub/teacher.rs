//! Teaches a stub the stacks that BPF has walked for it, so that their next calls need no trap.

use crate::arch::SimpleStep;
use crate::bpf::Lessons;
use crate::model::{RawFrame, RawFrameKind, RawStack, StackEnd, StackId};
use crate::objects::Objects;
use crate::objects::unwind::Mark;

/// `id` is None if later calls may not use it.
pub fn teach(lessons: &mut Lessons, stack: &RawStack, id: Option<StackId>, objects: &Objects) {
    // The first frame is the allocator's function. Beyond a signal frame the stub cannot go.
    let mut callers = stack.user.iter().skip(1);
    let mut callee = None;
    let has_every_rule = callers.all(|frame| {
        let step = || step_from(frame, objects);
        callee = (frame.kind == RawFrameKind::Call)
            .then(|| lessons.add_rule(frame.address, callee, step))
            .flatten();
        callee.is_some()
    });
    // The other endings may be by chance, and the same frames may go further the next time.
    let ends_by_its_frames = matches!(stack.end, StackEnd::Complete | StackEnd::TooDeep);
    if let Some(id) = id
        && has_every_rule
        && ends_by_its_frames
    {
        lessons.add_stack(stack.user.iter().map(|frame| frame.address), id);
    }
}

fn step_from(frame: &RawFrame, objects: &Objects) -> Option<SimpleStep> {
    let row = objects.get(&frame.region)?.table.row_at(frame.offset);
    match row.mark {
        Some(Mark::Allocator) => Some(SimpleStep::InAllocator),
        _ => row.rule.as_simple_step(),
    }
}
