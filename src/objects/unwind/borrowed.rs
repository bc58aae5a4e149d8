//! Finds a frame that the stub can borrow, so that an exception can pass it.
//!
//! To see a result, the stub has to stand between a function and its caller. But the target's
//! unwinder has never heard of the stub, and would end the program at a return address there. So
//! the stub lays out its frame as some function of the target's does, and has the allocator return
//! *into that function*, to an instruction such as `call rbx`. That register is one of those that
//! the frame saves, and the stub has pointed it at itself. An unwinder sees an ordinary frame with
//! nothing to clean up, restores the caller's registers from it, and goes on. None of the lender's
//! other instructions is run, and none is changed.

use super::compile::{EhFrame, with_eh_frame};
use crate::arch::{self, CALL_PUSHES, CALLEE_SAVED, FRAME_POINTER, RETURN_ADDRESS_COLUMN, SP};
use crate::objects::elf::Image;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, Register, RegisterRule, UnwindContext, UnwindSection,
    UnwindTableRow,
};
use std::ops::Range;

/// These two are `STUB_FRAME_WORDS` less two, and `STUB_STATE_WORDS`.
const MOST_WORDS: u8 = 30;
const STATE_WORDS: usize = 5;
/// Longer functions are passed over, to bound the work.
const MOST_CODE_BYTES: u64 = 16 << 10;

/// Where the stub can keep a word during the call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Home {
    Slot(u8),
    Register(u8),
}

/// A slot counts words down from the canonical frame address (CFA). Registers have DWARF's numbers.
#[derive(Clone, Debug)]
pub struct BorrowedFrame {
    /// The instruction there calls what `link` points to.
    pub return_address: u64,
    pub link: u8,
    /// From the stack pointer up to the CFA.
    pub words: u8,
    /// The register by which an unwinder finds the CFA, and the slot that it points to.
    pub base: u8,
    pub base_slot: u8,
    /// Each register that it saves, and its slot.
    pub saved: Vec<(u8, u8)>,
    /// On arm64: the return address is saved with a signature.
    pub is_signed: bool,
    pub homes: Vec<Home>,
}

impl BorrowedFrame {
    /// The first that will do, among the file's functions that `may_lend`.
    pub fn find(image: &Image, may_lend: impl Fn(&Range<u64>) -> bool) -> Option<Self> {
        with_eh_frame(image, |frames, bases| {
            Ok(search(image, frames, bases, &may_lend))
        })
        .ok()
        .flatten()
        .flatten()
    }

    /// The same, in a process that has added `bias` to the file's addresses.
    pub fn at(&self, bias: u64) -> Self {
        Self {
            return_address: self.return_address.wrapping_add(bias),
            ..self.clone()
        }
    }

    /// The layout of the frame that a row describes, if the stub could build it.
    fn of_row(row: &UnwindTableRow<usize>, return_address: u64, link: u8) -> Option<Self> {
        let slot_at = |bytes: i64| {
            u8::try_from(bytes / 8)
                .ok()
                .filter(|slot| bytes % 8 == 0 && *slot <= MOST_WORDS)
        };
        let CfaRule::RegisterAndOffset {
            register: Register(base),
            offset,
        } = *row.cfa()
        else {
            return None;
        };
        let base = u8::try_from(base).ok()?;
        let base_slot = slot_at(offset)?;
        let mut saved = Vec::new();
        let mut is_signed = false;
        for (Register(column), rule) in row.registers() {
            let number = u8::try_from(*column).ok()?;
            match *rule {
                RegisterRule::Offset(bytes)
                    if CALLEE_SAVED.contains(&number) || number == RETURN_ADDRESS_COLUMN =>
                {
                    saved.push((
                        number,
                        slot_at(bytes.checked_neg()?).filter(|&slot| slot > 0)?,
                    ));
                }
                RegisterRule::Constant(state)
                    if Register(*column) == gimli::AArch64::RA_SIGN_STATE =>
                {
                    is_signed = state == 1;
                }
                _ => return None,
            }
        }
        let is_saved = |number: u8| saved.iter().any(|&(saved, _)| saved == number);
        let deepest = saved.iter().map(|&(_, slot)| slot).max()?;
        let words = match base {
            SP => base_slot,
            // Such a frame can have any size.
            FRAME_POINTER if is_saved(base) => {
                (deepest.max(base_slot) + STATE_WORDS as u8).next_multiple_of(2)
            }
            _ => return None,
        };
        // A profiler in the target may follow the frame pointer, so that is left to point to a
        // frame.
        let is_spare = |number: u8| {
            is_saved(number) && number != FRAME_POINTER && CALLEE_SAVED.contains(&number)
        };
        let free_slots = (1..=words).filter(|&slot| !saved.iter().any(|&(_, taken)| taken == slot));
        let free_registers = CALLEE_SAVED
            .into_iter()
            .filter(|&number| is_spare(number) && number != link);
        let homes: Vec<Home> = free_slots
            .map(Home::Slot)
            .chain(free_registers.map(Home::Register))
            .take(STATE_WORDS)
            .collect();
        let is_sound = words % 2 == 0
            && (deepest..=MOST_WORDS).contains(&words)
            && is_saved(RETURN_ADDRESS_COLUMN);
        if !is_sound || !is_spare(link) || homes.len() < STATE_WORDS {
            return None;
        }
        // Where a call pushes the return address, the caller has filled that slot already.
        if CALL_PUSHES > 0 {
            let index = saved
                .iter()
                .position(|&place| place == (RETURN_ADDRESS_COLUMN, 1))?;
            saved.remove(index);
        }
        Some(Self {
            return_address,
            link,
            words,
            base,
            base_slot,
            saved,
            is_signed,
            homes,
        })
    }
}

fn search(
    image: &Image,
    frames: &EhFrame<'_>,
    bases: &BaseAddresses,
    may_lend: impl Fn(&Range<u64>) -> bool,
) -> Option<BorrowedFrame> {
    let mut context = UnwindContext::new();
    let mut entries = frames.entries(bases);
    while let Some(entry) = entries.next().ok()? {
        let CieOrFde::Fde(partial) = entry else {
            continue;
        };
        // This also fails for a function that signs with arm64's second key.
        let Ok(function) = partial.parse(EhFrame::cie_from_offset) else {
            continue;
        };
        let range = function.initial_address()..function.end_address();
        // With a personality routine, an exception would run the lender's destructors, or end the
        // program.
        let is_plain = function.personality().is_none() && !function.is_signal_trampoline();
        if !is_plain
            || function.len() > MOST_CODE_BYTES
            || range.start == image.entry
            || !may_lend(&range)
        {
            continue;
        }
        for (address, link) in
            arch::calls_by_register(&image.bytes(range.start, function.len()), range.start)
        {
            // An unwinder looks up the byte before a return address, and a profiler the instruction
            // itself.
            let Ok(row) = function.unwind_info_for_address(frames, bases, &mut context, address)
            else {
                continue;
            };
            if row.start_address() < address
                && let Some(frame) = BorrowedFrame::of_row(row, address, link)
            {
                return Some(frame);
            }
        }
    }
    None
}
