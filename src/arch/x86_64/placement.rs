//! Chooses the instructions to probe. The kernel emulates a few (register push, direct jump,
//! one-byte nop) and single-steps the rest, which costs 3 to 18 times as much.

use super::instruction::{REGISTERS, number, stack_change, stores, writes};
use super::{ARGUMENTS, RESULT};
use crate::arch::{Body, Disassembly, Exit, Spot};
use iced_x86::{
    Code, ConditionCode, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind,
    Register,
};

/// How many bytes into a function the search for an emulated instruction goes.
const MOST_ENTRY_BYTES: u64 = 200;
/// How many instructions the walk back from one return may visit.
const MOST_STEPS_BACK: u32 = 200;

/// Prefixed forms are left out, since the kernel refuses some of them, and so is `call`, whose
/// emulation would break a shadow stack.
fn is_emulated(at: &Instruction) -> bool {
    match at.code() {
        Code::Push_r64 => {
            at.len()
                == if at.op0_register() >= Register::R8 {
                    2
                } else {
                    1
                }
        }
        Code::Nopd => at.len() == 1,
        Code::Jmp_rel8_64 => at.len() == 2,
        Code::Jmp_rel32_64 => at.len() == 5,
        _ => (at.is_jcc_short() && at.len() == 2) || (at.is_jcc_near() && at.len() == 6),
    }
}

/// A 64-bit `mov` between two registers, by their DWARF numbers.
struct RegisterCopy {
    to: usize,
    from: usize,
}

fn register_copy(at: &Instruction) -> Option<RegisterCopy> {
    if at.mnemonic() != Mnemonic::Mov {
        return None;
    }
    Some(RegisterCopy {
        to: number(at.op0_register())?,
        from: number(at.op1_register())?,
    })
}

/// The first emulated instruction that every call passes exactly once, with the `needed`
/// arguments in registers; or else the entry.
pub fn entry_spot(code: &Disassembly<'_>, body: &Body, needed: &[u8]) -> Spot {
    let emulated = body.instructions.get(&body.entry).is_some_and(is_emulated);
    let entry = Spot {
        address: body.entry,
        emulated,
        arguments: ARGUMENTS.map(Some),
        stack_distance: 0,
    };
    let fits = |spot: &Spot| {
        needed
            .iter()
            .all(|&index| spot.arguments[usize::from(index)].is_some())
    };
    first_emulated(code, body).filter(fits).unwrap_or(entry)
}

/// Steps through the straight code at the function's start, and tracks where the arguments move to.
fn first_emulated(code: &Disassembly<'_>, body: &Body) -> Option<Spot> {
    if body.incomplete {
        return None;
    }
    let mut info = InstructionInfoFactory::new();
    // For each register, the index of the argument that it holds.
    let mut argument_in: [Option<usize>; 16] = [None; 16];
    for (argument, register) in ARGUMENTS.into_iter().enumerate() {
        argument_in[usize::from(register)] = Some(argument);
    }
    let mut address = body.entry;
    let mut stack_distance = 0i64;
    while address - body.entry < MOST_ENTRY_BYTES {
        let at = body.instructions.get(&address)?;
        if address != body.entry && code.has_another_way_in(body, address) {
            return None;
        }
        if is_emulated(at) {
            let register_of = |argument| argument_in.iter().position(|&it| it == Some(argument));
            let arguments = std::array::from_fn(|argument| {
                register_of(argument).map(|register| register as u8)
            });
            return Some(Spot {
                address,
                emulated: true,
                arguments,
                stack_distance: stack_distance.try_into().ok()?,
            });
        }
        if at.flow_control() != FlowControl::Next {
            return None;
        }
        // The unwinder takes these two registers at the probe for the caller's, so they must not
        // have changed.
        if writes(&mut info, at, Register::RBX) || writes(&mut info, at, Register::RBP) {
            return None;
        }
        stack_distance = stack_distance.checked_sub(stack_change(at, &mut info)?)?;
        track_arguments(&mut argument_in, at, &mut info);
        address = at.next_ip();
    }
    None
}

/// A copy takes an argument along to another register. Any other write to a register loses what it
/// held.
fn track_arguments(
    argument_in: &mut [Option<usize>; 16],
    at: &Instruction,
    info: &mut InstructionInfoFactory,
) {
    let before = *argument_in;
    for (argument, register) in argument_in.iter_mut().zip(REGISTERS) {
        if argument.is_some() && writes(info, at, register) {
            *argument = None;
        }
    }
    if let Some(RegisterCopy { to, from }) = register_copy(at) {
        argument_in[to] = before[from];
    }
}

/// The kernel does not emulate `ret`, so each is replaced by the branches that lead to it, where
/// that can be done. With `reads_memory`, an exit has to come after the function's last store.
pub fn exits(code: &Disassembly<'_>, body: &Body, reads_memory: bool) -> Vec<Exit> {
    let mut exits = Vec::new();
    for &address in &body.returns {
        let at_return = Exit {
            address,
            emulated: false,
            result: Some(RESULT),
            stack_distance: 0,
            when: Exit::ALWAYS,
        };
        let mut steps_left = MOST_STEPS_BACK;
        let branches = if body.incomplete {
            None
        } else {
            branches_before(body, at_return, reads_memory, &mut steps_left)
        };
        match branches {
            Some(branches) => exits.extend(branches),
            None => exits.push(at_return),
        }
    }
    for at in body
        .escapes
        .iter()
        .filter_map(|address| body.instructions.get(address))
    {
        let result = (code.returns_first_argument(at) && !reads_memory).then_some(ARGUMENTS[0]);
        exits.push(Exit {
            address: at.ip(),
            emulated: is_emulated(at),
            result,
            stack_distance: 0,
            when: taken_when(at),
        });
    }
    exits
}

/// Walks back along every path to the last branch, by which time the result must be in a register.
/// None if any path has no such branch, because a call that took that path would never be seen to
/// end.
fn branches_before(
    body: &Body,
    exit: Exit,
    reads_memory: bool,
    steps_left: &mut u32,
) -> Option<Vec<Exit>> {
    if *steps_left == 0 || exit.address == body.entry {
        return None;
    }
    *steps_left -= 1;
    let mut branches = Vec::new();
    // Nothing leads to the start of an exception's handler.
    for address in body
        .predecessors
        .get(&exit.address)
        .filter(|all| !all.is_empty())?
    {
        let at = body.instructions.get(address)?;
        if at.op0_kind() == OpKind::NearBranch64 && is_emulated(at) {
            branches.push(exit_at_branch(at, exit)?);
        } else if reads_memory && !stores(at).is_empty() {
            return None;
        } else {
            branches.extend(branches_before(
                body,
                step_back(at, exit)?,
                reads_memory,
                steps_left,
            )?);
        }
    }
    Some(branches)
}

/// Moves an exit to the branch that leads to it, with the states of the flags in which it does.
fn exit_at_branch(branch: &Instruction, exit: Exit) -> Option<Exit> {
    // A branch to the next instruction leads there both ways.
    if branch.near_branch_target() == branch.next_ip() {
        return None;
    }
    let falls_through =
        branch.flow_control() == FlowControl::ConditionalBranch && branch.next_ip() == exit.address;
    let when = if falls_through {
        !taken_when(branch)
    } else {
        taken_when(branch)
    };
    Some(Exit {
        address: branch.ip(),
        emulated: true,
        when,
        ..exit
    })
}

/// Moves an exit back over one instruction. None if the result or the depth of the stack is not
/// known before it.
fn step_back(at: &Instruction, exit: Exit) -> Option<Exit> {
    if at.flow_control() != FlowControl::Next {
        return None;
    }
    let mut info = InstructionInfoFactory::new();
    let result = usize::from(exit.result?);
    let result_before = match register_copy(at) {
        Some(RegisterCopy { to, from }) if to == result => from,
        _ if writes(&mut info, at, REGISTERS[result]) => return None,
        _ => result,
    };
    let stack_distance = i64::from(exit.stack_distance)
        .checked_add(stack_change(at, &mut info)?)?
        .try_into()
        .ok()?;
    Some(Exit {
        address: at.ip(),
        result: Some(result_before as u8),
        stack_distance,
        ..exit
    })
}

/// A bit for each of the 32 states of the flags in which the jump is taken. The bits of a state are
/// carry, parity, zero, sign and overflow, as `flag_state` in BPF packs them.
fn taken_when(jump: &Instruction) -> u32 {
    let taken = |state: &u32| {
        let [carry, parity, zero, sign, overflow] =
            std::array::from_fn(|bit| state >> bit & 1 == 1);
        match jump.condition_code() {
            ConditionCode::None => true,
            ConditionCode::o => overflow,
            ConditionCode::no => !overflow,
            ConditionCode::b => carry,
            ConditionCode::ae => !carry,
            ConditionCode::e => zero,
            ConditionCode::ne => !zero,
            ConditionCode::be => carry || zero,
            ConditionCode::a => !carry && !zero,
            ConditionCode::s => sign,
            ConditionCode::ns => !sign,
            ConditionCode::p => parity,
            ConditionCode::np => !parity,
            ConditionCode::l => sign != overflow,
            ConditionCode::ge => sign == overflow,
            ConditionCode::le => zero || sign != overflow,
            ConditionCode::g => !zero && sign == overflow,
        }
    };
    (0..32)
        .filter(taken)
        .fold(0, |when, state| when | 1 << state)
}
