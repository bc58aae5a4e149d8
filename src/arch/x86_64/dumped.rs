//! A thread's registers, as a core file has them.

use super::Cursor;
use object::elf;

pub const MACHINE: elf::Machine = elf::EM_X86_64;

/// In the order of `user_regs_struct`.
pub type General = [u64; 27];

const BP: usize = 4;
const BX: usize = 5;
const CALL_NUMBER: usize = 15;
const IP: usize = 16;
const SP: usize = 19;
const FS_BASE: usize = 21;
const GS_BASE: usize = 22;

pub fn cursor(general: &General) -> Cursor {
    Cursor {
        ip: general[IP],
        sp: general[SP],
        bp: general[BP],
        bx: general[BX],
    }
}

/// Here it has no note of its own.
pub fn thread_pointer(general: &General, _own_note: &[u64]) -> u64 {
    general[FS_BASE]
}

/// Those that could hold a pointer.
pub fn general_words(general: &General) -> Vec<u64> {
    let others = [SP, FS_BASE, GS_BASE].map(|index| general[index]);
    [&general[..CALL_NUMBER], &others].concat()
}

/// For a thread that is in a system call.
pub fn call_number(general: &General) -> i64 {
    general[CALL_NUMBER] as i64
}

/// If the thread is in a system call: the vector registers' words that an ordinary call would keep.
pub fn vectors_across_call(
    general: &General,
    _floating_point: &[u64],
    _code_at: impl Fn(u64) -> Option<u32>,
) -> Option<Vec<u64>> {
    (general[CALL_NUMBER] as i64 >= 0).then(Vec::new)
}
