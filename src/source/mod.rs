//! Where events come from: a BPF program, its probes, and the processes that are held for it.
//! What has to flow back to the kernel, such as tables to load and probes to place, stays in here.

mod assembly;
mod capture;
mod claims;
mod code;
mod cost;
mod coverage;
mod links;
mod loader;
mod look;
pub mod machine;
mod probes;
mod ptracing;
mod reader;
mod roots;
mod stack_ids;
mod stops;
mod stub;
mod tidying;
mod tracer;

pub use ptracing::PtracePolicy;
pub use stub::{StubOptions, relatives, rescue, restore_process};
pub use tracer::Tracer;

use crate::bpf;
use crate::model::{Event, Region, SpaceId, StackId};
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
}

pub enum Stacks {
    None,
    Kernel,
    User,
    /// User stacks, from probes on the allocator, or with options for one from the stub.
    OfAllocators(Box<Policy>, Option<StubOptions>),
}

/// Takes a source's events.
pub trait Observer {
    /// `at` is when the event was read, from the start of tracing.
    fn event(&mut self, event: Event, at: Duration, objects: &Objects);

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
