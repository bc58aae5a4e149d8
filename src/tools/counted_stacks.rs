//! malloc-stacks and kmalloc-top: stacks whose weights are counted in the kernel.

use super::Tracing;
use super::presenter::Gather;
use super::stack_report::Reporter;
use crate::bpf::{Kernel, Losses, Record, Setup, Skeleton};
use crate::probes::Purpose;
use crate::report::{Report, Stack};
use crate::session::{Collector, Context, Holding, Needs, Pause, Summary};
use crate::stacks::Recorder;
use crate::target::Stop;
use anyhow::{Result, ensure};
use std::time::Duration;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Source {
    /// Anonymous memory gained by brk, mmap, mremap and mprotect; cheap, and for any runtime
    #[default]
    Syscalls,
    /// Calls of malloc, calloc, realloc, operator new and their kin
    Calls,
    /// Page faults, by the code that touched the page; cheap, and for any runtime
    Faults,
    #[value(skip)]
    Kmalloc,
}

/// Linux 6.0, and kernels that took patches from it, pass the arguments in another order.
pub fn check_kmalloc_tracepoint(kernel: &Kernel) -> Result<()> {
    ensure!(
        kernel.tracepoint("kmalloc") == Some(6),
        "this kernel's kmalloc tracepoint has an unknown form; use Linux 6.1 or later"
    );
    Ok(())
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::Syscalls => "syscalls",
            Self::Calls => "calls",
            Self::Faults => "faults",
            Self::Kmalloc => "kmalloc",
        }
    }

    fn subject(self) -> &'static str {
        match self {
            Self::Syscalls => "memory gained by brk, mmap, mremap and mprotect",
            Self::Calls => "allocator calls",
            Self::Faults => "page faults",
            Self::Kmalloc => "kmalloc calls",
        }
    }

    fn if_empty(self) -> &'static str {
        match self {
            Self::Syscalls => {
                "the target asked the kernel for no memory; it may be reusing what it has, so try --source faults or calls"
            }
            Self::Calls => {
                "the target did not call its allocator; it may be idle, or have a heap of its own, so try --source faults"
            }
            Self::Faults => {
                "the target touched no new page; it may be idle, or reusing what it has, so try --source calls"
            }
            Self::Kmalloc => "nothing that was traced called kmalloc; trace for longer",
        }
    }

    pub fn needs(self, kernel: &Kernel, tracing: &Tracing) -> Result<Needs> {
        let (skeleton, programs, holding): (_, &[_], _) = match self {
            Self::Syscalls => (Skeleton::MallocStacks, &["on_code_change", "on_lock", "on_unlock"], Holding::Commands),
            Self::Calls => (Skeleton::MallocStacks, &["on_code_change", "on_call"], Holding::Children),
            Self::Faults => (Skeleton::MallocStacks, &["on_code_change", "on_fault"], Holding::Commands),
            Self::Kmalloc => (Skeleton::KmallocTop, &[], Holding::Never),
        };
        let mut setup = Setup::new(skeleton);
        if self == Self::Kmalloc {
            check_kmalloc_tracepoint(kernel)?;
            setup.preallocate_stacks = true;
        }
        setup.optional.extend(programs);
        setup.settings.count_in_kernel = 1;
        tracing.configure(&mut setup);
        Ok(Needs { setup, holding })
    }
}

pub struct CountedStacks {
    source: Source,
    recorder: Recorder,
    reporter: Reporter,
}

impl CountedStacks {
    pub fn new(context: &Context, source: Source, tracing: &Tracing) -> Result<Self> {
        let policy = (source == Source::Calls).then(|| tracing.policy(Purpose::Calls, false));
        let (tool, recorder) = match source {
            Source::Kmalloc => ("kmalloc-top", Recorder::of_kernel(context, true)?),
            _ => ("malloc-stacks", Recorder::of_processes(context, true, policy)?),
        };
        Ok(Self { source, recorder, reporter: Reporter::new(tool, source.name(), tracing, &context.notes) })
    }
}

impl Collector for CountedStacks {
    fn record(&mut self, record: Record<'_>, _at: Duration) {
        if let Some(space) = self.recorder.record(record) {
            self.recorder.store.retire(space, |_| true);
        }
    }

    fn settle(&mut self) -> Result<()> {
        self.recorder.settle()
    }

    fn describe(&self, certain: bool) -> Result<String> {
        match &self.recorder.allocators {
            Some(allocators) => Ok(format!("calls of {}", allocators.describe(certain)?)),
            None => Ok(self.source.subject().into()),
        }
    }

    fn held(&mut self, stop: &Stop) -> Result<bool> {
        self.recorder.held(stop)
    }

    fn paused(&mut self, pause: &Pause<'_>, _may_retry: bool) -> bool {
        self.recorder.paused(pause);
        true
    }

    fn add_losses(&self, losses: &mut Losses) {
        self.recorder.add_losses(losses);
    }

    fn end(&mut self) {
        self.recorder.end();
    }
}

impl Gather for CountedStacks {
    fn gather(&mut self, summary: &Summary) -> Result<Report> {
        let weights = self.recorder.store.weights()?.into_iter();
        let rows = weights
            .map(|(index, weight)| (index, Stack { bytes: weight.bytes, count: weight.count, ..Stack::default() }));
        Ok(self.reporter.report(&self.recorder, rows.collect(), summary, self.source.if_empty()))
    }
}
