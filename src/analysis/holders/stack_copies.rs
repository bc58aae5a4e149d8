//! The threads' registers and the used parts of their stacks. This is all that a pause is for.

use super::sweep::Sweep;
use crate::arch::RED_ZONE;
use crate::image::{self, Memory, ProcessImage, ThreadState};
use anyhow::Result;
use procfs::process::{MMPermissions, MemoryMap};
use std::collections::BTreeMap;

/// The rest of a deeper stack is read later, and its frames are not named.
const MOST_BYTES: u64 = 1 << 20;
/// The copies together may take this part of the memory.
const SHARE: u64 = 16;

#[derive(Default)]
pub struct Threads {
    /// Those whose stack pointer is known.
    pub list: Vec<Thread>,
    /// Whether every thread's registers are.
    pub has_all_registers: bool,
    /// Of each copy.
    most_bytes: u64,
    /// By the address of the first word.
    copies: BTreeMap<u64, Vec<u64>>,
}

pub struct Thread {
    /// If it was not stopped, this has only what the kernel shows of a system call.
    pub state: ThreadState,
    pub was_stopped: bool,
}

impl Thread {
    pub fn stopped(state: &ThreadState) -> Self {
        Self {
            state: state.clone(),
            was_stopped: true,
        }
    }
}

impl Threads {
    /// It has none yet. `memory` is all that the holders may take.
    pub fn with_room_for(count: usize, memory: u64) -> Self {
        Self {
            most_bytes: (memory / SHARE / count.max(1) as u64).min(MOST_BYTES),
            ..Self::default()
        }
    }

    /// For a process that stands still.
    pub fn of(process: &dyn ProcessImage, memory: u64) -> Result<Self> {
        let states = process.thread_states();
        let mut threads = Self {
            has_all_registers: !states.is_empty() && states.iter().all(Option::is_some),
            ..Self::with_room_for(states.len(), memory)
        };
        let stopped = states.into_iter().flatten().map(Thread::stopped).collect();
        threads.add(process, &process.plain_mappings()?, stopped, || true)?;
        Ok(threads)
    }

    /// Copies the stacks of these threads for as long as `has_time` says so. Returns the others.
    pub fn add(
        &mut self,
        process: &dyn ProcessImage,
        mappings: &[MemoryMap],
        mut threads: Vec<Thread>,
        has_time: impl Fn() -> bool,
    ) -> Result<Vec<Thread>> {
        // The mappings have no sizes, which take long to get for a large process.
        let mapping_at = |sp: u64| {
            let mapping = mappings.get(mappings.partition_point(|it| it.address.1 <= sp));
            mapping.filter(|it| it.address.0 <= sp && it.perms.contains(MMPermissions::WRITE))
        };
        let stacks = threads
            .iter()
            .filter_map(|it| mapping_at(it.state.cursor.sp));
        let mut sweep = Sweep::of(process, &[], &stacks.map(image::range_of).collect())?;
        sweep.reads_ahead = false;
        // A thread in a system call is likely to be there still after the pause.
        threads.sort_by_key(|thread| thread.state.words_across_call.is_none());
        while let Some(thread) = threads.pop_if(|_| has_time()) {
            let sp = thread.state.cursor.sp;
            if let Some(mapping) = mapping_at(sp) {
                let start = (sp.saturating_sub(RED_ZONE) / 8 * 8).max(mapping.address.0);
                let top = Some(thread.state.thread_pointer).filter(|&top| top > sp);
                let end = mapping
                    .address
                    .1
                    .min(top.unwrap_or(u64::MAX))
                    .min(start + self.most_bytes);
                let mut copy = vec![0; ((end - start) / 8) as usize];
                sweep.read(start..end, |address, words| {
                    copy[((address - start) / 8) as usize..][..words.len()].copy_from_slice(words);
                })?;
                self.copies.insert(start, copy);
            }
            self.list.push(thread);
        }
        Ok(threads)
    }

    /// The words from the address to the end of the copy that it is in.
    pub fn copied_from(&self, address: u64) -> &[u64] {
        let copy = self.copies.range(..=address).next_back();
        copy.and_then(|(start, words)| words.get(((address - start) / 8) as usize..))
            .unwrap_or_default()
    }

    pub fn thread_pointers(&self) -> Vec<u64> {
        let pointers = self.list.iter().map(|it| it.state.thread_pointer);
        pointers.filter(|&pointer| pointer != 0).collect()
    }

    /// All that could be the address of some code which they are in.
    pub fn words(&self) -> impl Iterator<Item = u64> {
        let current = self.list.iter().map(|it| it.state.cursor.ip);
        current.chain(self.copies.values().flatten().copied())
    }
}

impl Memory for Threads {
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        let pairs = bytes
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(self.copied_from(address));
        8 * pairs
            .map(|(bytes, word)| *bytes = word.to_ne_bytes())
            .count()
    }
}
