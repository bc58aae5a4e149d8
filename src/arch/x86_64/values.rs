//! Runs a function on paper, along every path, to learn what it calls, with which arguments, and what it returns.
//! It follows the registers, and one word of the stack. Whatever else passes through memory is unknown.

use super::flow::{Destination, Disassembly, is_table_jump, writes};
use super::placement::REGISTERS;
use super::{ARGUMENTS, RESULT};
use foldhash::HashSet;
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

const MOST_STEPS: usize = 20_000;
/// The DWARF numbers of the registers that a call may change.
const CALLER_SAVED: [usize; 9] = [0, 1, 2, 4, 5, 8, 9, 10, 11];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Value<'a> {
    Unknown,
    Zero,
    /// One of the function's own arguments, from 0.
    Argument(u8),
    Function(Destination<'a>),
}

type Registers<'a> = [Value<'a>; 16];

/// The offset from the stack pointer of the word that was last cleared. Unoptimised code returns null by way of one.
type Cleared = Option<u64>;

/// A call, or a jump that may be to another function.
pub struct Transfer<'a> {
    pub to: Destination<'a>,
    pub is_call: bool,
    pub arguments: [Value<'a>; 6],
}

#[derive(Default)]
pub struct Outcome<'a> {
    /// What the paths that came to their end return.
    pub results: HashSet<Value<'a>>,
    /// Which of its arguments any instruction reads.
    pub reads: [bool; 6],
}

/// `goes_on` says whether a path is to be followed past a transfer. None if some path cannot be followed.
pub fn run_on_paper<'a>(
    code: &Disassembly<'a>,
    entry: u64,
    mut goes_on: impl FnMut(&Transfer<'a>) -> bool,
) -> Option<Outcome<'a>> {
    let mut start = [Value::Unknown; 16];
    for (register, index) in ARGUMENTS.into_iter().zip(0..) {
        start[usize::from(register)] = Value::Argument(index);
    }
    let (mut outcome, mut seen, mut info) = (Outcome::default(), HashSet::default(), InstructionInfoFactory::new());
    let mut pending = vec![(entry, start, None, Instruction::default())];
    while let Some((address, mut registers, cleared, previous)) = pending.pop() {
        if !seen.insert((address, registers, cleared)) {
            continue;
        }
        let at = code.decode(address).filter(|_| seen.len() < MOST_STEPS)?;
        note_reads(&at, &registers, &mut outcome, &mut info);
        match at.flow_control() {
            FlowControl::Return => {
                outcome.results.insert(registers[usize::from(RESULT)]);
            }
            FlowControl::Exception | FlowControl::Interrupt => {}
            FlowControl::Call | FlowControl::IndirectCall => {
                let is_syscall = at.mnemonic() != Mnemonic::Call;
                if (is_syscall || goes_on(&transfer(code, &at, &registers))) && !code.ends_function(&at) {
                    for register in CALLER_SAVED {
                        registers[register] = Value::Unknown;
                    }
                    pending.push((at.next_ip(), registers, None, at));
                }
            }
            FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => {
                let jump = transfer(code, &at, &registers);
                match jump.to {
                    Destination::Unknown if is_table_jump(&previous, &at) => return None,
                    _ if !goes_on(&jump) => {}
                    Destination::Here(target) => pending.push((target, registers, cleared, at)),
                    _ => {
                        outcome.results.insert(Value::Unknown);
                    }
                }
                if at.flow_control() == FlowControl::ConditionalBranch {
                    pending.push((at.next_ip(), registers, cleared, at));
                }
            }
            _ => {
                if is_conditional_move(&at) {
                    pending.push((at.next_ip(), registers, cleared, at));
                }
                let next = after(code, &at, registers, cleared, &mut info);
                pending.push((at.next_ip(), next, cleared_after(&at, &registers, cleared, &mut info), at));
            }
        }
    }
    Some(outcome)
}

fn number(register: Register) -> Option<usize> {
    REGISTERS.iter().position(|&known| known == register.full_register())
}

fn is_conditional_move(at: &Instruction) -> bool {
    (Mnemonic::Cmova..=Mnemonic::Cmovs).contains(&at.mnemonic())
}

fn note_reads(
    at: &Instruction,
    registers: &Registers<'_>,
    outcome: &mut Outcome<'_>,
    info: &mut InstructionInfoFactory,
) {
    // A push of an unused register only aligns the stack.
    if at.mnemonic() == Mnemonic::Push {
        return;
    }
    for used in info.info(at).used_registers() {
        if matches!(used.access(), OpAccess::Read | OpAccess::CondRead | OpAccess::ReadWrite)
            && let Some(Value::Argument(index)) = number(used.register()).map(|register| registers[register])
        {
            outcome.reads[usize::from(index)] = true;
        }
    }
}

fn transfer<'a>(code: &Disassembly<'a>, at: &Instruction, registers: &Registers<'a>) -> Transfer<'a> {
    let to = match number(at.op0_register()).map(|register| registers[register]) {
        Some(Value::Function(to)) => to,
        _ => code.destination(at),
    };
    let arguments = ARGUMENTS.map(|register| registers[usize::from(register)]);
    Transfer { to, is_call: at.mnemonic() == Mnemonic::Call, arguments }
}

fn stack_word(at: &Instruction) -> Option<u64> {
    let is_word =
        at.memory_base() == Register::RSP && at.memory_index() == Register::None && at.memory_size().size() == 8;
    is_word.then(|| at.memory_displacement64())
}

fn cleared_after(
    at: &Instruction,
    registers: &Registers<'_>,
    cleared: Cleared,
    info: &mut InstructionInfoFactory,
) -> Cleared {
    let stores_zero = at.mnemonic() == Mnemonic::Mov
        && at.op0_kind() == OpKind::Memory
        && (matches!(at.try_immediate(1), Ok(0))
            || number(at.op1_register()).is_some_and(|it| registers[it] == Value::Zero));
    if stores_zero {
        return stack_word(at);
    }
    let stores = info.info(at).used_memory().iter().any(|used| used.access() != OpAccess::Read);
    if stores || writes(info, at, Register::RSP) { None } else { cleared }
}

/// The registers after an instruction. A conditional move is taken to happen.
fn after<'a>(
    code: &Disassembly<'a>,
    at: &Instruction,
    before: Registers<'a>,
    cleared: Cleared,
    info: &mut InstructionInfoFactory,
) -> Registers<'a> {
    let mut registers = before;
    for (value, register) in registers.iter_mut().zip(REGISTERS) {
        if *value != Value::Unknown && writes(info, at, register) {
            *value = Value::Unknown;
        }
    }
    // A write to 32 bits of a register clears the rest, and a narrower one does not.
    if let Some(to) = number(at.op0_register())
        && at.op0_register().size() >= 4
        && let Some(value) = value_written(code, at, &before, cleared)
    {
        registers[to] = value;
    }
    registers
}

fn value_written<'a>(
    code: &Disassembly<'a>,
    at: &Instruction,
    before: &Registers<'a>,
    cleared: Cleared,
) -> Option<Value<'a>> {
    let function_at = |address| code.is_function(address).then(|| Value::Function(code.destination_at(address)));
    if at.mnemonic() == Mnemonic::Xor && at.op0_register() == at.op1_register() {
        return Some(Value::Zero);
    }
    if at.mnemonic() == Mnemonic::Lea && at.is_ip_rel_memory_operand() {
        return function_at(at.ip_rel_memory_address());
    }
    if at.mnemonic() != Mnemonic::Mov && !is_conditional_move(at) {
        return None;
    }
    match at.op1_kind() {
        OpKind::Register => {
            let value = before[number(at.op1_register())?];
            let is_cut = at.op1_register().size() < 8 && matches!(value, Value::Argument(_));
            (!is_cut).then_some(value)
        }
        OpKind::Memory if cleared.is_some() && stack_word(at) == cleared => Some(Value::Zero),
        OpKind::Memory => code.through_slot(at).map(Value::Function),
        _ => match at.try_immediate(1).ok()? {
            0 => Some(Value::Zero),
            address => function_at(address),
        },
    }
}
