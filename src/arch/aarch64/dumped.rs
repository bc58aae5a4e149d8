//! A thread's registers, as a core file has them.

use super::instruction::SYSTEM_CALL;
use super::{Cursor, FP, LR, SP};
use object::elf;

pub const MACHINE: elf::Machine = elf::EM_AARCH64;

/// x0 to x30, the stack pointer, the program counter and the processor's state.
pub type General = [u64; 34];

const IP: usize = 32;

pub fn cursor(general: &General) -> Cursor {
    Cursor {
        ip: general[IP],
        sp: general[usize::from(SP)],
        bp: general[usize::from(FP)],
        lr: general[usize::from(LR)],
    }
}

pub fn thread_pointer(_general: &General, own_note: &[u64]) -> u64 {
    own_note.first().copied().unwrap_or(0)
}

/// Those that could hold a pointer.
pub fn general_words(general: &General) -> Vec<u64> {
    general[..IP].to_vec()
}

/// For a thread that is in a system call.
pub fn call_number(general: &General) -> i64 {
    general[8] as i64
}

/// If the thread is in a system call: the vector registers' words that an ordinary call would keep,
/// which are the low halves of v8 to v15.
pub fn vectors_across_call(
    general: &General,
    floating_point: &[u64],
    code_at: impl Fn(u64) -> Option<u32>,
) -> Option<Vec<u64>> {
    let is_call = |address: u64| code_at(address) == Some(SYSTEM_CALL);
    let kept = floating_point.iter().take(32).skip(16).step_by(2);
    (is_call(general[IP]) || is_call(general[IP].wrapping_sub(4))).then(|| kept.copied().collect())
}
