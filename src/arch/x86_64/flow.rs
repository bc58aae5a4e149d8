//! Follows a function's control flow, through its tail calls.

use foldhash::HashMap;
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register,
};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

const MOST_INSTRUCTIONS: usize = 50_000;
/// Code is read in blocks of this many bytes.
const BLOCK: u64 = 4096;

/// The file that the code is in.
pub trait CodeFile {
    /// Up to `length` bytes of code, and none if the address is not in code.
    fn bytes(&self, address: u64, length: u64) -> Vec<u8>;
    /// The name bound to a slot of the global offset table.
    fn import(&self, slot: u64) -> Option<&str>;
    /// The code that a slot points to, if it has no name and never changes.
    fn constant(&self, slot: u64) -> Option<u64>;
    fn definition(&self, name: &str) -> Option<u64>;
    fn is_allocator_name(&self, name: &str) -> bool;
    fn is_allocator(&self, address: u64) -> bool;
    /// The function, or separately placed part of one, around an address.
    fn function_at(&self, address: u64) -> Option<Range<u64>>;
}

/// Where a call or a jump leads.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Destination<'a> {
    Here(u64),
    Allocator(u64),
    AllocatorNamed(&'a str),
    Foreign(&'a str),
    Unknown,
}

pub struct Disassembly<'a> {
    pub(super) file: &'a dyn CodeFile,
    blocks: RefCell<HashMap<u64, Vec<u8>>>,
}

/// All the code that a call of one function runs before it returns, callees aside.
#[derive(Default)]
pub struct Body {
    pub(super) entry: u64,
    pub(super) instructions: BTreeMap<u64, Instruction>,
    pub(super) predecessors: HashMap<u64, Vec<u64>>,
    pub(super) returns: Vec<u64>,
    /// Jumps to code that cannot be followed.
    pub(super) escapes: Vec<u64>,
    /// Some paths are unknown, because of a jump table or the function's size.
    pub(super) incomplete: bool,
    /// It can jump to another allocator function.
    pub hands_over: bool,
}

impl Body {
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.instructions.values().map(|at| at.ip()..at.next_ip())
    }

    pub fn never_returns(&self) -> bool {
        self.returns.is_empty() && !self.may_tail_call() && !self.incomplete
    }

    pub fn may_tail_call(&self) -> bool {
        self.hands_over || !self.escapes.is_empty()
    }
}

pub(super) fn writes(info: &mut InstructionInfoFactory, at: &Instruction, register: Register) -> bool {
    info.info(at).used_registers().iter().any(|used| {
        used.register().full_register() == register
            && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead | OpAccess::None | OpAccess::NoMemAccess)
    })
}

/// Compilers emit a switch as `add reg, base; jmp reg`, or as `jmp [table + reg * 8]`.
pub(super) fn is_table_jump(previous: &Instruction, jump: &Instruction) -> bool {
    let added = previous.mnemonic() == Mnemonic::Add && previous.op0_register() == jump.op0_register();
    (added && jump.op0_register() != Register::None)
        || (jump.memory_index_scale() == 8 && jump.memory_base() == Register::None)
}

impl<'a> Disassembly<'a> {
    pub fn new(file: &'a dyn CodeFile) -> Self {
        Self { file, blocks: RefCell::default() }
    }

    pub(super) fn decode(&self, address: u64) -> Option<Instruction> {
        let mut blocks = self.blocks.borrow_mut();
        let mut start = address & !(BLOCK - 1);
        // A block can begin before its segment does.
        if blocks.entry(start).or_insert_with(|| self.file.bytes(start, BLOCK + 16)).is_empty() {
            start = address;
            blocks.insert(start, self.file.bytes(start, 16));
        }
        let bytes = blocks.get(&start)?.get((address - start) as usize..)?;
        Some(Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode()).filter(|at| !at.is_invalid())
    }

    fn first_real(&self, address: u64) -> Option<Instruction> {
        let first = self.decode(address)?;
        if first.code() == Code::Endbr64 { self.decode(first.next_ip()) } else { Some(first) }
    }

    fn in_this_file(&self, address: u64) -> Destination<'a> {
        if self.file.is_allocator(address) { Destination::Allocator(address) } else { Destination::Here(address) }
    }

    pub(super) fn through_slot(&self, at: &Instruction) -> Option<Destination<'a>> {
        let slot = at.is_ip_rel_memory_operand().then(|| at.ip_rel_memory_address())?;
        let Some(name) = self.file.import(slot) else {
            return self.file.constant(slot).map(|address| self.in_this_file(address));
        };
        if self.file.is_allocator_name(name) {
            return Some(Destination::AllocatorNamed(name));
        }
        Some(self.file.definition(name).map_or(Destination::Foreign(name), |address| self.in_this_file(address)))
    }

    pub(super) fn destination(&self, at: &Instruction) -> Destination<'a> {
        if matches!(at.flow_control(), FlowControl::IndirectBranch | FlowControl::IndirectCall) {
            return self.through_slot(at).unwrap_or(Destination::Unknown);
        }
        self.destination_at(at.near_branch_target())
    }

    /// Looks through an entry of the procedure linkage table.
    pub(super) fn destination_at(&self, target: u64) -> Destination<'a> {
        if self.file.is_allocator(target) {
            return Destination::Allocator(target);
        }
        let stub = self.first_real(target).filter(|first| first.flow_control() == FlowControl::IndirectBranch);
        stub.and_then(|jump| self.through_slot(&jump)).unwrap_or(Destination::Here(target))
    }

    /// Whether a function, or an entry of the procedure linkage table, begins at the address.
    pub(super) fn is_function(&self, address: u64) -> bool {
        let Some(function) = self.file.function_at(address) else { return false };
        function.start == address || self.destination_at(address) != Destination::Here(address)
    }

    /// A call at a function's very end does not return.
    pub(super) fn ends_function(&self, call: &Instruction) -> bool {
        self.file.function_at(call.ip()).is_some_and(|range| call.next_ip() >= range.end)
    }

    /// Where the function goes, if all that it does is jump.
    pub fn thunk_to(&self, entry: u64) -> Option<Destination<'a>> {
        self.first_real(entry).filter(|first| first.mnemonic() == Mnemonic::Jmp).map(|jump| self.destination(&jump))
    }

    pub fn body(&self, entry: u64) -> Body {
        self.explore(entry, false)
    }

    /// Whether the function can return only after it has called another allocator function.
    pub fn only_forwards(&self, entry: u64) -> bool {
        let body = self.explore(entry, true);
        body.hands_over && body.returns.is_empty() && body.escapes.is_empty() && !body.incomplete
    }

    /// Whether the function at `entry` calls or jumps to the allocator function that has this address or these names.
    pub fn body_calls(&self, entry: u64, address: u64, names: &[&str]) -> bool {
        let branches = self.body(entry).instructions.into_values().filter(|at| at.flow_control() != FlowControl::Next);
        branches.map(|at| self.destination(&at)).any(|to| match to {
            Destination::Allocator(target) => target == address,
            Destination::AllocatorNamed(name) => names.contains(&name),
            _ => false,
        })
    }

    fn explore(&self, entry: u64, stop_at_calls: bool) -> Body {
        let mut body = Body { entry, ..Body::default() };
        let mut pending = vec![(entry, None)];
        while let Some((address, from)) = pending.pop() {
            body.predecessors.entry(address).or_default().extend(from);
            if body.instructions.contains_key(&address) {
                continue;
            }
            let Some(at) = self.decode(address).filter(|_| body.instructions.len() < MOST_INSTRUCTIONS) else {
                body.incomplete = true;
                continue;
            };
            body.instructions.insert(address, at);
            let falls_through = match at.flow_control() {
                FlowControl::Return => {
                    body.returns.push(address);
                    false
                }
                FlowControl::Exception | FlowControl::Interrupt => false,
                FlowControl::Call | FlowControl::IndirectCall if at.mnemonic() == Mnemonic::Call => {
                    let forwards = stop_at_calls
                        && matches!(self.destination(&at), Destination::Allocator(_) | Destination::AllocatorNamed(_));
                    body.hands_over |= forwards;
                    !forwards && !self.ends_function(&at)
                }
                FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => {
                    let previous = from.and_then(|from| body.instructions.get(&from)).copied().unwrap_or_default();
                    match self.destination(&at) {
                        Destination::Here(target) => pending.push((target, Some(address))),
                        Destination::Allocator(target) if target == entry => pending.push((target, Some(address))),
                        Destination::Allocator(_) | Destination::AllocatorNamed(_) => body.hands_over = true,
                        Destination::Unknown if is_table_jump(&previous, &at) => {
                            body.incomplete = true;
                            pending.extend(self.whole_function(address).into_iter().map(|case| (case, None)));
                        }
                        Destination::Foreign(_) | Destination::Unknown => body.escapes.push(address),
                    }
                    at.flow_control() == FlowControl::ConditionalBranch
                }
                _ => at.mnemonic() != Mnemonic::Hlt,
            };
            if falls_through {
                pending.push((at.next_ip(), Some(address)));
            }
        }
        body
    }

    /// Any of these could be a jump table's target.
    fn whole_function(&self, address: u64) -> Vec<u64> {
        let Some(range) = self.file.function_at(address) else { return Vec::new() };
        let all = std::iter::successors(self.decode(range.start), |at| self.decode(at.next_ip()));
        all.map(|at| at.ip()).take_while(|address| *address < range.end).take(4096).collect()
    }
}
