//! The unwinder's cursor and rule, to and from their forms in `bpf/arch/aarch64/rule.h`.

use super::maps::{encode_mark, encode_slot};
use super::types::{cursor, rule, rule_kind, saved_slot};
use crate::arch::{Cfa, Cursor, ReturnAddress, Rule};
use crate::objects::unwind::Mark;

pub fn decode_cursor(cursor { ip, sp, bp, lr }: cursor) -> Cursor {
    Cursor { ip, sp, bp, lr }
}

pub fn encode_rule(rule: Rule, mark: Option<Mark>) -> rule {
    let cfa = match rule.cfa {
        Cfa::ByFramePointer => rule_kind::RULE_NONE,
        Cfa::Offset => rule_kind::RULE_OFFSET,
        Cfa::Signal => rule_kind::RULE_SIGNAL,
        Cfa::Switched => rule_kind::RULE_SWITCHED,
        Cfa::Unsupported => rule_kind::RULE_UNSUPPORTED,
    };
    let (return_address, lr) = match rule.return_address {
        ReturnAddress::At(words) => (0, words),
        ReturnAddress::InRegister(number) => (rule_kind::RETURN_IN_REGISTER.0, number as i8),
        ReturnAddress::Undefined => (rule_kind::RETURN_UNDEFINED.0, 0),
    };
    let origin = if rule.counts_from_base {
        saved_slot::SLOTS_FROM_BASE.0 as u8
    } else {
        0
    };
    let kind = (cfa.0 | return_address | encode_mark(mark)) as u8;
    rule {
        offset: rule.offset,
        kind,
        base: origin | rule.base,
        bp: encode_slot(rule.bp),
        lr,
    }
}
