//! Reduces a row of DWARF call frame information to a rule.

use super::{BP, BX, Cfa, ReturnAddress, Rule};
use crate::arch::Saved;
use gimli::{
    CfaRule, EndianSlice, LittleEndian, Operation, Register, RegisterRule, UnwindExpression,
    UnwindTableRow,
};

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

pub const VENDOR: gimli::Vendor = gimli::Vendor::Default;

const RETURN_ADDRESS: Register = gimli::X86_64::RA;

/// The general registers have the DWARF numbers below this.
const GENERAL_REGISTERS: u16 = 16;

/// `operations` decodes an expression of the section that the row came from.
pub fn rule_of_row<'a>(
    row: &UnwindTableRow<usize>,
    operations: impl Fn(&UnwindExpression<usize>) -> Vec<Operation<Bytes<'a>>>,
) -> Rule {
    use Operation::{Deref, PlusConstant, RegisterOffset};
    // Expressions are not evaluated. The few shapes that occur in practice are recognised, each as
    // a kind of CFA.
    let (cfa, base, offset) = match row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => (Cfa::Offset, *register, *offset),
        CfaRule::Expression(expression) => match operations(expression)[..] {
            [
                RegisterOffset {
                    register, offset, ..
                },
            ] => (Cfa::Offset, register, offset),
            [
                RegisterOffset {
                    register, offset, ..
                },
                Deref { .. },
            ] => (Cfa::Realigned, register, offset),
            [
                RegisterOffset {
                    register, offset, ..
                },
                Deref { .. },
                PlusConstant { value: 8 },
            ] => (Cfa::SavedSp, register, offset),
            [
                RegisterOffset {
                    register,
                    offset: 8,
                    ..
                },
                RegisterOffset {
                    register: RETURN_ADDRESS,
                    ..
                },
                ..,
            ] => (Cfa::Plt, register, 0),
            _ => return Rule::UNSUPPORTED,
        },
    };
    let return_address = match row.register(RETURN_ADDRESS) {
        None | Some(RegisterRule::Undefined) => return Rule::OUTERMOST,
        Some(RegisterRule::Offset(-8)) => ReturnAddress::BelowCfa,
        Some(RegisterRule::Register(Register(number @ ..GENERAL_REGISTERS))) => {
            ReturnAddress::InRegister(number as u8)
        }
        _ => return Rule::UNSUPPORTED,
    };
    // In a realigned frame the CFA is no fixed distance from the saved registers, so they are found
    // from the base.
    let saved = |number: u8| match row.register(Register(number.into())) {
        None | Some(RegisterRule::SameValue) => Saved::Unchanged,
        Some(RegisterRule::Offset(offset)) if cfa != Cfa::Realigned => Saved::at_offset(offset),
        Some(RegisterRule::Expression(expression)) if cfa == Cfa::Realigned => {
            match operations(&expression)[..] {
                [
                    RegisterOffset {
                        register, offset, ..
                    },
                ] if register == base => Saved::at_offset(offset),
                _ => Saved::Lost,
            }
        }
        _ => Saved::Lost,
    };
    let Register(base @ ..GENERAL_REGISTERS) = base else {
        return Rule::UNSUPPORTED;
    };
    let Ok(offset) = i32::try_from(offset) else {
        return Rule::UNSUPPORTED;
    };
    Rule {
        cfa,
        base: base as u8,
        offset,
        return_address,
        bp: saved(BP),
        bx: saved(BX),
    }
}
