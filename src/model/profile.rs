//! What a runtime's own profile tells of its collected heap.

use super::{RawStack, SpaceId};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A site is one size from one stack. These count its samples since the process began.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SiteCounts {
    pub sampled: u64,
    /// Of those, the ones that a collection has since kept or freed.
    pub judged: u64,
    /// Of those, the ones that are gone.
    pub freed: u64,
}

pub struct ProfileReading {
    pub space: SpaceId,
    pub heap: CollectedHeapName,
    /// The bytes for each sample.
    pub interval: u64,
    /// How many collections the counts have since the first reading, and when the last of them was.
    pub collections: u64,
    pub collected_at: Duration,
    /// Those that have changed. A site is told only once it has a sample from within the trace.
    pub sites: Vec<SiteReading>,
}

pub struct SiteReading {
    pub id: u64,
    pub size: u64,
    pub counts: SiteCounts,
    /// When it is first told: its stack, and its counts until then.
    pub first: Option<(RawStack, SiteCounts)>,
}

/// The runtime's own words, for warnings.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CollectedHeapName {
    pub title: &'static str,
    /// A clause that says how long a collection can be in coming.
    pub longest_wait: &'static str,
}

/// How far a report's figures for a collected heap go. These names are JSON's too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CollectedHeap {
    #[serde(skip)]
    pub name: CollectedHeapName,
    /// The most bytes for each sample.
    pub sample: u64,
    /// Those that have ended within the trace.
    pub collections: u64,
    /// How long before the report the last of them was. None if there was none.
    pub lag_s: Option<f64>,
    /// Allocated since then, and not in the report. Some of it is garbage, and perhaps all.
    pub unjudged_bytes: u64,
}
