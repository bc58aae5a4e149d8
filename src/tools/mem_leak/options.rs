//! What mem-leak is asked to do, and the programs that this takes.

use crate::bpf::{Kernel, Setup, Skeleton, Uprobes};
use crate::leaks::{Selector, time_of};
use crate::probes::{Policy, Purpose};
use crate::session::{Holding, Needs};
use crate::tools::Tracing;
use crate::tools::counted_stacks::check_kmalloc_tracepoint;
use anyhow::Result;
use std::cell::Cell;
use std::time::Duration;

#[derive(Clone, Default)]
pub struct Options {
    pub tracing: Tracing,
    pub older: Duration,
    pub growing: bool,
    pub unreachable: bool,
    pub mmap: bool,
    pub kernel: bool,
    /// Also set where the kernel's return probes can kill a target.
    pub no_return_probes: Cell<bool>,
}

impl Options {
    pub fn needs(&self, kernel: &Kernel) -> Result<Needs> {
        let mut setup = Setup::new(Skeleton::MemLeak);
        // A block of any size can hold the only pointer, so then the sizes are filtered afterwards.
        if !self.unreachable {
            self.tracing.configure(&mut setup);
        }
        if self.kernel {
            check_kmalloc_tracepoint(kernel)?;
            setup.preallocate_stacks = true;
            setup.optional.extend(["on_kmalloc", "on_slab_alloc", "on_kfree", "on_slab_free"]);
            let untraced_frees = [("on_bulk_free", "kmem_cache_free_bulk"), ("on_rcu_free", "kvfree_call_rcu")];
            setup.optional.extend(
                untraced_frees.iter().filter(|(_, function)| kernel.allows_fentry(function)).map(|hook| hook.0),
            );
            return Ok(Needs { setup, holding: Holding::Never });
        }
        self.no_return_probes.set(self.no_return_probes.get() || !kernel.return_probes_are_safe());
        let on_return = if kernel.uprobes() == Uprobes::Sessions { "on_session" } else { "on_return" };
        setup.optional.extend(["on_code_change", "on_call", on_return]);
        if self.mmap || self.unreachable {
            setup.optional.extend(["on_lock", "on_syscall_exit"]);
        }
        Ok(Needs { setup, holding: if self.unreachable { Holding::Always } else { Holding::Children } })
    }

    pub(super) fn policy(&self) -> Policy {
        self.tracing
            .policy(if self.unreachable { Purpose::Pointers } else { Purpose::Blocks }, !self.no_return_probes.get())
    }

    pub(super) fn selector(&self) -> Selector {
        let sizes = self.tracing.min_size..=self.tracing.max_size.unwrap_or(u64::MAX);
        Selector { older: time_of(self.older), sizes, sample: self.tracing.sample }
    }

    pub(super) fn scope(&self) -> impl Iterator<Item = String> {
        let lines = [
            (!self.older.is_zero())
                .then(|| format!("only what has been outstanding for {}", humantime::format_duration(self.older))),
            self.unreachable.then(|| "only what nothing points to".into()),
            self.mmap.then(|| "with the program's own anonymous mappings".into()),
        ];
        lines.into_iter().flatten()
    }
}
