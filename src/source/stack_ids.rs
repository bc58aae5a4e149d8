//! Keeps track of the entries in the kernel's stack table, to free them when their process is gone
//! or they are idle.

use crate::bpf::{Program, StackHead, StackTable};
use crate::model::{SpaceId, StackEvent, StackId, Totals};
use anyhow::Result;
use foldhash::{HashMap, HashSet};

pub struct StackIds {
    /// None without BPF. `ids` then has the id under each key.
    table: Option<StackTable>,
    ids: HashMap<u64, StackId>,
    /// The key and the id of each entry.
    by_space: HashMap<SpaceId, Vec<(u64, StackId)>>,
    /// Taken out of the table, but an event on its way may still use them.
    leaving: Vec<StackId>,
    known: usize,
    capacity: usize,
}

impl StackIds {
    pub fn new(program: &Program, capacity: usize) -> Result<Self> {
        let table = (!program.is_absent()).then(|| StackTable::of(program));
        Ok(Self {
            table: table.transpose()?,
            ids: HashMap::default(),
            by_space: HashMap::default(),
            leaving: Vec::new(),
            known: 0,
            capacity,
        })
    }

    pub fn id_at(&self, key: u64) -> Option<StackId> {
        match &self.table {
            Some(table) => table.id_at(key),
            None => self.ids.get(&key).copied(),
        }
    }

    pub fn is_full(&self) -> bool {
        self.known >= self.capacity
    }

    /// Returns whether the id is a lasting one.
    pub fn add(&mut self, head: &StackHead) -> bool {
        let Some(key) = head.key else { return false };
        // A stack that BPF could not enter comes again under a new id each time. Asking costs a
        // system call, so that waits until there are suspiciously many.
        if self.known >= 2 * self.capacity && self.id_at(key) != Some(head.id) {
            return false;
        }
        if self.table.is_none() {
            self.ids.insert(key, head.id);
        }
        self.by_space
            .entry(head.space)
            .or_default()
            .push((key, head.id));
        self.known += 1;
        true
    }

    pub fn retire(&mut self, space: SpaceId) -> Vec<StackEvent> {
        let entries = self.by_space.remove(&space).unwrap_or_default();
        self.take(entries)
            .into_iter()
            .map(|(id, counted)| StackEvent::Retired { id, counted })
            .collect()
    }

    /// Takes these ids out of the table, and retires those that the call before took out.
    pub fn retire_idle(&mut self, idle: &HashSet<StackId>) -> Vec<StackEvent> {
        let retired = |id| StackEvent::Retired {
            id,
            counted: Totals::default(),
        };
        let mut events: Vec<StackEvent> = self.leaving.drain(..).map(retired).collect();
        if idle.is_empty() {
            return events;
        }
        let lists = self.by_space.values_mut();
        let entries = lists
            .flat_map(|entries| entries.extract_if(.., |(_, id)| idle.contains(id)))
            .collect();
        for (id, counted) in self.take(entries) {
            // Where the kernel counts, no event uses an id, and the count must not be missing from
            // a report meanwhile.
            if counted.count > 0 {
                events.push(StackEvent::Retired { id, counted })
            } else {
                self.leaving.push(id)
            }
        }
        events
    }

    /// Returns what was counted under each.
    fn take(&mut self, entries: Vec<(u64, StackId)>) -> Vec<(StackId, Totals)> {
        self.known -= entries.len();
        for (key, _) in &entries {
            self.ids.remove(key);
        }
        // Threads that race to enter one stack give it several ids, of which the table has one.
        let counts: HashMap<StackId, Totals> = entries
            .iter()
            .filter_map(|&(key, _)| self.table.as_ref()?.take(key))
            .collect();
        entries
            .into_iter()
            .map(|(_, id)| (id, counts.get(&id).copied().unwrap_or_default()))
            .collect()
    }

    pub fn counts(&self) -> Result<Vec<(StackId, Totals)>> {
        self.table
            .as_ref()
            .map_or(Ok(Vec::new()), StackTable::entries)
    }
}
