//! One address space: its heap while it lives, and what a report needs of it.

use super::collected::Collected;
use super::reach::{LostBlock, Scan, lost_blocks};
use super::totals::{BlockFilter, StackTotals};
use super::unexplained::{Inherited, NOTABLE_GROWTH, NewPages, Size, used_pages};
use super::usage::SpaceUsage;
use super::{Deferred, Heap};
use crate::analysis::holders::HoldersByStack;
use crate::analysis::stacks::StackIndex;
use crate::image::{ProcessImage, Processes};
use crate::model::{
    Description, ProcessEnd, ProcessGrowth, Rate, RawStack, Row, Space, Trend, Weight,
};
use foldhash::HashMap;
use rangemap::RangeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// The blocks that a scan shows to be lost.
type LostBlocks = Deferred<Vec<LostBlock>>;

pub struct LiveSpace {
    /// None for the kernel's.
    pub space: Option<Arc<Space>>,
    pub description: Arc<Description>,
    pub heap: Heap,
    /// None unless its runtime's profile is read.
    pub collected: Option<Collected>,
    /// How long its last scan took.
    pub paused: Option<Duration>,
    pub ending: Option<ProcessEnd>,
    /// As of its last pause.
    pub holders: Option<Deferred<HoldersByStack>>,
    pub since: Duration,
    lost: Option<LostBlocks>,
    /// Whether it has run on since `lost` was found, and may have lost more.
    is_scan_old: bool,
    /// Whether it has been scanned as it exited, after which it loses nothing.
    pub has_exit_scan: bool,
    pub usage: Box<SpaceUsage>,
    /// Of the programs that its process ran before.
    pub earlier_peak: u64,
    first_size: Option<Size>,
    last_size: Option<Size>,
    /// The pages that it had before its blocks were tracked. None until those have been read.
    old_pages: Option<RangeSet<u64>>,
    new_pages: NewPages,
    inherited: Inherited,
    processes: &'static dyn Processes,
}

impl LiveSpace {
    /// After exec, everything that the space holds is growth.
    pub fn new(
        space: Option<Arc<Space>>,
        heap: Heap,
        after_exec: bool,
        since: Duration,
        processes: &'static dyn Processes,
    ) -> Self {
        let size = space
            .as_ref()
            .and_then(|space| Size::of(space.pid, processes));
        Self {
            space,
            description: Arc::default(),
            heap,
            collected: None,
            paused: None,
            ending: None,
            holders: None,
            since,
            lost: None,
            is_scan_old: false,
            has_exit_scan: false,
            usage: SpaceUsage {
                since,
                ..SpaceUsage::default()
            }
            .into(),
            earlier_peak: 0,
            first_size: if after_exec {
                Some(Size::default())
            } else {
                size
            },
            last_size: size,
            old_pages: after_exec.then(RangeSet::new),
            new_pages: NewPages::default(),
            inherited: Inherited::default(),
            processes,
        }
    }

    /// None if it has exited.
    fn image(&self, held: Option<i32>) -> Option<Box<dyn ProcessImage>> {
        match held {
            Some(tid) => Some(self.processes.of_thread(tid)),
            None => self.processes.of_process(self.space.as_ref()?.pid),
        }
    }

    /// A forked process is left alone at first, since most soon call exec or exit.
    pub fn note_old_pages(&mut self, now: Duration) {
        if self.old_pages.is_none()
            && (self.since.is_zero() || now > self.since + Duration::from_millis(100))
        {
            self.read_old_pages();
        }
    }

    /// If a child has grown since its fork, only the pages that it still shares are known to be
    /// old.
    fn read_old_pages(&mut self) {
        self.measure();
        let has_grown = !self.since.is_zero()
            && self
                .growth()
                .is_some_and(|it| it.anonymous >= NOTABLE_GROWTH);
        let process = self.image(None);
        let pages = process
            .as_deref()
            .and_then(|process| used_pages(process, has_grown).ok())
            .unwrap_or_default();
        self.inherited = process
            .as_deref()
            .and_then(|process| Inherited::of(process, &pages).ok())
            .unwrap_or_default();
        self.old_pages = Some(pages);
    }

    /// Growth counts from now.
    pub fn begin(&mut self) {
        self.measure();
        self.first_size = self.last_size;
    }

    pub fn measure(&mut self) {
        self.last_size = self
            .space
            .as_ref()
            .and_then(|space| Size::of(space.pid, self.processes))
            .or(self.last_size);
    }

    pub fn resident(&self) -> Option<u64> {
        Some(self.last_size?.resident)
    }

    fn tracked(&self) -> u64 {
        self.usage.total.present()
    }

    pub fn peak(&self) -> u64 {
        self.usage.total.highest().max(self.earlier_peak)
    }

    fn growth(&self) -> Option<Size> {
        let mut growth = self.growth_with_journal()?;
        growth.shared -= self.new_pages.journal as i64;
        Some(growth)
    }

    fn growth_with_journal(&self) -> Option<Size> {
        Some(
            self.last_size?
                .since(self.first_size?)
                .with_copies(self.inherited.copied_bytes),
        )
    }

    /// If the blocks do not explain its growth, looks at its pages while it still has them.
    /// At an exit, only the thread that is `held` is sure to last that long.
    pub fn examine(&mut self, held: Option<i32>) {
        if !self.inherited.is_empty()
            && let Some(process) = self.image(held)
        {
            self.inherited.recount(&*process);
        }
        if self
            .growth_with_journal()
            .and_then(|growth| growth.beyond(self.tracked()))
            .is_none()
        {
            return;
        }
        if self.old_pages.is_none() {
            self.read_old_pages();
        }
        if let (Some(process), Some(old)) = (self.image(held), &self.old_pages)
            && let Ok(pages) = NewPages::of(&*process, &self.heap, old)
            && process.is_intact()
        {
            self.new_pages = pages;
        }
    }

    pub fn set_scan(&mut self, scan: Option<Scan>) {
        self.lost = scan.map(|scan| Deferred::new(|| lost_blocks(scan)));
        self.is_scan_old = false;
    }

    pub fn runs_on(&mut self) {
        self.is_scan_old = !self.has_exit_scan;
    }

    pub fn lacks_scan(&self) -> bool {
        (self.lost.is_none() || self.is_scan_old) && self.heap.blocks().next().is_some()
    }

    pub fn summarise(
        &self,
        now: Duration,
        filter: BlockFilter,
        only_unreachable: bool,
    ) -> SpaceTotals {
        let mut totals = StackTotals::default();
        for (block, weight) in self
            .heap
            .blocks()
            .chain(self.heap.mappings().map(|(_, it)| (it, Weight::EXACT)))
        {
            totals.add(block, weight, &filter);
        }
        if let Some(collected) = &self.collected {
            collected.add_to(&mut totals, &filter);
        }
        let growth = self.growth();
        let unexplained =
            growth.and_then(|it| Some(self.new_pages.share_out(it.beyond(self.tracked())?, it)));
        let process = self.space.as_ref().map(|space| ProcessGrowth {
            pid: space.pid,
            comm: self.description.comm.clone(),
            tracked_bytes: self.tracked(),
            peak_bytes: Some(self.peak()),
            rss_bytes: self.resident().filter(|_| self.ending.is_none()),
            rss_growth_bytes: growth.map(|growth| growth.anonymous),
            unexplained,
            ending: self.ending,
            paused_s: self.paused.map(|pause| pause.as_micros() as f64 / 1e6),
            collected_heap: self.collected.as_ref().map(|it| it.state(now)),
            runtime_with_pools: self.description.runtime_with_pools(),
            runtime_with_heap: self.description.runtime_with_heap(),
        });
        let pinned = if unexplained.is_some() {
            self.new_pages.pinned.clone()
        } else {
            HashMap::default()
        };
        let pending = only_unreachable.then(|| (self.lost.clone(), filter));
        SpaceTotals {
            totals,
            pending,
            pinned,
            holders: self.holders.clone(),
            trends: self
                .collected
                .as_ref()
                .map(Collected::trends)
                .unwrap_or_default(),
            life: self.since..now.max(self.since),
            process,
        }
    }
}

#[derive(Clone)]
pub struct SpaceTotals {
    pub totals: StackTotals,
    /// Set as long as `totals` has every block, and has yet to be narrowed to those that are lost.
    pending: Option<(Option<LostBlocks>, BlockFilter)>,
    /// The freed bytes that each stack's blocks keep resident.
    pinned: HashMap<StackIndex, u64>,
    holders: Option<Deferred<HoldersByStack>>,
    /// Of the stacks of its collected heap, which keeps its own time.
    pub trends: HashMap<StackIndex, Trend>,
    /// When it was traced.
    pub life: Range<Duration>,
    pub process: Option<ProcessGrowth>,
}

impl SpaceTotals {
    pub fn narrow_to_lost(&mut self) {
        let Some((lost, filter)) = self.pending.take() else {
            return;
        };
        self.totals = StackTotals::default();
        for block in lost.iter().flat_map(Deferred::get) {
            self.totals.add_lost(block, &filter);
        }
    }
}

/// What is known of a stack apart from its blocks.
pub struct StackFacts {
    pub stack: Option<Arc<RawStack>>,
    pub trend: Option<Trend>,
}

/// A space at one moment. Later events do not change it, so another thread can make the report.
pub struct SpaceSnapshot {
    pub(super) totals: SpaceTotals,
    pub(super) stacks: HashMap<StackIndex, StackFacts>,
    pub has_exited: bool,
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
            let Some(facts) = self.stacks.get(&index) else {
                continue;
            };
            row.stack = facts.stack.clone();
            row.pinned_bytes = self.totals.pinned.remove(&index);
            let holders = self
                .totals
                .holders
                .as_ref()
                .and_then(|it| it.get().get(&index));
            row.holders = holders.cloned().unwrap_or_default();
            row.trend = facts.trend.clone();
            if row.leak.is_some() {
                row.trend = row
                    .trend
                    .map(|trend| share_of_lost(trend, row.totals.bytes));
            }
            rows.push(row);
        }
        rows
    }
}

/// A series is of all the stack's blocks, and lost ones are only a part of those.
fn share_of_lost(trend: Trend, lost: u64) -> Trend {
    let share =
        (lost as f64 / trend.series.last().map_or(1, |sample| sample.1.max(1)) as f64).min(1.0);
    let series = trend
        .series
        .into_iter()
        .map(|(time, bytes)| (time, (bytes as f64 * share) as u64))
        .collect();
    Trend {
        rate: Rate::exact(trend.rate.known() * share),
        series,
    }
}
