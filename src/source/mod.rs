//! Where events come from: a BPF program, its probes, and the processes that are held for it.
//! What has to flow back to the kernel, such as tables to load and probes to place, stays in here.

mod assembly;
mod budget;
mod capture;
mod claims;
mod code;
mod cost;
mod coverage;
mod either;
mod links;
mod loader;
mod look;
pub mod machine;
mod probes;
mod profiles;
mod ptracing;
mod reader;
mod roots;
mod stack_ids;
mod stops;
mod stub;
mod tidying;
mod tracer;
mod without_bpf;

pub use capture::OverBudget;
pub use profiles::{ProfileOptions, restore_profile};
pub use ptracing::PtracePolicy;
pub use stub::{StubOptions, relatives, rescue, restore_process};
pub use tracer::Tracer;

use crate::bpf;
use crate::model::{Event, HeapChange, HeapEvent, Region, SpaceId, StackId};
use crate::objects::Objects;
use crate::objects::allocators::Policy;
use crate::target::ptracer::Thread;
use foldhash::HashSet;
use std::time::{Duration, Instant};

/// What a tool asks of its source.
pub struct Request {
    pub setup: bpf::Setup,
    pub stacks: Stacks,
    pub ptrace_policy: PtracePolicy,
    /// With the stacks of allocators: whether to read runtimes' profiles of their heaps too.
    pub profiles: Option<ProfileOptions>,
}

pub enum Stacks {
    None,
    Kernel,
    User,
    /// User stacks, of the allocator's calls.
    OfAllocators(Box<Policy>, Way),
}

/// How an allocator's calls are captured. A budget is the share of a process's time that probes may
/// take.
#[derive(Clone, Copy)]
pub enum Way {
    Probes {
        budget: Option<f64>,
    },
    Stub(StubOptions),
    /// Probes where the stub is refused.
    StubOrProbes(StubOptions),
    /// The stub where probes are over the budget.
    ProbesThenStub {
        budget: f64,
        stub: StubOptions,
    },
}

impl Way {
    pub fn stub(self) -> Option<StubOptions> {
        match self {
            Self::Probes { .. } => None,
            Self::Stub(stub) | Self::StubOrProbes(stub) | Self::ProbesThenStub { stub, .. } => {
                Some(stub)
            }
        }
    }

    pub fn may_probe(self) -> bool {
        !matches!(self, Self::Stub(_))
    }

    pub fn budget(self) -> Option<f64> {
        match self {
            Self::Probes { budget } => budget,
            Self::ProbesThenStub { budget, .. } => Some(budget),
            Self::Stub(_) | Self::StubOrProbes(_) => None,
        }
    }
}

/// Takes a source's events.
pub trait Observer {
    /// `at` is when the event was read, from the start of tracing.
    fn event(&mut self, event: Event, at: Duration, objects: &Objects);

    /// The same for a run of one space's events. There can be tens of millions a second.
    fn heap_changes(
        &mut self,
        space: SpaceId,
        changes: &[HeapChange],
        at: Duration,
        objects: &Objects,
    ) {
        for change in changes.iter().cloned() {
            self.event(Event::Heap(HeapEvent { space, change }), at, objects);
        }
    }

    /// If not, the source sends no new stacks.
    fn has_room_for_stacks(&self) -> bool {
        true
    }

    /// Whether it keeps a stack with a frame in this file.
    fn uses_file(&self, _file: Region) -> bool {
        false
    }

    /// The ids that it would like to have retired, to make room. Such a stack is sent again if it
    /// recurs.
    fn idle_stacks(&mut self) -> HashSet<StackId> {
        HashSet::default()
    }

    /// A stub takes over the space from probes, and has to be given the blocks that those have seen.
    /// They become samples, and at most `most` stay, none of them below `floor`. Returns the address
    /// and the level of each, and the floor that it took.
    fn hand_over(&mut self, _space: SpaceId, floor: u8, _most: usize) -> (Vec<(u64, u8)>, u8) {
        (Vec::new(), floor)
    }

    /// With `PtracePolicy::Always`: every thread of a process is stopped, and every event until
    /// then has been told. Returns false to ask for another pause, which it may do only if
    /// `pause.may_retry`.
    fn paused(&mut self, _pause: &Pause, _objects: &Objects) -> bool {
        true
    }
}

pub struct Pause {
    pub pid: i32,
    pub space: SpaceId,
    pub threads: Vec<Thread>,
    /// If not, the pause is for a report.
    pub exiting: bool,
    pub may_retry: bool,
    /// Whether every allocation and release has been told.
    pub lossless: bool,
    pub since: Instant,
}
