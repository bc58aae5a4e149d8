//! kmalloc-top: the kernel's busiest paths to kmalloc.

mod args;

pub use args::KmallocTop;

use super::common::counted_stacks::CountedStacks;
use crate::bpf::{Kernel, Setup, SizeFilter, skeleton};
use crate::limits::Limits;
use crate::log::Log;
use crate::run::Blueprint;
use crate::source::{PtracePolicy, Request, Stacks, Tracer};
use anyhow::Result;

struct Options {
    sizes: SizeFilter,
}

impl Blueprint for Options {
    type Tool = CountedStacks;

    fn request(&self, kernel: &Kernel) -> Result<Request> {
        kernel.check_kmalloc_tracepoint()?;
        let mut setup = Setup::new::<skeleton::KmallocTopSkelBuilder>();
        setup.sizes = self.sizes;
        setup.counts_in_kernel = true;
        setup.preallocate_stacks = true;
        Ok(Request {
            setup,
            stacks: Stacks::Kernel,
            ptrace_policy: PtracePolicy::Never,
        })
    }

    fn build(&self, _tracer: &Tracer, limits: &Limits, _log: &Log) -> Result<CountedStacks> {
        Ok(CountedStacks::new(Some("kmalloc calls"), true, limits))
    }
}
