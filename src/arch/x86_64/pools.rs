//! What the stub needs to get in front of a runtime's pools: glue that a function pointer can lead
//! to, and the branches at which a free list is found to be full.

use super::glue::Assembler;
use super::instruction::{REGISTERS, direct_target, flow, writes};
use crate::arch::flow::Flow;
use crate::arch::{CapacityTest, HookSpec, Jump, Routines};
use anyhow::Result;
use iced_x86::{
    Code, ConditionCode, Decoder, DecoderOptions, Instruction, InstructionInfoFactory,
    MemoryOperand, Mnemonic, OpKind, Register,
};

/// How many other instructions a compiler may put between a load, its comparison and the branch.
const MOST_BETWEEN: usize = 2;

/// The code to put at `address`, and the place in it that the pointer is to lead to.
pub fn hook_glue(spec: &HookSpec, routines: &Routines, address: u64) -> Result<(Vec<u8>, u64)> {
    let mut code = Assembler::at(address);
    code.emit(Instruction::with1(Code::Pushq_imm32, spec.index as i32)?)?;
    code.branch(Code::Jmp_rel32_64, routines.intercept)?;
    code.align();
    let entry = code.here();
    code.emit(Instruction::with(Code::Endbr64))?;
    // A call through a pointer keeps nothing in r10 or r11.
    let register = |number: u8| REGISTERS[usize::from(number)];
    let copy = |number| Instruction::with2(Code::Mov_r64_rm64, Register::R10, register(number));
    match (spec.pointer, spec.size) {
        (Some(pointer), None) => {
            code.emit(copy(pointer)?)?;
            code.branch(Code::Call_rel32_64, routines.filter)?;
            code.branch(Code::Jae_rel32_64, address)?;
        }
        (None, Some(size)) => {
            let bytes = Register::R10;
            code.emit(copy(size)?)?;
            if let Some(count) = spec.count.map(register) {
                code.emit(Instruction::with2(Code::Imul_r64_rm64, bytes, count)?)?;
            }
            // An empty request wraps round, since that goes to malloc too.
            let less_one = MemoryOperand::with_base_displ(bytes, -1);
            code.emit(Instruction::with2(Code::Lea_r64_m, bytes, less_one)?)?;
            let largest = spec.largest as i32;
            code.emit(Instruction::with2(Code::Cmp_rm64_imm32, bytes, largest)?)?;
            code.branch(Code::Jae_rel32_64, spec.function)?;
            code.check(routines.count, size, spec.count, address)?;
        }
        _ => code.branch(Code::Jmp_rel32_64, address)?,
    }
    code.branch(Code::Jmp_rel32_64, spec.function)?;
    code.align();
    Ok((code.into_bytes(), entry))
}

/// Every place in one function at which a number from memory is compared with a constant, to branch
/// on which is greater.
pub fn capacity_tests(bytes: &[u8], start: u64) -> Vec<CapacityTest> {
    let all: Vec<Instruction> = Decoder::with_ip(64, bytes, start, DecoderOptions::NONE)
        .into_iter()
        .take_while(|at| !at.is_invalid())
        .collect();
    let mut info = InstructionInfoFactory::new();
    let test_at = |index: usize| {
        let comparison = &all[index];
        let constant = (comparison.mnemonic() == Mnemonic::Cmp)
            .then(|| comparison.try_immediate(1).ok())??;
        let load = load_for(comparison, &all[..index], &mut info)?;
        let branch = branch_after(&all[index + 1..])?;
        let (capacity, is_full_if_taken) = match branch.condition_code() {
            ConditionCode::g | ConditionCode::a => (constant.checked_add(1)?, true),
            ConditionCode::le | ConditionCode::be => (constant.checked_add(1)?, false),
            ConditionCode::ge | ConditionCode::ae => (constant, true),
            ConditionCode::l | ConditionCode::b => (constant, false),
            _ => return None,
        };
        let original = &bytes[(branch.ip() - start) as usize..][..branch.len()];
        Some(CapacityTest {
            start: load.ip(),
            field: load.memory_displacement64(),
            capacity,
            as_if_full: Jump {
                address: branch.ip(),
                bytes: unconditional(original, is_full_if_taken)?,
                original: original.to_vec(),
            },
        })
    };
    (0..all.len()).filter_map(test_at).collect()
}

/// The instruction that reads what is compared, from an address in a register.
fn load_for<'a>(
    comparison: &'a Instruction,
    before: &'a [Instruction],
    info: &mut InstructionInfoFactory,
) -> Option<&'a Instruction> {
    let load = if comparison.op0_kind() == OpKind::Memory {
        comparison
    } else {
        let compared = comparison.op0_register().full_register();
        let nearest = before.iter().rev().take(MOST_BETWEEN + 1);
        nearest
            .take_while(|at| flow(at) == Flow::Next)
            .find(|at| writes(info, at, compared))
            .filter(|at| matches!(at.mnemonic(), Mnemonic::Mov | Mnemonic::Movsxd))
            .filter(|at| at.op1_kind() == OpKind::Memory)?
    };
    let base = load.memory_base();
    let is_field = base.is_gpr64() && base != Register::RSP;
    (is_field && load.memory_size().size() >= 4).then_some(load)
}

fn branch_after(after: &[Instruction]) -> Option<&Instruction> {
    let uses_flags = |at: &&Instruction| at.rflags_modified() | at.rflags_read() != 0;
    let mut nearest = after.iter().take(MOST_BETWEEN + 1);
    nearest
        .find(|at| uses_flags(at) || flow(at) != Flow::Next)
        .filter(|at| flow(at) == Flow::Branch && direct_target(at).is_some())
}

/// One instruction of the same length, so that a thread can be anywhere when it goes in.
fn unconditional(branch: &[u8], is_taken: bool) -> Option<Vec<u8>> {
    Some(match (branch, is_taken) {
        ([0x70..=0x7f, distance], true) => vec![0xeb, *distance],
        ([0x70..=0x7f, _], false) => vec![0x66, 0x90],
        // The prefix has no effect on a jump.
        ([0x0f, 0x80..=0x8f, distance @ ..], true) => [&[0x40, 0xe9], distance].concat(),
        ([0x0f, 0x80..=0x8f, ..], false) => vec![0x66, 0x0f, 0x1f, 0x44, 0, 0],
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// mov ecx, [rax + 0xe18]
    const LOAD: &[u8] = &[0x8b, 0x88, 0x18, 0x0e, 0, 0];
    /// cmp ecx, 99
    const COMPARE: &[u8] = &[0x83, 0xf9, 99];

    fn found(parts: &[&[u8]]) -> Vec<(u64, u64, Vec<u8>)> {
        let tests = capacity_tests(&parts.concat(), 0x1000).into_iter();
        tests
            .map(|it| (it.field, it.capacity, it.as_if_full.bytes))
            .collect()
    }

    #[test]
    fn each_kind_of_branch_is_sent_the_way_of_a_full_list() {
        for (branch, capacity, replacement) in [
            (&[0x7f, 9][..], 100, &[0xeb, 9][..]),
            (&[0x76, 9], 100, &[0x66, 0x90]),
            (&[0x7d, 9], 99, &[0xeb, 9]),
            (&[0x0f, 0x87, 1, 2, 3, 4], 100, &[0x40, 0xe9, 1, 2, 3, 4]),
            (
                &[0x0f, 0x8c, 1, 2, 3, 4],
                99,
                &[0x66, 0x0f, 0x1f, 0x44, 0, 0],
            ),
        ] {
            let expected = (0xe18, capacity, replacement.to_vec());
            assert_eq!(found(&[LOAD, COMPARE, branch]), [expected]);
        }
    }

    #[test]
    fn a_branch_on_anything_else_is_left_alone() {
        let above: &[u8] = &[0x7f, 9];
        let increment: &[u8] = &[0xff, 0xc1];
        let call: &[u8] = &[0xe8, 0, 0, 0, 0];
        let equal: &[u8] = &[0x74, 9];
        assert_eq!(found(&[LOAD, increment, COMPARE, above]), []);
        assert_eq!(found(&[LOAD, call, COMPARE, above]), []);
        assert_eq!(found(&[LOAD, COMPARE, increment, above]), []);
        assert_eq!(found(&[LOAD, COMPARE, equal]), []);
    }
}
