//! Captures the calls, or a sample of them, by the stub.

use super::clerk::Clerk;
use super::install::Stubs;
use super::journals::Journals;
use super::pools::usable_pools;
use super::retries::Retries;
use super::{Allocator, StubOptions};
use crate::arch::Code;
use crate::bpf::Program;
use crate::limits::Limits;
use crate::log::Log;
use crate::model::{HeapEvent, Loss, Losses, SpaceId};
use crate::objects::Object;
use crate::objects::allocators::Pools;
use crate::source::capture::Capture;
use crate::source::claims::Claim;
use crate::source::cost::Costs;
use crate::source::coverage::Coverage;
use crate::source::loader::Loader;
use crate::source::look::{Look, Mapped, Moved, NewCode};
use crate::source::ptracing::Ptracing;
use crate::target::ptracer::Failure;
use crate::target::{self, Mapping};
use crate::text::from_bytes;
use anyhow::{Result, anyhow};
use foldhash::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

/// What to add to the addresses of a file that would begin at `start`.
fn bias_of(object: &Object, start: u64) -> Option<u64> {
    let first_probe = object.plan.probes.first().map(|probe| probe.offset);
    let image = object.image.as_ref()?;
    let offset = first_probe.or_else(|| image.offset_of(image.code.first()?.start))?;
    Some((start.wrapping_add(offset)).wrapping_sub(image.address_of(offset)?))
}

/// Why a process has not got the stub.
pub struct Refusal {
    error: anyhow::Error,
    /// Whether another try may succeed.
    pub may_pass: bool,
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Self {
            may_pass: error.is::<Failure>()
                && !matches!(error.downcast_ref(), Some(Failure::Other(_))),
            error,
        }
    }
}

impl Refusal {
    /// Without the cure that follows it, which is for whoever has asked for the stub.
    pub fn cause(&self) -> String {
        let text = format!("{:#}", self.error);
        text.split("; ").next().unwrap_or_default().into()
    }

    /// Most cures end with leaving the stub out, which takes BPF.
    fn without_bpf(&self) -> String {
        let other_way = "trace it with BPF, which needs root and Linux 6.1";
        format!("{:#}", self.error).replace("leave out --in-process", other_way)
    }
}

/// How a process is left when its stub is taken out.
#[derive(Clone, Copy, PartialEq)]
pub enum Withdrawal {
    /// The stub has counted nothing.
    Unused,
    /// It misses no call until it is given `let_run`.
    Paused,
    Running,
}

pub struct StubCapture {
    stubs: Stubs,
    retries: Retries,
    /// The spaces from which the stub has been taken out for good.
    abandoned: HashSet<SpaceId>,
    /// Those in which it is in front of a runtime's pools.
    with_pools: HashSet<SpaceId>,
    /// By process. These are dropped after the stubs.
    claims: HashMap<i32, Claim>,
    ptracing: Rc<Ptracing>,
    cost_at_last_tick: u64,
    program: Rc<Program>,
    log: Log,
}

impl StubCapture {
    pub fn new(
        options: StubOptions,
        costs: Costs,
        limits: &Limits,
        program: Rc<Program>,
        ptracing: Rc<Ptracing>,
        log: &Log,
    ) -> Result<Self> {
        Ok(Self {
            stubs: Stubs::new(
                options,
                costs.of_stub(),
                limits,
                program.clone(),
                ptracing.clone(),
                log,
            )?,
            retries: Retries::default(),
            abandoned: HashSet::default(),
            with_pools: HashSet::default(),
            claims: HashMap::default(),
            ptracing,
            cost_at_last_tick: 0,
            program,
            log: log.clone(),
        })
    }

    fn pools_in(&self, look: &Look<'_>, object: &Object, start: u64) -> Option<Arc<Pools>> {
        let bias = bias_of(object, start).filter(|_| self.stubs.steering.options.sees_pools)?;
        usable_pools(look.tid, object, bias, &self.log)
    }

    /// Whether the code has a runtime with pools that only the stub can see.
    pub fn has_pools(&self, look: &Look<'_>, code: &NewCode<'_>) -> bool {
        (code.mapped.iter()).any(|it| self.pools_in(look, &it.object, it.start()).is_some())
    }

    /// `start` is the address at which the file would begin, if all of it were mapped as its code
    /// is.
    fn allocator_in(
        &self,
        look: &Look<'_>,
        object: Arc<Object>,
        start: u64,
        coverage: &mut Coverage,
    ) -> Option<Allocator> {
        let bias = bias_of(&object, start)?;
        let plan = &object.plan;
        if !plan.probes.is_empty() && coverage.note_found(look.process.pid, &object) {
            self.list_patches(&object);
        }
        let pools = self.pools_in(look, &object, start);
        let has_work = !plan.patches.is_empty() || !plan.unpatchable.is_empty() || pools.is_some();
        has_work.then(|| Allocator::new(object, bias, pools))
    }

    fn list_patches(&self, object: &Object) {
        let path = from_bytes(&object.path);
        for patch in &object.plan.patches {
            for Code { address, .. } in patch.prologue.replaced() {
                self.log.detail(&format!(
                    "{path}: {} is patched at {address:#x}",
                    patch.name
                ));
            }
            for Code { address, .. } in patch.prologue.padding() {
                self.log.detail(&format!(
                    "{path}: {} has a relay at {address:#x}",
                    patch.name
                ));
            }
        }
    }

    fn allocators_in(
        &self,
        look: &Look<'_>,
        code: NewCode<'_>,
        coverage: &mut Coverage,
    ) -> Result<Vec<Allocator>> {
        let pid = look.process.pid;
        let mut starts = Vec::new();
        for Moved { object, start, .. } in code.moved {
            coverage.note_gaps(pid, &object);
            starts.push((object, start));
        }
        for mapped in code.mapped {
            let start = mapped.start();
            let object = mapped.object;
            let is_only_runtime = object.runtime.is_some() && object.plan.probes.is_empty();
            if coverage.is_worth_capturing(look, &object)? || is_only_runtime {
                starts.push((object, start));
            }
        }
        let mut allocators: Vec<Allocator> = Vec::new();
        for (object, start) in starts {
            if !allocators
                .iter()
                .any(|known| Arc::ptr_eq(&known.object, &object))
            {
                allocators.extend(self.allocator_in(look, object, start, coverage));
            }
        }
        Ok(allocators)
    }

    /// As `add`, but it leaves a refusal to the caller. `has_probes` is whether this tool's probes
    /// are on the allocators, so that no call has been missed.
    pub fn try_add(
        &mut self,
        look: &Look<'_>,
        code: NewCode<'_>,
        has_probes: bool,
        coverage: &mut Coverage,
        loader: &mut Loader,
    ) -> Result<Option<Refusal>> {
        let pid = look.process.pid;
        let space = look.process.space.id;
        // The stub goes on a few bytes into a function, where a hook's jump may be by then.
        if let Some(steered) = self.stubs.steering.spaces.get(&space)
            && target::mappings(look.tid).is_ok_and(|it| steered.watch.is_threatened(&it))
        {
            let what = format!("process {pid} has made its allocator's code writable");
            self.log.warn(format!(
                "{what}, as a library that hooks it does, so the stub is taken out, and its calls \
                 are not counted from now on; try `malloc-stacks --source faults`"
            ));
            coverage.note_unwatched(what);
            self.stubs.make_way_for_hook(space);
            self.abandoned.insert(space);
        }
        if self.abandoned.contains(&space) {
            return Ok(None);
        }
        let allocators = self.allocators_in(look, code, coverage)?;
        // A vfork child runs in its parent's memory, which has been dealt with.
        if allocators.is_empty() || look.process.space.pid != pid {
            return Ok(has_probes.then(|| anyhow!(Failure::Executed).into()));
        }
        let has_pools = allocators.iter().any(|it| it.pools.is_some());
        let installed = self.stubs.install(look, allocators, has_probes, loader);
        if has_pools && installed.is_ok() {
            self.with_pools.insert(space);
        }
        match installed {
            Ok(true) if !has_probes => coverage.note_captured(look),
            Ok(_) => {}
            Err(error) if has_probes && look.was_cut_with(&error) => {
                return Ok(Some(anyhow!(Failure::Executed).into()));
            }
            Err(_) if target::live_thread(pid, 0).is_none() => coverage.joined_late(pid),
            Err(error) if look.was_cut_with(&error) => {
                self.try_later(pid, &Failure::Executed, coverage);
                return Ok(None);
            }
            Err(error) => return Ok(Some(error.into())),
        }
        self.retries.remove(pid);
        Ok(None)
    }

    /// Holds the process if that can be done, so that it waits while its code changes.
    pub fn try_to_hold(&self, pid: i32, code: &NewCode<'_>) {
        let uses_ptrace = |it: &Mapped<'_>| it.object.uses_ptrace(it.is_program);
        if !self.ptracing.holds(pid) && !code.mapped.iter().any(uses_ptrace) {
            // Whatever prevents this has the stub refused too, with its cause.
            let _ = self.ptracing.seize(pid, self.ptracing.selects_children);
        }
    }

    /// Leaves the process to probes.
    pub fn withdraw(&mut self, look: &Look<'_>) -> Withdrawal {
        let pid = look.process.pid;
        let space = look.process.space.id;
        let withdrawal = match self.ptracing.ptracer() {
            _ if !self.stubs.steering.spaces.contains_key(&space) => Withdrawal::Unused,
            Some(ptracer) if ptracer.holds(pid) => {
                ptracer.pause(pid);
                Withdrawal::Paused
            }
            _ => Withdrawal::Running,
        };
        self.stubs.withdraw(space);
        self.stubs.withdraw_inherited(pid);
        self.forget(pid);
        withdrawal
    }

    /// Returns false if it has had to go on before this.
    pub fn let_run(&self, pid: i32) -> bool {
        self.ptracing
            .ptracer()
            .is_some_and(|ptracer| ptracer.unpause(pid))
    }

    /// Before tracing begins nothing is lost yet, and `warn_of_skipped` tells of those that are
    /// left then.
    fn try_later(&mut self, pid: i32, failure: &Failure, coverage: &mut Coverage) {
        self.retries.add(pid, failure.to_string());
        match failure {
            _ if !self.program.is_tracing() => {}
            Failure::Executed => coverage.joined_late(pid),
            _ => self.note_skipped(pid, &failure.to_string(), coverage),
        }
    }

    fn note_skipped(&self, pid: i32, cause: &str, coverage: &mut Coverage) {
        self.log.warn(format!(
            "process {pid} is skipped for now, and gets the stub once it can: {cause}"
        ));
        coverage.note_unwatched(format!("process {pid} was without the stub"));
    }
}

impl Capture for StubCapture {
    fn claim(&mut self, look: &Look<'_>, _mappings: &[Mapping]) -> Result<()> {
        let pid = look.process.pid;
        let claim = self
            .claims
            .remove(&pid)
            .map_or_else(|| Claim::take(pid, true), Ok)?;
        self.claims.insert(pid, claim);
        Ok(())
    }

    fn add(
        &mut self,
        look: &Look<'_>,
        code: NewCode<'_>,
        coverage: &mut Coverage,
        loader: &mut Loader,
    ) -> Result<()> {
        let pid = look.process.pid;
        let is_first = look.held && self.stubs.is_unused();
        let Some(refusal) = self.try_add(look, code, false, coverage, loader)? else {
            return Ok(());
        };
        if let Some(failure) = refusal.error.downcast_ref().filter(|_| refusal.may_pass) {
            self.try_later(pid, failure, coverage);
            return Ok(());
        }
        self.retries.remove(pid);
        let cause = if self.program.is_absent() {
            refusal.without_bpf()
        } else {
            format!("{:#}", refusal.error)
        };
        let error = anyhow!("cannot put the stub into process {pid}: {cause}");
        coverage.refuse(error, format!("the stub is not in process {pid}"), is_first)
    }

    fn begin(&mut self) {
        self.stubs.steering.begin();
    }

    fn forget(&mut self, pid: i32) {
        self.retries.remove(pid);
        self.claims.remove(&pid);
    }

    fn end(&mut self) {
        self.stubs.end();
        self.claims.clear();
    }

    fn exiting(&mut self, space: SpaceId) {
        self.stubs.steering.look_at_jumps(space);
    }

    fn close(&mut self, space: SpaceId) {
        self.abandoned.remove(&space);
        self.with_pools.remove(&space);
        self.stubs.close(space);
    }

    fn sees_pools(&self, space: SpaceId) -> bool {
        self.with_pools.contains(&space) && self.stubs.steering.spaces.contains_key(&space)
    }

    fn take_retries(&mut self) -> Vec<i32> {
        self.retries.take_due()
    }

    fn may_soon_succeed(&self) -> bool {
        self.retries.have_hope()
    }

    fn warn_of_skipped(&self, coverage: &mut Coverage) {
        for (pid, cause) in self.retries.causes() {
            self.note_skipped(pid, &cause, coverage);
        }
    }

    fn has_caused(&self, event: &HeapEvent) -> bool {
        self.stubs.has_caused(event)
    }

    fn journals(&self) -> Option<&Journals> {
        Some(&self.stubs.steering.journals)
    }

    fn journals_mut(&mut self) -> Option<&mut Journals> {
        Some(&mut self.stubs.steering.journals)
    }

    fn tick(&mut self) -> Vec<HeapEvent> {
        let cost = self.program.activity().probe_ns;
        let mut costs = HashMap::default();
        if std::mem::replace(&mut self.cost_at_last_tick, cost) != cost {
            costs.extend(self.program.probe_costs());
        }
        costs.extend(
            self.stubs
                .steering
                .journals
                .clerk
                .iter()
                .flat_map(Clerk::waits),
        );
        self.stubs.steering.tick(&costs)
    }

    fn adopt(&mut self, space: SpaceId, blocks: &[(u64, u8)], floor: u8) {
        self.stubs.steering.adopt(space, blocks, floor);
    }

    fn sparsest_sampling(&self) -> Option<u64> {
        Some(self.stubs.steering.sparsest()).filter(|&bytes| bytes > 1)
    }

    fn add_losses(&self, losses: &mut Losses) {
        let steering = &self.stubs.steering;
        let what = "or more calls went unseen, since the stub lost a jump to another tracer or a \
             debugger; trace again without that";
        losses.add(Loss::Events, steering.has_lost_jump.into(), what);
        let what = "events were lost, because the tool was stopped or too slow, and a process waits \
             for it no longer than --max-hold";
        losses.add(Loss::Events, steering.journals.lost(), what);
    }
}
