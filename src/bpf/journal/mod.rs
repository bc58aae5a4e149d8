//! The memory that a stub shares with the tool, as `bpf/journal_layout.h` lays it out.
//!
//! The target can write anything there at any time. So every access is to a whole word and is
//! atomic, every index is taken modulo its table, and no loop runs for as long as the target says.

mod lanes;
mod lessons;
mod questions;

pub use lanes::{Call, Entry, Lanes, StackOfCall};
pub use lessons::Lessons;
pub use questions::{Trap, TrappedCall};

use super::types::{journal_controls, journal_limit, stub_journal, stub_limit};
use anyhow::{Context, Result, ensure};
use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use std::fs::File;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

const fn limit(limit: journal_limit) -> usize {
    limit.0 as usize
}

pub struct Journal {
    map: MmapRaw,
}

const _: () = assert!(Journal::BYTES == crate::image::STUB_JOURNAL_BYTES);

impl Journal {
    /// It suits any size of page.
    pub const BYTES: u64 = (size_of::<stub_journal>() as u64).next_multiple_of(64 << 10);
    /// The most blocks that can be handed to `offer_for_adoption`.
    pub const ADOPTEES: usize = limit(journal_limit::JOURNAL_ADOPTEES);

    pub fn map(file: &File) -> Result<Self> {
        ensure!(
            file.metadata()?.len() == Self::BYTES,
            "its stub's journal has the wrong size"
        );
        let map = MmapOptions::new().map_raw(file);
        Ok(Self {
            map: map.context("cannot map its stub's journal")?,
        })
    }

    /// `count` words from this byte on.
    fn words(&self, offset: usize, count: usize) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, lives as long as `self`, and is only accessed atomically.
        let all: &[AtomicU64] =
            unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.map.len() / 8) };
        &all[offset / 8..][..count]
    }

    /// `field` is an offset in the controls.
    fn control(&self, field: usize) -> &AtomicU64 {
        &self.words(offset_of!(stub_journal, controls) + field, 1)[0]
    }

    /// Gives these bytes' pages back to the kernel. Both sides read zeros there afterwards.
    fn empty(&self, bytes: Range<usize>) {
        // SAFETY: to lose the contents is the purpose, and nothing holds a plain reference to them.
        let emptied = unsafe {
            self.map
                .unchecked_advise_range(UncheckedAdvice::Remove, bytes.start, bytes.len())
        };
        if emptied.is_err() {
            let words = self.words(bytes.start, bytes.len() / 8);
            words.iter().for_each(|word| word.store(0, Relaxed));
        }
    }

    /// `longest_wait` is how long the stub may wait for room.
    pub fn open(&self, longest_wait: Duration) {
        // The stub's clock moves in steps of up to 10 ms.
        let patience = longest_wait.saturating_sub(Duration::from_millis(10));
        self.control(offset_of!(journal_controls, patience))
            .store(patience.as_nanos() as u64, Relaxed);
        self.control(offset_of!(journal_controls, is_live))
            .store(1, Release);
    }

    /// The stub waits for the tool no longer, and any probes count calls again.
    pub fn close(&self) {
        self.control(offset_of!(journal_controls, is_live))
            .store(0, Release);
        self.control(offset_of!(journal_controls, patience))
            .store(0, Relaxed);
    }

    /// The target keeps the mapping for good, so it should not keep the pages as well.
    pub fn discard(&self) {
        self.empty(0..self.map.len());
    }

    /// Whether the stub should trap, to wake the tool, when a lane is full.
    pub fn set_drowsy(&self, is_drowsy: bool) {
        set_if_changed(
            self.control(offset_of!(journal_controls, is_drowsy)),
            is_drowsy.into(),
        );
    }

    /// How often the loader has allocated.
    pub fn loader_calls(&self) -> u64 {
        self.control(offset_of!(journal_controls, loader_calls))
            .load(Acquire)
    }

    /// The tool has read all that BPF had sent by the time of that call.
    pub fn acknowledge_loader_calls(&self, calls: u64) {
        set_if_changed(
            self.control(offset_of!(journal_controls, loader_calls_seen)),
            calls,
        );
    }

    /// Has the stub enter these blocks in its table, each with its level.
    pub fn offer_for_adoption(&self, blocks: &[(u64, u8)]) {
        let key_bits = stub_limit::STUB_KEY_BITS.0;
        let slots = self.words(offset_of!(stub_journal, adoptees), Self::ADOPTEES);
        for (slot, &(address, level)) in slots.iter().zip(blocks) {
            let key = address & ((1 << key_bits) - 1);
            slot.store(key | u64::from(level) << key_bits, Relaxed);
        }
        self.control(offset_of!(journal_controls, adoptee_count))
            .store(blocks.len().min(Self::ADOPTEES) as u64, Release);
    }

    pub fn has_adopted_all(&self) -> bool {
        let read = |field| self.control(field).load(Acquire);
        read(offset_of!(journal_controls, adoptees_done))
            >= read(offset_of!(journal_controls, adoptee_count))
    }
}

/// A write would take the word's cache line away from every thread of the target.
fn set_if_changed(word: &AtomicU64, value: u64) {
    if word.load(Relaxed) != value {
        word.store(value, Release);
    }
}

#[cfg(test)]
impl Journal {
    fn for_test() -> std::sync::Arc<Self> {
        let file = tempfile::tempfile().unwrap();
        file.set_len(Self::BYTES).unwrap();
        Self::map(&file).unwrap().into()
    }
}
