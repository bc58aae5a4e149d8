//! malloc-stacks: who asks for memory.

mod args;
mod timing;

pub use args::MallocStacks;

use super::common::counted_stacks::CountedStacks;
use super::common::stack_options::StackOptions;
use crate::bpf::{Hook, Kernel, Setup, basic, full};
use crate::limits::Limits;
use crate::log::Log;
use crate::model::Source;
use crate::objects::allocators::Purpose;
use crate::run::Blueprint;
use crate::source::{PtracePolicy, Request, Stacks, Tracer};
use anyhow::Result;
use timing::Timing;

/// The sources that `--source` can choose.
#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Counted {
    /// Anonymous memory gained by brk, mmap, mremap and mprotect; cheap, and for any runtime
    #[default]
    Syscalls,
    /// Calls of malloc, calloc, realloc, operator new and their kin
    Calls,
    /// Page faults, by the code that touched the page first; cheap, and for any runtime
    Faults,
}

impl From<Counted> for Source {
    fn from(counted: Counted) -> Self {
        match counted {
            Counted::Syscalls => Self::Syscalls,
            Counted::Calls => Self::Calls,
            Counted::Faults => Self::Faults,
        }
    }
}

impl Counted {
    fn if_empty(self) -> &'static str {
        match self {
            Self::Syscalls => {
                "the target asked the kernel for no memory; it may be reusing what it has, so try \
                 --source faults or calls"
            }
            Self::Calls => {
                "the target did not call its allocator; it may be idle, or have a heap of its \
                 own, so try --source faults"
            }
            Self::Faults => {
                "the target touched no new page; it may be idle, or reusing what it has, so try \
                 --source calls"
            }
        }
    }
}

struct Options {
    source: Counted,
    /// Only with faults, and only if an option needs it, since it costs each fault a little.
    timing: Option<Timing>,
    stacks: StackOptions,
}

impl Options {
    fn request_with(&self, options: &StackOptions) -> Request {
        let hooks = match self.source {
            Counted::Syscalls => vec![Hook::Lock, Hook::Unlock],
            Counted::Faults => {
                let ends: &[Hook] = if self.timing.is_some() {
                    &Timing::HOOKS
                } else {
                    &[Hook::Fault]
                };
                [
                    Hook::FAULT_STARTS,
                    ends,
                    &[Hook::RssChange, Hook::Lock, Hook::Unlock],
                ]
                .concat()
            }
            Counted::Calls => Vec::new(),
        };
        let (stacks, ptrace_policy) = match self.source {
            Counted::Calls => (
                options.allocator_stacks(Purpose::Calls, false, false),
                PtracePolicy::Children,
            ),
            _ => (Stacks::User, PtracePolicy::UntilLoaded),
        };
        let mut setup =
            Setup::new::<full::MallocStacksSkelBuilder>().or::<basic::MallocStacksSkelBuilder>();
        setup.hooks = [vec![Hook::CodeChange], hooks].concat();
        setup.pages = self.timing.map(Timing::page_options).unwrap_or_default();
        setup.pages.weighs_faults = self.source == Counted::Faults;
        setup.sizes = self.stacks.sizes;
        setup.counts_in_kernel = true;
        setup.copies_stacks = true;
        Request {
            setup,
            stacks,
            ptrace_policy: self.stacks.ptrace_policy(ptrace_policy),
            profiles: None,
        }
    }
}

impl Blueprint for Options {
    type Tool = CountedStacks;

    fn request(&self, _kernel: &Kernel) -> Result<Request> {
        Ok(self.request_with(&self.stacks))
    }

    fn suits_basic_kernel(&self) -> bool {
        self.source != Counted::Calls
    }

    fn request_without_bpf(&self) -> Result<Request, &'static str> {
        match self.source {
            Counted::Calls => Ok(self.request_with(&self.stacks.without_bpf()?)),
            _ => Err("this source, unlike --source calls,"),
        }
    }

    fn build(&self, _tracer: &Tracer, limits: &Limits, _log: &Log) -> Result<CountedStacks> {
        let subject = match self.source {
            Counted::Syscalls => Some("memory gained by brk, mmap, mremap and mprotect"),
            Counted::Faults => Some(self.timing.map_or("page faults", Timing::subject)),
            Counted::Calls => None,
        };
        Ok(CountedStacks::new(subject, limits))
    }
}
