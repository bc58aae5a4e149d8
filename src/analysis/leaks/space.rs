//! One address space: its heap while it lives, and what a report needs of it.

use super::Heap;
use super::reach::{LostBlock, Scan, lost_blocks};
use super::totals::{BlockFilter, StackTotals};
use crate::analysis::stacks::StackIndex;
use crate::model::{ProcessGrowth, RawStack, Row, Space, Trend, Weight};
use crate::target;
use foldhash::HashMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

/// The blocks that a scan shows to be lost. Following its pointers is slow, so that is left to
/// whoever asks first: mostly the thread that writes reports.
type LostBlocks = Arc<LazyLock<Vec<LostBlock>, Box<dyn FnOnce() -> Vec<LostBlock> + Send>>>;

pub struct LiveSpace {
    /// None for the kernel's.
    pub space: Option<Arc<Space>>,
    pub heap: Heap,
    /// How long its last scan took.
    pub paused: Option<Duration>,
    since: Duration,
    lost: Option<LostBlocks>,
    /// Anonymous RSS plus swap.
    first_resident: Option<i64>,
    last_resident: Option<i64>,
}

impl LiveSpace {
    /// After exec, everything that the space holds is growth.
    pub fn new(space: Option<Arc<Space>>, after_exec: bool, for_reachability: bool, since: Duration) -> Self {
        let heap = Heap::new(for_reachability);
        let mut new = Self { space, heap, paused: None, since, lost: None, first_resident: None, last_resident: None };
        new.measure();
        new.first_resident = if after_exec { Some(0) } else { new.last_resident };
        new
    }

    pub fn measure(&mut self) {
        let Some(space) = &self.space else { return };
        let through_thread = || target::anonymous_bytes(target::live_thread(space.pid, 0)?);
        if let Some(bytes) = target::anonymous_bytes(space.pid).or_else(through_thread) {
            self.last_resident = Some(bytes);
        }
    }

    pub fn set_scan(&mut self, scan: Option<Scan>) {
        self.lost = scan.map(|scan| Arc::new(LazyLock::new(Box::new(|| lost_blocks(scan)) as Box<_>)));
    }

    pub fn lacks_scan(&self) -> bool {
        self.lost.is_none() && self.heap.blocks().next().is_some()
    }

    pub fn summarise(&self, now: Duration, filter: BlockFilter, only_unreachable: bool) -> SpaceTotals {
        let (mut totals, mut tracked_bytes) = (StackTotals::default(), 0u64);
        for (block, weight) in self.heap.blocks().chain(self.heap.mappings().map(|(_, it)| (it, Weight::EXACT))) {
            tracked_bytes = tracked_bytes.saturating_add(weight.bytes(block.size()));
            totals.add(block, weight, &filter);
        }
        let process = self.space.as_ref().map(|space| ProcessGrowth {
            pid: space.pid,
            comm: space.comm(),
            tracked_bytes,
            rss_growth_bytes: self.first_resident.zip(self.last_resident).map(|(first, last)| last - first),
            paused_s: self.paused.map(|pause| pause.as_micros() as f64 / 1e6),
        });
        let pending = only_unreachable.then(|| (self.lost.clone(), filter));
        SpaceTotals { totals, pending, life: self.since..now.max(self.since), process }
    }
}

#[derive(Clone)]
pub struct SpaceTotals {
    pub totals: StackTotals,
    /// Set as long as `totals` has every block, and has yet to be narrowed to those that are lost.
    pending: Option<(Option<LostBlocks>, BlockFilter)>,
    /// When it was traced.
    pub life: Range<Duration>,
    pub process: Option<ProcessGrowth>,
}

impl SpaceTotals {
    pub fn narrow_to_lost(&mut self) {
        let Some((lost, filter)) = self.pending.take() else { return };
        self.totals = StackTotals::default();
        for block in lost.iter().flat_map(|lost| lost.iter()) {
            self.totals.add_lost(block, &filter);
        }
    }
}

/// What is known of a stack apart from its blocks.
pub struct StackFacts {
    pub stack: Option<Arc<RawStack>>,
    pub trend: Option<Trend>,
    pub may_be_overstated: bool,
}

/// A space at one moment. Later events do not change it, so another thread can make the report.
pub struct SpaceSnapshot {
    pub(super) totals: SpaceTotals,
    pub(super) stacks: HashMap<StackIndex, StackFacts>,
}

impl SpaceSnapshot {
    pub fn process(&self) -> Option<ProcessGrowth> {
        self.totals.process.clone()
    }

    pub fn into_rows(mut self) -> Vec<Row> {
        self.totals.narrow_to_lost();
        let mut rows = Vec::new();
        for (index, mut row) in self.totals.totals.rows() {
            // The program can free a block that was taken for lost, if it had hidden the pointer.
            let Some(facts) = self.stacks.get(&index) else { continue };
            row.stack = facts.stack.clone();
            row.may_be_overstated = facts.may_be_overstated;
            row.trend = facts.trend.clone();
            if row.leak.is_some() {
                row.trend = row.trend.map(|trend| share_of_lost(trend, row.totals.bytes));
            }
            rows.push(row);
        }
        rows
    }
}

/// A series is of all the stack's blocks, and lost ones are only a part of those.
fn share_of_lost(trend: Trend, lost: u64) -> Trend {
    let share = (lost as f64 / trend.series.last().map_or(1, |sample| sample.1.max(1)) as f64).min(1.0);
    let series = trend.series.into_iter().map(|(time, bytes)| (time, (bytes as f64 * share) as u64)).collect();
    Trend { bytes_per_s: trend.bytes_per_s * share, series }
}
