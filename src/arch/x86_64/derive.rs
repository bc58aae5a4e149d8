//! Works out unwind rules from the instructions, for code that ships none: musl, start-up
//! files, and programs built with `-fno-asynchronous-unwind-tables`.

use super::flow::{is_table_jump, writes};
use super::{BP, Rule, SP, Saved};
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register,
};
use std::collections::{BTreeMap, BTreeSet};

/// How far the CFA is above each register, and where the caller's registers are below it.
#[derive(Clone, Copy, PartialEq)]
struct Frame {
    sp: Option<i64>,
    bp: Option<i64>,
    saved_bp: Saved,
    saved_bx: Saved,
    outermost: bool,
}

const AT_ENTRY: Frame =
    Frame { sp: Some(8), bp: None, saved_bp: Saved::Unchanged, saved_bx: Saved::Unchanged, outermost: false };

impl Frame {
    fn rule(&self) -> Rule {
        let (base, distance) = match (self.sp, self.bp) {
            _ if self.outermost => return Rule::OUTERMOST,
            (_, Some(distance)) => (BP, distance),
            (Some(distance), _) => (SP, distance),
            _ => return Rule::UNSUPPORTED,
        };
        match i32::try_from(distance) {
            Ok(offset @ 8..) => Rule { offset, base, bp: self.saved_bp, bx: self.saved_bx, ..Rule::AT_ENTRY },
            _ => Rule::UNSUPPORTED,
        }
    }

    fn after(mut self, at: &Instruction, info: &mut InstructionInfoFactory) -> Self {
        let (to, from) = (at.op0_register(), at.op1_register());
        let immediate = at.try_immediate(1).ok().map(|value| value as i64);
        let moved = |distance: Option<i64>, by: i64| distance?.checked_add(by);
        let before = self;
        let distance_of = |register: Register| match register {
            Register::RSP => before.sp,
            Register::RBP => before.bp,
            _ => None,
        };
        // The distance of the value that this instruction puts in `to`.
        let result = match at.mnemonic() {
            Mnemonic::Mov => distance_of(from),
            Mnemonic::Sub => immediate.and_then(|by| moved(distance_of(to), by)),
            Mnemonic::Add => immediate.and_then(|by| moved(distance_of(to), by.wrapping_neg())),
            Mnemonic::Lea if at.memory_index() == Register::None => {
                moved(distance_of(at.memory_base()), (at.memory_displacement64() as i64).wrapping_neg())
            }
            _ => None,
        };
        match at.mnemonic() {
            Mnemonic::Call => return self,
            Mnemonic::Leave => return Self { sp: moved(self.bp, -8), bp: None, saved_bp: Saved::Unchanged, ..self },
            // The ABI's way to mark a thread's first frame.
            Mnemonic::Xor if to.full_register() == Register::RBP && to == from && self.saved_bp == Saved::Unchanged => {
                self.outermost = true;
            }
            _ if at.is_stack_instruction() => self.sp = moved(self.sp, (-at.stack_pointer_increment()).into()),
            _ if writes(info, at, Register::RSP) => self.sp = result,
            _ => {}
        }
        for (register, saved) in [(Register::RBP, &mut self.saved_bp), (Register::RBX, &mut self.saved_bx)] {
            let top = |frame_sp: Option<i64>| {
                frame_sp.map_or(Saved::Lost, |distance| Saved::at_offset(distance.wrapping_neg()))
            };
            match at.mnemonic() {
                Mnemonic::Push if to == register && *saved == Saved::Unchanged => *saved = top(self.sp),
                Mnemonic::Pop if to == register && *saved == top(before.sp) => *saved = Saved::Unchanged,
                Mnemonic::Mov if from == register && *saved == Saved::Unchanged && at.op0_kind() == OpKind::Memory => {
                    let below =
                        moved(distance_of(at.memory_base()), (at.memory_displacement64() as i64).wrapping_neg());
                    *saved = below.map_or(Saved::Unchanged, |distance| top(Some(distance)));
                }
                _ if *saved == Saved::Unchanged && writes(info, at, register) => *saved = Saved::Lost,
                _ => {}
            }
        }
        if writes(info, at, Register::RBP) {
            self.bp = result;
        }
        self
    }
}

struct Gap<'a> {
    start: u64,
    bytes: &'a [u8],
    functions: BTreeSet<u64>,
    seen: Vec<bool>,
    /// The rule from each instruction's address on.
    rules: BTreeMap<u64, Rule>,
    /// The frame at each function's jump through a table, whose targets are not known.
    at_table: BTreeMap<u64, Frame>,
    info: InstructionInfoFactory,
}

impl Gap<'_> {
    fn decode(&self, address: u64) -> Option<Instruction> {
        let bytes = self.bytes.get(address.checked_sub(self.start)? as usize..)?;
        Some(Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode()).filter(|at| !at.is_invalid())
    }

    fn function_of(&self, address: u64) -> u64 {
        self.functions.range(..=address).next_back().copied().unwrap_or(self.start)
    }

    /// Gives a rule to all that can be reached from `first`. A return from the wrong depth
    /// shows that the assumed frame was wrong, and then nothing reached is trusted.
    fn follow(&mut self, first: u64, frame: Frame) {
        let (mut pending, mut reached, mut sound) = (vec![(first, frame)], Vec::new(), true);
        // Falling out of a call is tried last: the callee may never return.
        let mut after_calls = Vec::new();
        while let Some((mut address, mut frame)) = pending.pop().or_else(|| after_calls.pop()) {
            let mut previous = Instruction::default();
            while let Some(at) = self.decode(address) {
                let index = (address - self.start) as usize;
                if self.seen[index] || (address != first && self.functions.contains(&address)) {
                    break;
                }
                self.seen[index..index + at.len()].fill(true);
                reached.push((address, frame.rule()));
                frame = match at.flow_control() {
                    FlowControl::Return => {
                        sound &= frame.outermost || frame.sp.is_none_or(|distance| distance == 8);
                        break;
                    }
                    _ => frame.after(&at, &mut self.info),
                };
                match at.flow_control() {
                    FlowControl::ConditionalBranch => pending.push((at.near_branch_target(), frame)),
                    FlowControl::UnconditionalBranch => {
                        pending.push((at.near_branch_target(), frame));
                        break;
                    }
                    FlowControl::Call | FlowControl::IndirectCall if at.mnemonic() == Mnemonic::Call => {
                        after_calls.push((at.next_ip(), frame));
                        break;
                    }
                    FlowControl::IndirectBranch => {
                        if is_table_jump(&previous, &at) || frame.sp != Some(8) {
                            self.at_table.insert(self.function_of(address), frame);
                        }
                        break;
                    }
                    FlowControl::Exception | FlowControl::Interrupt => break,
                    _ if at.mnemonic() == Mnemonic::Hlt => break,
                    _ => {}
                }
                (address, previous) = (at.next_ip(), at);
            }
        }
        reached.retain(|_| sound);
        self.rules.extend(reached);
    }
}

fn is_padding(at: &Instruction) -> bool {
    matches!(at.mnemonic(), Mnemonic::Nop | Mnemonic::Int3) || (at.code() == Code::Add_rm8_r8 && at.len() == 2)
}

/// The rules for `bytes`, which lie at `start`, and where its functions begin. `known` are
/// the addresses of symbols, and `entry` is the program's first instruction.
pub fn derive_rules(start: u64, bytes: &[u8], known: &[u64], entry: u64) -> (Vec<(u64, Rule)>, Vec<u64>) {
    let range = start..start + bytes.len() as u64;
    let sweep = || Decoder::with_ip(64, bytes, start, DecoderOptions::NONE).into_iter();
    if sweep().all(|at| is_padding(&at)) {
        return Default::default();
    }
    let called = sweep().filter_map(|at| match at.code() {
        Code::Call_rel32_64 => Some(at.near_branch_target()),
        Code::Lea_r64_m if at.is_ip_rel_memory_operand() && at.ip_rel_memory_address() % 16 == 0 => {
            Some(at.ip_rel_memory_address())
        }
        _ => None,
    });
    let functions =
        called.chain(known.iter().copied()).chain([entry]).filter(|address| range.contains(address)).collect();
    let (seen, info) = (vec![false; bytes.len()], InstructionInfoFactory::new());
    let mut gap = Gap { start, bytes, functions, seen, rules: BTreeMap::new(), at_table: BTreeMap::new(), info };

    for function in gap.functions.clone() {
        gap.follow(function, Frame { outermost: function == entry, ..AT_ENTRY });
    }
    // What is left is a case of a switch, or a function that is only reached through a pointer.
    let mut address = start;
    while range.contains(&address) {
        let at = gap.decode(address).filter(|_| !gap.seen[(address - start) as usize]);
        if at.is_some_and(|at| !is_padding(&at)) {
            let case = gap.at_table.get(&gap.function_of(address)).copied();
            if let Some(frame) = case {
                let (seen, rules) = (gap.seen_near(address), gap.rules.len());
                gap.follow(address, frame);
                if gap.rules.len() == rules {
                    gap.restore(address, &seen);
                }
            }
            if !gap.seen[(address - start) as usize] {
                gap.functions.insert(address);
                gap.follow(address, AT_ENTRY);
            }
        }
        address += at.map_or(1, |at| at.len() as u64);
    }

    let mut rules = Vec::new();
    let mut end = start;
    for (&address, &rule) in &gap.rules {
        if address > end {
            rules.push((end, Rule::default()));
        }
        rules.push((address, rule));
        end = gap.decode(address).map_or(address, |at| at.next_ip());
    }
    rules.push((end, Rule::default()));
    mark_signal_returns(start, bytes, &mut rules);
    rules.dedup_by_key(|(_, rule)| *rule);
    (rules, gap.functions.into_iter().collect())
}

impl Gap<'_> {
    /// The marks of the stretch in which a wrong guess at `address` can do harm.
    fn seen_near(&self, address: u64) -> Vec<bool> {
        let end = self.functions.range(address..).next().map_or(self.seen.len(), |next| (next - self.start) as usize);
        self.seen[(address - self.start) as usize..end].iter().take(1 << 14).copied().collect()
    }

    fn restore(&mut self, address: u64, seen: &[bool]) {
        self.seen[(address - self.start) as usize..][..seen.len()].copy_from_slice(seen);
    }
}

/// A handler returns to `rt_sigreturn`. Its rule starts a byte early, as a return address's does.
fn mark_signal_returns(start: u64, bytes: &[u8], rules: &mut Vec<(u64, Rule)>) {
    const SIGRETURN: &[u8] = b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05";
    let found = bytes.windows(SIGRETURN.len()).enumerate().filter(|(_, code)| *code == SIGRETURN);
    for (index, _) in found.take(8) {
        let range = start + index.saturating_sub(1) as u64..start + (index + SIGRETURN.len()) as u64;
        let (from, to) =
            (rules.partition_point(|row| row.0 < range.start), rules.partition_point(|row| row.0 < range.end));
        let next = rules.get(to).is_none_or(|row| row.0 > range.end).then_some((range.end, Rule::default()));
        rules.splice(from..to, [(range.start, Rule::SIGNAL)].into_iter().chain(next));
    }
}
