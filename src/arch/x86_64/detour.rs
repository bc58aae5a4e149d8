//! Leads a program's copy of a function's first instructions past a breakpoint that is in it.

use super::instruction::{decode, direct_target};
use iced_x86::{BlockEncoder, BlockEncoderOptions, Code, Instruction, InstructionBlock};

/// Whether the first instruction does the same at any address.
pub fn runs_anywhere(code: &[u8]) -> bool {
    decode(code, 0).is_some_and(|at| direct_target(&at).is_none() && !at.is_ip_rel_memory_operand())
}

/// Code for `place` that does what `code` did at `original`, up to the first instruction that begins
/// at or after `resume`, and goes on there. Whoever made the copy took the breakpoint for a whole
/// instruction, so nothing in the copy after it can be trusted, and `_copy` is not returned to.
pub fn detour(code: &[u8], original: u64, resume: u64, _copy: u64, place: u64) -> Option<Vec<u8>> {
    let mut moved = Vec::new();
    let mut next = original;
    while next < resume {
        let at = decode(code.get((next - original) as usize..)?, next)?;
        next = at.next_ip();
        moved.push(at);
    }
    moved.push(Instruction::with_branch(Code::Jmp_rel32_64, next).ok()?);
    let block = InstructionBlock::new(&moved, place);
    let encoded = BlockEncoder::encode(64, block, BlockEncoderOptions::NONE).ok()?;
    Some(encoded.code_buffer)
}

/// The shortest jump of five bytes or more that gets there.
pub fn any_jump(from: u64, to: u64) -> Option<Vec<u8>> {
    const NEAR: [u8; 1] = [0xe9];
    const THROUGH_NEXT_WORD: [u8; 6] = [0xff, 0x25, 0, 0, 0, 0];
    Some(match i32::try_from(to.wrapping_sub(from + 5) as i64) {
        Ok(distance) => [&NEAR[..], &distance.to_le_bytes()].concat(),
        Err(_) => [&THROUGH_NEXT_WORD[..], &to.to_le_bytes()].concat(),
    })
}
