//! Every distinct stack, once, and the ids by which BPF knows them.

use super::Space;
use crate::bpf::types::{counter, frame, stack_end, stack_flag, stack_id, stack_record, stack_value};
use crate::bpf::{Map, Program};
use crate::session::Context;
use anyhow::Result;
use foldhash::HashMap;
use std::hash::{Hash, Hasher};
use std::rc::Rc;

pub type StackIndex = u32;

/// Stands for all the stacks that did not fit.
pub const OVERFLOW: StackIndex = 0;

pub struct RawStack {
    /// None for a stack of the kernel alone.
    pub space: Option<Rc<Space>>,
    pub kernel: Box<[u64]>,
    pub user: Box<[frame]>,
    pub end: stack_end,
    /// The innermost frame is a probed function, at its first instruction.
    pub at_entry: bool,
}

impl RawStack {
    fn identity(&self) -> impl Iterator<Item = u64> {
        let header =
            [self.space.as_ref().map_or(0, |space| space.id).into(), self.end.0.into(), self.kernel.len() as u64];
        let user =
            self.user.iter().flat_map(|frame| [frame.address, u64::from(frame.file) << 32 | u64::from(frame.offset)]);
        header.into_iter().chain(self.kernel.iter().copied()).chain(user)
    }

    fn bytes(&self) -> usize {
        256 + size_of_val(&*self.kernel) + size_of_val(&*self.user)
    }
}

impl Hash for RawStack {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().for_each(|word| state.write_u64(word));
    }
}

impl PartialEq for RawStack {
    fn eq(&self, other: &Self) -> bool {
        self.identity().eq(other.identity())
    }
}

impl Eq for RawStack {}

#[derive(Clone, Copy, Default)]
pub struct Weight {
    pub count: u64,
    pub bytes: u64,
}

impl Weight {
    fn add(&mut self, value: &stack_value) {
        self.count += value.count;
        self.bytes = self.bytes.saturating_add(value.bytes);
    }
}

#[derive(Default)]
struct OfSpace {
    stacks: Vec<StackIndex>,
    in_table: Vec<(u64, u32)>,
}

pub struct Store {
    program: Rc<Program>,
    table: Map<u64, stack_value>,
    /// With the weight that is no longer, or never was, in the kernel's table.
    stacks: Vec<(Option<Rc<RawStack>>, Weight)>,
    unused: Vec<StackIndex>,
    indexes: HashMap<Rc<RawStack>, StackIndex>,
    /// By BPF's id, with whether the id is in its table or was for one event.
    ids: HashMap<u32, (StackIndex, bool)>,
    by_space: HashMap<u32, OfSpace>,
    counts_in_kernel: bool,
    most_stacks: usize,
    bytes_left: isize,
    /// Events whose stack came when there was no more room.
    pub turned_away: u64,
}

impl Store {
    pub(super) fn new(context: &Context, counts_in_kernel: bool) -> Result<Self> {
        Ok(Self {
            program: context.program.clone(),
            table: context.program.map("stacks")?,
            stacks: vec![Default::default()],
            unused: Vec::new(),
            indexes: HashMap::default(),
            ids: HashMap::default(),
            by_space: HashMap::default(),
            counts_in_kernel,
            most_stacks: context.limits.stacks as usize,
            bytes_left: context.limits.stack_bytes() as isize,
            turned_away: 0,
        })
    }

    fn is_full(&self) -> bool {
        self.indexes.len() >= self.most_stacks || self.bytes_left <= 0
    }

    /// Tells BPF whether to send more.
    pub(super) fn settle(&self) -> Result<()> {
        self.program.set_stacks_full(self.is_full())
    }

    /// `stack` is None if part of it was lost on the way.
    pub(super) fn add(&mut self, record: &stack_record, stack: Option<RawStack>) {
        let index = stack.map_or(OVERFLOW, |stack| self.intern(stack, record.space));
        self.turned_away += u64::from(index == OVERFLOW && self.counts_in_kernel);
        self.stacks[index as usize].1.add(&record.first);
        let (id, in_table) = (record.first.id as u32, record.flags & stack_flag::STACK_IN_TABLE.0 != 0);
        let key = record.key.hash[0];
        // A stack that BPF could not enter comes again under a new id each time.
        let entered = in_table
            && (self.ids.len() < 2 * self.most_stacks
                || self.table.get(&key).is_some_and(|value| value.id as u32 == id));
        if entered {
            self.by_space.entry(record.space).or_default().in_table.push((key, id));
        }
        if entered || !self.counts_in_kernel {
            self.ids.insert(id, (index, entered));
        }
    }

    fn intern(&mut self, stack: RawStack, space: u32) -> StackIndex {
        if let Some(&index) = self.indexes.get(&stack) {
            return index;
        }
        if self.is_full() {
            return OVERFLOW;
        }
        self.bytes_left -= stack.bytes() as isize;
        let stack = Rc::new(stack);
        let index = self.unused.pop().unwrap_or_else(|| {
            self.stacks.push(Default::default());
            self.stacks.len() as StackIndex - 1
        });
        self.stacks[index as usize] = (Some(stack.clone()), Weight::default());
        self.indexes.insert(stack, index);
        self.by_space.entry(space).or_default().stacks.push(index);
        index
    }

    /// The stack of an event. None if the event was left out on purpose.
    pub fn index_of(&mut self, id: u32) -> Option<StackIndex> {
        let index = match stack_id(id) {
            stack_id::STACK_UNTRACKED => return None,
            stack_id::STACK_OVERFLOW => return Some(OVERFLOW),
            _ => match self.ids.get(&id) {
                Some(&(index, true)) => index,
                _ => self.ids.remove(&id).map_or(OVERFLOW, |(index, _)| index),
            },
        };
        self.turned_away += u64::from(index == OVERFLOW);
        Some(index)
    }

    pub fn get(&self, index: StackIndex) -> Option<&Rc<RawStack>> {
        self.stacks.get(index as usize)?.0.as_ref()
    }

    /// Frees a dead address space's room in the kernel, and drops the stacks that no report
    /// needs. Returns the indexes of those, which will be used again.
    pub fn retire(&mut self, space: u32, mut keep: impl FnMut(StackIndex) -> bool) -> Vec<StackIndex> {
        let OfSpace { mut stacks, in_table } = self.by_space.remove(&space).unwrap_or_default();
        for value in in_table.iter().filter_map(|(key, _)| self.table.take(key)) {
            let index = self.ids.get(&(value.id as u32)).map_or(OVERFLOW, |known| known.0);
            self.turned_away += if index == OVERFLOW { value.count } else { 0 };
            self.stacks[index as usize].1.add(&value);
        }
        for (_, id) in &in_table {
            self.ids.remove(id);
        }
        stacks.retain(|&index| !keep(index));
        for stack in stacks.iter().filter_map(|&index| self.stacks[index as usize].0.take()) {
            self.bytes_left += stack.bytes() as isize;
            self.indexes.remove(&stack);
        }
        self.unused.extend(&stacks);
        stacks
    }

    /// Each stack's weight so far, for the tools that count in the kernel.
    pub fn weights(&self) -> Result<Vec<(StackIndex, Weight)>> {
        let mut weights: Vec<Weight> = self.stacks.iter().map(|(_, weight)| *weight).collect();
        // An entry whose record has not been read yet waits for the next report.
        for (_, value) in self.table.entries()? {
            if let Some(&(index, _)) = self.ids.get(&(value.id as u32)) {
                weights[index as usize].add(&value);
            }
        }
        let [count, bytes] =
            [counter::COUNT_OVERFLOW_COUNT, counter::COUNT_OVERFLOW_BYTES].map(|which| self.program.count(which));
        weights[OVERFLOW as usize].add(&stack_value { count, bytes, ..Default::default() });
        Ok((0..).zip(weights).filter(|(_, weight)| weight.count > 0).collect())
    }
}
