//! Reads a journal's entries in order. `src/source/stub/code/journal.h` writes them, and explains
//! the lanes, the holes and the stamps.

use super::{Journal, limit, set_if_changed};
use crate::arch::without_tag;
use crate::bpf::types::{
    journal_controls, journal_entry, journal_kind, journal_lane, journal_limit, journal_stack,
    stub_journal,
};
use crate::model::{HeapChange, StackId};
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

const LANES: usize = limit(journal_limit::JOURNAL_LANES);
const SLOTS: usize = limit(journal_limit::JOURNAL_SLOTS);
const STRIDE: u64 = limit(journal_limit::JOURNAL_STRIDE) as u64;
const WORDS: usize = size_of::<journal_entry>() / 8;
/// Threads are taken to contend for the clock if the lanes take turns this often in one reading.
const CONTENDED: usize = 256;

/// One event, as the stub wrote it.
#[derive(Clone, Copy)]
pub struct Entry([u64; WORDS]);

pub enum StackOfCall {
    Id(StackId),
    /// BPF has sent it, under this number.
    Ticket(u32),
}

/// An allocation. The address is 0 if only calls are counted.
pub struct Call {
    pub address: u64,
    pub size: u64,
    pub stack: StackOfCall,
    /// If it is a sample: the interval at which it was taken, its level, and the stub's floor.
    pub sample: Option<(u64, u8, u8)>,
}

impl Entry {
    pub fn stamp(&self) -> u64 {
        self.0[0]
    }

    fn fields(&self) -> journal_entry {
        // SAFETY: it is a C struct of integers with no padding, and is valid for any bits.
        unsafe { std::mem::transmute(self.0) }
    }

    pub fn call(&self) -> Option<Call> {
        let entry = self.fields();
        let sample = match journal_kind(entry.kind.into()) {
            journal_kind::JOURNAL_ALLOCATED => None,
            journal_kind::JOURNAL_SAMPLED => Some((
                u64::from(entry.interval_less_one) + 1,
                entry.level,
                entry.floor,
            )),
            _ => return None,
        };
        Some(Call {
            address: without_tag(entry.address),
            size: entry.size,
            stack: match entry.stack & journal_stack::JOURNAL_TICKET.0 {
                0 => StackOfCall::Id(entry.stack),
                _ => StackOfCall::Ticket(entry.stack),
            },
            sample,
        })
    }

    /// For an entry that is not a call. None if it makes no sense.
    pub fn change(&self) -> Option<HeapChange> {
        let entry = self.fields();
        let address = without_tag(entry.address);
        let tid = entry.stack;
        let resized = |kept| HeapChange::Resized {
            tid,
            old: address,
            kept,
            address: 0,
            block: None,
        };
        Some(match journal_kind(entry.kind.into()) {
            journal_kind::JOURNAL_FREED => HeapChange::Freed { address },
            journal_kind::JOURNAL_RESIZING => HeapChange::Resizing { tid, address },
            journal_kind::JOURNAL_RESIZED => resized(false),
            journal_kind::JOURNAL_KEPT => resized(true),
            journal_kind::JOURNAL_MEASURED => HeapChange::Measured {
                address,
                usable: entry.size,
            },
            _ => return None,
        })
    }
}

/// What only the reader knows of a lane.
#[derive(Default)]
struct Lane {
    tail: u64,
    /// The positions that were taken, and have yet to be written.
    holes: Vec<u64>,
    /// The slots that the stub passes over. The journal has a copy.
    passed_over: [u64; SLOTS / 64],
}

/// One lane's part of the journal.
struct Shared<'a> {
    header: &'a [AtomicU64],
    slots: &'a [[AtomicU64; WORDS]],
    first_tag: u32,
}

impl Shared<'_> {
    fn field(&self, offset: usize) -> &AtomicU64 {
        &self.header[offset / 8]
    }

    fn head(&self) -> u64 {
        self.field(offset_of!(journal_lane, head)).load(SeqCst)
    }

    fn tag_at(&self, position: u64) -> u32 {
        self.first_tag
            .wrapping_add((position / SLOTS as u64) as u32)
    }

    /// None if it has not been written yet.
    fn entry_at(&self, position: u64) -> Option<Entry> {
        let [rest @ .., last] = &self.slots[position as usize % SLOTS];
        let mut entry = Entry([last.load(Acquire); WORDS]);
        for (word, shared) in entry.0.iter_mut().zip(rest) {
            *word = shared.load(Relaxed);
        }
        (entry.fields().tag == self.tag_at(position)).then_some(entry)
    }
}

impl Lane {
    /// Returns false if the lane makes no sense.
    fn read(&mut self, shared: &Shared<'_>, entries: &mut Vec<Entry>) -> bool {
        let head = shared.head();
        self.holes.retain(|&position| {
            shared
                .entry_at(position)
                .map(|it| entries.push(it))
                .is_none()
        });
        let count = head.wrapping_sub(self.tail);
        let is_sound = count <= SLOTS as u64;
        for step in 0..if is_sound { count } else { 0 } {
            let position = self.tail.wrapping_add(step);
            let slot = position as usize % SLOTS;
            let bit = 1 << (slot % 64);
            let word = &mut self.passed_over[slot / 64];
            if *word & bit != 0 {
                if self.holes.iter().all(|&hole| hole as usize % SLOTS != slot) {
                    *word &= !bit;
                }
            } else if let Some(entry) = shared.entry_at(position) {
                entries.push(entry);
            } else {
                self.holes.push(position);
                *word |= bit;
            }
        }
        if count > 0 {
            for (index, &word) in self.passed_over.iter().enumerate() {
                set_if_changed(
                    shared.field(offset_of!(journal_lane, holes) + 8 * index),
                    word,
                );
            }
            self.tail = head;
            shared
                .field(offset_of!(journal_lane, tail))
                .store(head, Release);
        }
        is_sound
    }
}

pub struct Lanes {
    journal: Arc<Journal>,
    lanes: [Lane; LANES],
    last_busy: usize,
    generation: u64,
    /// Whether events at different addresses have to be in order too.
    is_strict: bool,
    /// Entries that have been read, but may have to come after one that has not.
    early: Vec<Entry>,
    /// Whether the target has written nonsense over a lane.
    is_damaged: bool,
}

impl Lanes {
    pub fn new(journal: Arc<Journal>, generation: u64, is_strict: bool) -> Self {
        Self {
            journal,
            lanes: Default::default(),
            last_busy: 0,
            generation,
            is_strict,
            early: Vec::new(),
            is_damaged: false,
        }
    }

    fn shared(journal: &Journal, generation: u64, index: usize) -> Shared<'_> {
        let header = offset_of!(stub_journal, lanes) + index * size_of::<journal_lane>();
        let slots = offset_of!(stub_journal, entries) + index * SLOTS * size_of::<journal_entry>();
        Shared {
            header: journal.words(header, size_of::<journal_lane>() / 8),
            slots: journal.words(slots, SLOTS * WORDS).as_chunks().0,
            first_tag: (generation as u32) << journal_limit::JOURNAL_GENERATION_SHIFT.0,
        }
    }

    /// About how many entries a reading would find.
    pub fn waiting(&self) -> usize {
        let of_lane = |(index, lane): (usize, &Lane)| {
            let head = Self::shared(&self.journal, self.generation, index).head();
            head.wrapping_sub(lane.tail).min(SLOTS as u64) as usize + lane.holes.len()
        };
        self.lanes.iter().enumerate().map(of_lane).sum()
    }

    /// Returns, in order, every entry that was written before the call and has not been returned.
    pub fn read(&mut self) -> Vec<Entry> {
        let waiting = self.waiting();
        let journal = &*self.journal;
        let shared = |index| Self::shared(journal, self.generation, index);
        let mut entries = std::mem::take(&mut self.early);
        if waiting == 0 && entries.is_empty() {
            return entries;
        }
        entries.reserve(waiting + 64);
        // An entry with an earlier stamp has read the clock before this. So whatever it has to
        // follow was written before this too, and is found below.
        let clock = journal.control(offset_of!(journal_controls, clock));
        let now = clock.fetch_add(STRIDE, SeqCst).wrapping_add(STRIDE);
        let mut turns = 0;
        // A thread goes from each lane to the next, so its entries come in order this way.
        let first = self.last_busy;
        for index in (first..first + LANES).map(|index| index % LANES) {
            let lane = &mut self.lanes[index];
            let before = entries.len();
            self.is_damaged |= !lane.read(&shared(index), &mut entries);
            if entries.len() > before {
                self.last_busy = index;
            }
            // A lone thread's stamps are one stride apart.
            let is_turn = |pair: &&[Entry]| pair[1].stamp().wrapping_sub(pair[0].stamp()) != STRIDE;
            turns += entries[before..].windows(2).filter(is_turn).count();
        }
        set_if_changed(
            journal.control(offset_of!(journal_controls, waiting_since)),
            0,
        );
        if turns >= CONTENDED && !self.is_strict {
            set_if_changed(journal.control(offset_of!(journal_controls, is_loose)), 1);
        }

        // The lanes are nearly in order already, which this sort makes use of.
        entries.sort_by_key(Entry::stamp);
        // No sound stamp is beyond this, and any other would otherwise wait for ever.
        let latest = clock.load(SeqCst).saturating_add(STRIDE);
        let sound = entries.partition_point(|entry| entry.stamp() <= latest);
        self.is_damaged |= sound < entries.len() || entries.len() > 4 * LANES * SLOTS;
        entries.truncate(sound.min(4 * LANES * SLOTS));
        self.early = entries.split_off(entries.partition_point(|entry| entry.stamp() < now));
        entries
    }

    /// The events for which the stub found no room, and at least one if the journal is damaged.
    pub fn lost(&self) -> u64 {
        let of_lane = |index| {
            let shared = Self::shared(&self.journal, self.generation, index);
            shared
                .field(offset_of!(journal_lane, lost))
                .load(Relaxed)
                .min(1 << 48)
        };
        (0..LANES).map(of_lane).sum::<u64>() + u64::from(self.is_damaged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// Takes a slot as the stub does, and returns its position.
    fn take(journal: &Journal, lane: usize) -> u64 {
        let shared = Lanes::shared(journal, 1, lane);
        loop {
            let position = shared
                .field(offset_of!(journal_lane, head))
                .fetch_add(1, SeqCst);
            let slot = position as usize % SLOTS;
            let holes = shared.field(offset_of!(journal_lane, holes) + slot / 64 * 8);
            if holes.load(Relaxed) >> (slot % 64) & 1 == 0 {
                return position;
            }
        }
    }

    fn write(journal: &Journal, lane: usize, position: u64, address: u64) {
        let shared = Lanes::shared(journal, 1, lane);
        let clock = journal.control(offset_of!(journal_controls, clock));
        let slot = &shared.slots[position as usize % SLOTS];
        slot[0].store(clock.fetch_add(STRIDE, SeqCst) + STRIDE, Relaxed);
        slot[1].store(address, Relaxed);
        slot[4].store(u64::from(shared.tag_at(position)) << 32, Release);
    }

    fn addresses(lanes: &mut Lanes) -> Vec<u64> {
        lanes.read().iter().map(|it| it.fields().address).collect()
    }

    #[test]
    fn lanes_are_merged_by_their_stamps() {
        let journal = Journal::for_test();
        let lanes = &mut Lanes::new(journal.clone(), 1, true);
        for (address, lane) in [(1, 9), (2, 0), (3, 9), (4, 31)] {
            write(&journal, lane, take(&journal, lane), address);
        }
        assert_eq!(addresses(lanes), [1, 2, 3, 4]);
        assert!(addresses(lanes).is_empty());
    }

    #[test]
    fn a_thread_that_stops_in_an_entry_holds_up_nobody_and_is_read_when_it_goes_on() {
        let journal = Journal::for_test();
        let lanes = &mut Lanes::new(journal.clone(), 1, true);
        let stopped = take(&journal, 0);
        let pass = |lanes: &mut Lanes| {
            for address in 0..3 * SLOTS as u64 {
                write(&journal, 0, take(&journal, 0), address);
                assert_eq!(addresses(lanes), [address]);
            }
        };
        pass(lanes);
        write(&journal, 0, stopped, 77);
        assert_eq!(addresses(lanes), [77]);
        pass(lanes);
        assert_eq!(lanes.lanes[0].passed_over, [0; SLOTS / 64]);
        assert_eq!(lanes.lost(), 0);
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn whatever_the_target_writes_the_reader_ends_in_bounds(
            scribbles in prop::collection::vec((0..4000usize, prop_oneof![0..3000u64, any::<u64>()]), 0..300),
        ) {
            let journal = Journal::for_test();
            let lanes = &mut Lanes::new(journal.clone(), 0, false);
            for (word, value) in scribbles {
                journal.control(8 * word).store(value, Relaxed);
                for entry in lanes.read() {
                    let _ = (entry.call(), entry.change());
                }
                prop_assert!(lanes.early.len() <= 4 * LANES * SLOTS);
                prop_assert!(lanes.lanes.iter().all(|lane| lane.holes.len() <= SLOTS));
            }
        }
    }
}
