//! Every distinct stack, once, and the ids by which the source knows them.

use crate::limits::Limits;
use crate::model::{
    Allocation, KERNEL_SPACE, Loss, Losses, RawStack, Row, SpaceId, StackEvent, StackId, StackRef, Totals,
};
use foldhash::HashMap;
use std::sync::Arc;

/// A stack's place in the store. It is used again once the stack has been dropped.
pub type StackIndex = u32;

/// Stands for all the stacks that did not fit.
pub const OVERFLOW: StackIndex = 0;

#[derive(Default)]
struct Entry {
    /// None for `OVERFLOW`, and for a place that is free.
    stack: Option<Arc<RawStack>>,
    /// What is no longer, or never was, in the source's own counts.
    counted: Totals,
    sampled: Option<Sampled>,
}

/// The sum of the calls that the stub has taken.
#[derive(Clone, Copy, Default)]
struct Sampled {
    bytes: u64,
    count: f64,
    variance: f64,
}

#[derive(Clone, Copy)]
struct Known {
    index: StackIndex,
    lasting: bool,
}

pub struct StackStore {
    entries: Vec<Entry>,
    free: Vec<StackIndex>,
    indexes: HashMap<Arc<RawStack>, StackIndex>,
    ids: HashMap<StackId, Known>,
    by_space: HashMap<SpaceId, Vec<StackIndex>>,
    /// If so, no event follows to use a stack's id.
    source_counts: bool,
    most_stacks: usize,
    bytes_left: isize,
    /// Events whose stack came when there was no more room.
    turned_away: u64,
}

fn bytes_of(stack: &RawStack) -> isize {
    (256 + size_of_val(&*stack.kernel) + size_of_val(&*stack.user) + size_of_val(&*stack.python)) as isize
}

impl StackStore {
    pub fn new(limits: &Limits, source_counts: bool) -> Self {
        Self {
            entries: vec![Entry::default()],
            free: Vec::new(),
            indexes: HashMap::default(),
            ids: HashMap::default(),
            by_space: HashMap::default(),
            source_counts,
            most_stacks: limits.stacks as usize,
            bytes_left: limits.stack_bytes() as isize,
            turned_away: 0,
        }
    }

    pub fn has_room(&self) -> bool {
        self.indexes.len() < self.most_stacks && self.bytes_left > 0
    }

    pub fn apply(&mut self, event: StackEvent) {
        match event {
            StackEvent::New { id, stack, first, lasting } => {
                let index = stack.map_or(OVERFLOW, |stack| self.intern(stack));
                if index == OVERFLOW && self.source_counts {
                    self.turned_away += 1;
                }
                self.entries[index as usize].counted += first;
                if lasting || !self.source_counts {
                    self.ids.insert(id, Known { index, lasting });
                }
            }
            StackEvent::Retired { id, counted } => {
                let index = self.ids.remove(&id).map_or(OVERFLOW, |known| known.index);
                if index == OVERFLOW {
                    self.turned_away += counted.count;
                }
                self.entries[index as usize].counted += counted;
            }
        }
    }

    fn intern(&mut self, stack: RawStack) -> StackIndex {
        if let Some(&index) = self.indexes.get(&stack) {
            return index;
        }
        if !self.has_room() {
            return OVERFLOW;
        }
        self.bytes_left -= bytes_of(&stack);
        let index = self.free.pop().unwrap_or_else(|| {
            self.entries.push(Entry::default());
            self.entries.len() as StackIndex - 1
        });
        self.by_space.entry(stack.space.as_ref().map_or(KERNEL_SPACE, |space| space.id)).or_default().push(index);
        let stack = Arc::new(stack);
        self.entries[index as usize] = Entry { stack: Some(stack.clone()), ..Entry::default() };
        self.indexes.insert(stack, index);
        index
    }

    /// For one event. An id that is not lasting is forgotten here.
    pub fn index_of(&mut self, stack: StackRef) -> StackIndex {
        let StackRef::Id(id) = stack else { return OVERFLOW };
        let Known { index, lasting } = self.ids.get(&id).copied().unwrap_or(Known { index: OVERFLOW, lasting: true });
        if !lasting {
            self.ids.remove(&id);
        }
        if index == OVERFLOW {
            self.turned_away += 1;
        }
        index
    }

    /// For a call that the stub has taken.
    pub fn add_sample(&mut self, Allocation { size, stack, weight, .. }: Allocation) {
        /// No process has room for more, so such a call is a failure.
        const LARGEST_REQUEST: u64 = 1 << 47;
        let (index, size) = (self.index_of(stack), if size > LARGEST_REQUEST { 0 } else { size });
        let sampled = self.entries[index as usize].sampled.get_or_insert_default();
        sampled.bytes = sampled.bytes.saturating_add(weight.bytes(size));
        sampled.count += weight.count();
        sampled.variance += weight.variance(size);
    }

    pub fn get(&self, index: StackIndex) -> Option<&Arc<RawStack>> {
        self.entries.get(index as usize)?.stack.as_ref()
    }

    /// Drops those of a retired space's stacks that no report needs, and returns their indexes.
    pub fn retire(&mut self, space: SpaceId, mut is_needed: impl FnMut(StackIndex) -> bool) -> Vec<StackIndex> {
        let mut dropped = self.by_space.remove(&space).unwrap_or_default();
        dropped.retain(|&index| !is_needed(index));
        for &index in &dropped {
            if let Some(stack) = self.entries[index as usize].stack.take() {
                self.bytes_left += bytes_of(&stack);
                self.indexes.remove(&stack);
            }
        }
        self.free.extend(&dropped);
        dropped
    }

    /// A row for each stack that has had any event, given what the source has counted so far.
    pub fn rows(&self, source_counts: &[(StackRef, Totals)]) -> Vec<Row> {
        let mut totals: Vec<Totals> = self.entries.iter().map(|entry| entry.counted).collect();
        for &(stack, counted) in source_counts {
            let index = match stack {
                StackRef::Overflow => OVERFLOW,
                StackRef::Id(id) => match self.ids.get(&id) {
                    Some(known) => known.index,
                    // Its record has not been read yet, so it waits for the next report.
                    None => continue,
                },
            };
            totals[index as usize] += counted;
        }
        let row = |(entry, mut totals): (&Entry, Totals)| {
            if let Some(Sampled { bytes, count, .. }) = entry.sampled {
                totals += Totals::new(bytes, count.round() as u64);
            }
            Row { stack: entry.stack.clone(), totals, variance: entry.sampled.map(|it| it.variance), ..Row::default() }
        };
        self.entries.iter().zip(totals).map(row).filter(|row| row.totals.count > 0).collect()
    }

    pub fn add_losses(&self, losses: &mut Losses) {
        let what = "events came with a new stack when there was no room, and are under [stack table full]; \
                    raise --max-stacks or --max-memory";
        losses.add(Loss::Stacks, self.turned_away, what);
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::model::{Space, StackEnd};

    /// A lasting id for a stack of one kernel frame, whose first event weighs 10 bytes.
    pub fn new_stack(id: StackId, frame: u64, space: Option<Arc<Space>>) -> StackEvent {
        let stack = RawStack {
            space,
            kernel: [frame].into(),
            user: [].into(),
            python: [].into(),
            end: StackEnd::Complete,
            at_entry: false,
        };
        StackEvent::New { id, stack: Some(stack), first: Totals::new(10, 1), lasting: true }
    }

    #[test]
    fn ids_of_one_stack_share_a_row_and_what_does_not_fit_is_counted() {
        let mut store = StackStore::new(&Limits { stacks: 1, ..Limits::default() }, true);
        for (id, frame) in [(2, 0xa), (3, 0xa), (4, 0xb)] {
            store.apply(new_stack(id, frame, None));
        }
        store.apply(StackEvent::Retired { id: 3, counted: Totals::new(500, 5) });
        let live = [(2, 70), (99, 1000)].map(|(id, bytes)| (StackRef::Id(id), Totals::new(bytes, 7)));
        let rows = store.rows(&live);
        let rows: Vec<_> = rows.iter().map(|row| (row.stack.is_some(), row.totals.bytes, row.totals.count)).collect();
        assert_eq!((rows, store.turned_away), (vec![(false, 10, 1), (true, 590, 14)], 1));
    }
}
