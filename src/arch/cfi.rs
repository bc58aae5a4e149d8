//! Reduces a row of DWARF call frame information to a rule of eight bytes.

use super::{BP, BX, SP};
use crate::bpf::types::{rule, rule_kind as Kind, saved_slot};
use gimli::{CfaRule, EndianSlice, LittleEndian, Operation, Register, RegisterRule, UnwindExpression, UnwindTableRow};

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

pub(super) const UNCHANGED: i8 = saved_slot::SLOT_UNCHANGED.0 as i8;
pub(super) const LOST: i8 = saved_slot::SLOT_LOST.0 as i8;
const RETURN_ADDRESS: Register = gimli::X86_64::RA;

/// The rule at any function's first instruction.
pub const ENTRY_RULE: rule =
    rule { offset: 8, kind: Kind::RULE_OFFSET.0 as u8, base: SP, bp: UNCHANGED, bx: UNCHANGED };

pub(super) fn slot(offset: i64) -> i8 {
    i8::try_from(offset / 8).ok().filter(|&words| offset % 8 == 0 && words < LOST).unwrap_or(LOST)
}

/// `operations` decodes an expression of the section that the row came from.
pub fn rule_of_row<'a>(
    row: &UnwindTableRow<usize>,
    operations: impl Fn(&UnwindExpression<usize>) -> Vec<Operation<Bytes<'a>>>,
) -> rule {
    use Operation::{Deref, PlusConstant, RegisterOffset};
    let (mut kind, mut base, offset) = match row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => (Kind::RULE_OFFSET, *register, *offset),
        CfaRule::Expression(expression) => match operations(expression)[..] {
            [RegisterOffset { register, offset, .. }] => (Kind::RULE_OFFSET, register, offset),
            [RegisterOffset { register, offset, .. }, Deref { .. }] => (Kind::RULE_REALIGNED, register, offset),
            [RegisterOffset { register, offset, .. }, Deref { .. }, PlusConstant { value: 8 }] => {
                (Kind::RULE_SAVED_SP, register, offset)
            }
            [RegisterOffset { register, offset: 8, .. }, RegisterOffset { register: RETURN_ADDRESS, .. }, ..] => {
                (Kind::RULE_PLT, register, 0)
            }
            _ => return rule::of_kind(Kind::RULE_UNSUPPORTED),
        },
    };
    match row.register(RETURN_ADDRESS) {
        None | Some(RegisterRule::Undefined) => return rule::of_kind(Kind::RULE_OUTERMOST),
        Some(RegisterRule::Offset(-8)) => {}
        Some(RegisterRule::Register(holder)) if kind == Kind::RULE_OFFSET && base.0 == u16::from(SP) => {
            (kind, base) = (Kind::RULE_IN_REGISTER, holder);
        }
        _ => return rule::of_kind(Kind::RULE_UNSUPPORTED),
    }
    let saved = |number: u8| match row.register(Register(number.into())) {
        None | Some(RegisterRule::SameValue) => UNCHANGED,
        Some(RegisterRule::Offset(offset)) if kind != Kind::RULE_REALIGNED => slot(offset),
        Some(RegisterRule::Expression(expression)) if kind == Kind::RULE_REALIGNED => match operations(&expression)[..]
        {
            [RegisterOffset { register, offset, .. }] if register == base => slot(offset),
            _ => LOST,
        },
        _ => LOST,
    };
    match i32::try_from(offset) {
        Ok(offset) if base.0 < 16 => {
            rule { offset, kind: kind.0 as u8, base: base.0 as u8, bp: saved(BP), bx: saved(BX) }
        }
        _ => rule::of_kind(Kind::RULE_UNSUPPORTED),
    }
}
