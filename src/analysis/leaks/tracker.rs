//! Follows the blocks and mappings of every traced address space, or of the kernel.

mod heap_changes;
mod kernel;
mod over_time;
#[cfg(test)]
mod tests;

pub use over_time::TimelineSnapshot;

use super::collected::Collected;
use super::growth::Growth;
use super::peak::Peak;
use super::reach::{Origins, Paused, Scan};
use super::space::{LiveSpace, SpaceSnapshot, SpaceTotals, StackFacts};
use super::totals::BlockFilter;
use super::unexplained::NOTABLE_GROWTH;
use super::{Deferred, Heap, Usage, time_of};
use crate::analysis::holders::{HoldersByStack, TrackedBlock};
use crate::analysis::stacks::{OVERFLOW, StackIndex, StackStore};
use crate::image::Processes;
use crate::limits::Limits;
use crate::model::*;
use crate::objects::Objects;
use anyhow::Result;
use foldhash::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

/// A look at the pages of the processes may take one part in this many of the time.
const EXAMINING_SHARE: u32 = 50;

#[derive(Clone)]
pub struct LeakOptions {
    pub older: Duration,
    pub sizes: RangeInclusive<u64>,
    pub growing: bool,
    pub peak: bool,
    pub unreachable: bool,
    pub mmap: bool,
    pub kernel: bool,
    /// Neither sampling nor a size limit leaves any out, until a stub begins to sample.
    pub has_every_block: bool,
    /// If blocks may be sampled: the fewest bytes for each sample.
    pub least_interval: Option<u64>,
}

/// The stacks as they were when the total was highest.
pub struct PeakSnapshot {
    pub time: Duration,
    pub rows: Vec<Row>,
    /// With samples: the most that the total may have been at any moment.
    pub upper_bound: Option<u64>,
}

pub struct Tracker {
    pub stacks: StackStore,
    options: LeakOptions,
    processes: &'static dyn Processes,
    usage: Usage,
    live: HashMap<SpaceId, LiveSpace>,
    exited: Vec<SpaceTotals>,
    /// The stacks that `exited` refers to, until their space is retired.
    needed: HashSet<StackIndex>,
    /// The size of the largest block of the kernel's pages so far.
    largest_pages: u64,
    page_size: u64,
    /// Exited processes for which reachability could not be judged.
    unscanned: u64,
    most_scan_bytes: u64,
    origins: Origins,
    has_begun: bool,
    now: Duration,
    peak_before_exec: u64,
    next_examination: Instant,
    /// The samples so far. A hash of this and its address deals each into a fold.
    samples: u64,
}

impl Tracker {
    pub fn new(options: LeakOptions, limits: &Limits, processes: &'static dyn Processes) -> Self {
        let mut live = HashMap::default();
        if options.kernel {
            live.insert(
                KERNEL_SPACE,
                LiveSpace::new(None, Heap::default(), false, Duration::ZERO, processes),
            );
        }
        let mut usage = Usage::new(
            limits.blocks(),
            options.growing.then(|| Growth::new(options.least_interval)),
        );
        usage.peak = options.peak.then(Peak::default);
        usage.mapping_sizes = options.sizes.clone();
        Self {
            stacks: StackStore::new(limits, false),
            usage,
            options,
            processes,
            live,
            exited: Vec::new(),
            needed: HashSet::default(),
            largest_pages: 0,
            page_size: procfs::page_size(),
            unscanned: 0,
            has_begun: false,
            now: Duration::ZERO,
            peak_before_exec: 0,
            next_examination: Instant::now(),
            samples: 0,
            origins: Origins::default(),
            most_scan_bytes: limits.memory / 2,
        }
    }

    pub fn apply(&mut self, event: Event, at: Duration, objects: &Objects) {
        self.advance(at);
        match event {
            Event::Heap(HeapEvent {
                change: HeapChange::PagesFreed { range },
                ..
            }) => self.free_pages(range),
            Event::Heap(HeapEvent { space, change }) => {
                self.change_heap(space, &[change], at, objects)
            }
            Event::Profile(reading) => self.take_reading(*reading, at),
            Event::Stack(event) => self.stacks.apply(event),
            Event::Space(event) if !self.options.kernel => self.change_space(event, at),
            _ => {}
        }
    }

    fn take_reading(&mut self, reading: ProfileReading, at: Duration) {
        let Some(live) = self.live.get_mut(&reading.space) else {
            return;
        };
        let new = || Collected::new(&reading, live.since, self.options.growing);
        let collected = live.collected.get_or_insert_with(new);
        std::mem::swap(&mut self.usage.space, &mut live.usage);
        collected.apply(
            reading,
            at,
            &self.options.sizes,
            &mut self.stacks,
            &mut self.usage,
        );
        std::mem::swap(&mut self.usage.space, &mut live.usage);
    }

    /// Tells it the time.
    pub fn advance(&mut self, at: Duration) {
        self.now = at;
        if let Some(growth) = &mut self.usage.growth {
            growth.advance(at);
        }
    }

    fn change_space(&mut self, event: SpaceEvent, at: Duration) {
        match event {
            SpaceEvent::Opened { space, after_exec } => {
                let heap = Heap::new(self.options.has_every_block, self.options.unreachable);
                let since = if self.has_begun { at } else { Duration::ZERO };
                let mut live =
                    LiveSpace::new(Some(space.clone()), heap, after_exec, since, self.processes);
                live.earlier_peak = std::mem::take(&mut self.peak_before_exec);
                self.live.insert(space.id, live);
            }
            SpaceEvent::Described { space, description } => {
                if let Some(live) = self.live.get_mut(&space) {
                    live.description = description;
                }
            }
            SpaceEvent::Exiting { space, held } => {
                if let Some(live) = self.live.get_mut(&space) {
                    live.measure();
                    live.examine(Some(held));
                }
            }
            SpaceEvent::RanWhilePaused(space) => {
                if let Some(live) = self.live.get_mut(&space) {
                    live.set_scan(None);
                }
            }
            SpaceEvent::Closed {
                space,
                by_exec,
                ending,
            } => {
                let Some(mut live) = self.live.remove(&space) else {
                    return;
                };
                live.ending = ending;
                // The next event opens the space of its new program.
                self.peak_before_exec = if by_exec { live.peak() } else { 0 };
                if !by_exec {
                    self.remember(&live, at);
                }
                self.usage.space = live.usage;
                if let Some(collected) = &live.collected {
                    collected.close(&mut self.usage);
                }
                live.heap.close(by_exec, &mut self.usage);
            }
            SpaceEvent::Retired(space) => {
                let is_at_peak = |stack| {
                    self.usage
                        .peak
                        .as_ref()
                        .is_some_and(|peak| peak.needs(stack))
                };
                let drawn: Vec<StackIndex> = self.stacks_in_timeline().collect();
                let dropped = self.stacks.retire(space, |stack| {
                    self.needed.remove(&stack) || is_at_peak(stack) || drawn.contains(&stack)
                });
                self.forget_stacks(&dropped);
            }
        }
    }

    /// Their indexes will be used again.
    fn forget_stacks(&mut self, dropped: &[StackIndex]) {
        if let Some(growth) = &mut self.usage.growth {
            growth.forget(dropped);
        }
        if let Some(timeline) = &mut self.usage.timeline {
            timeline.forget(dropped);
        }
    }

    /// Leaves the processes that have exited out of later snapshots.
    pub fn forget_exited(&mut self) {
        self.exited.clear();
        self.needed.clear();
        let dropped = self.stacks.forget_the_dead();
        self.forget_stacks(&dropped);
    }

    /// Makes room by dropping stacks that have no blocks, and returns the ids that still keep
    /// others of that kind.
    pub fn idle_stacks(&mut self) -> HashSet<StackId> {
        if !self.stacks.is_half_full() {
            return HashSet::default();
        }
        let mut needed = self.needed.clone();
        needed.extend(self.live.values().flat_map(|live| live.heap.stacks()));
        let collected = self.live.values().flat_map(|live| &live.collected);
        needed.extend(collected.flat_map(Collected::stacks));
        needed.extend(self.usage.peak.iter().flat_map(Peak::needed));
        needed.extend(self.stacks_in_timeline());
        let (dropped, idle) = self.stacks.drop_idle(|stack| needed.contains(&stack));
        self.forget_stacks(&dropped);
        idle
    }

    /// Keeps a process's totals as they were at its exit.
    fn remember(&mut self, live: &LiveSpace, at: Duration) {
        let mut last = self.summarise(live, at);
        last.narrow_to_lost();
        if self.options.unreachable && live.lacks_scan() {
            self.unscanned += 1;
        }
        self.needed.extend(last.totals.stacks());
        // Of the many that leave nothing, only those are remembered that were large or have failed.
        let is_notable = last.process.as_ref().is_some_and(|process| {
            let size = process
                .rss_growth_bytes
                .unwrap_or(0)
                .max(process.peak_bytes.unwrap_or(0) as i64);
            let has_failed = process
                .ending
                .is_some_and(|ending| ending != ProcessEnd::Exited { status: 0 });
            size >= NOTABLE_GROWTH
                || process
                    .collected_heap
                    .as_ref()
                    .is_some_and(|it| it.unjudged_bytes >= NOTABLE_GROWTH as u64)
                || process.ending == Some(ProcessEnd::OomKilled)
                || (has_failed && self.exited.len() < 1000)
        });
        let has_stacks = last.totals.stacks().any(|stack| stack != OVERFLOW);
        if has_stacks || is_notable || self.exited.len() < 100 {
            self.exited.push(last);
        } else if let Some(other) = self.exited.last_mut() {
            other.totals.absorb(last.totals);
        }
    }

    fn summarise(&self, live: &LiveSpace, now: Duration) -> SpaceTotals {
        live.summarise(now, self.filter(now), self.options.unreachable)
    }

    fn filter(&self, now: Duration) -> BlockFilter {
        BlockFilter {
            older: time_of(self.options.older),
            sizes: self.options.sizes.clone(),
            now: time_of(now),
        }
    }

    /// `find` is given the space's blocks that would be reported now, if it has any.
    pub fn find_holders(
        &mut self,
        space: SpaceId,
        find: impl FnOnce(Vec<TrackedBlock>) -> Deferred<HoldersByStack>,
    ) {
        let filter = self.filter(self.now);
        let Some(live) = self.live.get_mut(&space) else {
            return;
        };
        let reported = live
            .heap
            .placed()
            .filter(|&(_, block, _)| filter.age_of(block).is_some());
        let tracked = reported.map(|(address, block, weight)| TrackedBlock {
            address,
            stack: block.stack,
            size: block.size(),
            bytes: weight.bytes(block.size()),
            count: weight.count() as f32,
        });
        let blocks: Vec<_> = tracked.collect();
        live.holders = (!blocks.is_empty()).then(|| find(blocks));
    }

    /// See `Heap::hand_over`.
    pub fn hand_over(&mut self, space: SpaceId, floor: u8, most: usize) -> (Vec<(u64, u8)>, u8) {
        let Some(live) = self.live.get_mut(&space) else {
            return (Vec::new(), floor);
        };
        std::mem::swap(&mut self.usage.space, &mut live.usage);
        let handed = live.heap.hand_over(floor, most, &mut self.usage);
        std::mem::swap(&mut self.usage.space, &mut live.usage);
        handed
    }

    /// The probes are live, and growth counts from now.
    pub fn begin(&mut self) {
        self.has_begun = true;
        for live in self.live.values_mut() {
            live.note_old_pages(Duration::ZERO);
        }
        for live in self.live.values_mut() {
            live.begin();
        }
        self.read_for_timeline(Duration::ZERO);
    }

    /// Reads the size of each live process.
    pub fn measure(&mut self, now: Duration) {
        for live in self.live.values_mut() {
            live.note_old_pages(now);
            live.measure();
        }
        self.read_for_timeline(now);
    }

    /// Looks at the pages of those whose growth is unexplained. No event may be waiting.
    pub fn examine(&mut self) {
        let start = Instant::now();
        for live in self.live.values_mut() {
            live.examine(None);
        }
        self.next_examination = start + start.elapsed() * EXAMINING_SHARE;
    }

    pub fn can_afford_to_examine(&self) -> bool {
        Instant::now() >= self.next_examination
    }

    pub fn spaces(&self) -> usize {
        self.live.len()
    }

    /// While a realloc is under way, a scan has to take more for roots.
    pub fn is_resizing(&self, space: SpaceId) -> bool {
        self.live
            .get(&space)
            .is_some_and(|live| live.heap.is_resizing())
    }

    /// Copies the pointers of a process that has been paused `since` then. Returns any reason to
    /// doubt the result.
    pub fn scan(
        &mut self,
        space: SpaceId,
        mut paused: Paused<'_>,
        since: Instant,
    ) -> Result<Option<&'static str>> {
        let Some(live) = self.live.get_mut(&space) else {
            return Ok(None);
        };
        live.set_scan(None);
        live.has_exit_scan |= paused.is_exiting;
        paused.has_every_block &= self.usage.turned_away == 0;
        self.origins.keep_only(paused.objects);
        let origin_of = |stack| self.origins.of(stack, &self.stacks, paused.objects);
        let scan = Scan::take(&live.heap, &paused, origin_of, self.most_scan_bytes);
        live.paused = Some(since.elapsed());
        let scan = scan?;
        let doubt = scan.doubt;
        live.set_scan(Some(scan));
        Ok(doubt)
    }

    /// Tracing goes on after a report, so its scans cannot stand for the processes' ends.
    pub fn outdate_scans(&mut self) {
        self.live.values_mut().for_each(LiveSpace::runs_on);
    }

    pub fn snapshot(&self, now: Duration) -> Vec<SpaceSnapshot> {
        let live = self.live.values().map(|live| self.summarise(live, now));
        let with_stacks = |totals: SpaceTotals| {
            let facts = |index: StackIndex| StackFacts {
                stack: self.stacks.get(index).cloned(),
                trend: totals.trends.get(&index).cloned().or_else(|| {
                    let growth = self.usage.growth.as_ref()?;
                    Some(growth.trend(index, totals.life.clone()))
                }),
            };
            SpaceSnapshot {
                stacks: totals
                    .totals
                    .stacks()
                    .map(|index| (index, facts(index)))
                    .collect(),
                totals,
                has_exited: false,
            }
        };
        let exited = self.exited.iter().map(|totals| SpaceSnapshot {
            has_exited: true,
            ..with_stacks(totals.clone())
        });
        live.map(with_stacks).chain(exited).collect()
    }

    /// None without the option for it.
    pub fn peak(&self) -> Option<PeakSnapshot> {
        let peak = self.usage.peak.as_ref()?;
        let with_stack = |(index, row)| Row {
            stack: self.stacks.get(index).cloned(),
            ..row
        };
        Some(PeakSnapshot {
            time: Duration::from_millis(10 * u64::from(peak.time())),
            rows: peak.rows().into_iter().map(with_stack).collect(),
            upper_bound: peak.upper_bound(),
        })
    }

    /// Once tracing has `ended`, a live process that was never scanned is a loss too.
    pub fn add_losses(&self, losses: &mut Losses, ended: bool) {
        self.stacks.add_losses(losses);
        let what = "allocations are not tracked, because the table of blocks was at its cap; raise \
             --max-memory, or use --sample";
        losses.add(Loss::Events, self.usage.turned_away, what);
        let mut unscanned = self.unscanned;
        if self.options.unreachable && ended {
            unscanned += self.live.values().filter(|live| live.lacks_scan()).count() as u64;
        }
        losses.add(
            Loss::Events,
            unscanned,
            "processes could not be held and scanned at the end, so only what an earlier report \
             found in them is reported",
        );
    }
}
