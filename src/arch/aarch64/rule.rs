//! The unwinder's cursor and rule, and the step from a frame to its caller. BPF takes the same
//! step, in `bpf/arch/aarch64/step.h`.

use super::{FP, LR, SP, code_address_mask};
use crate::arch::{Saved, SimpleFrame, SimpleStep};
use crate::model::{RawFrameKind, StackEnd};
use serde::{Deserialize, Serialize};

/// Where a signal frame keeps the interrupted x29, x30, sp and pc.
const SIGNAL_FRAME: [u64; 4] = [544, 552, 560, 568];

/// No frame is larger, so a frame pointer that is further away is some other value.
const LARGEST_FRAME: u64 = 1 << 23;

/// The registers that are followed from frame to frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    pub ip: u64,
    pub sp: u64,
    /// The frame pointer, x29.
    pub bp: u64,
    /// It is known only in a frame that was interrupted, and is 0 in one that has made a call.
    pub lr: u64,
}

/// x0 to x30, and the stack pointer.
pub type AllRegisters = [u64; 32];

/// How to find the CFA (canonical frame address): the stack pointer as it was at the call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Cfa {
    /// Nothing is known of the code, so the frame pointer has to do.
    #[default]
    ByFramePointer,
    /// `base + offset`
    Offset,
    Signal,
    /// The function has left a stack that can move. `base` points to the address of that stack's
    /// bounds, and then the depth of the frame in it. If there are no bounds, the depth is an
    /// address. The CFA is `offset` above there.
    Switched,
    Unsupported,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReturnAddress {
    /// In words, as `Saved::At`.
    At(i8),
    InRegister(u8),
    /// The frame is its thread's outermost.
    Undefined,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    pub cfa: Cfa,
    pub base: u8,
    pub offset: i32,
    /// The saved registers are counted from the base, and not from the CFA. GCC puts them at the
    /// bottom of a frame and Clang at the top, so in a large frame only one of the two is near.
    pub counts_from_base: bool,
    pub return_address: ReturnAddress,
    pub bp: Saved,
}

/// Where the caller's value of a register is, before that is fitted into a rule.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kept {
    InRegister(u8),
    /// In bytes from the CFA.
    At(i64),
    Lost,
}

impl Default for Rule {
    fn default() -> Self {
        Self::of(Cfa::ByFramePointer)
    }
}

impl Rule {
    /// At any function's first instruction.
    pub const AT_ENTRY: Self = Self {
        base: SP,
        return_address: ReturnAddress::InRegister(LR),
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
        let frame = |return_address| SimpleFrame {
            cfa: self.offset,
            counts_from_base: self.counts_from_base,
            return_address,
            bp: self.bp,
        };
        match (self.return_address, self.cfa, self.base) {
            (ReturnAddress::Undefined, ..) => Some(SimpleStep::Outermost),
            (ReturnAddress::At(slot), Cfa::Offset, SP) => Some(SimpleStep::FromSp(frame(slot))),
            (ReturnAddress::At(slot), Cfa::Offset, FP) => Some(SimpleStep::FromBp(frame(slot))),
            _ => None,
        }
    }

    const fn of(cfa: Cfa) -> Self {
        let return_address = ReturnAddress::At(0);
        Self {
            cfa,
            base: 0,
            offset: 0,
            counts_from_base: false,
            return_address,
            bp: Saved::Unchanged,
        }
    }

    /// The CFA is `offset` above the register `base`.
    pub(super) fn new(base: u8, offset: i64, bp: Kept, lr: Kept) -> Self {
        let Ok(small_offset) = i32::try_from(offset) else {
            return Self::UNSUPPORTED;
        };
        let counts_from_base =
            matches!(lr, Kept::At(bytes) if Saved::at_offset(bytes) == Saved::Lost);
        let saved = |kept: Kept| match kept {
            Kept::InRegister(FP) => Saved::Unchanged,
            Kept::At(bytes) => Saved::at_offset(if counts_from_base {
                bytes.wrapping_add(offset)
            } else {
                bytes
            }),
            _ => Saved::Lost,
        };
        let return_address = match (lr, saved(lr)) {
            (Kept::InRegister(number), _) => ReturnAddress::InRegister(number),
            (_, Saved::At(words)) => ReturnAddress::At(words),
            _ => return Self::UNSUPPORTED,
        };
        Self {
            cfa: Cfa::Offset,
            base,
            offset: small_offset,
            counts_from_base,
            return_address,
            bp: saved(bp),
        }
    }
}

impl Cursor {
    pub fn innermost(ip: u64, sp: u64, registers: &AllRegisters) -> Self {
        let [.., bp, lr, _] = *registers;
        Self { ip, sp, bp, lr }
    }

    /// What tells this frame's pending call from others. A call pushes nothing, so here that is the
    /// stack pointer.
    pub fn return_slot(self) -> u64 {
        self.sp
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
            FP => self.bp,
            LR => self.lr,
            _ => all.map_or(0, |all| all[usize::from(number)]),
        };
        let base = register(rule.base);
        let (cfa, rule) = match rule.cfa {
            _ if rule.return_address == ReturnAddress::Undefined => return Err(StackEnd::Complete),
            Cfa::Signal => {
                let [bp, lr, sp, ip] =
                    SIGNAL_FRAME.map(|offset| word_at(self.sp.wrapping_add(offset)));
                return Ok((
                    Self {
                        ip: ip?,
                        sp: sp?,
                        bp: bp?,
                        lr: lr?,
                    },
                    RawFrameKind::Instruction,
                ));
            }
            // JITs put the saved pair at the top of the frame.
            Cfa::ByFramePointer => {
                let cfa = self.bp.wrapping_add(16);
                if !cfa.is_multiple_of(8)
                    || !(16..=LARGEST_FRAME).contains(&cfa.wrapping_sub(self.sp))
                {
                    return Err(StackEnd::NoRule);
                }
                (
                    cfa,
                    Rule {
                        return_address: ReturnAddress::At(-1),
                        bp: Saved::At(-2),
                        ..rule
                    },
                )
            }
            Cfa::Offset if base != 0 => (base.wrapping_add_signed(rule.offset.into()), rule),
            Cfa::Switched if base != 0 => {
                let depth = word_at(base.wrapping_add(8))?;
                let sp = match word_at(base)? {
                    0 => depth,
                    bounds => word_at(bounds.wrapping_add(8))?.wrapping_sub(depth),
                };
                (sp.wrapping_add_signed(rule.offset.into()), rule)
            }
            Cfa::Offset | Cfa::Switched | Cfa::Unsupported => {
                return Err(StackEnd::UnsupportedRule);
            }
        };
        let origin = if rule.counts_from_base { base } else { cfa };
        let saved_at = |words: i8| word_at(origin.wrapping_add_signed(8 * i64::from(words)));
        let bp = match rule.bp {
            Saved::Unchanged => self.bp,
            Saved::Lost => 0,
            Saved::At(words) => saved_at(words)?,
        };
        let ip = match rule.return_address {
            ReturnAddress::At(words) => saved_at(words)?,
            ReturnAddress::InRegister(number) if register(number) != 0 || bp == 0 => {
                register(number)
            }
            _ => return Err(StackEnd::UnsupportedRule),
        };
        // A program's entry clears both, and then may jump to a function, which saves them as any
        // others.
        if ip == 0 && bp == 0 {
            return Err(StackEnd::Complete);
        }
        Ok((
            Self {
                ip: ip & code_address_mask(),
                sp: cfa,
                bp,
                lr: 0,
            },
            RawFrameKind::Call,
        ))
    }
}
