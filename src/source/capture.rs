//! The ways to see an allocator's calls: probes, and the stub.

use super::coverage::Coverage;
use super::loader::Loader;
use super::look::{Look, NewCode};
use super::stub::Journals;
use crate::model::{HeapEvent, Losses, SpaceId};
use crate::target::Mapping;
use anyhow::Result;

/// The probes cost a process more than they may, and nothing can take over from them.
pub struct OverBudget {
    pub pid: i32,
    /// Of the process's time: what they take, and what they may.
    pub share: f64,
    pub budget: f64,
    /// Why the stub cannot be used. None if it is forbidden.
    pub refusal: Option<String>,
}

/// A way to capture calls. Each tells the `Coverage` what it has found, and what it has missed.
pub trait Capture {
    /// Fails if another tool's work in the process would spoil ours, or ours would spoil that.
    fn claim(&mut self, look: &Look<'_>, mappings: &[Mapping]) -> Result<()>;

    /// Begins to capture the calls of every allocator in the code.
    fn add(
        &mut self,
        look: &Look<'_>,
        code: NewCode<'_>,
        coverage: &mut Coverage,
        loader: &mut Loader,
    ) -> Result<()>;

    /// Whether `add` has changed to another way for the process, and needs all its files again.
    fn wants_second_look(&self, _pid: i32) -> bool {
        false
    }

    /// Whether it sees the small objects that a runtime keeps in pools of its own.
    fn sees_pools(&self, _space: SpaceId) -> bool {
        false
    }

    /// Calls count from now on.
    fn begin(&mut self) {}

    /// The process has exited, or has left the selection.
    fn forget(&mut self, pid: i32);

    /// Takes all that it has put into any process out again.
    fn end(&mut self);

    /// Whether some of that is not out yet, in a process that has to stay held until it is.
    fn is_ending(&self) -> bool {
        false
    }

    /// Whether the process goes on being captured after an exec, before anyone has looked at it.
    fn outlasts_exec(&self, _pid: i32) -> bool {
        false
    }

    fn executed(&mut self, _pid: i32, _by_other_thread: bool) {}

    /// The space's process has stopped on its way out, and can be looked into for the last time.
    fn exiting(&mut self, _space: SpaceId) {}

    /// No more blocks come or go in the space.
    fn close(&mut self, _space: SpaceId) {}

    /// Whether calls would be missed after this thread's exit, unless `replace_thread` comes first.
    fn depends_on(&self, _pid: i32, _tid: i32) -> bool {
        false
    }

    fn replace_thread(&mut self, _pid: i32, _coverage: &mut Coverage) {}

    /// For a thread that was not held on its way out.
    fn thread_gone(&mut self, _pid: i32, _tid: i32, _coverage: &mut Coverage) {}

    /// The processes at which an earlier `add` has failed for the moment, and which are due for
    /// another look.
    fn take_retries(&mut self) -> Vec<i32> {
        Vec::new()
    }

    /// Whether such a look may soon succeed.
    fn may_soon_succeed(&self) -> bool {
        false
    }

    /// Tracing begins without those that are left.
    fn warn_of_skipped(&self, _coverage: &mut Coverage) {}

    /// Whether the event is the capture's own doing, and not the program's.
    fn has_caused(&self, _event: &HeapEvent) -> bool {
        false
    }

    fn journals(&self) -> Option<&Journals> {
        None
    }

    fn journals_mut(&mut self) -> Option<&mut Journals> {
        None
    }

    /// The spaces whose probes are out by now, and whose stub waits for `adopt`.
    fn take_handovers(&mut self) -> Vec<SpaceId> {
        Vec::new()
    }

    /// Gives the space's stub the blocks that probes have seen, each with its level. Those below
    /// `floor` have been left out.
    fn adopt(&mut self, _space: SpaceId, _blocks: &[(u64, u8)], _floor: u8) {}

    /// If so, the trace has to end.
    fn over_budget(&self) -> Option<&OverBudget> {
        None
    }

    /// Called often, when no events are waiting. Returns those that it has caused by changing its
    /// rate.
    fn tick(&mut self) -> Vec<HeapEvent> {
        Vec::new()
    }

    /// If it has left any call out: the most bytes for each sample.
    fn sparsest_sampling(&self) -> Option<u64> {
        None
    }

    fn add_losses(&self, _losses: &mut Losses) {}
}

/// A capture, and the account of what it has and has not seen.
pub struct Allocators {
    pub capture: Box<dyn Capture>,
    pub coverage: Coverage,
}

impl Allocators {
    /// Whether the event is to be left out of the report.
    pub fn disowns(&self, event: &HeapEvent) -> bool {
        self.capture.has_caused(event) || self.coverage.is_left_alone(event.space)
    }
}
