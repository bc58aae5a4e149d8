//! What is known of the registers, and of one word of the stack, at some point of a path through a
//! function.

use super::ARGUMENTS;
use super::instruction::REGISTERS;
use super::instruction::writes;
use crate::arch::{Disassembly, Value};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

/// The DWARF numbers of the registers that a call may change.
const CALLER_SAVED: [usize; 9] = [0, 1, 2, 4, 5, 8, 9, 10, 11];

type Registers<'a> = [Value<'a>; 16];

/// The offset from the stack pointer of the word that was last cleared. Unoptimised code returns
/// null by way of one.
type Cleared = Option<u64>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct State<'a> {
    registers: Registers<'a>,
    cleared: Cleared,
}

impl<'a> State<'a> {
    pub fn at_entry() -> Self {
        let mut registers = [Value::Unknown; 16];
        for (register, index) in ARGUMENTS.into_iter().zip(0..) {
            registers[usize::from(register)] = Value::Argument(index);
        }
        Self {
            registers,
            cleared: None,
        }
    }

    pub fn value(&self, register: u8) -> Value<'a> {
        self.registers[usize::from(register)]
    }

    /// What is in the register that it jumps to or calls.
    pub fn target(&self, at: &Instruction) -> Option<Value<'a>> {
        number(at.op0_register()).map(|register| self.registers[register])
    }

    pub fn read_by(&self, at: &Instruction) -> Vec<Value<'a>> {
        // A push of an unused register only aligns the stack.
        if at.mnemonic() == Mnemonic::Push {
            return Vec::new();
        }
        let mut info = InstructionInfoFactory::new();
        let used = info.info(at).used_registers().iter();
        let read = used.filter(|it| {
            matches!(
                it.access(),
                OpAccess::Read | OpAccess::CondRead | OpAccess::ReadWrite
            )
        });
        read.filter_map(|used| number(used.register()))
            .map(|register| self.registers[register])
            .collect()
    }

    pub fn after_call(mut self) -> Self {
        for register in CALLER_SAVED {
            self.registers[register] = Value::Unknown;
        }
        Self {
            cleared: None,
            ..self
        }
    }

    /// Each state that an ordinary instruction can lead to.
    pub fn after(self, code: &Disassembly<'a>, at: &Instruction) -> Vec<Self> {
        let Self { registers, cleared } = self;
        let info = &mut InstructionInfoFactory::new();
        let next = Self {
            registers: after(code, at, registers, cleared, info),
            cleared: cleared_after(at, &registers, cleared, info),
        };
        if is_conditional_move(at) {
            vec![self, next]
        } else {
            vec![next]
        }
    }
}

fn number(register: Register) -> Option<usize> {
    REGISTERS
        .iter()
        .position(|&known| known == register.full_register())
}

fn is_conditional_move(at: &Instruction) -> bool {
    (Mnemonic::Cmova..=Mnemonic::Cmovs).contains(&at.mnemonic())
}

fn stack_word(at: &Instruction) -> Option<u64> {
    let is_word = at.memory_base() == Register::RSP
        && at.memory_index() == Register::None
        && at.memory_size().size() == 8;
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
    let stores = info
        .info(at)
        .used_memory()
        .iter()
        .any(|used| used.access() != OpAccess::Read);
    if stores || writes(info, at, Register::RSP) {
        None
    } else {
        cleared
    }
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
    let function_at = |address| {
        code.is_function(address)
            .then(|| Value::Function(code.destination_at(address)))
    };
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
