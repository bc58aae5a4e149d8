//! mem-leak: what was allocated and never freed.

mod args;
mod changes;
mod explain;
mod groups;
mod growth;
mod holders;
mod kernel;
mod lag;
mod mode;
mod report;

pub use args::MemLeak;
pub use report::{LeakSnapshot, Reporter};

use super::common::stack_options::StackOptions;
use crate::analysis::leaks::{LeakOptions, Paused, Tracker};
use crate::bpf::{Hook, Kernel, Setup, full};
use crate::limits::Limits;
use crate::log::Log;
use crate::model::{Event, HeapChange, Losses, Region, SpaceId, StackId, Summary};
use crate::objects::Objects;
use crate::objects::allocators::Purpose;
use crate::run::{Blueprint, Tool};
use crate::source::{Observer, Pause, ProfileOptions, PtracePolicy, Request, Tracer};
use crate::target::{Live, LiveProcesses};
use anyhow::Result;
use foldhash::HashSet;
use kernel::KernelWatch;
use std::time::Duration;

#[derive(Clone, Default)]
pub struct Options {
    pub stacks: StackOptions,
    pub older: Duration,
    pub growing: bool,
    pub peak: bool,
    pub unreachable: bool,
    pub holders: bool,
    pub mmap: bool,
    pub kernel: bool,
    /// With `kernel`: whether its stacks go on into the process.
    pub user_stacks: bool,
    pub has_target: bool,
    /// Whether its reports say how the memory has changed over time.
    pub has_timeline: bool,
    pub profiles: ProfileOptions,
}

impl Options {
    fn setup(&self) -> Setup {
        let mut setup = Setup::new::<full::MemLeakSkelBuilder>();
        // A block of any size can hold the only pointer, so then the sizes are filtered afterwards.
        if !self.unreachable {
            setup.sizes = self.stacks.sizes;
        }
        setup
    }

    fn request_for_processes(&self) -> Request {
        let mut setup = self.setup();
        setup.hooks = vec![Hook::CodeChange];
        if self.mmap || self.unreachable {
            setup.hooks.extend([Hook::Lock, Hook::SyscallExit]);
        }
        let (purpose, ptrace_policy) = if self.unreachable {
            (Purpose::Pointers, PtracePolicy::Always)
        } else if self.holders {
            (Purpose::Blocks, PtracePolicy::Always)
        } else {
            (Purpose::Blocks, PtracePolicy::Children)
        };
        Request {
            setup,
            stacks: self.stacks.allocator_stacks(
                purpose,
                self.peak || self.mmap || self.unreachable,
                self.mmap,
            ),
            ptrace_policy: self.stacks.ptrace_policy(ptrace_policy),
            profiles: Some(self.profiles),
        }
    }
}

impl Blueprint for Options {
    type Tool = LeakTool;

    fn request(&self, kernel: &Kernel) -> Result<Request> {
        if self.kernel {
            return kernel::request(self.setup(), self, kernel);
        }
        Ok(self.request_for_processes())
    }

    fn suits_basic_kernel(&self) -> bool {
        false
    }

    fn request_without_bpf(&self) -> Result<Request, &'static str> {
        if self.kernel {
            return Err("--kernel");
        }
        let options = Self {
            stacks: self.stacks.without_bpf()?,
            ..self.clone()
        };
        Ok(options.request_for_processes())
    }

    fn build(&self, tracer: &Tracer, limits: &Limits, log: &Log) -> Result<LeakTool> {
        let Self {
            older,
            growing,
            peak,
            unreachable,
            mmap,
            kernel,
            ..
        } = *self;
        let sizes = self.stacks.sizes.min..=self.stacks.sizes.max.unwrap_or(u64::MAX);
        let has_every_block = self.stacks.narrowing().is_none();
        let least_interval = self.stacks.sizes.sample.or(self
            .stacks
            .means
            .may_sample()
            .then_some(1));
        let options = LeakOptions {
            older,
            sizes,
            growing,
            peak,
            unreachable,
            mmap,
            kernel,
            has_every_block,
            least_interval,
        };
        let mut tracker = Tracker::new(options, limits, &LiveProcesses);
        if self.has_timeline {
            tracker.keep_timeline();
        }
        Ok(LeakTool {
            tracker,
            holders: self.holders.then(|| holders::Settings {
                limits: *limits,
                debug_dirs: self.stacks.naming.debug_dirs.clone(),
                log: log.clone(),
            }),
            kernel: kernel
                .then(|| KernelWatch::new(&tracer.program, log))
                .transpose()?,
            log: log.clone(),
            ticks: 0,
            ended: false,
        })
    }
}

pub struct LeakTool {
    tracker: Tracker,
    holders: Option<holders::Settings>,
    kernel: Option<KernelWatch>,
    log: Log,
    ticks: usize,
    ended: bool,
}

impl Observer for LeakTool {
    fn event(&mut self, event: Event, at: Duration, objects: &Objects) {
        self.tracker.apply(event, at, objects);
    }

    fn heap_changes(
        &mut self,
        space: SpaceId,
        changes: &[HeapChange],
        at: Duration,
        objects: &Objects,
    ) {
        self.tracker.advance(at);
        self.tracker.change_heap(space, changes, at, objects);
    }

    fn has_room_for_stacks(&self) -> bool {
        self.tracker.stacks.has_room()
    }

    fn uses_file(&self, file: Region) -> bool {
        self.tracker.stacks.uses_file(file)
    }

    fn idle_stacks(&mut self) -> HashSet<StackId> {
        self.tracker.idle_stacks()
    }

    fn hand_over(&mut self, space: SpaceId, floor: u8, most: usize) -> (Vec<(u64, u8)>, u8) {
        self.tracker.hand_over(space, floor, most)
    }

    fn paused(&mut self, pause: &Pause, objects: &Objects) -> bool {
        if let Some(settings) = &self.holders {
            let find = |blocks| holders::of_paused(pause, blocks, settings.clone());
            self.tracker.find_holders(pause.space, find);
            return true;
        }
        if pause.may_retry && self.tracker.is_resizing(pause.space) {
            return false;
        }
        let Pause {
            pid,
            space,
            ref threads,
            exiting: is_exiting,
            lossless: has_every_block,
            since,
            ..
        } = *pause;
        let process = &Live::paused(pid, threads);
        match self.tracker.scan(
            space,
            Paused {
                process,
                is_exiting,
                has_every_block,
                objects,
            },
            since,
        ) {
            Ok(None) => {}
            Ok(Some(doubt)) => self.log.warn(format!(
                "blocks that process {pid} still uses may be blamed: {doubt}"
            )),
            Err(error) => self
                .log
                .warn(format!("cannot scan process {pid}: {error:#}")),
        }
        if !pause.exiting {
            let millis = pause.since.elapsed().as_secs_f64() * 1e3;
            self.log.say(&format!(
                "paused process {} for {millis:.1} ms to scan it",
                pause.pid
            ));
        }
        true
    }
}

impl Tool for LeakTool {
    type Snapshot = LeakSnapshot;

    fn describe(&self, tracer: &Tracer, certain: bool) -> Result<String> {
        if self.kernel.is_some() {
            return Ok("the kernel's slab objects, pages, vmalloc and per-CPU memory".into());
        }
        Ok(format!(
            "blocks of {}",
            tracer.describe_allocators(certain)?
        ))
    }

    fn begin(&mut self, _monotonic: Duration) {
        self.tracker.begin();
        if let Some(kernel) = &mut self.kernel {
            kernel.begin();
        }
    }

    fn tick(&mut self, at: Duration) {
        self.tracker.advance(at);
        if let Some(kernel) = &mut self.kernel {
            kernel.audit_if_due(&mut self.tracker);
        }
        // A process that is not held can exit at any moment, so its size is read often; less so if
        // there are many.
        self.ticks += 1;
        if self.ticks.is_multiple_of(1 + self.tracker.spaces() / 8) && !self.ended {
            self.tracker.measure(at);
        }
        // The same goes for its pages. The tick after the end is the first to have seen every
        // event.
        if self.ended || self.tracker.can_afford_to_examine() {
            self.tracker.examine();
        }
    }

    fn end(&mut self, at: Duration) {
        self.tracker.measure(at);
        self.ended = true;
    }

    fn settle(&mut self, tracer: &Tracer) -> bool {
        let processes = tracer.processes();
        let have_exited = processes.has_matched() && processes.is_empty();
        self.kernel
            .as_mut()
            .is_some_and(|kernel| kernel.settle(&mut self.tracker, have_exited))
    }

    fn add_losses(&self, losses: &mut Losses) {
        self.tracker.add_losses(losses, self.ended);
        if let Some(kernel) = &self.kernel {
            kernel.add_losses(losses);
        }
    }

    fn snapshot(&mut self, tracer: &Tracer, summary: &Summary) -> Result<LeakSnapshot> {
        let now = tracer.elapsed();
        if !self.ended {
            self.tracker.measure(now);
            self.tracker.examine();
            self.tracker.outdate_scans();
        }
        let kernel_counters = match &mut self.kernel {
            Some(kernel) => kernel.before_report(&mut self.tracker),
            None => Vec::new(),
        };
        let spaces = self.tracker.snapshot(now);
        let timeline = self.tracker.timeline();
        if summary.forgets_the_dead {
            self.tracker.forget_exited();
        }
        Ok(LeakSnapshot {
            spaces,
            peak: self.tracker.peak(),
            timeline,
            objects: tracer.objects().clone(),
            descriptions: tracer.processes().descriptions().clone(),
            kernel_counters,
        })
    }
}
