//! Puts stubs into the traced processes, steers them, and takes them out again.

use super::allocator::Waiting;
use super::attempt::Attempt;
use super::checks::{check_allocator, check_process};
use super::image::{Stub, Template};
use super::mapper::Mapper;
use super::rate::{BURST, Rate};
use super::rescue;
use super::restore::{Found, find_stubs, undo};
use super::watch::JumpWatch;
use super::{Allocator, StubOptions, file_of, is_stub};
use crate::bpf::{Program, Sample, StubData};
use crate::log::Log;
use crate::model::{Allocation, HeapChange, HeapEvent, Process, SpaceId};
use crate::objects::allocators::Role;
use crate::source::links::{self, Closer, Handle};
use crate::source::loader::Loader;
use crate::source::ptracing::Ptracing;
use crate::target::ptracer::Failure;
use crate::target::{self, Mapping, Memory, ProgramId};
use anyhow::{Result, ensure};
use foldhash::{HashMap, HashSet};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// An address space whose stubs are sampling.
struct Sampling {
    pid: i32,
    data: StubData,
    rate: Rate,
    cpu_time: Duration,
    /// The inodes of its stubs.
    stubs: HashSet<u64>,
    /// Where each of them ends, and has room for data.
    ends: Vec<u64>,
    watch: JumpWatch,
}

pub struct Stubs {
    options: StubOptions,
    template: Template,
    spaces: HashMap<SpaceId, Sampling>,
    waiting: Waiting,
    /// The probe on each stub that is in use, by inode. A child shares its parent's stub, and so
    /// its probe.
    probes: HashMap<u64, Handle>,
    /// Every stub that this trace has used. Untraced children may have any of them.
    used: HashSet<u64>,
    /// When the first was, in clock ticks since boot.
    first_used: Option<u64>,
    /// The longest interval, or the highest floor, that has been seen.
    pub sparsest: u64,
    /// Whether something else has taken a jump away.
    pub has_lost_jump: bool,
    trap_cost: Duration,
    last_tick: Instant,
    closer: Closer,
    ptracing: Rc<Ptracing>,
    program: Rc<Program>,
    log: Log,
}

impl Stubs {
    pub fn new(
        options: StubOptions,
        trap_cost: Duration,
        program: Rc<Program>,
        ptracing: Rc<Ptracing>,
        log: &Log,
    ) -> Result<Self> {
        Ok(Self {
            options,
            template: Template::new()?,
            spaces: HashMap::default(),
            waiting: Waiting::default(),
            probes: HashMap::default(),
            used: HashSet::default(),
            first_used: None,
            sparsest: options.sizes.sample.unwrap_or(1),
            has_lost_jump: false,
            trap_cost,
            last_tick: Instant::now(),
            closer: Closer::new(),
            ptracing,
            program,
            log: log.clone(),
        })
    }

    pub fn is_unused(&self) -> bool {
        self.used.is_empty()
    }

    /// Whether the event is the mapping of a stub's own data, which the process does for the tool.
    pub fn has_caused(&self, event: &HeapEvent) -> bool {
        let HeapChange::Mapped { range, .. } = &event.change else {
            return false;
        };
        self.spaces
            .get(&event.space)
            .is_some_and(|sampling| sampling.ends.contains(&range.start))
    }

    /// Returns whether any of the process's calls can have gone unseen until now. `program` is the
    /// one in which the allocators were found. If this fails for good, the process is as it was.
    pub fn install(
        &mut self,
        process: &Process,
        program: ProgramId,
        tid: i32,
        allocators: Vec<Allocator>,
        loader: &mut Loader,
    ) -> Result<bool> {
        ensure!(!target::is_frozen(tid), Failure::Stuck);
        let allocators = self.waiting.ready(
            process.space.id,
            allocators,
            &target::mappings(tid)?,
            &loader.objects,
        );
        let was_sampling = self.spaces.contains_key(&process.space.id);
        let mut attempt = Attempt::new(process.pid, program);
        let error = match self.try_install(process, &mut attempt, tid, &allocators, loader) {
            Ok(has_missed_calls) => return Ok(has_missed_calls),
            Err(error) => error,
        };
        if !was_sampling && let Some(sampling) = self.spaces.remove(&process.space.id) {
            let _ = sampling.data.stop();
        }
        self.closer.close(
            attempt
                .probed
                .iter()
                .filter_map(|inode| self.probes.remove(inode))
                .collect(),
        );
        // A process that is stuck could not unmap anything either, and the next try will use what
        // is there.
        let is_stuck = matches!(error.downcast_ref(), Some(Failure::Stuck));
        if !is_stuck
            && let Some(Err(cause)) = self
                .ptracing
                .ptracer()
                .map(|ptracer| attempt.take_back(ptracer))
        {
            self.log.warn(format!(
                "a stub stays mapped in process {}, unused: {cause:#}",
                process.pid
            ));
        }
        Err(error)
    }

    fn try_install(
        &mut self,
        process: &Process,
        attempt: &mut Attempt,
        tid: i32,
        allocators: &[Allocator],
        loader: &mut Loader,
    ) -> Result<bool> {
        let pid = process.pid;
        let memory = Memory::writable(tid)?;
        let mut mappings = target::mappings(tid)?;
        ensure!(!mappings.is_empty(), Failure::Executed);
        let found = find_stubs(&memory, &mappings);
        let foreign: Vec<&Found> = found
            .iter()
            .filter(|stub| !self.probes.contains_key(&stub.inode))
            .collect();
        ensure!(
            !foreign
                .iter()
                .any(|stub| stub.is_probed && !stub.jumps.is_empty()),
            "another tool is tracing it with --in-process; stop that one first"
        );
        check_process(tid)?;
        for allocator in allocators {
            check_allocator(allocator, &memory, &found, &mappings, &loader.objects)?;
        }
        // What a tool left when it was killed. Its stub is used again below, if it fits.
        if undo(self.ptracing.start()?, pid, &foreign)?.is_some() {
            // Children may have inherited it since any time.
            self.first_used = Some(0);
            self.used.extend(
                foreign
                    .iter()
                    .filter(|stub| !stub.jumps.is_empty())
                    .map(|stub| stub.inode),
            );
        }
        // Another tool uses these in a relative of the process, and at its end undoes every jump to
        // them.
        let taken: Vec<u64> = foreign
            .iter()
            .filter(|stub| stub.is_probed)
            .map(|stub| stub.inode)
            .collect();

        let version = self.template.version;
        let mut data = found
            .iter()
            .find(|stub| stub.header.version == version)
            .map(|stub| stub.header.data);
        let mut edits = Vec::new();
        let mut inodes = HashSet::default();
        for allocator in allocators {
            let mapper = Mapper {
                template: &self.template,
                ptracing: &self.ptracing,
                log: &self.log,
            };
            let (mapping, stub) = match mapper.reusable(tid, allocator, &mappings, data, &taken) {
                Some(reusable) => reusable,
                None => mapper.map_new(
                    attempt,
                    tid,
                    allocator,
                    &mut mappings,
                    data,
                    &loader.objects,
                )?,
            };
            data.get_or_insert(mappings[mapping].range.end);
            if !self.probes.contains_key(&mappings[mapping].inode) {
                attempt.probed.push(mappings[mapping].inode);
                self.write_and_probe(tid, &mappings[mapping], &stub, loader)?;
            }
            inodes.insert(mappings[mapping].inode);
            let is_wanted = |role: Role| {
                self.options.tracks_blocks || !(role.releases() || role == Role::ResizeInPlace)
            };
            edits.extend(
                stub.edits
                    .into_iter()
                    .filter(|(role, _)| is_wanted(*role))
                    .map(|(_, edit)| edit),
            );
        }
        let Some(address) = data else {
            return Ok(false);
        };
        let jumps = JumpWatch::jumps_among(&edits);
        // A child has its parent's jumps already.
        edits.retain(|edit| !memory.has(edit.address, &edit.new));
        // This comes before the jumps, since a thread that is counting can write over a counter
        // that we set.
        let is_new = self.begin_sampling(process, StubData { memory, address }, inodes)?;
        if let Some(sampling) = self.spaces.get_mut(&process.space.id) {
            sampling.ends = mappings
                .iter()
                .filter(|mapping| is_stub(mapping))
                .map(|mapping| mapping.range.end)
                .collect();
        }
        let has_edits = !edits.is_empty();
        if has_edits {
            // From now on another tool would find the stub in use, but its probes may have gone in
            // just before.
            let memory = Memory::of(tid)?;
            for allocator in allocators {
                check_allocator(allocator, &memory, &found, &mappings, &loader.objects)?;
            }
            let paused = self
                .ptracing
                .start()?
                .edit_program(pid, attempt.program, edits)?;
            self.log.detail(&format!(
                "paused process {pid} for {:.2} ms to patch it",
                paused.as_secs_f64() * 1e3
            ));
        }
        if let Some(sampling) = self.spaces.get_mut(&process.space.id) {
            sampling.watch.add(jumps);
        }
        Ok(has_edits || is_new)
    }

    fn write_and_probe(
        &mut self,
        tid: i32,
        mapping: &Mapping,
        stub: &Stub,
        loader: &mut Loader,
    ) -> Result<()> {
        let path = file_of(tid, mapping);
        if path.metadata()?.len() == 0 {
            let mut file = File::options().write(true).open(&path)?;
            file.write_all(&stub.file)?;
            let seals = SealFlag::F_SEAL_WRITE
                | SealFlag::F_SEAL_GROW
                | SealFlag::F_SEAL_SHRINK
                | SealFlag::F_SEAL_SEAL;
            fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        }
        // Its frames have to be known before the first sample, which may come from a call within a
        // call.
        let (_, file) = loader.add_mapped(tid, mapping, None)?;
        let point = (
            self.template.trap as usize,
            self.trap_cost.as_nanos() as u64,
        );
        self.probes.insert(
            mapping.inode,
            links::attach_to_stub(&self.program, &file, point)?,
        );
        self.used.insert(mapping.inode);
        rescue::note(self.ptracing.start()?, &self.used);
        self.first_used = self.first_used.or(target::ticks_since_boot());
        Ok(())
    }

    /// Returns whether the space was not sampling yet.
    fn begin_sampling(
        &mut self,
        process: &Process,
        data: StubData,
        stubs: HashSet<u64>,
    ) -> Result<bool> {
        if let Some(sampling) = self.spaces.get_mut(&process.space.id) {
            sampling.stubs.extend(stubs);
            return Ok(false);
        }
        let pid = process.pid;
        let adapts = self.options.sizes.sample.is_none();
        let allowed = if adapts { BURST } else { u64::MAX };
        data.start(
            self.options.tracks_blocks,
            self.options.sizes,
            allowed,
            RandomState::new().hash_one(pid),
        )?;
        let cpu_time = target::cpu_time(pid).unwrap_or_default();
        self.spaces.insert(
            process.space.id,
            Sampling {
                pid,
                data,
                rate: Rate::new(adapts),
                cpu_time,
                stubs,
                ends: Vec::new(),
                watch: JumpWatch::default(),
            },
        );
        Ok(true)
    }

    /// The events for a sample: a thinning, if the stub has had to raise the floor by itself, and
    /// the allocation, unless it has been thinned out since it was taken.
    pub fn weigh(&mut self, sample: Sample) -> impl Iterator<Item = HeapEvent> + use<> {
        let Sample {
            space,
            address,
            size,
            stack,
            weight,
            interval,
            mut floor,
        } = sample;
        let mut thinning = None;
        if let Some(Sampling { rate, .. }) = self.spaces.get_mut(&space) {
            if floor > rate.floor {
                rate.floor = floor;
                thinning = Some(HeapChange::Thinned { floor });
            }
            floor = rate.floor;
        }
        self.sparsest = self.sparsest.max(interval);
        let block = weight.thinned(floor).map(|weight| Allocation {
            size,
            slack: 0,
            stack,
            weight,
        });
        let allocation = block.map(|block| HeapChange::Allocated {
            address,
            block: Some(block),
        });
        thinning
            .into_iter()
            .chain(allocation)
            .map(move |change| HeapEvent { space, change })
    }

    /// Adjusts each stub's rate. Returns an event for each space whose samples have to be thinned.
    pub fn tick(&mut self) -> Vec<HeapEvent> {
        let elapsed = std::mem::replace(&mut self.last_tick, Instant::now()).elapsed();
        // Idle processes share one CPU's worth of time, so that they can have every block counted.
        let least_time = elapsed / self.spaces.len().max(1) as u32;
        // The trap was timed in a loop. One that comes seldom finds the caches cold, and takes
        // about twice as long.
        let sample_cost = 2 * self.trap_cost * if self.options.tracks_blocks { 2 } else { 1 };
        let mut thinned = Vec::new();
        for (&space, sampling) in &mut self.spaces {
            // These fail only if the process has just exited, or called exec.
            let (Ok(state), Some(cpu_time)) =
                (sampling.data.state(), target::cpu_time(sampling.pid))
            else {
                continue;
            };
            self.has_lost_jump |=
                sampling.watch.is_due() && sampling.watch.has_lost_one(&sampling.data.memory);
            let busy = cpu_time.saturating_sub(std::mem::replace(&mut sampling.cpu_time, cpu_time));
            let adjustment =
                sampling
                    .rate
                    .adjust(&state, elapsed, busy.max(least_time), sample_cost);
            self.sparsest = self
                .sparsest
                .max(state.interval)
                .max(1 << sampling.rate.floor);
            if let Some(allowed) = adjustment.allowed {
                let _ = sampling.data.set_allowed(allowed);
            }
            if let Some(floor) = adjustment.floor {
                let _ = sampling.data.set_floor(floor);
                thinned.push(HeapEvent {
                    space,
                    change: HeapChange::Thinned { floor },
                });
            }
            if let Some(interval) = adjustment.shorter_interval {
                let _ = sampling
                    .data
                    .set_interval(interval)
                    .and_then(|()| sampling.data.draw_counters_anew());
            }
        }
        thinned
    }

    /// The space has gone, or its process has left the selection.
    pub fn close(&mut self, space: SpaceId) {
        self.waiting.forget(space);
        let Some(sampling) = self.spaces.remove(&space) else {
            return;
        };
        if sampling.data.stop().is_ok() {
            self.restore(sampling.pid, &sampling.stubs);
        }
        let is_shared = |inode: &u64| {
            self.spaces
                .values()
                .any(|other| other.stubs.contains(inode))
        };
        let unused: Vec<u64> = sampling
            .stubs
            .iter()
            .copied()
            .filter(|inode| !is_shared(inode))
            .collect();
        self.closer.close(
            unused
                .iter()
                .filter_map(|inode| self.probes.remove(inode))
                .collect(),
        );
    }

    /// Returns whether the process had jumps to any of these stubs.
    fn restore(&self, pid: i32, inodes: &HashSet<u64>) -> bool {
        let Some(tid) = target::live_thread(pid, 0) else {
            return false;
        };
        let mut mappings = target::mappings(tid).unwrap_or_default();
        mappings.retain(|mapping| is_stub(mapping) && inodes.contains(&mapping.inode));
        let (false, Ok(memory)) = (mappings.is_empty(), Memory::of(tid)) else {
            return false;
        };
        let stubs = find_stubs(&memory, &mappings);
        match self
            .ptracing
            .start()
            .and_then(|ptracer| undo(ptracer, pid, &stubs.iter().collect::<Vec<_>>()))
        {
            Ok(None) => false,
            Ok(Some(paused)) => {
                self.log.detail(&format!(
                    "paused process {pid} for {:.2} ms to restore it",
                    paused.as_secs_f64() * 1e3
                ));
                true
            }
            Err(_) if target::live_thread(pid, 0).is_none() => false,
            Err(error) => {
                self.warn_not_restored(pid, &error);
                false
            }
        }
    }

    fn warn_not_restored(&self, pid: i32, error: &anyhow::Error) {
        self.log.warn(format!(
            "cannot restore the code of process {pid}: {error:#}; it runs on correctly, and \
             `mem-leak --restore -p {pid}` tries again"
        ));
    }

    /// Puts back the code of every process that has one of this trace's stubs.
    pub fn end(&mut self) {
        self.tick();
        for mut sampling in std::mem::take(&mut self.spaces).into_values() {
            let pid = sampling.pid;
            let tid = target::live_thread(pid, 0).unwrap_or(pid);
            if let Err(cause) = target::check_map_lock(tid, target::MapUse::Write) {
                self.warn_not_restored(pid, &cause.into());
                // To remove the stub's probe, the kernel would wait for that lock too.
                crate::files::leave_links_to_child(&target::proc_path(tid, "mem"));
                continue;
            }
            self.has_lost_jump |= sampling.watch.has_lost_one(&sampling.data.memory);
            self.restore(sampling.pid, &self.used);
            let _ = sampling.data.stop();
        }
        // A child has its parent's jumps, traced or not, and may have children of its own until it
        // is restored.
        let Some(since) = self.first_used.take() else {
            return;
        };
        let mut seen = HashSet::default();
        loop {
            let is_recent =
                |&pid: &i32| target::stat(pid).is_some_and(|stat| stat.starttime >= since);
            let candidates: Vec<i32> = target::all_pids()
                .filter(|&pid| seen.insert(pid))
                .filter(is_recent)
                .collect();
            let restored = candidates
                .into_iter()
                .filter(|&pid| self.restore(pid, &self.used))
                .count();
            if restored == 0 {
                break;
            }
        }
        rescue::forget();
        self.closer
            .close(std::mem::take(&mut self.probes).into_values().collect());
    }
}

impl Drop for Stubs {
    fn drop(&mut self) {
        self.end();
    }
}
