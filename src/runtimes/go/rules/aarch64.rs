//! Go's frames on arm64. The return address is a frame's lowest word, and the caller's frame
//! pointer is just below that.

use crate::arch::{Cfa, FP, ReturnAddress, Rule, Saved};
use crate::objects::elf::Image;
use crate::runtimes::go::table::{Function, Table};

/// The size of a frame that has nothing else.
const LEAST_FRAME: i32 = 16;

pub fn of_frame(size: i32) -> Rule {
    match size {
        0 => Rule::AT_ENTRY,
        1..0x4000_0000 => Rule {
            offset: size,
            counts_from_base: true,
            return_address: ReturnAddress::At(0),
            bp: Saved::At(-1),
            ..Rule::AT_ENTRY
        },
        _ => Rule::UNSUPPORTED,
    }
}

/// Where a frame of this size has its return address, and the caller's stack pointer. One of no
/// size has it in a register.
pub fn caller_of(sp: u64, size: u64) -> Option<(u64, u64)> {
    Some((sp, sp.checked_add(size).filter(|_| size > 0)?))
}

/// Before Go 1.21 `systemstack` changes the frame pointer too.
pub fn by_frame_pointer(
    table: &Table<'_>,
    function: &Function,
    with_frame: Option<u64>,
) -> Option<(u64, Rule)> {
    let start = with_frame.filter(|_| table.module.release >= 21)?;
    let size = i32::try_from(table.frame_size_at(function, start)?).ok()?;
    let rule = Rule {
        base: FP,
        offset: size.checked_add(8)?,
        return_address: ReturnAddress::At(1),
        bp: Saved::At(0),
        ..of_frame(LEAST_FRAME)
    };
    Some((start, rule))
}

pub fn of_call_to_c(
    _function: &Function,
    with_frame: Option<u64>,
    _image: &Image,
) -> Option<(u64, Rule)> {
    let rule = Rule {
        cfa: Cfa::Switched,
        ..of_frame(LEAST_FRAME)
    };
    // The rule's own base is on the other stack, so the saved words are counted from the CFA.
    let rule = Rule {
        counts_from_base: false,
        return_address: ReturnAddress::At(-2),
        bp: Saved::At(-3),
        ..rule
    };
    Some((with_frame?, rule))
}
