//! Follows a function's first instructions, to learn how to take them back.
//!
//! The jump to the stub lies a few instructions into a function, but the stub wants the call as it
//! was at the entry. So it *rewinds*: it puts the registers and the stack pointer back, and later
//! runs its own copy of those instructions. That is sound as long as they have changed nothing but
//! registers and the function's own frame.

use super::instruction::{REGISTERS, number, stack_change};
use super::{BP, CALLEE_SAVED, RESULT, SP};
use crate::arch::Needs;
use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register, UsedMemory,
};

/// rax, r10 and r11, in which no caller passes anything.
const SCRATCH: [usize; 3] = [0, 10, 11];

/// Where a register's first value can be had.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Register(Register),
    /// This many bytes above the stack pointer.
    Stack(i64),
}

/// How to get back to the entry.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rewind {
    /// In the order in which they have to be loaded.
    pub loads: Vec<(Register, Source)>,
    /// What is then added to the stack pointer.
    pub depth: i64,
}

/// What has happened since the entry. Registers have DWARF's numbers, and a depth counts bytes down
/// from the stack pointer as it was there.
#[derive(Clone)]
pub struct Progress {
    depth: i64,
    /// The depth that rbp points to, if it has been made the frame pointer.
    frame_pointer: Option<i64>,
    /// For each register, that register whose first value it holds.
    holds: [Option<usize>; 16],
    /// The depth of each word on the stack that has a register's first value, and that register.
    slots: Vec<(i64, usize)>,
    /// The registers whose first value is sure to be wanted, by the copy, the caller or the stub.
    is_wanted: [bool; 16],
    /// Those whose first value may be wanted on another way through the function.
    may_be_wanted: [bool; 16],
    has_other_arguments: bool,
    /// Whether a register has been given something that depends on memory outside the frame.
    has_loaded: bool,
    /// Those that a call may have changed.
    is_doubtful: [bool; 16],
}

fn is_read(access: OpAccess) -> bool {
    !matches!(
        access,
        OpAccess::Write | OpAccess::None | OpAccess::NoMemAccess
    )
}

fn is_written(access: OpAccess) -> bool {
    !matches!(
        access,
        OpAccess::Read | OpAccess::CondRead | OpAccess::None | OpAccess::NoMemAccess
    )
}

impl Progress {
    pub fn at_entry(needs: &Needs) -> Self {
        let arguments = &needs.arguments;
        let is_listed = |register: usize| {
            arguments
                .iter()
                .chain(&CALLEE_SAVED)
                .any(|&it| usize::from(it) == register)
        };
        Self {
            depth: 0,
            frame_pointer: None,
            holds: std::array::from_fn(Some),
            has_loaded: false,
            has_other_arguments: !needs.has_no_others,
            slots: Vec::new(),
            is_wanted: std::array::from_fn(is_listed),
            may_be_wanted: [false; 16],
            is_doubtful: [false; 16],
        }
    }

    /// The copy may read other values from memory, and so branch the other way, where any argument
    /// may be wanted.
    pub fn after_branch(&self) -> Self {
        let mut next = self.clone();
        for register in
            (0..16).filter(|register| self.has_other_arguments && !SCRATCH.contains(register))
        {
            next.may_be_wanted[register] |= self.holds[register] == Some(register);
        }
        next
    }

    /// For a call that some ways make and others do not. None if its result could be what the
    /// function goes on with, or if it could change what the copy is going to load again.
    pub fn after_optional_call(&self) -> Option<Self> {
        let is_doubtful = std::array::from_fn(|register| !CALLEE_SAVED.contains(&(register as u8)));
        let result = usize::from(RESULT);
        (self.holds[result] == Some(result) && !self.has_loaded).then(|| Self {
            is_doubtful,
            ..self.after_branch()
        })
    }

    /// What is true where two ways meet.
    pub fn meet(&self, other: &Self) -> Option<Self> {
        let either = |ours: [bool; 16], theirs: [bool; 16]| {
            std::array::from_fn(|index| ours[index] || theirs[index])
        };
        (self.depth == other.depth && self.frame_pointer == other.frame_pointer).then(|| Self {
            holds: std::array::from_fn(|index| {
                self.holds[index].filter(|_| self.holds[index] == other.holds[index])
            }),
            slots: self
                .slots
                .iter()
                .copied()
                .filter(|slot| other.slots.contains(slot))
                .collect(),
            is_wanted: either(self.is_wanted, other.is_wanted),
            may_be_wanted: either(self.may_be_wanted, other.may_be_wanted),
            is_doubtful: either(self.is_doubtful, other.is_doubtful),
            has_loaded: self.has_loaded || other.has_loaded,
            ..*self
        })
    }

    /// None if the instruction cannot be taken back, or cannot be run twice.
    pub fn after(&self, at: &Instruction) -> Option<Self> {
        let mut factory = InstructionInfoFactory::new();
        let growth = stack_change(at, &mut factory)?
            .checked_neg()
            .filter(|&bytes| bytes >= 0)?;
        if at.flow_control() != FlowControl::Next {
            return None;
        }
        let mut next = self.clone();
        next.depth = self
            .depth
            .checked_add(growth)
            .filter(|&depth| depth < 1 << 20)?;
        let info = factory.info(at);
        let is_load =
            |memory: &UsedMemory| is_read(memory.access()) && self.depth_in_frame(memory).is_none();
        let depends_on_memory = at.rflags_read() != 0 || info.used_memory().iter().any(is_load);
        for used in info
            .used_registers()
            .iter()
            .filter(|used| !used.register().is_segment_register())
        {
            let register = number(used.register().full_register())?;
            // A write of one or two bytes keeps the rest.
            if (is_read(used.access()) || used.register().size() < 4)
                && let Some(first) = self.holds[register]
            {
                next.is_wanted[first] = true;
            }
            if is_written(used.access()) && register != usize::from(SP) {
                next.holds[register] = None;
                next.is_doubtful[register] = false;
                next.has_loaded |= depends_on_memory;
                next.frame_pointer.take_if(|_| register == usize::from(BP));
            }
        }
        for store in info
            .used_memory()
            .iter()
            .filter(|memory| is_written(memory.access()))
        {
            let depth = self.depth_in_frame(store)?;
            let bytes = store.memory_size().size() as i64;
            next.slots
                .retain(|&(slot, _)| slot - 8 >= depth || slot <= depth - bytes);
            let stored = match at.mnemonic() {
                Mnemonic::Push => number(at.op0_register()),
                Mnemonic::Mov => number(at.op1_register()),
                _ => None,
            };
            next.slots.extend(
                stored
                    .and_then(|register| self.holds[register])
                    .map(|first| (depth, first)),
            );
        }
        if at.mnemonic() == Mnemonic::Mov
            && let (Some(to), Some(from)) = (number(at.op0_register()), number(at.op1_register()))
        {
            if from != usize::from(SP) {
                next.holds[to] = self.holds[from];
            } else if to == usize::from(BP) {
                next.frame_pointer = Some(self.depth);
            }
        }
        Some(next)
    }

    /// None unless all of it lies in the function's own frame.
    pub fn depth_in_frame(&self, memory: &UsedMemory) -> Option<i64> {
        let base = match memory.base() {
            _ if memory.index() != Register::None || memory.segment() != Register::SS => None,
            Register::RSP => Some(self.depth),
            Register::RBP => self.frame_pointer,
            _ => None,
        };
        let bytes = memory.memory_size().size() as i64;
        base?
            .checked_sub(memory.displacement() as i64)
            .filter(|&depth| bytes > 0 && depth >= bytes)
    }

    /// None if a value that may be wanted is lost.
    pub fn rewind(&self) -> Option<Rewind> {
        // If a call does change a register, the function has no use for it.
        let has_changed = |&register: &usize| match self.holds[register] == Some(register) {
            true => {
                self.is_wanted[register]
                    && self.is_doubtful[register]
                    && register != usize::from(SP)
            }
            false => self.is_wanted[register] || self.may_be_wanted[register],
        };
        let source_of = |register: usize| {
            let in_register = (0..16)
                .find(|&other| self.holds[other] == Some(register) && !self.is_doubtful[other]);
            let on_stack = self.slots.iter().find(|&&(_, first)| first == register);
            let source = on_stack.map(|&(depth, _)| Source::Stack(self.depth - depth));
            Some((
                REGISTERS[register],
                source.or(in_register.map(|other| Source::Register(REGISTERS[other])))?,
            ))
        };
        let mut pending: Vec<(Register, Source)> = (0..16)
            .filter(has_changed)
            .map(source_of)
            .collect::<Option<_>>()?;
        let mut loads = Vec::new();
        while !pending.is_empty() {
            // A register is loaded only when no other still has to be loaded from it.
            let is_free = |to: Register| {
                !pending
                    .iter()
                    .any(|&(_, from)| from == Source::Register(to))
            };
            let index = pending.iter().position(|&(to, _)| is_free(to))?;
            loads.push(pending.remove(index));
        }
        Some(Rewind {
            loads,
            depth: self.depth,
        })
    }
}
