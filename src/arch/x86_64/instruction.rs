//! What the code that follows a function has to know of an instruction.

use crate::arch::flow::{Disassembly, Flow};
pub use iced_x86::Instruction;
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};

/// In DWARF's order.
pub(super) const REGISTERS: [Register; 16] = {
    use Register::*;
    [
        RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15,
    ]
};

/// The DWARF number of a 64-bit general register.
pub(super) fn number(register: Register) -> Option<usize> {
    REGISTERS.iter().position(|&known| known == register)
}

/// What the instruction adds to the stack pointer, if that is known.
pub(super) fn stack_change(at: &Instruction, info: &mut InstructionInfoFactory) -> Option<i64> {
    let immediate = || at.try_immediate(1).ok().map(|value| value as i64);
    match at.mnemonic() {
        Mnemonic::Push | Mnemonic::Pop if at.op0_register() != Register::RSP => {
            Some(at.stack_pointer_increment().into())
        }
        Mnemonic::Add if at.op0_register() == Register::RSP => immediate(),
        Mnemonic::Sub if at.op0_register() == Register::RSP => immediate().map(i64::wrapping_neg),
        _ if writes(info, at, Register::RSP) => None,
        _ => Some(0),
    }
}

pub fn decode(bytes: &[u8], address: u64) -> Option<Instruction> {
    Some(Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode())
        .filter(|at| !at.is_invalid())
}

pub fn flow(at: &Instruction) -> Flow {
    match at.flow_control() {
        FlowControl::Return => Flow::Return,
        FlowControl::Exception | FlowControl::Interrupt => Flow::Stop,
        FlowControl::Call | FlowControl::IndirectCall if at.mnemonic() == Mnemonic::Call => {
            Flow::Call
        }
        FlowControl::Call => Flow::SystemCall,
        FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => Flow::Jump,
        FlowControl::ConditionalBranch => Flow::Branch,
        _ if at.mnemonic() == Mnemonic::Hlt => Flow::Stop,
        _ => Flow::Next,
    }
}

/// Whether the next instruction in memory can be the next to run.
pub fn goes_on(at: &Instruction) -> bool {
    !matches!(flow(at), Flow::Return | Flow::Jump | Flow::Stop)
}

pub fn direct_target(at: &Instruction) -> Option<u64> {
    (at.op0_kind() == OpKind::NearBranch64).then(|| at.near_branch_target())
}

/// The address that it gives relative to its own.
pub fn reference(at: &Instruction) -> Option<u64> {
    direct_target(at).or(at
        .is_ip_rel_memory_operand()
        .then(|| at.ip_rel_memory_address()))
}

/// DWARF's number for the register, if this is a call of what one points to.
pub fn called_register(at: &Instruction) -> Option<u8> {
    let number = number(at.op0_register()).filter(|_| at.code() == Code::Call_rm64)?;
    Some(number as u8)
}

/// Whether an indirect call may have to land on it.
pub fn is_landing_pad(at: &Instruction) -> bool {
    at.code() == Code::Endbr64
}

/// The fixed place from which it takes an address.
pub fn slot_of(_code: &Disassembly<'_>, at: &Instruction) -> Option<u64> {
    at.is_ip_rel_memory_operand()
        .then(|| at.ip_rel_memory_address())
}

/// The indirect jump, if the code at the address is no more than that.
pub fn linkage_jump(code: &Disassembly<'_>, address: u64) -> Option<Instruction> {
    code.first_real(address)
        .filter(|first| first.flow_control() == FlowControl::IndirectBranch)
}

pub fn jumps_by_table(_code: &Disassembly<'_>, previous: &Instruction, jump: &Instruction) -> bool {
    is_table_jump(previous, jump)
}

pub fn stores(at: &Instruction) -> Vec<iced_x86::UsedMemory> {
    let is_store = |memory: &&iced_x86::UsedMemory| {
        !matches!(memory.access(), OpAccess::Read | OpAccess::NoMemAccess)
    };
    InstructionInfoFactory::new()
        .info(at)
        .used_memory()
        .iter()
        .filter(is_store)
        .copied()
        .collect()
}

pub fn is_padding(at: &Instruction) -> bool {
    matches!(at.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
}

pub fn writes(info: &mut InstructionInfoFactory, at: &Instruction, register: Register) -> bool {
    info.info(at).used_registers().iter().any(|used| {
        used.register().full_register() == register
            && !matches!(
                used.access(),
                OpAccess::Read | OpAccess::CondRead | OpAccess::None | OpAccess::NoMemAccess
            )
    })
}

/// Compilers emit a switch as `add reg, base; jmp reg`, or as `jmp [table + reg * 8]`.
pub fn is_table_jump(previous: &Instruction, jump: &Instruction) -> bool {
    let added =
        previous.mnemonic() == Mnemonic::Add && previous.op0_register() == jump.op0_register();
    (added && jump.op0_register() != Register::None)
        || (jump.memory_index_scale() == 8 && jump.memory_base() == Register::None)
}
