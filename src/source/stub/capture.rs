//! Captures a sample of the calls by the stub.

use super::install::Stubs;
use super::retries::Retries;
use super::{Allocator, StubOptions};
use crate::arch::Code;
use crate::bpf::{Hook, Program, Sample};
use crate::log::Log;
use crate::model::{HeapEvent, Loss, Losses, SpaceId};
use crate::objects::Object;
use crate::source::capture::Capture;
use crate::source::claims::Claim;
use crate::source::cost::Costs;
use crate::source::coverage::Coverage;
use crate::source::links::Closer;
use crate::source::loader::Loader;
use crate::source::look::{Look, Mapped, Moved, NewCode};
use crate::source::ptracing::Ptracing;
use crate::target::ptracer::Failure;
use crate::target::{self, Mapping};
use crate::text::from_bytes;
use anyhow::{Result, anyhow};
use foldhash::HashMap;
use std::rc::Rc;
use std::sync::Arc;

pub struct StubCapture {
    stubs: Stubs,
    retries: Retries,
    /// By process. These are dropped after the stubs.
    claims: HashMap<i32, Claim>,
    /// It closes the probes by which a trap was timed, without holding up the start.
    _closer: Closer,
    program: Rc<Program>,
    log: Log,
}

impl StubCapture {
    pub fn new(
        options: StubOptions,
        program: Rc<Program>,
        ptracing: Rc<Ptracing>,
        log: &Log,
    ) -> Result<Self> {
        let mut closer = Closer::new();
        // If probes do not work at all, the first real one says why.
        let costs = Costs::measure(&program, Hook::Stub, &mut closer).unwrap_or_default();
        Ok(Self {
            stubs: Stubs::new(options, costs.of_stub(), program.clone(), ptracing, log)?,
            retries: Retries::default(),
            claims: HashMap::default(),
            _closer: closer,
            program,
            log: log.clone(),
        })
    }

    /// `start` is the address at which the file would begin, if all of it were mapped as its code
    /// is.
    fn allocator_in(
        &self,
        pid: i32,
        object: Arc<Object>,
        start: u64,
        coverage: &mut Coverage,
    ) -> Option<Allocator> {
        let offset = object.plan.probes.first()?.offset;
        let bias = start
            .wrapping_add(offset)
            .wrapping_sub(object.image.as_ref()?.address_of(offset)?);
        if coverage.note_found(pid, &object) {
            self.list_patches(&object);
        }
        let has_work = !object.plan.patches.is_empty() || !object.plan.unpatchable.is_empty();
        has_work.then(|| Allocator::new(object, bias))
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

    fn patch(
        &mut self,
        look: &Look<'_>,
        allocators: Vec<Allocator>,
        coverage: &mut Coverage,
        loader: &mut Loader,
    ) -> Result<()> {
        let pid = look.process.pid;
        let is_first = look.held && self.stubs.is_unused();
        match self
            .stubs
            .install(look.process, look.program, look.tid, allocators, loader)
        {
            Ok(true) => coverage.note_captured(look),
            Ok(false) => {}
            Err(_) if target::live_thread(pid, 0).is_none() => coverage.joined_late(pid),
            Err(error) if look.was_cut_with(&error) => {
                return self.try_later(pid, &Failure::Executed, coverage);
            }
            Err(error) => {
                if let Some(failure @ (Failure::Stuck | Failure::NoThread)) = error.downcast_ref() {
                    return self.try_later(pid, failure, coverage);
                }
                let error = anyhow!("cannot put the stub into process {pid}: {error:#}");
                coverage.refuse(error, format!("the stub is not in process {pid}"), is_first)?;
            }
        }
        self.retries.remove(pid);
        Ok(())
    }

    /// Before tracing begins nothing is lost yet, and `warn_of_skipped` tells of those that are
    /// left then.
    fn try_later(&mut self, pid: i32, failure: &Failure, coverage: &mut Coverage) -> Result<()> {
        self.retries.add(pid, failure.to_string());
        match failure {
            _ if !self.program.is_tracing() => {}
            Failure::Executed => coverage.joined_late(pid),
            _ => self.note_skipped(pid, &failure.to_string(), coverage),
        }
        Ok(())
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
        let mut starts = Vec::new();
        for Moved { object, start, .. } in code.moved {
            coverage.note_gaps(pid, &object);
            starts.push((object, start));
        }
        for Mapped {
            object, mapping, ..
        } in code.mapped
        {
            if coverage.is_worth_capturing(look, &object)? {
                starts.push((object, mapping.range.start.wrapping_sub(mapping.offset)));
            }
        }
        let mut allocators: Vec<Allocator> = Vec::new();
        for (object, start) in starts {
            if !allocators
                .iter()
                .any(|known| Arc::ptr_eq(&known.object, &object))
            {
                allocators.extend(self.allocator_in(pid, object, start, coverage));
            }
        }
        // A vfork child runs in its parent's memory, which has been dealt with.
        if allocators.is_empty() || look.process.space.pid != pid {
            return Ok(());
        }
        self.patch(look, allocators, coverage, loader)
    }

    fn forget(&mut self, pid: i32) {
        self.retries.remove(pid);
        self.claims.remove(&pid);
    }

    fn end(&mut self) {
        self.stubs.end();
        self.claims.clear();
    }

    fn close(&mut self, space: SpaceId) {
        self.stubs.close(space);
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

    fn weigh(&mut self, sample: Sample, tell: &mut dyn FnMut(HeapEvent)) {
        self.stubs.weigh(sample).for_each(tell);
    }

    fn tick(&mut self) -> Vec<HeapEvent> {
        self.stubs.tick()
    }

    fn sparsest_sampling(&self) -> Option<u64> {
        Some(self.stubs.sparsest).filter(|&bytes| bytes > 1)
    }

    fn add_losses(&self, losses: &mut Losses) {
        let what = "or more calls went unseen, since the stub lost a jump to another tracer or a \
             debugger; trace again without that";
        losses.add(Loss::Events, self.stubs.has_lost_jump.into(), what);
    }
}
