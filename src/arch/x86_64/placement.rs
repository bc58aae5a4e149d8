//! Chooses the instructions to probe. The kernel emulates a few (register push, direct jump,
//! one-byte nop) and single-steps the rest, which costs 3 to 18 times as much.

use super::flow::{Body, Destination, Disassembly, writes};
use super::{ARGUMENTS, RESULT};
use iced_x86::{Code, ConditionCode, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};

/// In DWARF's order.
const REGISTERS: [Register; 16] = {
    use Register::*;
    [RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15]
};
const ALWAYS: u32 = u32::MAX;

fn number(register: Register) -> Option<usize> {
    REGISTERS.iter().position(|&known| known == register)
}

/// Prefixed forms are left out, since the kernel refuses some of them, and so is `call`, whose
/// emulation would break a shadow stack.
fn is_emulated(at: &Instruction) -> bool {
    match at.code() {
        Code::Push_r64 => at.len() == if at.op0_register() >= Register::R8 { 2 } else { 1 },
        Code::Nopd => at.len() == 1,
        Code::Jmp_rel8_64 => at.len() == 2,
        Code::Jmp_rel32_64 => at.len() == 5,
        _ => (at.is_jcc_short() && at.len() == 2) || (at.is_jcc_near() && at.len() == 6),
    }
}

/// The two registers of a 64-bit `mov`.
fn copy(at: &Instruction) -> Option<(usize, usize)> {
    (at.mnemonic() == Mnemonic::Mov).then(|| number(at.op0_register()).zip(number(at.op1_register())))?
}

/// What the instruction adds to the stack pointer, if that is known.
fn stack_change(at: &Instruction, info: &mut InstructionInfoFactory) -> Option<i64> {
    let immediate = || at.try_immediate(1).ok().map(|value| value as i64);
    match at.mnemonic() {
        Mnemonic::Push | Mnemonic::Pop if at.op0_register() != Register::RSP => {
            Some(at.stack_pointer_increment().into())
        }
        Mnemonic::Add if at.op0_register() == Register::RSP => immediate(),
        Mnemonic::Sub if at.op0_register() == Register::RSP => immediate().map(i64::wrapping_neg),
        _ => (!writes(info, at, Register::RSP)).then_some(0),
    }
}

/// Where a call is seen to begin.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spot {
    pub address: u64,
    pub emulated: bool,
    /// The register that holds each argument there.
    pub arguments: [Option<u8>; 6],
    /// How far the stack pointer has moved down.
    pub stack_distance: u16,
}

/// The first emulated instruction that every call passes exactly once, with the `needed`
/// arguments in registers; or else the entry. A return probe takes the word at the stack
/// pointer for the return address, so `with_return_probe` forbids any move of that.
pub fn entry_spot(code: &Disassembly<'_>, body: &Body, needed: &[u8], with_return_probe: bool) -> Spot {
    let emulated = body.instructions.get(&body.entry).is_some_and(is_emulated);
    let entry = Spot { address: body.entry, emulated, arguments: ARGUMENTS.map(Some), stack_distance: 0 };
    let fits = |spot: &Spot| {
        needed.iter().all(|&index| spot.arguments[usize::from(index)].is_some())
            && (spot.stack_distance == 0 || !with_return_probe)
    };
    first_emulated(code, body).filter(fits).unwrap_or(entry)
}

fn first_emulated(code: &Disassembly<'_>, body: &Body) -> Option<Spot> {
    let mut info = InstructionInfoFactory::new();
    let mut holds: [Option<usize>; 16] = std::array::from_fn(|at| ARGUMENTS.iter().position(|&n| usize::from(n) == at));
    let (mut address, mut distance) = (body.entry, 0i64);
    while address - body.entry < 200 && !body.incomplete {
        let at = body.instructions.get(&address)?;
        // No jump, and no other function, may lead into the stretch.
        if address != body.entry {
            let own = code.file.function_at(address).is_none_or(|range| range.start <= body.entry);
            (own && body.predecessors.get(&address)?.len() == 1 && !code.file.is_allocator(address)).then_some(())?;
        }
        if is_emulated(at) {
            let arguments =
                std::array::from_fn(|index| holds.iter().position(|&held| held == Some(index)).map(|n| n as u8));
            return Some(Spot { address, emulated: true, arguments, stack_distance: distance.try_into().ok()? });
        }
        // The unwinder takes these two as the caller's.
        if at.flow_control() != FlowControl::Next
            || [Register::RBX, Register::RBP].iter().any(|&r| writes(&mut info, at, r))
        {
            return None;
        }
        distance = distance.checked_sub(stack_change(at, &mut info)?)?;
        let copied = copy(at).map(|(to, from)| (to, holds[from]));
        for (held, register) in holds.iter_mut().zip(REGISTERS) {
            *held = held.filter(|_| !writes(&mut info, at, register));
        }
        if let Some((to, value)) = copied {
            holds[to] = value;
        }
        address = at.next_ip();
    }
    None
}

/// Where a call is seen to end, for functions that cannot have a return probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Exit {
    pub address: u64,
    pub emulated: bool,
    /// The register that holds the result. None if the function leaves for unknown code.
    pub result: Option<u8>,
    pub stack_distance: u16,
    /// A bit for each state of the flags in which this is the way out.
    pub when: u32,
}

pub fn exits(code: &Disassembly<'_>, body: &Body) -> Vec<Exit> {
    let mut exits = Vec::new();
    for &address in &body.returns {
        let at_return = Exit { address, emulated: false, result: Some(RESULT), stack_distance: 0, when: ALWAYS };
        let mut earlier = Vec::new();
        let found = !body.incomplete && branches_before(body, at_return, &mut earlier, &mut 200).is_some();
        exits.extend(if found { earlier } else { vec![at_return] });
    }
    for at in body.escapes.iter().filter_map(|address| body.instructions.get(address)) {
        let returns_first_argument =
            matches!(code.destination(at), Destination::Foreign("memset" | "memcpy" | "memmove"));
        let result = returns_first_argument.then_some(ARGUMENTS[0]);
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
fn branches_before(body: &Body, exit: Exit, found: &mut Vec<Exit>, budget: &mut u32) -> Option<()> {
    *budget = budget.checked_sub(1).filter(|_| exit.address != body.entry)?;
    let (mut info, wanted) = (InstructionInfoFactory::new(), usize::from(exit.result?));
    for at in body.predecessors.get(&exit.address)?.iter().map(|address| body.instructions.get(address)) {
        let at = at?;
        if at.op0_kind() == OpKind::NearBranch64 && is_emulated(at) {
            let falls_through = at.flow_control() == FlowControl::ConditionalBranch && at.next_ip() == exit.address;
            let when = if falls_through { !taken_when(at) } else { taken_when(at) };
            (at.near_branch_target() != at.next_ip()).then_some(())?;
            found.push(Exit { address: at.ip(), emulated: true, when, ..exit });
            continue;
        }
        (at.flow_control() == FlowControl::Next).then_some(())?;
        let source = match copy(at) {
            Some((to, from)) if to == wanted => from,
            _ if writes(&mut info, at, REGISTERS[wanted]) => return None,
            _ => wanted,
        };
        let stack_distance =
            i64::from(exit.stack_distance).checked_add(stack_change(at, &mut info)?)?.try_into().ok()?;
        branches_before(
            body,
            Exit { address: at.ip(), result: Some(source as u8), stack_distance, ..exit },
            found,
            budget,
        )?;
    }
    Some(())
}

/// The bits of a state are carry, parity, zero, sign and overflow, as `flag_state` packs them.
fn taken_when(jump: &Instruction) -> u32 {
    let taken = |state: &u32| {
        let [carry, parity, zero, sign, overflow] = std::array::from_fn(|bit| state >> bit & 1 == 1);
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
    (0..32).filter(taken).fold(0, |when, state| when | 1 << state)
}
