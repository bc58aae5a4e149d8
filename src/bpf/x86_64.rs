//! The unwinder's cursor and rule, to and from their forms in `bpf/arch/x86_64/rule.h`.

use super::maps::{encode_mark, encode_slot};
use super::types::{cursor, rule, rule_kind};
use crate::arch::{Cfa, Cursor, ReturnAddress, Rule};
use crate::objects::unwind::Mark;

pub fn decode_cursor(cursor { ip, sp, bp, bx }: cursor) -> Cursor {
    Cursor { ip, sp, bp, bx }
}

pub fn encode_rule(rule: Rule, mark: Option<Mark>) -> rule {
    let cfa = match rule.cfa {
        Cfa::ByFramePointer => rule_kind::RULE_NONE,
        Cfa::Offset => rule_kind::RULE_OFFSET,
        Cfa::Realigned => rule_kind::RULE_REALIGNED,
        Cfa::SavedSp => rule_kind::RULE_SAVED_SP,
        Cfa::Plt => rule_kind::RULE_PLT,
        Cfa::Signal => rule_kind::RULE_SIGNAL,
        Cfa::Switched => rule_kind::RULE_SWITCHED,
        Cfa::Unsupported => rule_kind::RULE_UNSUPPORTED,
    };
    let (return_address, its_register) = match rule.return_address {
        ReturnAddress::BelowCfa => (0, 0),
        ReturnAddress::InRegister(number) => (rule_kind::RETURN_IN_REGISTER.0, number),
        ReturnAddress::Undefined => (rule_kind::RETURN_UNDEFINED.0, 0),
    };
    rule {
        offset: rule.offset,
        kind: (cfa.0 | return_address | encode_mark(mark)) as u8,
        registers: its_register << 4 | rule.base,
        bp: encode_slot(rule.bp),
        bx: encode_slot(rule.bx),
    }
}
