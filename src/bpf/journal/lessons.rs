//! Writes the tables by which a stub recognises stacks. `src/source/stub/code/recognition.h` reads
//! them.

use super::{Journal, limit};
use crate::arch::{Saved, SimpleStep};
use crate::bpf::types::{
    journal_controls, journal_limit, journal_rule, journal_stack, journal_step, stub_journal,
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
const LIKELY_CALLER_SHIFT: usize = 8 * (offset_of!(journal_rule, likely_caller) - 8);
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

    /// Takes back all that has been taught. BPF then sends each stack again when it recurs.
    pub fn forget(&mut self) {
        self.journal.empty(0..offset_of!(stub_journal, controls));
        self.rules = 0;
        self.stacks = 0;
        self.next_round();
    }

    /// Searches would grow long beyond this.
    pub fn is_full(&self) -> bool {
        self.rules > 1 << (RULE_BITS - 1) || self.stacks > 3 << (KNOWN_BITS - 2)
    }

    /// A table whose entries have two words.
    fn table(&self, offset: usize, bits: usize) -> &[[AtomicU64; 2]] {
        self.journal.words(offset, 2 << bits).as_chunks().0
    }

    /// Teaches the step from the frame that this return address is in, unless the stub has it.
    /// `step` gives None if the stub cannot take it. `callee` is the rule that has led here. Returns
    /// the rule's index, if the stub has it now.
    pub fn add_rule(
        &mut self,
        address: u64,
        callee: Option<usize>,
        step: impl FnOnce() -> Option<SimpleStep>,
    ) -> Option<usize> {
        let rules = self.table(offset_of!(stub_journal, rules), RULE_BITS);
        let key_at = |index: usize| rules[index][0].load(Relaxed);
        let index = search(RULE_BITS, address.wrapping_mul(HASH))
            .find(|&index| key_at(index) == 0 || key_at(index) >> 8 == address)?;
        let is_new = key_at(index) == 0;
        if is_new {
            let (kind, numbers) = step().map(encode).filter(|_| address >> 56 == 0)??;
            rules[index][1].store(numbers, Relaxed);
            rules[index][0].store(address << 8 | u64::from(kind), Release);
        }
        // The first caller stays, since a frequent stack tends to be met before a rare one.
        if let Some([_, numbers]) = callee.map(|callee| &rules[callee])
            && numbers.load(Relaxed) >> LIKELY_CALLER_SHIFT & 0xffff == 0
        {
            numbers.fetch_or((index as u64) << LIKELY_CALLER_SHIFT, Release);
        }
        self.rules += usize::from(is_new);
        Some(index)
    }

    /// `addresses` are the function's own, and then the return addresses.
    pub fn add_stack(&mut self, addresses: impl Iterator<Item = u64>, id: StackId) {
        if id & journal_stack::JOURNAL_TICKET.0 != 0 {
            return;
        }
        let hash = hash_of(self.seed, addresses);
        let known = self.table(offset_of!(stub_journal, known), KNOWN_BITS);
        let place = search(KNOWN_BITS, hash)
            .map(|index| &known[index])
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

/// The indexes that a search for this hash goes through.
fn search(bits: usize, hash: u64) -> impl Iterator<Item = usize> {
    let first = (hash >> (64 - bits)) as usize;
    (first..first + MOST_TRIES).map(move |index| index % (1 << bits))
}

/// `add_to_hash` in the stub is the same.
fn hash_of(seed: u64, addresses: impl Iterator<Item = u64>) -> u64 {
    addresses.fold(seed, |hash, address| {
        (hash.rotate_left(29) ^ address).wrapping_mul(HASH)
    })
}

/// The byte of a `journal_rule`'s key, and its second word. None if the frame is not whole words.
fn encode(step: SimpleStep) -> Option<(u8, u64)> {
    let (kind, frame) = match step {
        SimpleStep::Outermost => return Some((journal_step::STEP_OUTERMOST.0 as u8, 0)),
        SimpleStep::InAllocator => return Some((journal_step::STEP_IN_ALLOCATOR.0 as u8, 0)),
        SimpleStep::FromSp(frame) => (journal_step::STEP_FROM_SP, frame),
        SimpleStep::FromBp(frame) => (journal_step::STEP_FROM_BP, frame),
    };
    let (bp_flag, bp_words) = match frame.bp {
        Saved::Unchanged => (0, 0),
        Saved::Lost => (journal_step::STEP_LOSES_BP.0, 0),
        Saved::At(words) => (journal_step::STEP_SAVES_BP.0, words),
    };
    let base_flag = journal_step::STEP_COUNTS_FROM_BASE.0 * u32::from(frame.counts_from_base);
    let numbers = u64::from((frame.cfa / 8) as u32)
        | u64::from(frame.return_address as u8) << 48
        | u64::from(bp_words as u8) << 56;
    (frame.cfa % 8 == 0).then_some(((kind.0 | bp_flag | base_flag) as u8, numbers))
}
