//! Writes the tables by which a stub recognises stacks. `src/source/stub/code/recognition.h` reads
//! them.

use super::{Journal, limit};
use crate::arch::{Saved, SimpleStep};
use crate::bpf::types::{
    journal_controls, journal_limit, journal_stack, journal_step, stub_journal,
};
use crate::model::StackId;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// `JOURNAL_HASH`.
const HASH: u64 = 0x9e37_79b9_7f4a_7c15;
const RULE_BITS: usize = limit(journal_limit::JOURNAL_RULE_BITS);
const KNOWN_BITS: usize = limit(journal_limit::JOURNAL_KNOWN_BITS);
const TOP_BITS: usize = limit(journal_limit::JOURNAL_TOP_BITS);
const PAGE_SHIFT: usize = limit(journal_limit::JOURNAL_STACK_PAGE_SHIFT);
const HEIGHT_BITS: usize = limit(journal_limit::JOURNAL_HEIGHT_BITS);
/// The stub gives up a search after this many entries.
const MOST_TRIES: usize = 64;
/// A deep stack gets tops for this many pages at a time.
const MOST_PAGES: u64 = 16;

pub struct Lessons {
    journal: Arc<Journal>,
    seed: u64,
    round: u64,
    rules: usize,
    stacks: usize,
}

impl Lessons {
    pub fn new(journal: Arc<Journal>, seed: u64) -> Self {
        let mut lessons = Self {
            journal,
            seed,
            round: 0,
            rules: 0,
            stacks: 0,
        };
        lessons.next_round();
        lessons
    }

    fn next_round(&mut self) {
        self.round += 1;
        self.journal
            .control(offset_of!(journal_controls, round))
            .store(self.round, Release);
    }

    /// Takes back every rule and every stack. BPF then sends each stack again when it recurs.
    pub fn forget(&mut self) {
        self.journal.empty(0..offset_of!(stub_journal, tops));
        self.rules = 0;
        self.stacks = 0;
        self.next_round();
    }

    /// Searches would grow long beyond this.
    pub fn is_full(&self) -> bool {
        self.rules > 1 << (RULE_BITS - 1) || self.stacks > 3 << (KNOWN_BITS - 2)
    }

    /// The entries, of two words each, that a search for this hash goes through.
    fn search(
        &self,
        table: usize,
        bits: usize,
        hash: u64,
    ) -> impl Iterator<Item = &[AtomicU64; 2]> {
        let entries = self.journal.words(table, 2 << bits).as_chunks().0;
        let first = (hash >> (64 - bits)) as usize;
        (first..first + MOST_TRIES).map(move |index| &entries[index % (1 << bits)])
    }

    /// Teaches the step from the frame that this return address is in, unless the stub has it.
    /// `step` gives None if the stub cannot take it. Returns whether the stub has it now.
    pub fn add_rule(&mut self, address: u64, step: impl FnOnce() -> Option<SimpleStep>) -> bool {
        let is_its_place = |[key, _]: &&[AtomicU64; 2]| {
            let key = key.load(Relaxed);
            key == 0 || key >> 8 == address
        };
        let table = offset_of!(stub_journal, rules);
        let place = self
            .search(table, RULE_BITS, address.wrapping_mul(HASH))
            .find(is_its_place);
        let Some([key, numbers]) = place else {
            return false;
        };
        if key.load(Relaxed) != 0 {
            return true;
        }
        let Some((kind, words)) = step().and_then(encode).filter(|_| address >> 56 == 0) else {
            return false;
        };
        numbers.store(words, Relaxed);
        key.store(address << 8 | u64::from(kind), Release);
        self.rules += 1;
        true
    }

    /// `addresses` are the function's own, and then the return addresses.
    pub fn add_stack(&mut self, addresses: impl Iterator<Item = u64>, id: StackId) {
        if id & journal_stack::JOURNAL_TICKET.0 != 0 {
            return;
        }
        let hash = hash_of(self.seed, addresses);
        let place = self
            .search(offset_of!(stub_journal, known), KNOWN_BITS, hash)
            .find(|[_, id]| id.load(Relaxed) == 0);
        if let Some([check, known_id]) = place {
            check.store(hash.wrapping_add(u64::from(id).wrapping_mul(HASH)), Relaxed);
            known_id.store(id.into(), Release);
        }
        self.stacks += 1;
    }

    /// The stub may read from any page of this part of a stack, up to its end.
    pub fn add_top(&self, stack: Range<u64>) {
        let tops = self
            .journal
            .words(offset_of!(stub_journal, tops), 1 << TOP_BITS);
        let pages = stack.start >> PAGE_SHIFT..stack.end.div_ceil(1 << PAGE_SHIFT);
        for page in pages.take(MOST_PAGES as usize) {
            let words = (stack.end - (page << PAGE_SHIFT)) / 8;
            if words >> HEIGHT_BITS == 0 && page >> (64 - HEIGHT_BITS) == 0 {
                tops[(page.wrapping_mul(HASH) >> (64 - TOP_BITS)) as usize]
                    .store(page << HEIGHT_BITS | words, Relaxed);
            }
        }
    }
}

/// `add_to_hash` in the stub is the same.
fn hash_of(seed: u64, addresses: impl Iterator<Item = u64>) -> u64 {
    addresses.fold(seed, |hash, address| {
        let hash = (hash ^ address).wrapping_mul(0xd6e8_feb8_6659_fd93);
        hash ^ hash >> 32
    })
}

/// The byte of a `journal_rule`'s key, and its second word.
fn encode(step: SimpleStep) -> Option<(u8, u64)> {
    let words = |bytes: i64| (bytes % 8 == 0).then_some(bytes / 8);
    let (kind, frame) = match step {
        SimpleStep::Outermost => return Some((journal_step::STEP_OUTERMOST.0 as u8, 0)),
        SimpleStep::InAllocator => return Some((journal_step::STEP_IN_ALLOCATOR.0 as u8, 0)),
        SimpleStep::FromSp(frame) => (journal_step::STEP_FROM_SP, frame),
        SimpleStep::FromBp(frame) => (journal_step::STEP_FROM_BP, frame),
        SimpleStep::ByGuess(frame) => (journal_step::STEP_BY_GUESS, frame),
    };
    let from_cfa = |slot: i8| i16::try_from(words(frame.origin)? + i64::from(slot)).ok();
    let (flag, bp_words) = match frame.bp {
        Saved::Unchanged => (0, 0),
        Saved::Lost => (journal_step::STEP_LOSES_BP.0, 0),
        Saved::At(slot) => (journal_step::STEP_SAVES_BP.0, from_cfa(slot)?),
    };
    let cfa_words = words(frame.cfa.into())? as u32;
    let return_words = from_cfa(frame.return_address)? as u16;
    let numbers =
        u64::from(cfa_words) | u64::from(return_words) << 32 | u64::from(bp_words as u16) << 48;
    Some(((kind.0 | flag) as u8, numbers))
}
