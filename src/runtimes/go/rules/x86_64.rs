//! Go's frames on x86-64. The return address is above a frame, and the caller's frame pointer is
//! its first word.

use crate::arch::{BP, Cfa, Rule, Saved};
use crate::objects::elf::Image;
use crate::runtimes::go::table::{Function, Table};

/// `mov [rsp + N], rdi`, less its N. That is how `asmcgocall` notes the goroutine that it has left.
const SAVE_GOROUTINE: [u8; 4] = [0x48, 0x89, 0x7c, 0x24];
const LONGEST_SWITCH: u64 = 512;

pub fn of_frame(size: i32) -> Rule {
    match size {
        0 => Rule::AT_ENTRY,
        1..0x4000_0000 => Rule {
            offset: size + 8,
            bp: Saved::At(-2),
            ..Rule::AT_ENTRY
        },
        _ => Rule::UNSUPPORTED,
    }
}

/// Where a frame of this size has its return address, and the caller's stack pointer.
pub fn caller_of(sp: u64, size: u64) -> Option<(u64, u64)> {
    Some((sp.checked_add(size)?, sp.checked_add(size + 8)?))
}

/// Before Go 1.21 `systemstack` has no frame, so this passes over the function of the runtime that
/// has called it.
pub fn by_frame_pointer(
    _table: &Table<'_>,
    function: &Function,
    with_frame: Option<u64>,
) -> Option<(u64, Rule)> {
    let rule = Rule {
        base: BP,
        ..of_frame(8)
    };
    Some((with_frame.unwrap_or(function.code.start), rule))
}

pub fn of_call_to_c(
    function: &Function,
    with_frame: Option<u64>,
    image: &Image,
) -> Option<(u64, Rule)> {
    let length = (function.code.end - function.code.start).min(LONGEST_SWITCH);
    let code = image.bytes(function.code.start, length);
    let mut instructions = code.windows(SAVE_GOROUTINE.len() + 1);
    let position = instructions.position(|it| it.starts_with(&SAVE_GOROUTINE))?;
    let rule = Rule {
        cfa: Cfa::Switched,
        offset: i32::from(code[position + SAVE_GOROUTINE.len()]) - 8,
        ..of_frame(if with_frame.is_some() { 8 } else { 0 })
    };
    Some((function.code.start + position as u64, rule))
}
