//! What is known of the registers, and of one word of the stack, at some point of a path through a
//! function.

use super::instruction::{Access, Instruction, ZERO, flow};
use super::{ARGUMENTS, FP, SP};
use crate::arch::flow::Flow;
use crate::arch::{Disassembly, Value};
use yaxpeax_arm::armv8::a64::Opcode;

/// A call may change the registers below this.
const FIRST_KEPT: usize = 19;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Held<'a> {
    Value(Value<'a>),
    /// The first half of an address, from an `adrp`.
    Page(u64),
}

const UNKNOWN: Held<'static> = Held::Value(Value::Unknown);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct State<'a> {
    registers: [Held<'a>; 31],
    /// The place of the word of the stack that was last cleared. Unoptimised code returns null by
    /// way of one.
    cleared: Option<(u8, i64)>,
}

impl<'a> State<'a> {
    pub fn at_entry() -> Self {
        let mut registers = [UNKNOWN; 31];
        for register in ARGUMENTS {
            registers[usize::from(register)] = Held::Value(Value::Argument(register));
        }
        Self {
            registers,
            cleared: None,
        }
    }

    fn held(&self, register: u8) -> Held<'a> {
        match register {
            ZERO => Held::Value(Value::Zero),
            _ => self
                .registers
                .get(usize::from(register))
                .copied()
                .unwrap_or(UNKNOWN),
        }
    }

    pub fn value(&self, register: u8) -> Value<'a> {
        match self.held(register) {
            Held::Value(value) => value,
            Held::Page(_) => Value::Unknown,
        }
    }

    /// What is in the register that it jumps to or calls.
    pub fn target(&self, at: &Instruction) -> Option<Value<'a>> {
        at.register(0)
            .filter(|_| flow(at) != Flow::Branch)
            .map(|register| self.value(register))
    }

    pub fn read_by(&self, at: &Instruction) -> Vec<Value<'a>> {
        at.reads()
            .into_iter()
            .map(|register| self.value(register))
            .collect()
    }

    pub fn after_call(mut self) -> Self {
        self.registers[..FIRST_KEPT].fill(UNKNOWN);
        Self {
            cleared: None,
            ..self
        }
    }

    /// Each state that an ordinary instruction can lead to.
    pub fn after(self, code: &Disassembly<'a>, at: &Instruction) -> Vec<Self> {
        let mut next = Self {
            cleared: self.cleared_after(at),
            ..self
        };
        for (held, register) in next.registers.iter_mut().zip(0..) {
            if *held != UNKNOWN && at.writes(register) {
                *held = UNKNOWN;
            }
        }
        let with_result = |result: Option<Held<'a>>| {
            let mut next = next;
            if let Some((result, to)) = result.zip(at.register(0).filter(|&to| to < SP)) {
                next.registers[usize::from(to)] = result;
            }
            next
        };
        match at.opcode {
            Opcode::CSEL => [1, 2]
                .map(|index| with_result(at.whole_register(index).map(|it| self.held(it))))
                .into(),
            _ => vec![with_result(self.result_of(code, at))],
        }
    }

    fn cleared_after(&self, at: &Instruction) -> Option<(u8, i64)> {
        match at.access() {
            _ if at.writes(SP) || at.writes(FP) => None,
            Some(Access {
                is_store: true,
                registers: [Some(from), None],
                base: base @ (SP | FP),
                offset,
                ..
            }) => (self.value(from) == Value::Zero).then_some((base, offset)),
            Some(Access { is_store: true, .. }) => None,
            _ => self.cleared,
        }
    }

    /// What it puts in its first operand, if that is known.
    fn result_of(&self, code: &Disassembly<'a>, at: &Instruction) -> Option<Held<'a>> {
        let function_at = |address: u64| {
            code.is_function(address)
                .then(|| Value::Function(code.destination_at(address)))
        };
        let in_page = |register: u8, offset: i64| match self.held(register) {
            Held::Page(page) => Some(page.wrapping_add_signed(offset)),
            Held::Value(_) => None,
        };
        let value = match (at.constant(), at.loaded_address(), at.sum(), at.access()) {
            (Some((_, 0)), ..) => Value::Zero,
            (_, Some((_, page)), ..) if at.opcode == Opcode::ADRP => return Some(Held::Page(page)),
            (_, Some((_, address)), ..) => function_at(address)?,
            (_, _, Some((_, from, 0)), _) if at.opcode == Opcode::ORR => {
                return Some(self.held(from));
            }
            (_, _, Some((_, from, offset)), _) => function_at(in_page(from, offset)?)?,
            (
                ..,
                Some(Access {
                    is_store: false,
                    registers: [Some(_), None],
                    base,
                    offset,
                    ..
                }),
            ) => match base {
                _ if self.cleared == Some((base, offset)) => Value::Zero,
                _ => Value::Function(code.in_slot(in_page(base, offset)?)?),
            },
            _ => return None,
        };
        Some(Held::Value(value))
    }
}
