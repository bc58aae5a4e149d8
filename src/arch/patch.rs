//! What has to be known of a function to put the stub in front of it, on any processor.

use super::flow::{Body, Flow};
use super::native::Prologue;
use super::native::instruction::{self, flow};
use rangemap::RangeSet;

/// A library that hooks a function writes over up to this many of its first bytes. Its copy of them
/// may have a jump to the stub, so the stub runs its own copy of all of them before it goes back.
pub(super) const HOOKED_BYTES: u64 = 16;

/// What the stub needs of a function.
#[derive(Default)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub struct Needs {
    /// The registers that it reads, by DWARF's numbers.
    pub arguments: Vec<u8>,
    /// It has no other arguments.
    pub has_no_others: bool,
    /// A call that changes nothing in memory may go unseen, since it has not allocated.
    pub only_effects: bool,
    /// The function hands its calls on to another, so its patch is not worth anything that would
    /// stay after the trace.
    pub can_do_without: bool,
}

/// What the patches of one file have to know of each other.
#[derive(Default)]
pub struct Neighbours {
    /// Of every allocator function in the file.
    pub bodies: Vec<Body>,
    /// The padding that has been given a jump.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub(super) used_padding: RangeSet<u64>,
}

impl Neighbours {
    pub fn new(bodies: Vec<Body>) -> Self {
        Self {
            bodies,
            ..Self::default()
        }
    }
}

/// Some of a file's code, by the file's own address.
#[derive(Clone, Debug, PartialEq)]
pub struct Code {
    pub address: u64,
    pub bytes: Vec<u8>,
}

/// A jump that leads to the stub, or another change of a few bytes, and what it replaces.
#[derive(Clone, Debug)]
pub struct Jump {
    pub address: u64,
    pub bytes: Vec<u8>,
    pub original: Vec<u8>,
}

/// Where the bytes at this address lead, if they are a jump: to its target, or to the pointer to
/// that.
pub fn jump_target(bytes: &[u8], address: u64) -> Option<u64> {
    instruction::decode(bytes, address)
        .filter(|at| flow(at) == Flow::Jump)
        .as_ref()
        .and_then(instruction::reference)
}

/// A function's instructions, in the order of their addresses.
fn decode_all(bytes: &[u8], start: u64) -> impl Iterator<Item = instruction::Instruction> {
    let decode = move |address: u64| {
        instruction::decode(bytes.get(address.wrapping_sub(start) as usize..)?, address)
    };
    std::iter::successors(decode(start), move |at| decode(at.next_ip()))
}

/// The addresses of code and of data that a function gives relative to its own.
pub fn addresses_in(bytes: &[u8], start: u64) -> Vec<u64> {
    let all = decode_all(bytes, start);
    all.filter_map(|at| instruction::reference(&at)).collect()
}

/// The address of each call through a register in a function, and that register. One that comes
/// straight after another call is left out, because its address is a return address already.
pub fn calls_by_register(bytes: &[u8], start: u64) -> Vec<(u64, u8)> {
    let all: Vec<_> = decode_all(bytes, start).collect();
    let pairs = all.windows(2).filter(|pair| flow(&pair[0]) != Flow::Call);
    pairs
        .filter_map(|pair| Some((pair[1].ip(), instruction::called_register(&pair[1])?)))
        .collect()
}

/// Whether it can jump back to its own first instruction, and so pass the stub twice in one call.
pub fn loops_to_entry(body: &Body) -> bool {
    body.predecessors
        .get(&body.entry)
        .is_some_and(|from| !from.is_empty())
}

/// The addresses of the stub's routines.
pub struct Routines {
    pub count: u64,
    pub filter: u64,
    pub intercept: u64,
}

/// What the glue of one function has to do. Registers have DWARF's numbers.
pub struct GlueSpec<'a> {
    pub index: u32,
    pub prologue: &'a Prologue,
    /// What to add to the prologue's addresses, to have the target's.
    pub bias: u64,
    /// The block that the function may release.
    pub pointer: Option<u8>,
    pub size: Option<u8>,
    pub count: Option<u8>,
    /// Every call goes to the stub's C code.
    pub is_intercepted: bool,
}

/// What the glue of a function pointer has to do. Addresses are the target's.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub struct HookSpec {
    pub index: u32,
    pub function: u64,
    /// A function that has both a pointer and a size always goes to the stub's C code.
    pub pointer: Option<u8>,
    pub size: Option<u8>,
    pub count: Option<u8>,
    /// A larger request, or an empty one, goes straight on.
    pub largest: u32,
}

/// Code that asks whether a count in some structure has reached a constant.
pub struct CapacityTest {
    /// The address of the instruction that reads the count.
    pub start: u64,
    /// The count's offset in the structure.
    pub field: u64,
    pub capacity: u64,
    /// Replaces the branch, so that the answer is always yes.
    pub as_if_full: Jump,
}

pub struct Glue {
    pub bytes: Vec<u8>,
    /// Runs the function as it was.
    pub resume: u64,
    /// Each replaces one instruction.
    pub jumps: Vec<Jump>,
    /// The jumps in padding, to which short ones among `jumps` lead.
    pub relays: Vec<Jump>,
}

impl GlueSpec<'_> {
    /// What is tested before a call may pass: each is a routine, and one or two registers whose
    /// product it is given.
    pub(super) fn checks(&self, routines: &Routines) -> Vec<(u64, u8, Option<u8>)> {
        if self.is_intercepted {
            return Vec::new();
        }
        let filter = self.pointer.map(|pointer| (routines.filter, pointer, None));
        filter
            .into_iter()
            .chain(self.size.map(|size| (routines.count, size, self.count)))
            .collect()
    }
}
