//! Reduces a row of DWARF call frame information to a rule.

use super::rule::Kept;
use super::{FP, LR, Rule};
use gimli::{
    CfaRule, EndianSlice, LittleEndian, Operation, Register, RegisterRule, UnwindExpression,
    UnwindTableRow,
};

/// Its rules also say where the return address is signed. That is not needed, as any signature is
/// simply taken off.
pub const VENDOR: gimli::Vendor = gimli::Vendor::AArch64;

/// Expressions occur only in frames whose size depends on that of SVE's vectors, and are not
/// evaluated.
pub fn rule_of_row<'a>(
    row: &UnwindTableRow<usize>,
    _operations: impl Fn(&UnwindExpression<usize>) -> Vec<Operation<EndianSlice<'a, LittleEndian>>>,
) -> Rule {
    if row.register(Register(LR.into())) == Some(RegisterRule::Undefined) {
        return Rule::OUTERMOST;
    }
    let kept = |number: u8| match row.register(Register(number.into())) {
        None | Some(RegisterRule::SameValue) => Kept::InRegister(number),
        Some(RegisterRule::Register(Register(other @ ..=30))) => Kept::InRegister(other as u8),
        Some(RegisterRule::Offset(bytes)) => Kept::At(bytes),
        _ => Kept::Lost,
    };
    match *row.cfa() {
        CfaRule::RegisterAndOffset {
            register: Register(base @ ..=31),
            offset,
        } => Rule::new(base as u8, offset, kept(FP), kept(LR)),
        _ => Rule::UNSUPPORTED,
    }
}
