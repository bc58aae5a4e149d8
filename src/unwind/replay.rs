//! Finishes a walk that BPF gave up because a table was not loaded yet. The steps are those
//! of `bpf/unwind.h`, over a copy of the stack.

use crate::arch;
use crate::bpf::types::{cursor, frame, frame_flag, rule, rule_kind as Kind, saved_slot, stack_end as End};

/// Pieces of the target's memory. Later ones overrule earlier ones.
#[derive(Default)]
pub struct StackCopy(Vec<(u64, Vec<u8>)>);

impl StackCopy {
    pub fn add(&mut self, address: u64, bytes: &[u8]) {
        self.0.push((address, bytes.to_vec()));
    }

    fn word(&self, address: u64) -> Result<u64, End> {
        let mut pieces = self.0.iter().rev();
        let word = pieces.find_map(|(start, bytes)| bytes.get(address.checked_sub(*start)? as usize..)?.first_chunk());
        word.map(|word| u64::from_ne_bytes(*word)).ok_or(End::END_NO_TABLE)
    }

    fn step_out(&self, at: cursor, cfa: u64, origin: u64, rule: rule) -> Result<cursor, End> {
        let restore = |value: u64, slot: i8| match saved_slot(slot as u32) {
            saved_slot::SLOT_UNCHANGED => Ok(value),
            saved_slot::SLOT_LOST => Ok(0),
            _ => self.word(origin.wrapping_add_signed(8 * i64::from(slot))),
        };
        Ok(cursor {
            ip: self.word(cfa.wrapping_sub(8))?,
            sp: cfa,
            bp: restore(at.bp, rule.bp)?,
            bx: restore(at.bx, rule.bx)?,
        })
    }

    fn step(&self, at: cursor, rule: rule) -> Result<cursor, End> {
        let base = match rule.base {
            arch::SP => at.sp,
            arch::BP => at.bp,
            arch::BX => at.bx,
            _ => 0,
        };
        let target = base.wrapping_add_signed(rule.offset.into());
        let cfa = match rule.kind() {
            Kind::RULE_OUTERMOST => return Err(End::END_COMPLETE),
            Kind::RULE_SIGNAL => {
                let [bp, bx, sp, ip] = arch::SIGNAL_FRAME.map(|offset| self.word(at.sp.wrapping_add(offset)));
                return Ok(cursor { ip: ip?, sp: sp?, bp: bp?, bx: bx? });
            }
            Kind::RULE_NONE if !at.bp.is_multiple_of(8) || at.bp.wrapping_sub(at.sp) > 1 << 23 => {
                return Err(End::END_NO_RULE);
            }
            Kind::RULE_NONE => {
                let cfa = at.bp.wrapping_add(16);
                return self.step_out(at, cfa, cfa, rule { bp: -2, bx: saved_slot::SLOT_LOST.0 as i8, ..rule });
            }
            _ if base == 0 => return Err(End::END_UNSUPPORTED_RULE),
            Kind::RULE_OFFSET => target,
            Kind::RULE_PLT => at.sp.wrapping_add(arch::plt_frame_size(at.ip)),
            Kind::RULE_SAVED_SP => self.word(target)?.wrapping_add(8),
            Kind::RULE_REALIGNED => return self.step_out(at, self.word(target)?, base, rule),
            _ => return Err(End::END_UNSUPPORTED_RULE),
        };
        self.step_out(at, cfa, cfa, rule)
    }
}

/// Adds to `frames`. `code_at` gives an address's file, its offset there and its rule.
pub fn replay(
    copy: &StackCopy,
    (mut at, mut exact): (cursor, bool),
    frames: &mut Vec<frame>,
    max_depth: usize,
    code_at: impl Fn(u64) -> Result<(u32, u32, rule), End>,
) -> End {
    while frames.len() < max_depth {
        let stepped = code_at(at.ip.wrapping_sub(u64::from(!exact))).and_then(|(file, offset, rule)| {
            frames.push(frame {
                address: at.ip,
                file,
                offset: offset | if exact { frame_flag::FRAME_EXACT.0 } else { 0 },
            });
            exact = rule.kind() == Kind::RULE_SIGNAL;
            copy.step(at, rule)
        });
        match stepped {
            Ok(caller) => at = caller,
            Err(end) => return end,
        }
    }
    End::END_TOO_DEEP
}
