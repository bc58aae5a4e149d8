//! What takes the place of a program's counters, in a trace without BPF.

use super::Program;
use super::types::counter;
use foldhash::HashMap;

/// As many as the map `untraced` has room for.
const MOST_NAMED_CHILDREN: usize = 8;

/// Something that a program would have counted.
pub enum Tally {
    UnreadResult,
    SampleWithoutRoom,
    StackWithoutRoom,
    WholesaleRelease,
    UntracedChild { pid: i32, parent: i32 },
}

#[derive(Default)]
pub(super) struct Tallies {
    counts: HashMap<u32, u64>,
    /// Each with its parent's PID.
    pub untraced_children: Vec<(i32, i32)>,
}

impl Tallies {
    pub fn count(&self, which: counter) -> u64 {
        self.counts.get(&which.0).copied().unwrap_or(0)
    }
}

impl Program {
    pub fn tally(&self, tally: Tally) {
        let mut tallies = self.tallies.borrow_mut();
        let which = match tally {
            Tally::UnreadResult => counter::LOST_RESULT,
            Tally::SampleWithoutRoom => counter::LOST_SAMPLE,
            Tally::StackWithoutRoom => counter::COUNT_OVERFLOW_EVENTS,
            Tally::WholesaleRelease => counter::COUNT_RELEASE_ALL,
            Tally::UntracedChild { pid, parent } => {
                tallies.untraced_children.push((pid, parent));
                tallies.untraced_children.truncate(MOST_NAMED_CHILDREN);
                counter::COUNT_UNTRACED_CHILDREN
            }
        };
        *tallies.counts.entry(which.0).or_default() += 1;
    }
}
