//! Every distinct stack, once, and the ids by which the source knows them.

use crate::limits::Limits;
use crate::model::{
    Allocation, KERNEL_SPACE, Loss, Losses, RawStack, Region, Row, SpaceId, StackEvent, StackId,
    StackRef, Totals, Weight,
};
use foldhash::{HashMap, HashSet};
use std::collections::hash_map::Entry as Slot;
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
    /// Of `counted` and the source's counts together, what reports of intervals have had.
    reported: Totals,
    /// Whether the last such report had nothing of it.
    is_idle: bool,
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
    /// The stacks of retired spaces that a report still needs.
    of_the_dead: Vec<StackIndex>,
    /// How many times the stacks pass through each file.
    files: HashMap<Region, u32>,
    /// If so, only a stub's calls follow as events that use a stack's id.
    source_counts: bool,
    most_stacks: usize,
    most_bytes: usize,
    bytes: usize,
    /// Events whose stack came when there was no more room.
    turned_away: u64,
}

fn bytes_of(stack: &RawStack) -> usize {
    256 + size_of_val(&*stack.kernel) + size_of_val(&*stack.user) + size_of_val(&*stack.interpreted)
}

impl StackStore {
    pub fn new(limits: &Limits, source_counts: bool) -> Self {
        Self {
            entries: vec![Entry::default()],
            free: Vec::new(),
            indexes: HashMap::default(),
            ids: HashMap::default(),
            by_space: HashMap::default(),
            of_the_dead: Vec::new(),
            files: HashMap::default(),
            source_counts,
            most_stacks: limits.stacks as usize,
            most_bytes: limits.stack_bytes(),
            bytes: 0,
            turned_away: 0,
        }
    }

    pub fn has_room(&self) -> bool {
        self.indexes.len() < self.most_stacks && self.bytes < self.most_bytes
    }

    pub fn is_half_full(&self) -> bool {
        // Many ids can stand for one stack, as when a program compiles the same text again and
        // again.
        self.indexes.len().max(self.ids.len()) > self.most_stacks / 2
            || self.bytes > self.most_bytes / 2
    }

    pub fn uses_file(&self, file: Region) -> bool {
        self.files.contains_key(&file)
    }

    pub fn apply(&mut self, event: StackEvent) {
        match event {
            StackEvent::New {
                id,
                stack,
                first,
                lasting,
            } => {
                let index = stack.map_or(OVERFLOW, |stack| self.intern(stack));
                // A stub's call has no weight here, and follows as an event.
                let is_counted = self.source_counts && first.count > 0;
                if index == OVERFLOW && is_counted {
                    self.turned_away += 1;
                }
                self.entries[index as usize].counted += first;
                if lasting || !is_counted {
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

    pub fn intern(&mut self, stack: RawStack) -> StackIndex {
        if let Some(&index) = self.indexes.get(&stack) {
            return index;
        }
        if !self.has_room() {
            return OVERFLOW;
        }
        self.bytes += bytes_of(&stack);
        for file in stack.files() {
            *self.files.entry(file).or_default() += 1;
        }
        let index = self.free.pop().unwrap_or_else(|| {
            self.entries.push(Entry::default());
            self.entries.len() as StackIndex - 1
        });
        self.by_space
            .entry(stack.space.as_ref().map_or(KERNEL_SPACE, |space| space.id))
            .or_default()
            .push(index);
        let stack = Arc::new(stack);
        self.entries[index as usize] = Entry {
            stack: Some(stack.clone()),
            ..Entry::default()
        };
        self.indexes.insert(stack, index);
        index
    }

    /// For one event. An id that is not lasting is forgotten here.
    pub fn index_of(&mut self, stack: StackRef) -> StackIndex {
        let StackRef::Id(id) = stack else {
            return OVERFLOW;
        };
        let Known { index, lasting } = self.ids.get(&id).copied().unwrap_or(Known {
            index: OVERFLOW,
            lasting: true,
        });
        if !lasting {
            self.ids.remove(&id);
        }
        if index == OVERFLOW {
            self.turned_away += 1;
        }
        index
    }

    /// For a call that the stub has taken.
    pub fn add_sample(
        &mut self,
        Allocation {
            size,
            stack,
            weight,
            ..
        }: Allocation,
    ) {
        /// No process has room for more, so such a call is a failure.
        const LARGEST_REQUEST: u64 = 1 << 47;
        let index = self.index_of(stack);
        let size = if size > LARGEST_REQUEST { 0 } else { size };
        if weight == Weight::EXACT {
            let counted = &mut self.entries[index as usize].counted;
            counted.bytes = counted.bytes.saturating_add(size);
            counted.count += 1;
            return;
        }
        let sampled = self.entries[index as usize].sampled.get_or_insert_default();
        sampled.bytes = sampled.bytes.saturating_add(weight.bytes(size));
        sampled.count += weight.count();
        sampled.variance += weight.variance(size);
    }

    pub fn get(&self, index: StackIndex) -> Option<&Arc<RawStack>> {
        self.entries.get(index as usize)?.stack.as_ref()
    }

    /// Drops those of a retired space's stacks that no report needs, and returns their indexes.
    pub fn retire(
        &mut self,
        space: SpaceId,
        mut is_needed: impl FnMut(StackIndex) -> bool,
    ) -> Vec<StackIndex> {
        let all = self.by_space.remove(&space).unwrap_or_default();
        let (needed, dropped): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|&index| is_needed(index));
        self.of_the_dead.extend(needed);
        self.drop_all(dropped)
    }

    /// Drops the rest of the retired spaces' stacks, and returns their indexes.
    pub fn forget_the_dead(&mut self) -> Vec<StackIndex> {
        let dropped = std::mem::take(&mut self.of_the_dead);
        self.drop_all(dropped)
    }

    /// Makes room among the live spaces' stacks that are not needed. Those with no id are dropped,
    /// and their indexes returned. Of the others it returns the ids, for the source to retire.
    pub fn drop_idle(
        &mut self,
        is_needed: impl Fn(StackIndex) -> bool,
    ) -> (Vec<StackIndex>, HashSet<StackId>) {
        let has_id: HashSet<StackIndex> = self.ids.values().map(|known| known.index).collect();
        let is_unused = |index: &mut StackIndex| !has_id.contains(index) && !is_needed(*index);
        let dropped = self
            .by_space
            .values_mut()
            .flat_map(|stacks| stacks.extract_if(.., is_unused))
            .collect();
        self.by_space.retain(|_, stacks| !stacks.is_empty());
        let idle = self
            .ids
            .iter()
            .filter(|(_, known)| known.index == OVERFLOW || !is_needed(known.index));
        let idle = idle.map(|(&id, _)| id).collect();
        (self.drop_all(dropped), idle)
    }

    /// The stacks that had nothing in the last report of an interval, and are not known to have had
    /// anything since.
    pub fn quiet(&self) -> HashSet<StackIndex> {
        let is_quiet = |entry: &Entry| {
            entry.is_idle && entry.sampled.is_none() && entry.counted.count <= entry.reported.count
        };
        (0..)
            .zip(&self.entries)
            .filter(|(_, entry)| is_quiet(entry))
            .map(|(index, _)| index)
            .collect()
    }

    fn drop_all(&mut self, indexes: Vec<StackIndex>) -> Vec<StackIndex> {
        for &index in &indexes {
            let Some(stack) = std::mem::take(&mut self.entries[index as usize]).stack else {
                continue;
            };
            self.bytes -= bytes_of(&stack);
            self.indexes.remove(&stack);
            for file in stack.files() {
                if let Slot::Occupied(mut uses) = self.files.entry(file) {
                    *uses.get_mut() -= 1;
                    if *uses.get() == 0 {
                        uses.remove();
                    }
                }
            }
        }
        self.free.extend(&indexes);
        indexes
    }

    /// A row for each stack that has had any event, given what the source has counted so far. With
    /// `as_interval`, those events are left out of all later rows.
    pub fn rows(&mut self, source_counts: &[(StackRef, Totals)], as_interval: bool) -> Vec<Row> {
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
        let mut rows = Vec::new();
        for (entry, all) in self.entries.iter_mut().zip(totals) {
            let mut totals = all - entry.reported;
            if let Some(Sampled { bytes, count, .. }) = entry.sampled {
                totals += Totals::new(bytes, count.round() as u64);
            }
            if totals.count > 0 {
                let variance = entry.sampled.map(|it| it.variance);
                rows.push(Row {
                    stack: entry.stack.clone(),
                    totals,
                    variance,
                    ..Row::default()
                });
            }
            if as_interval {
                entry.reported = all;
                entry.sampled = None;
                entry.is_idle = totals.count == 0;
            }
        }
        rows
    }

    pub fn add_losses(&self, losses: &mut Losses) {
        let what = "events came with a new stack when there was no room, and are under [stack table \
             full]; raise --max-stacks or --max-memory";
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
            interpreted: [].into(),
            end: StackEnd::Complete,
            at_entry: false,
            memory: None,
        };
        StackEvent::New {
            id,
            stack: Some(stack),
            first: Totals::new(10, 1),
            lasting: true,
        }
    }

    #[test]
    fn ids_of_one_stack_share_a_row_and_what_does_not_fit_is_counted() {
        let mut store = StackStore::new(
            &Limits {
                stacks: 1,
                ..Limits::default()
            },
            true,
        );
        for (id, frame) in [(2, 0xa), (3, 0xa), (4, 0xb)] {
            store.apply(new_stack(id, frame, None));
        }
        store.apply(StackEvent::Retired {
            id: 3,
            counted: Totals::new(500, 5),
        });
        let live =
            [(2, 70), (99, 1000)].map(|(id, bytes)| (StackRef::Id(id), Totals::new(bytes, 7)));
        let rows = store.rows(&live, false);
        let rows: Vec<_> = rows
            .iter()
            .map(|row| (row.stack.is_some(), row.totals.bytes, row.totals.count))
            .collect();
        assert_eq!(
            (rows, store.turned_away),
            (vec![(false, 10, 1), (true, 590, 14)], 1)
        );
    }
}
