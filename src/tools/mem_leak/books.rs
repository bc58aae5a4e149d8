//! One address space's part in mem-leak: its heap while it lives, and its figures afterwards.

use crate::leaks::{Block, Heap, Selector, Snapshot, Tallies, time_of, unreachable_blocks};
use crate::report::{Leak, ProcessGrowth};
use crate::stacks::Space;
use crate::target;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

/// The last scan for reachability.
pub enum Scan {
    Taken(Box<Snapshot>),
    Judged(Vec<(Block, Leak)>),
}

pub struct Books {
    /// None for the kernel's.
    pub space: Option<Rc<Space>>,
    pub heap: Heap,
    pub since: Duration,
    pub scan: Option<Scan>,
    pub paused: Option<Duration>,
    /// Anonymous RSS plus swap: at first, and when last seen.
    resident: (Option<i64>, Option<i64>),
}

/// What a report needs of an address space.
#[derive(Clone)]
pub struct Figures {
    pub tallies: Tallies,
    pub life: Range<Duration>,
    pub process: Option<ProcessGrowth>,
}

impl Books {
    /// After exec, everything that the space holds is growth.
    pub fn new(space: Option<Rc<Space>>, after_exec: bool, for_reachability: bool, since: Duration) -> Self {
        let mut books =
            Self { space, heap: Heap::new(for_reachability), since, scan: None, paused: None, resident: (None, None) };
        books.measure();
        books.resident.0 = if after_exec { Some(0) } else { books.resident.1 };
        books
    }

    pub fn measure(&mut self) {
        let Some(space) = &self.space else { return };
        let through_thread = || target::anonymous_bytes(target::live_thread(space.pid, 0)?);
        self.resident.1 = target::anonymous_bytes(space.pid).or_else(through_thread).or(self.resident.1);
    }

    pub fn figures(&mut self, now: Duration, selector: &Selector, only_unreachable: bool) -> Figures {
        let (mut tallies, time) = (Tallies::default(), time_of(now));
        self.heap.blocks().for_each(|block| tallies.add(block, None, true, time, selector));
        self.heap.mappings().for_each(|(_, piece)| tallies.add(piece, None, false, time, selector));
        let tracked_bytes = tallies.all_bytes;
        if only_unreachable {
            self.scan = self.scan.take().map(|scan| match scan {
                Scan::Taken(snapshot) => Scan::Judged(unreachable_blocks(*snapshot)),
                judged => judged,
            });
            tallies = Tallies::default();
            if let Some(Scan::Judged(lost)) = &self.scan {
                lost.iter().for_each(|&(block, leak)| tallies.add(block, Some(leak), false, time, selector));
            }
        }
        let process = self.space.as_ref().map(|space| ProcessGrowth {
            pid: space.pid,
            comm: space.comm.borrow().clone(),
            tracked_bytes,
            rss_growth_bytes: self.resident.0.zip(self.resident.1).map(|(first, last)| last - first),
            paused_s: self.paused.map(|pause| pause.as_micros() as f64 / 1e6),
        });
        Figures { tallies, life: self.since..now.max(self.since), process }
    }
}
