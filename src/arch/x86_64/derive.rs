//! Works out unwind rules from the instructions, for code that ships none: musl, start-up
//! files, and programs built with `-fno-asynchronous-unwind-tables`.
//!
//! It follows every path from each function's entry, and tracks how far the stack and frame
//! pointers are from the canonical frame address (CFA), which is the stack pointer before the call.

use super::instruction::{is_table_jump, writes};
use super::{BP, Rule, SP};
use crate::arch::Saved;
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic,
    OpKind, Register,
};
use std::collections::{BTreeMap, BTreeSet};

/// What is known of a function's frame just before some instruction.
#[derive(Clone, Copy, PartialEq)]
struct Frame {
    /// How far the CFA is above the stack pointer, if that is known.
    sp: Option<i64>,
    /// How far the CFA is above rbp, if rbp points into the frame.
    bp: Option<i64>,
    /// Where the caller's rbp is.
    saved_bp: Saved,
    /// Where the caller's rbx is.
    saved_bx: Saved,
    /// Whether this is a thread's first frame, which has no caller.
    outermost: bool,
    /// Where the return address is, while it has been popped. V8 does that to push arguments
    /// beneath it.
    return_in: Option<Register>,
}

/// The call has pushed the return address, and nothing else has happened.
const AT_ENTRY: Frame = Frame {
    sp: Some(8),
    bp: None,
    saved_bp: Saved::Unchanged,
    saved_bx: Saved::Unchanged,
    outermost: false,
    return_in: None,
};

impl Frame {
    fn rule(&self) -> Rule {
        if self.outermost {
            return Rule::OUTERMOST;
        }
        let (base, distance) = match (self.sp, self.bp) {
            _ if self.return_in.is_some() => return Rule::UNSUPPORTED,
            (_, Some(distance)) => (BP, distance),
            (Some(distance), _) => (SP, distance),
            _ => return Rule::UNSUPPORTED,
        };
        match i32::try_from(distance) {
            Ok(offset @ 8..) => Rule {
                offset,
                base,
                bp: self.saved_bp,
                bx: self.saved_bx,
                ..Rule::AT_ENTRY
            },
            _ => Rule::UNSUPPORTED,
        }
    }

    /// How far the CFA is above the address in a register.
    fn distance_of(&self, register: Register) -> Option<i64> {
        match register {
            Register::RSP => self.sp,
            Register::RBP => self.bp,
            _ => None,
        }
    }

    /// How far the CFA is above the instruction's memory operand.
    fn distance_of_memory(&self, at: &Instruction) -> Option<i64> {
        let base = self
            .distance_of(at.memory_base())
            .filter(|_| at.memory_index() == Register::None)?;
        base.checked_add((at.memory_displacement64() as i64).wrapping_neg())
    }

    /// How far the CFA is above the value that the instruction puts in its first operand.
    fn distance_of_result(&self, at: &Instruction) -> Option<i64> {
        let immediate = || at.try_immediate(1).ok().map(|value| value as i64);
        match at.mnemonic() {
            Mnemonic::Mov => self.distance_of(at.op1_register()),
            Mnemonic::Sub => self
                .distance_of(at.op0_register())?
                .checked_add(immediate()?),
            Mnemonic::Add => self
                .distance_of(at.op0_register())?
                .checked_add(immediate()?.wrapping_neg()),
            Mnemonic::Lea => self.distance_of_memory(at),
            _ => None,
        }
    }

    /// The frame once the instruction has run.
    fn after(self, at: &Instruction, info: &mut InstructionInfoFactory) -> Self {
        match at.mnemonic() {
            // The callee leaves the stack and the saved registers as it found them.
            Mnemonic::Call => return self,
            // This is `mov rsp, rbp` and then `pop rbp`.
            Mnemonic::Leave => {
                let sp = self.bp.and_then(|distance| distance.checked_sub(8));
                return Self {
                    sp,
                    bp: None,
                    saved_bp: Saved::Unchanged,
                    ..self
                };
            }
            Mnemonic::Pop
                if self.sp == AT_ENTRY.sp && self.return_in.is_none() && !self.outermost =>
            {
                return Self {
                    sp: None,
                    return_in: Some(at.op0_register()),
                    ..self
                };
            }
            // The frame begins anew, and what was saved before is at some other distance.
            Mnemonic::Push if self.return_in == Some(at.op0_register()) => {
                let kept = |saved| {
                    if saved == Saved::Unchanged {
                        saved
                    } else {
                        Saved::Lost
                    }
                };
                return Self {
                    saved_bp: kept(self.saved_bp),
                    saved_bx: kept(self.saved_bx),
                    ..AT_ENTRY
                };
            }
            _ => {}
        }
        let mut next = self;
        if clears_bp(at) && self.saved_bp == Saved::Unchanged {
            // Clearing rbp without saving it is the ABI's way to mark a thread's first frame.
            next.outermost = true;
        } else if at.is_stack_instruction() {
            next.sp = self
                .sp
                .and_then(|distance| distance.checked_sub(at.stack_pointer_increment().into()));
        } else if writes(info, at, Register::RSP) {
            next.sp = self.distance_of_result(at);
        }
        next.saved_bp = self.saved_after(at, Register::RBP, self.saved_bp, next.sp, info);
        next.saved_bx = self.saved_after(at, Register::RBX, self.saved_bx, next.sp, info);
        if writes(info, at, Register::RBP) {
            next.bp = self.distance_of_result(at);
        }
        next
    }

    /// Where the caller's value of `register` is once the instruction has run. `saved` is where it
    /// was before.
    fn saved_after(
        &self,
        at: &Instruction,
        register: Register,
        saved: Saved,
        next_sp: Option<i64>,
        info: &mut InstructionInfoFactory,
    ) -> Saved {
        let slot = |distance: i64| Saved::at_offset(distance.wrapping_neg());
        let top_of_stack = |sp: Option<i64>| sp.map_or(Saved::Lost, slot);
        let is_in_register = saved == Saved::Unchanged;
        match at.mnemonic() {
            Mnemonic::Push if is_in_register && at.op0_register() == register => {
                top_of_stack(next_sp)
            }
            Mnemonic::Pop if at.op0_register() == register && saved == top_of_stack(self.sp) => {
                Saved::Unchanged
            }
            Mnemonic::Mov
                if is_in_register
                    && at.op1_register() == register
                    && at.op0_kind() == OpKind::Memory =>
            {
                self.distance_of_memory(at).map_or(Saved::Unchanged, slot)
            }
            _ if is_in_register && writes(info, at, register) => Saved::Lost,
            _ => saved,
        }
    }
}

fn clears_bp(at: &Instruction) -> bool {
    at.mnemonic() == Mnemonic::Xor
        && at.op0_register().full_register() == Register::RBP
        && at.op0_register() == at.op1_register()
}

/// A stretch of code for which the file has no rules.
struct Gap<'a> {
    /// The address of the first byte.
    start: u64,
    bytes: &'a [u8],
    /// The addresses at which functions are taken to begin.
    functions: BTreeSet<u64>,
    /// For each byte, whether it is part of an instruction that has been followed.
    seen: Vec<bool>,
    /// The rule from each instruction's address on.
    rules: BTreeMap<u64, Rule>,
    /// By function: the frame at its jump through a table, whose targets are not known.
    frame_at_table_jump: BTreeMap<u64, Frame>,
    info: InstructionInfoFactory,
}

impl Gap<'_> {
    fn index_of(&self, address: u64) -> usize {
        (address - self.start) as usize
    }

    fn decode(&self, address: u64) -> Option<Instruction> {
        let bytes = self
            .bytes
            .get(address.checked_sub(self.start)? as usize..)?;
        Some(Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode())
            .filter(|at| !at.is_invalid())
    }

    fn function_of(&self, address: u64) -> u64 {
        self.functions
            .range(..=address)
            .next_back()
            .copied()
            .unwrap_or(self.start)
    }

    /// Gives a rule to all that can be reached from `first`. A return from the wrong depth
    /// shows that the assumed frame was wrong, and then nothing reached is trusted.
    fn follow(&mut self, first: u64, frame: Frame) {
        let Err(reached) = self.try_to_follow(first, frame, true) else {
            return;
        };
        // The path may have run on from a call that never returns, into the next function.
        for (address, _) in reached {
            let index = self.index_of(address);
            let length = self.decode(address).map_or(0, |at| at.len());
            self.seen[index..index + length].fill(false);
        }
        let _ = self.try_to_follow(first, frame, false);
    }

    /// `passes_padding` is whether to go on from a call that padding follows. The error has what was
    /// reached.
    fn try_to_follow(
        &mut self,
        first: u64,
        frame: Frame,
        passes_padding: bool,
    ) -> Result<(), Vec<(u64, Rule)>> {
        let mut pending = vec![(first, frame)];
        let mut reached = Vec::new();
        let mut returns_are_sound = true;
        // Falling out of a call is tried last: the callee may never return.
        let mut after_calls = Vec::new();
        while let Some((mut address, mut frame)) = pending.pop().or_else(|| after_calls.pop()) {
            let mut previous = Instruction::default();
            while let Some(at) = self.decode(address) {
                let index = self.index_of(address);
                if self.seen[index] || (address != first && self.functions.contains(&address)) {
                    break;
                }
                self.seen[index..index + at.len()].fill(true);
                reached.push((address, frame.rule()));
                if at.flow_control() == FlowControl::Return {
                    let is_wrong_depth = frame.sp.is_some() && frame.sp != AT_ENTRY.sp;
                    if is_wrong_depth && !frame.outermost {
                        returns_are_sound = false;
                    }
                    break;
                }
                frame = frame.after(&at, &mut self.info);
                match at.flow_control() {
                    FlowControl::ConditionalBranch => {
                        pending.push((at.near_branch_target(), frame))
                    }
                    FlowControl::UnconditionalBranch => {
                        pending.push((at.near_branch_target(), frame));
                        break;
                    }
                    FlowControl::Call | FlowControl::IndirectCall
                        if at.mnemonic() == Mnemonic::Call =>
                    {
                        let next = self.decode(at.next_ip());
                        if passes_padding || !next.is_some_and(|it| is_padding(&it)) {
                            after_calls.push((at.next_ip(), frame));
                        }
                        break;
                    }
                    FlowControl::IndirectBranch => {
                        // A tail call needs an empty frame, so a jump from any other stays in the
                        // function.
                        if is_table_jump(&previous, &at) || frame.sp != AT_ENTRY.sp {
                            self.frame_at_table_jump
                                .insert(self.function_of(address), frame);
                        }
                        break;
                    }
                    FlowControl::Exception | FlowControl::Interrupt => break,
                    _ if at.mnemonic() == Mnemonic::Hlt => break,
                    _ => {}
                }
                address = at.next_ip();
                previous = at;
            }
        }
        if !returns_are_sound {
            return Err(reached);
        }
        self.rules.extend(reached);
        Ok(())
    }

    /// Follows the code that no known function leads to. Each piece is a case of a switch, or else
    /// a function that is only reached through a pointer.
    fn follow_the_rest(&mut self) {
        let mut address = self.start;
        while self.index_of(address) < self.bytes.len() {
            let unseen = if self.seen[self.index_of(address)] {
                None
            } else {
                self.decode(address)
            };
            let Some(at) = unseen else {
                address += 1;
                continue;
            };
            if !is_padding(&at) {
                self.try_as_switch_case(address);
                if !self.seen[self.index_of(address)] {
                    self.functions.insert(address);
                    self.follow(address, AT_ENTRY);
                }
            }
            address += at.len() as u64;
        }
    }

    /// If the function before `address` jumps through a table, follows the code with the frame of
    /// that jump. A guess that gives no rules was wrong, and the code is marked as unseen again.
    fn try_as_switch_case(&mut self, address: u64) {
        let Some(&frame) = self.frame_at_table_jump.get(&self.function_of(address)) else {
            return;
        };
        // Only the marks up to the next function are saved, and not too many, since this is done
        // for every case.
        let start = self.index_of(address);
        let next_function = self
            .functions
            .range(address..)
            .next()
            .map_or(self.seen.len(), |&next| self.index_of(next));
        let nearby = start..next_function.min(start + (1 << 14));
        let seen_before = self.seen[nearby.clone()].to_vec();
        let rules_before = self.rules.len();
        self.follow(address, frame);
        if self.rules.len() == rules_before {
            self.seen[nearby].copy_from_slice(&seen_before);
        }
    }

    /// The rules in order, with the default rule wherever no instruction has one.
    fn rows(&self) -> Vec<(u64, Rule)> {
        let mut rows = Vec::new();
        let mut end = self.start;
        for (&address, &rule) in &self.rules {
            if address > end {
                rows.push((end, Rule::default()));
            }
            rows.push((address, rule));
            end = self.decode(address).map_or(address, |at| at.next_ip());
        }
        rows.push((end, Rule::default()));
        rows
    }
}

/// Two zero bytes decode as `add [rax], al`.
fn is_padding(at: &Instruction) -> bool {
    matches!(at.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
        || (at.code() == Code::Add_rm8_r8 && at.len() == 2)
}

/// The address that the instruction refers to, if it looks like a function's: it is called,
/// or it is taken as a pointer and aligned as compilers align functions.
fn function_named_by(at: &Instruction) -> Option<u64> {
    match at.code() {
        Code::Call_rel32_64 => Some(at.near_branch_target()),
        Code::Lea_r64_m
            if at.is_ip_rel_memory_operand() && at.ip_rel_memory_address().is_multiple_of(16) =>
        {
            Some(at.ip_rel_memory_address())
        }
        _ => None,
    }
}

/// The rules for `bytes`, which lie at `start`, and where its functions begin. `known` are
/// the addresses of symbols, and `entry` is the program's first instruction.
pub fn derive_rules(
    start: u64,
    bytes: &[u8],
    known: &[u64],
    entry: u64,
) -> (Vec<(u64, Rule)>, Vec<u64>) {
    let range = start..start + bytes.len() as u64;
    let sweep = || Decoder::with_ip(64, bytes, start, DecoderOptions::NONE).into_iter();
    if sweep().all(|at| is_padding(&at)) {
        return Default::default();
    }
    let called = sweep().filter_map(|at| function_named_by(&at));
    let functions = called
        .chain(known.iter().copied())
        .chain([entry])
        .filter(|address| range.contains(address))
        .collect();
    let mut gap = Gap {
        start,
        bytes,
        functions,
        seen: vec![false; bytes.len()],
        rules: BTreeMap::new(),
        frame_at_table_jump: BTreeMap::new(),
        info: InstructionInfoFactory::new(),
    };
    for function in gap.functions.clone() {
        gap.follow(
            function,
            Frame {
                outermost: function == entry,
                ..AT_ENTRY
            },
        );
    }
    gap.follow_the_rest();

    let mut rules = gap.rows();
    mark_signal_returns(start, bytes, &mut rules);
    rules.dedup_by_key(|(_, rule)| *rule);
    (rules, gap.functions.into_iter().collect())
}

/// A handler returns to `rt_sigreturn`. Its rule starts a byte early, as a return address's does.
fn mark_signal_returns(start: u64, bytes: &[u8], rules: &mut Vec<(u64, Rule)>) {
    // This is `mov rax, 15` and then `syscall`.
    const SIGRETURN: &[u8] = b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05";
    let found = bytes
        .windows(SIGRETURN.len())
        .enumerate()
        .filter(|(_, code)| *code == SIGRETURN);
    for (index, _) in found.take(8) {
        let range =
            start + index.saturating_sub(1) as u64..start + (index + SIGRETURN.len()) as u64;
        let first_inside = rules.partition_point(|&(address, _)| address < range.start);
        let first_after = rules.partition_point(|&(address, _)| address < range.end);
        let mut replacement = vec![(range.start, Rule::SIGNAL)];
        // Unless another rule starts just where this one should end, it has to be ended.
        if rules
            .get(first_after)
            .is_none_or(|&(address, _)| address > range.end)
        {
            replacement.push((range.end, Rule::default()));
        }
        rules.splice(first_inside..first_after, replacement);
    }
}
