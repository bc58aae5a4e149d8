//! Puts stubs into the traced processes.

mod removal;

use super::allocator::Waiting;
use super::attempt::Attempt;
use super::checks::{CodeView, check_allocator, check_process};
use super::clerk::Clerk;
use super::image::{Stub, Template};
use super::mapper::Mapper;
use super::rescue;
use super::restore::{Found, find_stubs, is_abandoned, keep_own_changes, undo};
use super::steering::Steering;
use super::watch::JumpWatch;
use super::{Allocator, StubOptions, hooks, placement};
use crate::arch::BREAKPOINT;
use crate::bpf::{Program, StubData};
use crate::limits::Limits;
use crate::log::Log;
use crate::model::{HeapChange, HeapEvent, Process, SpaceId};
use crate::objects::allocators::Role;
use crate::source::links::{self, Closer, Handle};
use crate::source::loader::Loader;
use crate::source::look::Look;
use crate::source::ptracing::Ptracing;
use crate::target::ptracer::{Edit, Failure};
use crate::target::{self, Mapping, Memory};
use anyhow::{Result, ensure};
use foldhash::{HashMap, HashSet};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use std::fs::File;
use std::io::Write;
use std::rc::Rc;
use std::time::Duration;

/// What a child has got by its fork.
struct Inherited {
    data: u64,
    stubs: HashSet<u64>,
    watch: JumpWatch,
}

pub struct Stubs {
    pub steering: Steering,
    template: Template,
    waiting: Waiting,
    /// By space: where its stubs have their data and their journals.
    own_memory: HashMap<SpaceId, Vec<u64>>,
    /// The probe on each stub that is in use, by inode. A child shares its parent's stub, and so
    /// its probe. Without BPF it is the tool's copy of the stub instead.
    probes: HashMap<u64, Handle>,
    /// Every stub that this trace has used. Untraced children may have any of them.
    used: HashSet<u64>,
    /// When the first was, in clock ticks since boot.
    first_used: Option<u64>,
    trap_cost: Duration,
    closer: Closer,
    ptracing: Rc<Ptracing>,
    program: Rc<Program>,
    log: Log,
}

impl Stubs {
    pub fn new(
        options: StubOptions,
        trap_cost: Duration,
        limits: &Limits,
        program: Rc<Program>,
        ptracing: Rc<Ptracing>,
        log: &Log,
    ) -> Result<Self> {
        let clerk = program.is_absent().then(|| Clerk::start(limits));
        Ok(Self {
            steering: Steering::new(options, trap_cost, limits, clerk.transpose()?),
            template: Template::new()?,
            waiting: Waiting::default(),
            own_memory: HashMap::default(),
            probes: HashMap::default(),
            used: HashSet::default(),
            first_used: None,
            trap_cost,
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
        self.own_memory
            .get(&event.space)
            .is_some_and(|starts| starts.contains(&range.start))
    }

    /// Returns whether any of the process's calls can have gone unseen until now. If this fails for
    /// good, the process is as it was.
    pub fn install(
        &mut self,
        look: &Look<'_>,
        allocators: Vec<Allocator>,
        has_probes: bool,
        loader: &mut Loader,
    ) -> Result<bool> {
        let &Look { process, tid, .. } = look;
        let space = process.space.id;
        ensure!(!target::is_frozen(tid), Failure::Stuck);
        let mappings = target::mappings(tid)?;
        let allocators = self
            .waiting
            .ready(space, allocators, &mappings, &loader.objects);
        let was_steered = self.steering.spaces.contains_key(&space);
        let mut attempt = Attempt::new(look, has_probes);
        let result = match self.inheritance(look, &mappings, allocators.len()) {
            Some(inherited) => self.steer_child(look, &attempt, inherited, mappings, loader),
            None => self.try_install(process, &mut attempt, tid, &allocators, loader),
        };
        let new_places = attempt.mapped.iter().map(|boot| boot.place);
        let own_memory = self.own_memory.entry(space).or_default();
        own_memory.extend(new_places.flat_map(|place| [place.data(), place.journal()]));
        let error = match result {
            Ok(has_missed_calls) => return Ok(has_missed_calls),
            Err(error) => error,
        };
        if !was_steered {
            self.steering.stop(space);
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

    /// What a process has from one that is steered, if it is all that it needs. A server may fork
    /// hundreds of workers at once, and to check each one's code anew would take too long.
    fn inheritance(
        &self,
        look: &Look<'_>,
        mappings: &[Mapping],
        allocators: usize,
    ) -> Option<Inherited> {
        let spaces = &self.steering.spaces;
        if !look.held || spaces.contains_key(&look.process.space.id) {
            return None;
        }
        let is_in_use = |it: &&Mapping| it.is_stub() && self.probes.contains_key(&it.inode);
        let stubs: HashSet<u64> = mappings
            .iter()
            .filter(is_in_use)
            .map(|it| it.inode)
            .collect();
        let relative = spaces.values().find(|steered| steered.stubs == stubs)?;
        let has_all =
            stubs.len() == allocators && relative.watch.are_all_in(&Memory::of(look.tid).ok()?);
        has_all.then(|| Inherited {
            data: relative.data.address,
            watch: relative.watch.clone(),
            stubs,
        })
    }

    fn steer_child(
        &mut self,
        look: &Look<'_>,
        attempt: &Attempt,
        Inherited { data, stubs, watch }: Inherited,
        mut mappings: Vec<Mapping>,
        loader: &Loader,
    ) -> Result<bool> {
        self.begin_steering(look.process, attempt, look.tid, data, &mut mappings, loader)?;
        if let Some(steered) = self.steering.spaces.get_mut(&look.process.space.id) {
            steered.stubs = stubs;
            steered.watch = watch;
        }
        Ok(true)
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
        let mut found = find_stubs(&memory, &mappings);
        keep_own_changes(&mut found, |inode| self.probes.contains_key(&inode));
        let foreign: Vec<&Found> = found
            .iter()
            .filter(|stub| !self.probes.contains_key(&stub.inode))
            .collect();
        ensure!(
            !foreign
                .iter()
                .any(|stub| stub.is_probed && !stub.jumps.is_empty()),
            "another tool is tracing it with a stub; stop that one first"
        );
        check_process(tid, self.program.is_absent())?;
        let probed = if attempt.has_probes { allocators } else { &[] };
        let code = CodeView::new(&memory, probed);
        for allocator in allocators {
            check_allocator(allocator, &code, &found, &mappings, &loader.objects)?;
        }
        // What a tool left when it was killed. Its stub is used again below, if it fits.
        let ptracer = self.ptracing.start()?;
        let repair = || hooks::repair_unwatched(ptracer, pid, &memory, &foreign);
        self.ptracing.busy.during(repair)?;
        if undo(ptracer, pid, &foreign)?.is_some() {
            // Children may have inherited it since any time.
            self.first_used = Some(0);
            self.used.extend(
                foreign
                    .iter()
                    .filter(|stub| !stub.jumps.is_empty())
                    .map(|stub| stub.inode),
            );
        }
        attempt.taken = foreign
            .iter()
            .filter(|stub| stub.is_probed && !is_abandoned(tid, stub, &mappings))
            .map(|stub| stub.inode)
            .collect();

        let version = self.template.version;
        let mut data = found
            .iter()
            .find(|stub| stub.header.version == version)
            .map(|stub| stub.header.data);
        let mut edits = Vec::new();
        let mut swaps = Vec::new();
        let mut inodes = HashSet::default();
        for allocator in allocators {
            let mapper = self.mapper();
            let (mapping, stub) =
                match mapper.reusable(tid, allocator, &mappings, data, &attempt.taken) {
                    Some(reusable) => reusable,
                    None => mapper.map_new(
                        attempt,
                        tid,
                        allocator,
                        &mut mappings,
                        &mut data,
                        &loader.objects,
                    )?,
                };
            data.get_or_insert(mappings[mapping].range.end);
            if !self.probes.contains_key(&mappings[mapping].inode) {
                attempt.probed.push(mappings[mapping].inode);
                self.write_and_probe(attempt, tid, &mappings[mapping], &stub, loader)?;
            }
            inodes.insert(mappings[mapping].inode);
            let is_wanted = |role: Role| {
                self.steering.options.tracks_blocks
                    || !(role.releases() || role == Role::ResizeInPlace)
            };
            edits.extend(
                stub.edits
                    .into_iter()
                    .filter(|(role, _)| is_wanted(*role))
                    .map(|(_, edit)| edit),
            );
            swaps.extend(stub.swaps);
        }
        let Some(address) = data else {
            return Ok(false);
        };
        let jumps = JumpWatch::jumps_among(&edits);
        let openings = allocators.iter().flat_map(|it| hooks::openings(it, &edits));
        let openings = openings.collect();
        edits.extend(swaps);
        // A child has its parent's jumps already.
        edits.retain(|edit| !memory.has(edit.address, &edit.new));
        // The jump takes the place of the breakpoint. When the probe is removed, the kernel finds
        // that gone, and leaves the bytes alone.
        let is_on_probe =
            |edit: &&mut Edit| !edit.old.is_empty() && code.is_probed_at(edit.address);
        for edit in edits.iter_mut().filter(is_on_probe) {
            edit.old[..BREAKPOINT.len()].copy_from_slice(&BREAKPOINT);
        }
        let space = process.space.id;
        let is_new = !self.steering.spaces.contains_key(&space);
        // This comes before the jumps, so that no call is missed once they lead past any probes.
        if is_new {
            self.begin_steering(process, attempt, tid, address, &mut mappings, loader)?;
        }
        if let Some(steered) = self.steering.spaces.get_mut(&space) {
            steered.stubs.extend(inodes);
        }
        let has_edits = !edits.is_empty();
        if has_edits {
            // From now on another tool would find the stub in use, but its probes may have gone in
            // just before.
            for allocator in allocators {
                check_allocator(allocator, &code, &found, &mappings, &loader.objects)?;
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
        if let Some(steered) = self.steering.spaces.get_mut(&space) {
            steered.watch.add(jumps);
            steered.watch.add_openings(openings);
        }
        Ok(has_edits || is_new)
    }

    fn mapper(&self) -> Mapper<'_> {
        Mapper {
            template: &self.template,
            ptracing: &self.ptracing,
            borrows_files: self.program.is_absent(),
            log: &self.log,
        }
    }

    /// `address` is that of the stubs' data.
    fn begin_steering(
        &mut self,
        process: &Process,
        attempt: &Attempt,
        tid: i32,
        address: u64,
        mappings: &mut Vec<Mapping>,
        loader: &Loader,
    ) -> Result<()> {
        let own_memory = self.own_memory.entry(process.space.id).or_default();
        own_memory.push(address + StubData::BYTES);
        let mapper = self.mapper();
        let journal = mapper.open_journal(attempt, tid, address, mappings, &loader.objects)?;
        let memory = Memory::writable(tid)?;
        // That has to be the memory in which the stub was found.
        ensure!(
            target::ProgramId::of(process.pid) == attempt.program,
            Failure::Executed
        );
        let data = StubData { memory, address };
        let clock = placement::clock_gettime(mappings, &loader.objects).unwrap_or(0);
        self.steering
            .add(process, tid, data, &journal, clock, attempt)
    }

    fn write_and_probe(
        &mut self,
        attempt: &Attempt,
        tid: i32,
        mapping: &Mapping,
        stub: &Stub,
        loader: &mut Loader,
    ) -> Result<()> {
        let path = attempt.file_of(tid, mapping);
        // Without BPF, an ordinary user can open only a file that the ptracer has lent.
        let may_open = !self.program.is_absent() || path.exists();
        if may_open && path.metadata()?.len() == 0 {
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
        let handle: Handle = if self.program.is_absent() {
            Box::new(loader.stand_in_for(mapping, &stub.file)?)
        } else {
            let (_, file) = loader.add_mapped(tid, mapping, None)?;
            let point = (self.template.trap, self.trap_cost.as_nanos() as u64);
            let lock = File::open(&path)?;
            lock.lock_shared()?;
            Box::new((links::attach_to_stub(&self.program, &file, point)?, lock))
        };
        self.probes.insert(mapping.inode, handle);
        self.used.insert(mapping.inode);
        rescue::note(self.ptracing.start()?, &self.used);
        self.first_used = self.first_used.or(target::ticks_since_boot());
        Ok(())
    }
}
