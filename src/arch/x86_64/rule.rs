//! The unwinder's cursor and rule, and the step from a frame to its caller. BPF takes the same
//! step, in `bpf/arch/x86_64/step.h`.

use super::{BP, BX, SP};
use crate::arch::{Saved, SimpleFrame, SimpleStep};
use crate::model::{RawFrameKind, StackEnd};
use serde::{Deserialize, Serialize};

/// Where a signal frame keeps the interrupted bp, bx, sp and ip.
const SIGNAL_FRAME: [u64; 4] = [120, 128, 160, 168];

/// No frame is larger, so a frame pointer that is further away is some other value.
const LARGEST_FRAME: u64 = 1 << 23;

/// The registers that are followed from frame to frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    pub ip: u64,
    pub sp: u64,
    pub bp: u64,
    pub bx: u64,
}

/// All the general registers, in DWARF's order.
pub type AllRegisters = [u64; 16];

/// How to find the CFA (canonical frame address): the stack pointer as it was before the call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Cfa {
    /// Nothing is known of the code, so the frame pointer has to do.
    #[default]
    ByFramePointer,
    /// `base + offset`
    Offset,
    /// `*(base + offset)`, and saved registers are relative to `base`.
    Realigned,
    /// `*(base + offset) + 8`
    SavedSp,
    Plt,
    Signal,
    /// The function has left a stack that can move. `base + offset` has the depth of its frame in
    /// that, and the next word points to the stack's bounds. If there are none, the depth is an
    /// address. The frame has only the return address, and any saved frame pointer.
    Switched,
    Unsupported,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ReturnAddress {
    #[default]
    BelowCfa,
    InRegister(u8),
    /// The frame is its thread's outermost.
    Undefined,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rule {
    pub cfa: Cfa,
    /// A DWARF register number.
    pub base: u8,
    pub offset: i32,
    pub return_address: ReturnAddress,
    pub bp: Saved,
    pub bx: Saved,
}

impl Rule {
    /// At any function's first instruction.
    pub const AT_ENTRY: Self = Self {
        base: SP,
        offset: 8,
        ..Self::of(Cfa::Offset)
    };
    pub const OUTERMOST: Self = Self {
        return_address: ReturnAddress::Undefined,
        ..Self::of(Cfa::Unsupported)
    };
    pub const SIGNAL: Self = Self::of(Cfa::Signal);
    pub const UNSUPPORTED: Self = Self::of(Cfa::Unsupported);

    /// None if the stub cannot take the step.
    pub fn as_simple_step(self) -> Option<SimpleStep> {
        let frame = SimpleFrame {
            cfa: self.offset,
            counts_from_base: false,
            return_address: -1,
            bp: self.bp,
        };
        match (self.return_address, self.cfa, self.base) {
            (ReturnAddress::Undefined, ..) => Some(SimpleStep::Outermost),
            (ReturnAddress::BelowCfa, Cfa::Offset, SP) => Some(SimpleStep::FromSp(frame)),
            (ReturnAddress::BelowCfa, Cfa::Offset, BP) => Some(SimpleStep::FromBp(frame)),
            _ => None,
        }
    }

    const fn of(cfa: Cfa) -> Self {
        let return_address = ReturnAddress::BelowCfa;
        let saved = Saved::Unchanged;
        Self {
            cfa,
            base: 0,
            offset: 0,
            return_address,
            bp: saved,
            bx: saved,
        }
    }
}

impl Cursor {
    pub fn innermost(ip: u64, sp: u64, registers: &AllRegisters) -> Self {
        let [_, _, _, bx, _, _, bp, ..] = *registers;
        Self { ip, sp, bp, bx }
    }

    /// What tells this frame's pending call from others: here, the place of its return address.
    pub fn return_slot(self) -> u64 {
        self.sp.wrapping_sub(8)
    }

    /// The caller's cursor, and the kind of its frame. Only in the innermost frame are `all` the
    /// registers known.
    pub fn step(
        self,
        rule: Rule,
        all: Option<&AllRegisters>,
        word_at: impl Fn(u64) -> Result<u64, StackEnd>,
    ) -> Result<(Self, RawFrameKind), StackEnd> {
        let register = |number: u8| match number {
            SP => self.sp,
            BP => self.bp,
            BX => self.bx,
            _ => all.map_or(0, |all| all[usize::from(number)]),
        };
        // `origin` is what the places of the saved registers are relative to.
        let step_out = |cfa: u64, origin: u64, rule: Rule| {
            let restore = |value: u64, saved: Saved| match saved {
                Saved::Unchanged => Ok(value),
                Saved::Lost => Ok(0),
                Saved::At(words) => word_at(origin.wrapping_add_signed(8 * i64::from(words))),
            };
            let caller = match rule.return_address {
                ReturnAddress::InRegister(number) => Self {
                    ip: register(number),
                    sp: cfa,
                    ..self
                },
                _ => Self {
                    ip: word_at(cfa.wrapping_sub(8))?,
                    sp: cfa,
                    bp: restore(self.bp, rule.bp)?,
                    bx: restore(self.bx, rule.bx)?,
                },
            };
            Ok((caller, RawFrameKind::Call))
        };

        let base = register(rule.base);
        let target = base.wrapping_add_signed(rule.offset.into());
        let cfa = match rule.cfa {
            _ if rule.return_address == ReturnAddress::Undefined => return Err(StackEnd::Complete),
            Cfa::Signal => {
                let [bp, bx, sp, ip] =
                    SIGNAL_FRAME.map(|offset| word_at(self.sp.wrapping_add(offset)));
                return Ok((
                    Self {
                        ip: ip?,
                        sp: sp?,
                        bp: bp?,
                        bx: bx?,
                    },
                    RawFrameKind::Instruction,
                ));
            }
            Cfa::ByFramePointer => {
                let cfa = self.bp.wrapping_add(16);
                if !cfa.is_multiple_of(8)
                    || !(16..=LARGEST_FRAME).contains(&cfa.wrapping_sub(self.sp))
                {
                    return Err(StackEnd::NoRule);
                }
                return step_out(
                    cfa,
                    cfa,
                    Rule {
                        bp: Saved::At(-2),
                        bx: Saved::Lost,
                        ..rule
                    },
                );
            }
            Cfa::Unsupported => return Err(StackEnd::UnsupportedRule),
            _ if base == 0 => return Err(StackEnd::UnsupportedRule),
            Cfa::Offset => target,
            // An entry of the PLT has pushed one word once it is 11 bytes in.
            Cfa::Plt => self
                .sp
                .wrapping_add(if self.ip & 15 >= 11 { 16 } else { 8 }),
            Cfa::SavedSp => word_at(target)?.wrapping_add(8),
            Cfa::Switched => {
                let depth = word_at(target)?;
                let sp = match word_at(target.wrapping_add(8))? {
                    0 => depth,
                    bounds => word_at(bounds.wrapping_add(8))?.wrapping_sub(depth),
                };
                sp.wrapping_add(if rule.bp == Saved::Unchanged { 8 } else { 16 })
            }
            Cfa::Realigned => return step_out(word_at(target)?, base, rule),
        };
        step_out(cfa, cfa, rule)
    }
}
