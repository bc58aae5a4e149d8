//! How a runtime that samples its own collected heap takes part in a trace of `mem-leak`.

use crate::image::Memory;
use crate::model::SiteCounts;
use crate::objects::elf::Image;
use anyhow::Result;
use std::ops::RangeInclusive;

/// An interval that a tool has set is this much less than a power of two.
const MARK: u64 = 5;
/// With the lowest, a profile that is left on still costs little.
const POWERS: RangeInclusive<u32> = 14..=26;
const USUAL_INTERVAL: u64 = 256 << 10;

/// The nearest value of ours that samples at least as often as is wanted.
pub fn our_interval(wanted: Option<u64>) -> u64 {
    let power = wanted.unwrap_or(USUAL_INTERVAL).max(1).ilog2();
    (1 << power.clamp(*POWERS.start(), *POWERS.end())) - MARK
}

pub fn is_our_interval(interval: u64) -> bool {
    POWERS.into_iter().any(|it| interval == (1 << it) - MARK)
}

/// The profile in one process. Nothing here writes to it.
pub trait HeapProfile {
    /// What it is a profile of, such as "Go's heap".
    fn title(&self) -> &'static str;

    /// A clause that says how long a collection can be in coming.
    fn longest_wait(&self) -> &'static str;

    /// Where the word is that has the bytes for each sample. The profile is off while that is zero,
    /// and the runtime puts up with a change at any time.
    fn interval_address(&self) -> u64;

    /// Whether the runtime is in this memory, and has got as far as to set that word.
    fn is_ready(&self, memory: &dyn Memory) -> bool;

    /// This is cheap. None if the process has gone.
    fn progress(&self, memory: &dyn Memory) -> Option<Progress>;

    fn read(&self, memory: &dyn Memory) -> Result<(Progress, Vec<ProfileSite>)>;

    /// One for each id. `image` is the file that has the runtime.
    fn stacks(&self, memory: &dyn Memory, image: &Image, sites: &[u64]) -> Vec<ProfileStack>;
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Progress {
    /// Since the process began.
    pub collections: u32,
    /// Whether the counts have what the last of those has found. Otherwise they go as far as the
    /// one before.
    pub is_settled: bool,
}

/// The samples of one size from one stack.
pub struct ProfileSite {
    pub id: u64,
    pub size: u64,
    pub counts: SiteCounts,
    /// False if the runtime was changing the counts as they were read.
    pub is_whole: bool,
}

pub struct ProfileStack {
    /// Return addresses, innermost first.
    pub returns: Vec<u64>,
    pub is_complete: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_that_is_written_is_known_again_and_no_round_one_is() {
        for wanted in [None, Some(0), Some(1), Some(100_000), Some(u64::MAX)] {
            assert!(is_our_interval(our_interval(wanted)));
        }
        assert_eq!(our_interval(Some(100_000)), 65_531);
        assert!(
            ![0, 1, 4096, 100_000, 512 << 10]
                .into_iter()
                .any(is_our_interval)
        );
    }
}
