//! Finishes a walk that BPF deferred because a table was not loaded yet, over a copy of the stack.

use crate::arch::{AllRegisters, Cursor, Rule};
use crate::model::{RawFrame, RawFrameKind, Region, StackEnd};
use std::cell::Cell;

/// What was copied of a thread.
#[derive(Default)]
pub struct StackCopy {
    pieces: Vec<(u64, Vec<u8>)>,
    /// Those of the innermost frame, if the walk has yet to leave it.
    pub registers: Option<AllRegisters>,
    pub displaced: Vec<DisplacedReturn>,
    /// The end of the highest word that a walk has read.
    pub furthest: Cell<u64>,
}

/// A return probe has put the kernel's `trampoline` in the place of a call's return address.
#[derive(Clone, Copy)]
pub struct DisplacedReturn {
    /// As `Cursor::return_slot` gives it.
    pub slot: u64,
    pub trampoline: u64,
    pub original: u64,
}

impl StackCopy {
    pub fn add(&mut self, address: u64, bytes: &[u8]) {
        self.pieces.push((address, bytes.to_vec()));
    }

    fn word(&self, address: u64) -> Result<u64, StackEnd> {
        let mut pieces = self.pieces.iter().rev();
        let word = pieces.find_map(|(start, bytes)| {
            bytes
                .get(address.checked_sub(*start)? as usize..)?
                .first_chunk()
        });
        let word = word.ok_or(StackEnd::NoTable)?;
        self.furthest.update(|it| it.max(address.saturating_add(8)));
        Ok(u64::from_ne_bytes(*word))
    }
}

/// What is known of the code at an address.
pub struct Code {
    pub region: Region,
    /// In the file.
    pub offset: u32,
    pub rule: Rule,
}

/// Adds to `frames`, starting with the one at `at`, which is of this `kind`. Each has its stack
/// pointer.
pub fn replay(
    copy: &StackCopy,
    (mut at, mut kind): (Cursor, RawFrameKind),
    frames: &mut Vec<(RawFrame, u64)>,
    max_depth: usize,
    code_at: impl Fn(u64) -> Result<Code, StackEnd>,
) -> StackEnd {
    while frames.len() < max_depth {
        let code = match code_at(at.ip.wrapping_sub(kind.distance())) {
            Ok(code) => code,
            Err(end) => return end,
        };
        let registers = if frames.is_empty() {
            copy.registers.as_ref()
        } else {
            None
        };
        frames.push((
            RawFrame {
                kind,
                address: at.ip,
                region: code.region,
                offset: code.offset,
            },
            at.sp,
        ));
        match at.step(code.rule, registers, |address| copy.word(address)) {
            Ok(caller) => (at, kind) = caller,
            Err(end) => return end,
        }
        if let Some(displaced) = copy
            .displaced
            .iter()
            .find(|it| (it.slot, it.trampoline) == (at.return_slot(), at.ip))
        {
            at.ip = displaced.original;
        }
    }
    StackEnd::TooDeep
}
