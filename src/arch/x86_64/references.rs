//! What a stretch of code refers to by address.

use crate::arch::{Destination, Disassembly, Reference};
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind};
use std::ops::Range;

/// `function` is the whole of one function. Its jumps within itself are left out.
pub fn references(code: &Disassembly<'_>, function: Range<u64>) -> Vec<Reference> {
    let mut info = InstructionInfoFactory::new();
    let all = std::iter::successors(code.decode(function.start), |at| code.decode(at.next_ip()));
    let all = all
        .take_while(|at| at.ip() < function.end)
        .filter_map(|at| reference(code, &at, &mut info));
    all.filter(|it| !matches!(it, Reference::Function(address) if function.contains(address)))
        .collect()
}

fn reference(
    code: &Disassembly<'_>,
    at: &Instruction,
    info: &mut InstructionInfoFactory,
) -> Option<Reference> {
    let to = if at.op0_kind() == OpKind::NearBranch64 {
        Some(code.destination(at))
    } else {
        code.through_slot(at)
    };
    if let Some(Destination::Here(address) | Destination::Allocator(address)) = to {
        return Some(Reference::Function(address));
    }
    if !at.is_ip_rel_memory_operand() || at.flow_control() != FlowControl::Next {
        return None;
    }
    let address = at.ip_rel_memory_address();
    if at.mnemonic() == Mnemonic::Lea {
        return Some(if code.is_function(address) {
            Reference::Function(address)
        } else {
            Reference::Data(address)
        });
    }
    let is_written = info
        .info(at)
        .used_memory()
        .iter()
        .any(|used| used.access() != OpAccess::Read);
    is_written.then_some(Reference::Data(address))
}
