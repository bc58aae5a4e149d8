//! What a stretch of code refers to by address.

use super::instruction::{direct_target, flow};
use crate::arch::flow::Flow;
use crate::arch::{Destination, Disassembly, Reference};
use std::ops::Range;
use yaxpeax_arm::armv8::a64::Opcode;

/// `function` is the whole of one function. Its jumps within itself are left out.
pub fn references(code: &Disassembly<'_>, function: Range<u64>) -> Vec<Reference> {
    let of_destination = |to: Destination<'_>| match to {
        Destination::Here(address) | Destination::Allocator(address) => {
            Some(Reference::Function(address))
        }
        _ => None,
    };
    let of_address = |address: u64| {
        if code.is_function(address) {
            Reference::Function(address)
        } else {
            Reference::Data(address)
        }
    };
    // An address is made in two steps. This has the first, the page, for each register.
    let mut pages = [None::<u64>; 33];
    let mut found = Vec::new();
    let all = std::iter::successors(code.decode(function.start), |at| code.decode(at.next_ip()));
    for at in all.take_while(|at| at.ip() < function.end) {
        let in_page = |register: u8, offset: i64| {
            Some(pages[usize::from(register)]?.wrapping_add_signed(offset))
        };
        if direct_target(&at).is_some() {
            found.extend(of_destination(code.destination(&at)));
        } else if let Some((_, from, offset)) = at.sum().filter(|_| at.opcode == Opcode::ADD) {
            found.extend(in_page(from, offset).map(of_address));
        } else if let Some((_, address)) = at.loaded_address().filter(|_| at.opcode == Opcode::ADR)
        {
            found.push(of_address(address));
        } else if let Some(access) = at.access()
            && let Some(address) = in_page(access.base, access.offset)
        {
            let loaded = code.in_slot(address).and_then(of_destination);
            found.extend(if access.is_store {
                Some(Reference::Data(address))
            } else {
                loaded
            });
        }
        for (page, register) in pages.iter_mut().zip(0..) {
            page.take_if(|_| at.writes(register) || (flow(&at) == Flow::Call && register < 19));
        }
        if let Some((to, page)) = at.loaded_address().filter(|_| at.opcode == Opcode::ADRP) {
            pages[usize::from(to)] = Some(page);
        }
    }
    found.retain(|it| !matches!(it, Reference::Function(address) if function.contains(address)));
    found
}
