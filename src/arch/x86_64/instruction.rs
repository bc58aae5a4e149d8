//! What the code that follows a function has to know of an instruction.

use crate::arch::flow::{Disassembly, Flow};
pub use iced_x86::Instruction;
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

pub fn decode(bytes: &[u8], address: u64) -> Option<Instruction> {
    Some(Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode()).filter(|at| !at.is_invalid())
}

pub fn flow(at: &Instruction) -> Flow {
    match at.flow_control() {
        FlowControl::Return => Flow::Return,
        FlowControl::Exception | FlowControl::Interrupt => Flow::Stop,
        FlowControl::Call | FlowControl::IndirectCall if at.mnemonic() == Mnemonic::Call => Flow::Call,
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
    direct_target(at).or(at.is_ip_rel_memory_operand().then(|| at.ip_rel_memory_address()))
}

/// DWARF's number for the register, if this is a call of what one points to.
pub fn called_register(at: &Instruction) -> Option<u8> {
    let number = super::placement::number(at.op0_register()).filter(|_| at.code() == Code::Call_rm64)?;
    Some(number as u8)
}

/// Whether an indirect call may have to land on it.
pub fn is_landing_pad(at: &Instruction) -> bool {
    at.code() == Code::Endbr64
}

/// The fixed place from which it takes an address.
pub fn slot_of(_code: &Disassembly<'_>, at: &Instruction) -> Option<u64> {
    at.is_ip_rel_memory_operand().then(|| at.ip_rel_memory_address())
}

/// The indirect jump, if the code at the address is no more than that.
pub fn linkage_jump(code: &Disassembly<'_>, address: u64) -> Option<Instruction> {
    code.first_real(address).filter(|first| first.flow_control() == FlowControl::IndirectBranch)
}

pub fn jumps_by_table(_code: &Disassembly<'_>, previous: &Instruction, jump: &Instruction) -> bool {
    is_table_jump(previous, jump)
}

pub fn writes(info: &mut InstructionInfoFactory, at: &Instruction, register: Register) -> bool {
    info.info(at).used_registers().iter().any(|used| {
        used.register().full_register() == register
            && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead | OpAccess::None | OpAccess::NoMemAccess)
    })
}

/// Compilers emit a switch as `add reg, base; jmp reg`, or as `jmp [table + reg * 8]`.
pub fn is_table_jump(previous: &Instruction, jump: &Instruction) -> bool {
    let added = previous.mnemonic() == Mnemonic::Add && previous.op0_register() == jump.op0_register();
    (added && jump.op0_register() != Register::None)
        || (jump.memory_index_scale() == 8 && jump.memory_base() == Register::None)
}
