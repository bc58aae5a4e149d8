//! Follows a function's control flow, through its tail calls.

use super::native::instruction::{self, Instruction, direct_target, flow};
use foldhash::HashMap;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

const MOST_INSTRUCTIONS: usize = 50_000;
/// Code is read in blocks of this many bytes.
const BLOCK: u64 = 4096;

/// Where a thread goes after an instruction.
#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Next,
    /// Nowhere: it traps.
    Stop,
    Return,
    Call,
    SystemCall,
    Jump,
    /// It jumps or goes on, by some condition.
    Branch,
}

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
    /// Whether the unwind rules show that the function has something on the stack there.
    fn has_frame_at(&self, _address: u64) -> bool {
        false
    }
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

impl<'a> Disassembly<'a> {
    pub fn new(file: &'a dyn CodeFile) -> Self {
        Self {
            file,
            blocks: RefCell::default(),
        }
    }

    pub(super) fn decode(&self, address: u64) -> Option<Instruction> {
        let mut blocks = self.blocks.borrow_mut();
        let mut start = address & !(BLOCK - 1);
        // A block can begin before its segment does.
        if blocks
            .entry(start)
            .or_insert_with(|| self.file.bytes(start, BLOCK + 16))
            .is_empty()
        {
            start = address;
            blocks.insert(start, self.file.bytes(start, 16));
        }
        let bytes = blocks.get(&start)?.get((address - start) as usize..)?;
        instruction::decode(bytes, address)
    }

    pub(super) fn first_real(&self, address: u64) -> Option<Instruction> {
        let first = self.decode(address)?;
        if instruction::is_landing_pad(&first) {
            self.decode(first.next_ip())
        } else {
            Some(first)
        }
    }

    fn in_this_file(&self, address: u64) -> Destination<'a> {
        if self.file.is_allocator(address) {
            Destination::Allocator(address)
        } else {
            Destination::Here(address)
        }
    }

    pub(super) fn through_slot(&self, at: &Instruction) -> Option<Destination<'a>> {
        self.in_slot(instruction::slot_of(self, at)?)
    }

    pub(super) fn in_slot(&self, slot: u64) -> Option<Destination<'a>> {
        let Some(name) = self.file.import(slot) else {
            return self
                .file
                .constant(slot)
                .map(|address| self.in_this_file(address));
        };
        if self.file.is_allocator_name(name) {
            return Some(Destination::AllocatorNamed(name));
        }
        Some(
            self.file
                .definition(name)
                .map_or(Destination::Foreign(name), |address| {
                    self.in_this_file(address)
                }),
        )
    }

    pub(super) fn destination(&self, at: &Instruction) -> Destination<'a> {
        match direct_target(at) {
            Some(target) => self.destination_at(target),
            None => self.through_slot(at).unwrap_or(Destination::Unknown),
        }
    }

    /// Looks through an entry of the procedure linkage table.
    pub(super) fn destination_at(&self, target: u64) -> Destination<'a> {
        if self.file.is_allocator(target) {
            return Destination::Allocator(target);
        }
        let stub = instruction::linkage_jump(self, target);
        stub.and_then(|jump| self.through_slot(&jump))
            .unwrap_or(Destination::Here(target))
    }

    /// Whether a function, or an entry of the procedure linkage table, begins at the address.
    pub(super) fn is_function(&self, address: u64) -> bool {
        let Some(function) = self.file.function_at(address) else {
            return false;
        };
        function.start == address || self.destination_at(address) != Destination::Here(address)
    }

    /// A call at a function's very end does not return.
    pub(super) fn ends_function(&self, call: &Instruction) -> bool {
        self.file
            .function_at(call.ip())
            .is_some_and(|range| call.next_ip() >= range.end)
    }

    /// Where the function goes, if all that it does is jump.
    pub fn thunk_to(&self, entry: u64) -> Option<Destination<'a>> {
        let jump = self
            .first_real(entry)
            .filter(|first| flow(first) == Flow::Jump);
        jump.or_else(|| instruction::linkage_jump(self, entry))
            .map(|jump| self.destination(&jump))
    }

    /// Whether the function can jump to another allocator function. The C library's `calloc` ends
    /// in a jump to `memset`.
    pub fn may_hand_over(&self, body: &Body) -> bool {
        let mut escapes = body
            .escapes
            .iter()
            .filter_map(|address| body.instructions.get(address));
        body.hands_over || escapes.any(|at| !self.returns_first_argument(at))
    }

    /// Whether the jump is to a function that fills or copies memory, and returns its first
    /// argument.
    pub(super) fn returns_first_argument(&self, jump: &Instruction) -> bool {
        matches!(
            self.destination(jump),
            Destination::Foreign("memset" | "memcpy" | "memmove")
        )
    }

    pub fn body(&self, entry: u64) -> Body {
        self.explore(
            Body {
                entry,
                ..Body::default()
            },
            entry,
            false,
        )
    }

    /// The same, with the code that only an exception leads to.
    pub fn body_with_handlers(&self, entry: u64) -> Body {
        let mut body = self.body(entry);
        for address in self
            .whole_function(entry)
            .into_iter()
            .filter(|&address| address > entry)
        {
            let is_code = || {
                self.decode(address)
                    .is_some_and(|at| !instruction::is_padding(&at))
            };
            if !body.instructions.contains_key(&address)
                && !self.file.is_allocator(address)
                && is_code()
            {
                body = self.explore(body, address, false);
            }
        }
        body
    }

    /// Whether the function can return only after it has called another allocator function.
    pub fn only_forwards(&self, entry: u64) -> bool {
        let body = self.explore(
            Body {
                entry,
                ..Body::default()
            },
            entry,
            true,
        );
        body.hands_over && body.returns.is_empty() && body.escapes.is_empty() && !body.incomplete
    }

    /// Adds all that can be reached from `start`.
    fn explore(&self, mut body: Body, start: u64, stop_at_calls: bool) -> Body {
        let entry = body.entry;
        let mut pending = vec![(start, None)];
        while let Some((address, from)) = pending.pop() {
            body.predecessors.entry(address).or_default().extend(from);
            if body.instructions.contains_key(&address) {
                continue;
            }
            let Some(at) = self
                .decode(address)
                .filter(|_| body.instructions.len() < MOST_INSTRUCTIONS)
            else {
                body.incomplete = true;
                continue;
            };
            body.instructions.insert(address, at);
            let falls_through = match flow(&at) {
                Flow::Return => {
                    body.returns.push(address);
                    false
                }
                Flow::Stop => false,
                Flow::Call => {
                    let forwards = stop_at_calls
                        && matches!(
                            self.destination(&at),
                            Destination::Allocator(_) | Destination::AllocatorNamed(_)
                        );
                    body.hands_over |= forwards;
                    !forwards && !self.ends_function(&at)
                }
                Flow::Jump | Flow::Branch => {
                    let previous = from
                        .and_then(|from| body.instructions.get(&from))
                        .copied()
                        .unwrap_or_default();
                    match self.destination(&at) {
                        Destination::Here(target) => pending.push((target, Some(address))),
                        Destination::Allocator(target) if target == entry => {
                            pending.push((target, Some(address)))
                        }
                        Destination::Allocator(_) | Destination::AllocatorNamed(_) => {
                            body.hands_over = true
                        }
                        // A tail call comes only after the frame has been taken down.
                        Destination::Unknown
                            if instruction::jumps_by_table(self, &previous, &at)
                                || self.file.has_frame_at(address) =>
                        {
                            body.incomplete = true;
                            pending.extend(
                                self.whole_function(address)
                                    .into_iter()
                                    .map(|case| (case, None)),
                            );
                        }
                        Destination::Foreign(_) | Destination::Unknown => {
                            body.escapes.push(address)
                        }
                    }
                    flow(&at) == Flow::Branch
                }
                Flow::Next | Flow::SystemCall => true,
            };
            if falls_through {
                pending.push((at.next_ip(), Some(address)));
            }
        }
        body
    }

    /// Whether a jump leads to the address, or another function begins there. A probe there would
    /// then be hit by more than the calls of the body's function.
    pub(super) fn has_another_way_in(&self, body: &Body, address: u64) -> bool {
        let is_in_later_function = self
            .file
            .function_at(address)
            .is_some_and(|range| range.start > body.entry);
        let has_one_predecessor = body
            .predecessors
            .get(&address)
            .is_some_and(|all| all.len() == 1);
        is_in_later_function || !has_one_predecessor || self.file.is_allocator(address)
    }

    /// Any of these could be a jump table's target.
    pub(super) fn whole_function(&self, address: u64) -> Vec<u64> {
        let Some(range) = self.file.function_at(address) else {
            return Vec::new();
        };
        let all = std::iter::successors(self.decode(range.start), |at| self.decode(at.next_ip()));
        all.map(|at| at.ip())
            .take_while(|address| *address < range.end)
            .take(4096)
            .collect()
    }
}
