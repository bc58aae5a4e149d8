//! Starts, steers and stops the stubs that are in the traced processes.

use super::StubOptions;
use super::attempt::Attempt;
use super::clerk::Clerk;
use super::journals::Journals;
use super::rate::{self, Rate, WalkCost};
use super::watch::JumpWatch;
use crate::bpf::{Journal, Lanes, Lessons, StubData, StubSettings};
use crate::limits::Limits;
use crate::model::{HeapChange, HeapEvent, Process, SpaceId};
use crate::target::{self, Memory};
use anyhow::Result;
use foldhash::{HashMap, HashSet};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// What a sample costs the target if its stack is recognised. Samples are seldom, so the caches are
/// cold.
const SAMPLE_COST: Duration = Duration::from_nanos(600);

/// An address space whose stubs are in use.
pub struct Steered {
    pub pid: i32,
    pub data: StubData,
    /// The inodes of its stubs.
    pub stubs: HashSet<u64>,
    pub watch: JumpWatch,
    journal: Arc<Journal>,
    /// None if every call is told.
    rate: Option<Rate>,
    cpu_time: Duration,
    walks: WalkCost,
    /// It has been offered the blocks that probes have seen, and has yet to enter them all.
    is_adopting: bool,
}

pub struct Steering {
    pub options: StubOptions,
    pub spaces: HashMap<SpaceId, Steered>,
    pub journals: Journals,
    /// Whether something else has taken a jump away.
    pub has_lost_jump: bool,
    /// The longest interval, or the highest floor, that has been set.
    sparsest: u64,
    /// In samples that need no trap.
    trap_cost: u64,
    max_depth: u32,
    is_tracing: bool,
    last_tick: Instant,
}

impl Steering {
    pub fn new(
        options: StubOptions,
        trap_cost: Duration,
        limits: &Limits,
        clerk: Option<Clerk>,
    ) -> Self {
        Self {
            options,
            spaces: HashMap::default(),
            journals: Journals::new(limits, clerk),
            has_lost_jump: false,
            sparsest: options.sizes.sample.unwrap_or(1),
            // The trap was timed in a loop, and takes about twice as long with cold caches. An
            // emulator slows it down, but samples too.
            trap_cost: ((2 * trap_cost).div_duration_f64(SAMPLE_COST) as u64).clamp(4, 32),
            max_depth: limits.depth,
            is_tracing: false,
            last_tick: Instant::now(),
        }
    }

    /// `journal` is one that no other process shares.
    pub fn add(
        &mut self,
        process: &Process,
        tid: i32,
        data: StubData,
        journal: &File,
        clock_gettime: u64,
        attempt: &Attempt,
    ) -> Result<()> {
        let StubOptions {
            tracks_blocks,
            sizes,
            is_exact,
            is_strict,
            wipes_stack,
            ..
        } = self.options;
        let burst = sizes
            .sample
            .is_none()
            .then_some(rate::BURST * self.trap_cost);
        let seed = RandomState::new().hash_one(process.pid);
        let journal = Arc::new(Journal::map(journal)?);
        let generation = data.prepare(&StubSettings {
            sizes,
            is_exact,
            tells_every_release: attempt.has_probes && tracks_blocks,
            wipes_stack,
            // In an older heap, the links that are left in new blocks are the evidence by which those
            // in its old blocks are recognised.
            wipes_blocks: wipes_stack && attempt.is_traced_from_start,
            max_depth: self.max_depth,
            clock_gettime,
            trap_cost: self.trap_cost,
            allowed: burst.unwrap_or(u64::MAX),
            seed,
        })?;
        let lanes = Lanes::new(journal.clone(), generation, is_strict);
        let lessons = Lessons::new(journal.clone(), seed);
        let space = process.space.id;
        self.journals.open(space, journal.clone(), lanes, lessons)?;
        if let Some(clerk) = &self.journals.clerk {
            clerk.add(space, process.pid, journal.clone(), Memory::of(tid)?);
        }
        let steered = self.spaces.entry(space).insert_entry(Steered {
            pid: process.pid,
            data,
            stubs: HashSet::default(),
            watch: JumpWatch::default(),
            journal,
            rate: (!is_exact).then(|| Rate::new(burst)),
            cpu_time: target::cpu_time(process.pid).unwrap_or_default(),
            walks: WalkCost::default(),
            is_adopting: false,
        });
        if self.is_tracing {
            steered.get().data.start(tracks_blocks, is_exact)?;
        }
        Ok(())
    }

    pub fn begin(&mut self) {
        self.is_tracing = true;
        self.last_tick = Instant::now();
        for steered in self.spaces.values() {
            // This fails only if the process has just exited, or called exec.
            let _ = steered
                .data
                .start(self.options.tracks_blocks, self.options.is_exact);
        }
    }

    /// Returns what was kept of the space, and whether it still exists. What its stub has written
    /// until now is still told.
    pub fn stop(&mut self, space: SpaceId) -> Option<(Steered, bool)> {
        let steered = self.spaces.remove(&space)?;
        let exists = steered.data.stop().is_ok();
        self.journals.cut(space);
        steered.journal.discard();
        if let Some(clerk) = &mut self.journals.clerk {
            clerk.remove(space, steered.pid);
        }
        Some((steered, exists))
    }

    /// `floor` is the level below which blocks were left out.
    pub fn adopt(&mut self, space: SpaceId, blocks: &[(u64, u8)], floor: u8) {
        if let Some(steered) = self.spaces.get_mut(&space) {
            steered.journal.offer_for_adoption(blocks);
            steered.is_adopting = true;
            self.sparsest = self.sparsest.max(1 << floor);
        }
    }

    /// The most bytes for each sample so far.
    pub fn sparsest(&self) -> u64 {
        self.sparsest.max(self.journals.sparsest())
    }

    pub fn look_at_jumps(&mut self, space: SpaceId) {
        if let Some(steered) = self.spaces.get_mut(&space) {
            self.has_lost_jump |= steered.watch.has_lost_one(&steered.data.memory);
        }
    }

    /// A held process may be waiting for the tool, so among thousands only those get a look that
    /// have gone longest without one.
    fn watch_jumps(&mut self) {
        const LONGEST_TURN: Duration = Duration::from_millis(10);
        let start = Instant::now();
        let mut due: Vec<&mut Steered> = self.spaces.values_mut().collect();
        due.retain(|steered| steered.watch.is_due());
        due.sort_by_key(|steered| steered.watch.last_look());
        for steered in due
            .into_iter()
            .take_while(|_| start.elapsed() < LONGEST_TURN)
        {
            self.has_lost_jump |= steered.watch.has_lost_one(&steered.data.memory);
        }
    }

    /// Adjusts each stub's rate. Returns an event for each space whose samples have to be thinned.
    /// `costs` has what BPF has charged each process so far, and may be empty if that is unchanged.
    pub fn tick(&mut self, costs: &HashMap<i32, Duration>) -> Vec<HeapEvent> {
        let elapsed = std::mem::replace(&mut self.last_tick, Instant::now()).elapsed();
        // Idle processes share one CPU's worth of time, so that they can have every block counted.
        let least_time = elapsed / self.spaces.len().max(1) as u32;
        self.watch_jumps();
        let mut thinned = Vec::new();
        for (&space, steered) in &mut self.spaces {
            let data = &steered.data;
            let Some(rate) = &mut steered.rate else {
                continue;
            };
            // These fail only if the process has just exited, or called exec.
            let (Ok(state), Some(cpu_time)) = (data.state(), target::cpu_time(steered.pid)) else {
                continue;
            };
            if steered.is_adopting && steered.journal.has_adopted_all() {
                steered.is_adopting = data.tell_only_listed_releases().is_err();
            }
            let busy = cpu_time.saturating_sub(std::mem::replace(&mut steered.cpu_time, cpu_time));
            rate.floor = self.journals.floor(space);
            if let Some(&cost) = costs.get(&steered.pid) {
                steered.walks.note(cost, state.taken);
            }
            let sample_cost = SAMPLE_COST + steered.walks.per_sample();
            let adjustment = rate.adjust(&state, elapsed, busy.max(least_time), sample_cost);
            self.sparsest = self.sparsest.max(state.interval).max(1 << rate.floor);
            if let Some(allowed) = adjustment.allowed {
                let _ = data.set_allowed(allowed);
            }
            if let Some(floor) = adjustment.floor {
                let _ = data.set_floor(floor);
                self.journals.set_floor(space, floor);
                let change = HeapChange::Thinned { floor };
                thinned.push(HeapEvent { space, change });
            }
            if let Some(interval) = adjustment.shorter_interval {
                let _ = data
                    .set_interval(interval)
                    .and_then(|()| data.draw_counters_anew());
            }
        }
        thinned
    }
}
