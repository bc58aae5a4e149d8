//! Chooses the instructions to probe. The kernel emulates branches, `adr` and `adrp`, and
//! single-steps most others, which takes a second trap. It refuses a few.

use super::instruction::{Instruction, direct_target, flow};
use super::{ARGUMENTS, FP, LR, RESULT};
use crate::arch::flow::Flow;
use crate::arch::{Body, Disassembly, Exit, Spot};
use yaxpeax_arm::armv8::a64::Opcode;

/// How many bytes into a function the search for an emulated instruction goes.
const MOST_ENTRY_BYTES: u64 = 200;

fn is_emulated(at: &Instruction) -> bool {
    use Opcode::*;
    matches!(
        at.opcode,
        B | BL | BR | BLR | RET | Bcc(_) | CBZ | CBNZ | TBZ | TBNZ | ADR | ADRP
    )
}

/// It steps `bti` and `paciasp`, but nothing that checks a signature, depends on its own address,
/// or is exclusive.
fn can_be_probed(at: &Instruction) -> bool {
    use Opcode::*;
    let is_refused = matches!(
        at.opcode,
        MSR | AUTIASP | AUTIBSP | AUTIAZ | AUTIBZ | AUTIA1716 | AUTIB1716
    );
    is_emulated(at)
        || (flow(at) == Flow::Next
            && !is_refused
            && at.relative_address().is_none()
            && !at.is_exclusive())
}

/// The first emulated instruction that every call passes exactly once, with the `needed` arguments
/// in registers; or else the first that can be probed.
pub fn entry_spot(code: &Disassembly<'_>, body: &Body, needed: &[u8]) -> Spot {
    let entry = Spot {
        address: body.entry,
        emulated: false,
        arguments: ARGUMENTS.map(Some),
        stack_distance: 0,
    };
    let mut spot = entry;
    let mut stepped = None;
    while let Some(at) = body.instructions.get(&spot.address) {
        if is_emulated(at) {
            return Spot {
                emulated: true,
                ..spot
            };
        }
        stepped = stepped.or(can_be_probed(at).then_some(spot));
        let Some(next) = spot_after(at, spot) else {
            break;
        };
        let has_arguments = needed
            .iter()
            .all(|&index| next.arguments[usize::from(index)].is_some());
        let is_only_way = !body.incomplete && !code.has_another_way_in(body, next.address);
        if !has_arguments || !is_only_way || next.address - body.entry >= MOST_ENTRY_BYTES {
            break;
        }
        spot = next;
    }
    stepped.unwrap_or(entry)
}

/// None if the stack could not be walked from there as if from the entry.
fn spot_after(at: &Instruction, spot: Spot) -> Option<Spot> {
    if flow(at) != Flow::Next || at.opcode == Opcode::Invalid || at.writes(FP) || at.writes(LR) {
        return None;
    }
    // An argument is followed into its copy, since its own register is the likelier to be used
    // again.
    let moved = |register: u8| match at.sum() {
        Some((to, from, 0)) if from == register && to < FP => Some(to),
        _ => (!at.writes(register)).then_some(register),
    };
    let stack_distance = i64::from(spot.stack_distance)
        .checked_sub(at.stack_change()?)?
        .try_into()
        .ok()?;
    Some(Spot {
        address: at.next_ip(),
        arguments: spot.arguments.map(|it| moved(it?)),
        stack_distance,
        ..spot
    })
}

/// The kernel emulates `ret`, so that is probed itself. It refuses `retaa`, so there it is each
/// instruction before. With `reads_memory`, an exit has to come after the function's last store.
pub fn exits(code: &Disassembly<'_>, body: &Body, reads_memory: bool) -> Vec<Exit> {
    let exit_at = |at: &Instruction, result: Option<u8>, stack_distance: i64| Exit {
        address: at.ip(),
        emulated: is_emulated(at),
        result,
        stack_distance: stack_distance.try_into().unwrap_or(0),
        when: Exit::ALWAYS,
    };
    let mut exits = Vec::new();
    for at in body
        .returns
        .iter()
        .filter_map(|address| body.instructions.get(address))
    {
        if is_emulated(at) {
            exits.push(exit_at(at, Some(RESULT), 0));
            continue;
        }
        let before = body.predecessors.get(&at.ip()).into_iter().flatten();
        for at in before.filter_map(|address| body.instructions.get(address)) {
            let result = match at.sum() {
                Some((RESULT, from, 0)) if from < FP => Some(from),
                _ => (!at.writes(RESULT) && matches!(flow(at), Flow::Next | Flow::Jump))
                    .then_some(RESULT),
            };
            exits.push(exit_at(at, result, at.stack_change().unwrap_or(0)));
        }
    }
    for at in body
        .escapes
        .iter()
        .filter_map(|address| body.instructions.get(address))
    {
        let is_sure = flow(at) == Flow::Jump && direct_target(at).is_some();
        exits.push(exit_at(
            at,
            (is_sure && !reads_memory && code.returns_first_argument(at)).then_some(ARGUMENTS[0]),
            0,
        ));
    }
    exits
}
