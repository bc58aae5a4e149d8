//! Keeps track of the entries in the kernel's stack table, to free them when their process is gone.

use super::bpf::{Program, StackHead, StackTable};
use crate::model::{SpaceId, StackEvent, StackId, Totals};
use anyhow::Result;
use foldhash::HashMap;

pub struct StackIds {
    table: StackTable,
    /// The key and the id of each entry.
    by_space: HashMap<SpaceId, Vec<(u64, StackId)>>,
    known: usize,
    capacity: usize,
}

impl StackIds {
    pub fn new(program: &Program, capacity: usize) -> Result<Self> {
        Ok(Self { table: StackTable::of(program)?, by_space: HashMap::default(), known: 0, capacity })
    }

    /// Returns whether the id is a lasting one.
    pub fn add(&mut self, head: &StackHead) -> bool {
        let Some(key) = head.key else { return false };
        // A stack that BPF could not enter comes again under a new id each time. Asking costs a
        // system call, so that waits until there are suspiciously many.
        if self.known >= 2 * self.capacity && self.table.id_at(key) != Some(head.id) {
            return false;
        }
        self.by_space.entry(head.space).or_default().push((key, head.id));
        self.known += 1;
        true
    }

    pub fn retire(&mut self, space: SpaceId) -> Vec<StackEvent> {
        let entries = self.by_space.remove(&space).unwrap_or_default();
        self.known -= entries.len();
        // Threads that race to enter one stack give it several ids, of which the table has one.
        let counts: HashMap<StackId, Totals> = entries.iter().filter_map(|&(key, _)| self.table.take(key)).collect();
        let retired = |(_, id)| StackEvent::Retired { id, counted: counts.get(&id).copied().unwrap_or_default() };
        entries.into_iter().map(retired).collect()
    }

    pub fn counts(&self) -> Result<Vec<(StackId, Totals)>> {
        self.table.entries()
    }
}
