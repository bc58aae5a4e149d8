//! Notices when something else has taken a jump to the stub away.
//!
//! Where a jump has to be a function's first instruction, as on arm64, another tracer's probe
//! replaces it, and later puts the file's own instruction back. That does the target no harm, but
//! the function's calls go unseen.

use crate::arch::BREAKPOINT;
use crate::image::Memory as _;
use crate::target::ptracer::Edit;
use crate::target::ptracer::saved::Opening;
use crate::target::{Mapping, Memory};
use foldhash::HashMap;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct JumpWatch {
    /// What each jump has replaced, by its address.
    pub originals: HashMap<u64, Vec<u8>>,
    /// Of the functions that have those jumps.
    pub openings: Vec<Opening>,
    last_look: Option<Instant>,
}

fn is_taken_away(now: &[u8], original: &[u8]) -> bool {
    now == original || now.starts_with(&BREAKPOINT)
}

impl JumpWatch {
    pub fn add(&mut self, jumps: impl IntoIterator<Item = (u64, Vec<u8>)>) {
        self.originals.extend(jumps);
        // On arm64 the loader maps a new library's code once more, and waits to have it patched
        // again. A look just then would take the jumps for lost.
        self.last_look.get_or_insert_with(Instant::now);
    }

    pub fn add_openings(&mut self, new: Vec<Opening>) {
        let stays = |old: &Opening| new.iter().all(|it| it.entry != old.entry);
        self.openings.retain(stays);
        self.openings.extend(new);
    }

    /// The address of each jump among the edits, and what it replaces. Nothing else ever wants a
    /// relay's place.
    pub fn jumps_among(edits: &[Edit]) -> Vec<(u64, Vec<u8>)> {
        edits
            .iter()
            .filter(|edit| !edit.old.is_empty())
            .map(|edit| (edit.address, edit.old.clone()))
            .collect()
    }

    /// Whether the process has made the place of any writable, as it would to hook the function.
    pub fn is_threatened(&self, mappings: &[Mapping]) -> bool {
        let mut writable = mappings.iter().filter(|mapping| mapping.allows(b'w'));
        writable.any(|mapping| self.originals.keys().any(|it| mapping.range.contains(it)))
    }

    /// Whether another process, which is stopped, has the same jumps.
    pub fn are_all_in(&self, memory: &Memory) -> bool {
        !self.originals.is_empty()
            && self.originals.iter().all(|(&address, original)| {
                let mut now = vec![0; original.len()];
                memory.read_some(address, &mut now) == now.len() && !is_taken_away(&now, original)
            })
    }

    pub fn is_due(&self) -> bool {
        self.last_look.is_none_or(|time| time.elapsed() >= PERIOD)
    }

    pub fn last_look(&self) -> Option<Instant> {
        self.last_look
    }

    pub fn has_lost_one(&mut self, memory: &Memory) -> bool {
        self.last_look = Some(Instant::now());
        let places = (self.originals.iter()).map(|(&address, original)| (address, original.len()));
        let now = memory.read_each(places.collect());
        // A library that has been unloaded has taken its jumps along.
        self.originals
            .retain(|address, _| now.contains_key(address));
        (self.originals.iter()).any(|(address, original)| is_taken_away(&now[address], original))
    }
}
