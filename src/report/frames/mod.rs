//! What the names of frames tell: where the allocator ends, whose code a frame is, and how to fit
//! it on a screen.

pub mod own_code;
pub mod short;

use crate::allocators::is_operator_new;
use crate::model::{Frame, Hex};
use crate::report::data::Stack;
use std::sync::Arc;

/// A probed function's frame is at its very start. A report that was made in some other way may
/// have only its name.
fn is_allocators(frame: &Frame) -> bool {
    let is_known =
        |name: &str| ["malloc", "calloc", "realloc"].contains(&name) || is_operator_new(name);
    frame.symbol_offset == Some(Hex(0)) || frame.function.as_deref().is_none_or(is_known)
}

/// The frames of the program. They follow the allocator's function, and any `operator new` that
/// called that.
pub fn callers(stack: &Stack) -> &[Arc<Frame>] {
    let mut own = usize::from(
        stack
            .frames
            .first()
            .is_some_and(|frame| is_allocators(frame)),
    );
    for (index, frame) in stack.frames.iter().enumerate().skip(1) {
        if frame.function.as_deref().is_some_and(is_operator_new) {
            own = index + 1;
        } else if !frame.inlined {
            break;
        }
    }
    stack.frames.get(own..).unwrap_or_default()
}
