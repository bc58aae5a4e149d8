//! Turns the entries of the stubs' journals into events, in their places among BPF's records.
//!
//! An entry can depend on a record that BPF has sent before it: its stack's, or the notice that its
//! process exists. So the reader first *marks* the entries that are there, then reads the ring up
//! to the present, and only then tells those entries. Where a record depends on the entries before
//! it, as the end of a process does, the reader has them told first.

use super::clerk::Clerk;
use super::feed::{Batch, Feed, Feeds};
use super::teacher::teach;
use crate::bpf::{Call, Journal, Lanes, Lessons, StackHead, StackOfCall, Ticket};
use crate::limits::Limits;
use crate::model::{Allocation, HeapChange, RawStack, SpaceId, StackId, StackRef, Weight};
use crate::objects::Objects;
use crate::sync::lock;
use anyhow::Result;
use foldhash::{HashMap, HashSet};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// After a mark of this many entries, the next is due in a moment.
const BUSY: usize = 256;
/// So many changes stay in the processor's nearest cache.
const TOLD_AT_A_TIME: usize = 256;

/// One address space's journal.
struct Channel {
    journal: Arc<Journal>,
    feed: Arc<Mutex<Feed>>,
    /// Taken from the feed. The first `marked` may be told once the ring has been read.
    batches: VecDeque<Batch>,
    marked: usize,
    /// Of the first batch.
    told: usize,
    loader_calls_at_mark: u64,
    /// Without BPF, the tool learns of lost code only by reading the mappings. This is how often the
    /// loader had allocated when it last did.
    loader_calls_at_listing: u64,
    /// None once the stub has stopped.
    lessons: Option<Lessons>,
    /// The lasting ids of the stacks that BPF has sent in this round of teaching.
    ids: Vec<StackId>,
    decoder: Decoder,
}

/// What it takes to make an event of a call.
#[derive(Default)]
struct Decoder {
    /// The stacks that BPF has sent, until their entry is told. None for an allocator's own call.
    tickets: HashMap<u32, Option<StackRef>>,
    /// Samples below this level are tracked no longer.
    floor: u8,
    longest_interval: u64,
}

impl Decoder {
    fn decode(&mut self, call: Call, changes: &mut Vec<HeapChange>) {
        let stack = match call.stack {
            StackOfCall::Id(id) => Some(StackRef::Id(id)),
            // If BPF has sent none, the process is traced no longer, or BPF has counted the loss.
            StackOfCall::Ticket(number) => self.tickets.remove(&number).flatten(),
        };
        let weight = match call.sample {
            None => Some(Weight::EXACT),
            Some((interval, level, floor)) => {
                // The stub has had to raise the floor by itself.
                if floor > self.floor {
                    self.floor = floor.min(32);
                    changes.push(HeapChange::Thinned { floor: self.floor });
                }
                self.longest_interval = self.longest_interval.max(interval);
                Weight::of_stub(call.size, interval, level).thinned(self.floor)
            }
        };
        if let (Some(stack), Some(weight)) = (stack, weight) {
            let block = Some(Allocation {
                size: call.size,
                slack: 0,
                stack,
                weight,
            });
            let address = call.address;
            changes.push(HeapChange::Allocated { address, block });
        }
    }
}

impl Channel {
    fn next_round(&mut self, outdated: &mut Vec<StackId>) {
        self.lessons.iter_mut().for_each(Lessons::forget);
        outdated.append(&mut self.ids);
    }

    /// Tells the entries of the first `batches`, up to the stamp. Returns how many there were.
    fn tell(
        &mut self,
        batches: usize,
        stamp: u64,
        feeds: &Feeds,
        mut tell: impl FnMut(&[HeapChange], Instant),
    ) -> u64 {
        let mut count = 0;
        let mut changes = Vec::new();
        for _ in 0..batches {
            let Some(Batch { read_at, entries }) = self.batches.front() else {
                break;
            };
            let rest = &entries[self.told..];
            let due = &rest[..rest.partition_point(|entry| entry.stamp() <= stamp)];
            for some in due.chunks(TOLD_AT_A_TIME) {
                for entry in some {
                    match entry.call() {
                        Some(call) => self.decoder.decode(call, &mut changes),
                        None => changes.extend(entry.change()),
                    }
                }
                tell(&changes, *read_at);
                changes.clear();
                feeds.note_progress();
            }
            count += due.len() as u64;
            self.told += due.len();
            if self.told < entries.len() {
                break;
            }
            self.batches.pop_front();
            self.told = 0;
            self.marked = self.marked.saturating_sub(1);
        }
        count
    }
}

pub struct Journals {
    channels: HashMap<SpaceId, Channel>,
    feeds: Feeds,
    /// None with BPF.
    pub clerk: Option<Clerk>,
    longest_wait: Duration,
    is_busy: bool,
    /// The ids of past rounds. No call will have them again, since each round has its own.
    outdated: Vec<StackId>,
    /// How many entries have been told.
    pub events: u64,
    /// How many of their calls have trapped.
    pub traps: u64,
    /// These two are of the channels that are gone.
    lost: u64,
    sparsest: u64,
}

impl Journals {
    pub fn new(limits: &Limits, clerk: Option<Clerk>) -> Self {
        Self {
            channels: HashMap::default(),
            feeds: Feeds::new(limits),
            clerk,
            longest_wait: limits.hold,
            is_busy: false,
            outdated: Vec::new(),
            events: 0,
            traps: 0,
            lost: 0,
            sparsest: 1,
        }
    }

    pub fn open(
        &mut self,
        space: SpaceId,
        journal: Arc<Journal>,
        lanes: Lanes,
        lessons: Lessons,
    ) -> Result<()> {
        self.remove(space);
        let channel = Channel {
            feed: self.feeds.add(lanes)?,
            batches: VecDeque::new(),
            marked: 0,
            told: 0,
            loader_calls_at_mark: 0,
            loader_calls_at_listing: 0,
            lessons: Some(lessons),
            ids: Vec::new(),
            decoder: Decoder::default(),
            journal,
        };
        channel.journal.open(self.longest_wait);
        channel.journal.set_drowsy(true);
        self.channels.insert(space, channel);
        Ok(())
    }

    /// What has been written so far can still be told, and the rest is ignored.
    pub fn cut(&mut self, space: SpaceId) {
        if let Some(channel) = self.channels.get_mut(&space) {
            lock(&channel.feed).cut();
            channel.lessons = None;
            channel.journal.close();
        }
    }

    pub fn cut_all(&mut self) {
        let spaces: Vec<SpaceId> = self.channels.keys().copied().collect();
        spaces.into_iter().for_each(|space| self.cut(space));
    }

    pub fn remove(&mut self, space: SpaceId) {
        self.cut(space);
        if let Some(channel) = self.channels.remove(&space) {
            self.lost += lock(&channel.feed).lost();
            self.sparsest = self.sparsest.max(channel.decoder.longest_interval);
        }
    }

    /// Returns whether `tell_marked` will have anything to do.
    pub fn mark(&mut self) -> bool {
        let mut entries = 0;
        let mut has_loader_calls = false;
        for channel in self.channels.values_mut() {
            let loader_calls = channel.journal.loader_calls();
            has_loader_calls |= loader_calls != channel.loader_calls_at_mark;
            channel.loader_calls_at_mark = loader_calls;
            channel.batches.extend(self.feeds.take(&channel.feed));
            channel.marked = channel.batches.len();
            entries += channel
                .batches
                .iter()
                .map(|it| it.entries.len())
                .sum::<usize>();
        }
        self.feeds.note_all_taken();
        self.is_busy = entries >= BUSY;
        for channel in self.channels.values().filter(|it| it.lessons.is_some()) {
            channel.journal.set_drowsy(!self.is_busy);
        }
        entries > 0 || has_loader_calls
    }

    /// Whether to come back soon, without being woken.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// Call it once the ring has been read up to the time of the mark.
    pub fn tell_marked(&mut self, mut tell: impl FnMut(SpaceId, &[HeapChange], Instant)) {
        for (&space, channel) in &mut self.channels {
            if channel.lessons.is_some() {
                channel.journal.acknowledge_loader_calls(match self.clerk {
                    None => channel.loader_calls_at_mark,
                    Some(_) => channel.loader_calls_at_listing,
                });
            }
            let tell = |changes: &[HeapChange], at| tell(space, changes, at);
            self.events += channel.tell(channel.marked, u64::MAX, &self.feeds, tell);
        }
    }

    /// For a record that comes after the space's entries up to this stamp.
    pub fn tell_until(
        &mut self,
        space: SpaceId,
        stamp: u64,
        mut tell: impl FnMut(SpaceId, &[HeapChange], Instant),
    ) {
        let Some(channel) = self.channels.get_mut(&space) else {
            return;
        };
        let last = channel.batches.back().and_then(|it| it.entries.last());
        if last.is_none_or(|entry| entry.stamp() <= stamp) {
            channel.batches.extend(self.feeds.take(&channel.feed));
        }
        let tell = |changes: &[HeapChange], at| tell(space, changes, at);
        self.events += channel.tell(usize::MAX, stamp, &self.feeds, tell);
    }

    pub fn take_ticket(&mut self, ticket: Ticket) {
        self.traps += 1;
        let Some(channel) = self.channels.get_mut(&ticket.space) else {
            return;
        };
        if let Some(lessons) = channel
            .lessons
            .as_ref()
            .filter(|_| !ticket.readable.is_empty())
        {
            lessons.add_top(ticket.readable);
        }
        let tickets = &mut channel.decoder.tickets;
        // A ticket stays if its entry is lost. That needs no exact bound, but it does need one.
        if tickets.len() > 1 << 22 {
            tickets.clear();
        }
        tickets.insert(ticket.number, (!ticket.is_nested).then_some(ticket.stack));
    }

    /// `is_lasting` is whether later calls may use the stack's id.
    pub fn learn(
        &mut self,
        head: &StackHead,
        stack: &RawStack,
        is_lasting: bool,
        objects: &Objects,
    ) {
        let Some(channel) = self.channels.get_mut(&head.space) else {
            return;
        };
        if channel.lessons.as_ref().is_some_and(Lessons::is_full) {
            channel.next_round(&mut self.outdated);
        }
        channel.ids.extend(is_lasting.then_some(head.id));
        // Another call with the same native frames can have other interpreted ones.
        let id = (is_lasting && head.interpreted_records == 0).then_some(head.id);
        if let Some(lessons) = &mut channel.lessons {
            teach(lessons, stack, id, objects);
        }
    }

    /// The space's code has been compared with what it was after this many of the loader's calls.
    pub fn note_listing(&mut self, space: SpaceId, loader_calls: u64) {
        if let Some(channel) = self.channels.get_mut(&space) {
            channel.loader_calls_at_listing = loader_calls;
        }
    }

    /// Takes back what the space's stub has been taught.
    pub fn unlearn(&mut self, space: SpaceId) {
        if let Some(channel) = self.channels.get_mut(&space) {
            channel.next_round(&mut self.outdated);
        }
    }

    /// These ids are about to be retired. Takes them back from the stubs, and adds those that no stub
    /// will use again.
    pub fn prepare_to_retire(&mut self, ids: &mut HashSet<StackId>) {
        for channel in self.channels.values_mut().filter(|_| !ids.is_empty()) {
            if channel.ids.iter().any(|id| ids.contains(id)) {
                channel.next_round(&mut self.outdated);
            }
        }
        ids.extend(self.outdated.drain(..));
    }

    pub fn floor(&self, space: SpaceId) -> u8 {
        self.channels.get(&space).map_or(0, |it| it.decoder.floor)
    }

    pub fn set_floor(&mut self, space: SpaceId, floor: u8) {
        if let Some(channel) = self.channels.get_mut(&space) {
            channel.decoder.floor = floor;
        }
    }

    pub fn lost(&self) -> u64 {
        let lost = self.channels.values().map(|it| lock(&it.feed).lost());
        lost.fold(self.lost, u64::saturating_add)
    }

    /// The most bytes for each sample that any entry has had.
    pub fn sparsest(&self) -> u64 {
        let intervals = self.channels.values().map(|it| it.decoder.longest_interval);
        intervals.fold(self.sparsest, u64::max)
    }
}
