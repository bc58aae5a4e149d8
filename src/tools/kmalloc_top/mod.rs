//! kmalloc-top: the kernel's busiest paths to kmalloc.

mod args;

pub use args::KmallocTop;

use super::common::counted_stacks::CountedStacks;
use super::common::kernel_stacks;
use super::common::stack_options::StackOptions;
use crate::bpf::{Hook, Kernel, Landmarks, Setup, basic, full};
use crate::limits::Limits;
use crate::log::Log;
use crate::objects::symbols::KernelSymbols;
use crate::run::Blueprint;
use crate::source::{Request, Tracer};
use anyhow::{Context, Result};

struct Options {
    stacks: StackOptions,
    user_stacks: bool,
}

impl Blueprint for Options {
    type Tool = CountedStacks;

    fn request(&self, kernel: &Kernel) -> Result<Request> {
        kernel.check_kmalloc_tracepoint()?;
        if self.user_stacks {
            kernel
                .check_is_full()
                .context("--user-stacks cannot work here")?;
        }
        let mut setup =
            Setup::new::<full::KmallocTopSkelBuilder>().or::<basic::KmallocTopSkelBuilder>();
        setup
            .hooks
            .extend(kernel.tracepoint("kmalloc_node").map(|_| Hook::KmallocNode));
        setup.sizes = self.stacks.sizes;
        setup.counts_in_kernel = true;
        Ok(kernel_stacks::request(
            setup,
            &self.stacks,
            self.user_stacks,
        ))
    }

    fn build(&self, tracer: &Tracer, limits: &Limits, _log: &Log) -> Result<CountedStacks> {
        // They keep an interrupt's allocations off the line that it has interrupted.
        if self.user_stacks {
            Landmarks::among(&KernelSymbols::load()).load(&tracer.program)?;
        }
        Ok(CountedStacks::new(Some("kmalloc calls"), limits))
    }
}
