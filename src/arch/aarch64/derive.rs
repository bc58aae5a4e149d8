//! Works out unwind rules from the instructions, for code that ships none: the vDSO, the procedure
//! linkage table, musl, and programs built with `-fno-asynchronous-unwind-tables`.
//!
//! It follows every path from each function's entry, and tracks how far the stack and frame
//! pointers are from the canonical frame address (CFA), and where the caller's frame pointer and
//! the return address are.

use super::instruction::{
    self, BYTES, Instruction, NOP, SYSTEM_CALL, direct_target, flow, is_landing_pad,
};
use super::rule::Kept;
use super::{FP, LR, Rule, SP};
use crate::arch::flow::Flow;
use std::collections::{BTreeSet, VecDeque};
use yaxpeax_arm::armv8::a64::Opcode;

/// What is known of a function's frame just before some instruction.
#[derive(Clone, Copy)]
struct Frame {
    /// How far the CFA is above the stack pointer, if that is known.
    sp: Option<i64>,
    /// How far it is above x29, if that points into the frame.
    fp: Option<i64>,
    saved_fp: Kept,
    saved_lr: Kept,
    /// A register and the number in it. The size of a large frame comes that way.
    number: Option<(u8, i64)>,
    /// Whether this is a thread's first frame, which has no caller.
    outermost: bool,
}

const AT_ENTRY: Frame = Frame {
    sp: Some(0),
    fp: None,
    saved_fp: Kept::InRegister(FP),
    saved_lr: Kept::InRegister(LR),
    number: None,
    outermost: false,
};

impl Frame {
    fn rule(&self) -> Rule {
        match (self.sp, self.fp) {
            _ if self.outermost => Rule::OUTERMOST,
            (Some(distance @ 0..), _) => Rule::new(SP, distance, self.saved_fp, self.saved_lr),
            (None, Some(distance)) => Rule::new(FP, distance, self.saved_fp, self.saved_lr),
            _ => Rule::UNSUPPORTED,
        }
    }

    /// How far the CFA is above the address in a register.
    fn distance_of(&self, register: u8) -> Option<i64> {
        match register {
            SP => self.sp,
            FP => self.fp,
            _ => None,
        }
    }

    /// The same, after the instruction.
    fn distance_after(&self, at: &Instruction, register: u8) -> Option<i64> {
        if !at.writes(register) {
            return self.distance_of(register);
        }
        let number = self
            .number
            .filter(|&(holder, _)| at.register(2) == Some(holder))
            .map(|(_, number)| number);
        let (from, change) = match (at.sum(), at.access(), at.opcode) {
            (Some((_, from, change)), ..) => (from, change),
            (_, Some(access), _) if access.base == register && access.change != 0 => {
                (register, access.change)
            }
            (_, _, Opcode::ADD) => (at.register(1)?, number?),
            (_, _, Opcode::SUB) => (at.register(1)?, number?.checked_neg()?),
            _ => return None,
        };
        self.distance_of(from)?.checked_sub(change)
    }

    /// Where the caller's value of the register is after the instruction, given where it was.
    fn kept_after(&self, at: &Instruction, register: u8, kept: Kept) -> Kept {
        let access = at.access();
        let place = access.as_ref().and_then(|access| {
            let index = access
                .registers
                .iter()
                .position(|&it| it == Some(register))?;
            Some(Kept::At(
                (access.offset + 8 * index as i64).checked_sub(self.distance_of(access.base)?)?,
            ))
        });
        match (kept, place, access.is_some_and(|access| access.is_store)) {
            (Kept::InRegister(_), Some(place), true) => place,
            (Kept::InRegister(_), ..) if at.writes(register) => Kept::Lost,
            (Kept::At(_), Some(place), false) if place == kept => Kept::InRegister(register),
            _ => kept,
        }
    }

    fn after(&self, at: &Instruction) -> Self {
        let sp = self.distance_after(at, SP);
        // A new thread pops its function off a fresh stack, or clears the link register.
        let is_first = self.sp == Some(0)
            && at.access().is_some_and(|it| {
                it.base == SP && it.change > 0 && !it.registers.contains(&Some(LR))
            });
        let clears_link = self.saved_lr == Kept::InRegister(LR) && at.constant() == Some((LR, 0));
        Self {
            sp,
            fp: self.distance_after(at, FP),
            saved_fp: self.kept_after(at, FP, self.saved_fp),
            saved_lr: self.kept_after(at, LR, self.saved_lr),
            number: at
                .constant()
                .or(self.number.filter(|&(holder, _)| !at.writes(holder))),
            outermost: self.outermost || clears_link || is_first,
        }
    }
}

/// Whether it can only be the first of a function.
fn begins_function(at: &Instruction) -> bool {
    const BTI_C: u32 = 0xd503_245f;
    let pushes_link = at
        .access()
        .is_some_and(|it| it.is_store && it.change < 0 && it.registers.contains(&Some(LR)));
    at.word == BTI_C || at.signs_return_address() || pushes_link
}

struct Stretch<'a> {
    start: u64,
    bytes: &'a [u8],
    /// For each instruction that has been reached.
    frames: Vec<Option<Frame>>,
    functions: BTreeSet<u64>,
    /// The address of each jump through a table.
    switches: BTreeSet<u64>,
}

impl Stretch<'_> {
    fn decode(&self, address: u64) -> Option<Instruction> {
        instruction::decode(
            self.bytes
                .get(address.checked_sub(self.start)? as usize..)?,
            address,
        )
    }

    fn addresses(&self) -> impl Iterator<Item = u64> + use<> {
        (self.start..)
            .step_by(BYTES as usize)
            .take(self.frames.len())
    }

    fn index(&self, address: u64) -> usize {
        ((address - self.start) / BYTES) as usize
    }

    fn follow(&mut self, first: u64, frame: Frame) {
        let mut pending = VecDeque::from([(first, frame)]);
        while let Some((address, frame)) = pending.pop_front() {
            let Some(at) = self.decode(address) else {
                continue;
            };
            let index = self.index(address);
            // A call that never returns can be followed by another function.
            let is_another = self.functions.contains(&address)
                || (begins_function(&at) && frame.saved_lr != AT_ENTRY.saved_lr);
            if self.frames[index].is_some() || (is_another && address != first) {
                continue;
            }
            self.frames[index] = Some(frame);
            let next = frame.after(&at);
            match flow(&at) {
                Flow::Next | Flow::SystemCall => pending.push_front((at.next_ip(), next)),
                // It can also be followed by a part of this one with another frame, so other ways
                // there go first.
                Flow::Call => pending.push_back((at.next_ip(), next)),
                Flow::Jump | Flow::Branch => {
                    if flow(&at) == Flow::Branch {
                        pending.push_front((at.next_ip(), next));
                    }
                    if let Some(target) = direct_target(&at) {
                        // A first frame's jump is to an ordinary function, which saves the zeros
                        // that it is given.
                        pending.push_front((
                            target,
                            if next.outermost && flow(&at) == Flow::Jump {
                                AT_ENTRY
                            } else {
                                next
                            },
                        ));
                    } else if instruction::is_table_jump(|address| self.decode(address), &at) {
                        self.switches.insert(address);
                    }
                }
                Flow::Return | Flow::Stop => {}
            }
        }
    }

    /// What no path has reached is a case of its function's switch, or else a function that is
    /// called by pointer.
    fn follow_the_rest(&mut self) {
        for address in self.addresses() {
            let Some(at) = self
                .decode(address)
                .filter(|_| self.frames[self.index(address)].is_none())
            else {
                continue;
            };
            if at.word == NOP || flow(&at) == Flow::Stop {
                continue;
            }
            let function = self
                .functions
                .range(..=address)
                .next_back()
                .copied()
                .unwrap_or(self.start);
            let switch = self.switches.range(function..address).next_back();
            let frame = switch.and_then(|&switch| self.frames[self.index(switch)]);
            let is_case = !begins_function(&at)
                && (is_landing_pad(&at) || at.stack_change().is_none_or(|it| it >= 0));
            match frame.filter(|_| is_case) {
                Some(frame) => self.follow(address, frame),
                None => {
                    self.functions.insert(address);
                    self.follow(address, AT_ENTRY);
                }
            }
        }
    }

    /// Whether a signal handler returns here.
    fn is_sigreturn(&self, address: u64) -> bool {
        self.decode(address)
            .is_some_and(|at| at.constant() == Some((8, libc::SYS_rt_sigreturn)))
            && self
                .decode(address.wrapping_add(BYTES))
                .is_some_and(|at| at.word == SYSTEM_CALL)
    }

    fn rows(&self) -> Vec<(u64, Rule)> {
        let mut rows: Vec<(u64, Rule)> = Vec::new();
        for (address, frame) in self.addresses().zip(&self.frames) {
            let mut row = (address, frame.map_or(Rule::default(), |frame| frame.rule()));
            // A return address is looked up by the byte before it.
            if self.is_sigreturn(address) || self.is_sigreturn(address.wrapping_sub(BYTES)) {
                row = (address.saturating_sub(1), Rule::SIGNAL);
            }
            if rows.last().is_none_or(|last| last.1 != row.1) {
                rows.push(row);
            }
        }
        rows.push((self.start + self.bytes.len() as u64, Rule::default()));
        rows
    }
}

/// The rules for the `bytes` at `start`, and where their functions begin. `known` are those that
/// have symbols, and `entry` is the program's first instruction.
pub fn derive_rules(
    start: u64,
    bytes: &[u8],
    known: &[u64],
    entry: u64,
) -> (Vec<(u64, Rule)>, Vec<u64>) {
    let frames = vec![None; bytes.len() / BYTES as usize];
    let mut code = Stretch {
        start,
        bytes,
        frames,
        functions: BTreeSet::new(),
        switches: BTreeSet::new(),
    };
    let calls = code
        .addresses()
        .filter_map(|address| code.decode(address))
        .filter(|at| flow(at) == Flow::Call);
    let entries = calls
        .filter_map(|call| direct_target(&call))
        .chain(known.iter().copied())
        .chain([entry]);
    code.functions = entries
        .filter(|&address| code.decode(address).is_some())
        .collect();
    for function in code.functions.clone() {
        code.follow(function, AT_ENTRY);
    }
    code.follow_the_rest();
    // The entry may jump to an ordinary function, so only its own straight code is marked.
    let straight = std::iter::successors(code.decode(entry), |at| {
        code.decode(at.next_ip()).filter(|next| {
            matches!(flow(at), Flow::Next | Flow::Call) && !code.functions.contains(&next.ip())
        })
    });
    for index in straight.map(|at| code.index(at.ip())).collect::<Vec<_>>() {
        code.frames[index] = Some(Frame {
            outermost: true,
            ..AT_ENTRY
        });
    }
    (code.rows(), code.functions.into_iter().collect())
}
