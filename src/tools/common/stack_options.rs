//! The options that the three stack tools share while tracing.

use crate::bpf::SizeFilter;
use crate::log::Log;
use crate::model::{Source, ToolName};
use crate::objects::allocators::{Function, Method, Policy, Purpose};
use crate::objects::symbols::Naming;
use crate::report::{Builder, Report};
use crate::source::{PtracePolicy, Stacks, StubOptions};

#[derive(Clone, Default)]
pub struct StackOptions {
    pub naming: Naming,
    pub sizes: SizeFilter,
    /// The user's own allocator functions.
    pub allocator: Vec<Function>,
    pub no_hold: bool,
    pub in_process: bool,
}

impl StackOptions {
    pub fn ptrace_policy(&self, wanted: PtracePolicy) -> PtracePolicy {
        if self.no_hold {
            PtracePolicy::Never
        } else {
            wanted
        }
    }

    /// `probing` is the method without `--in-process`.
    pub fn allocator_stacks(&self, purpose: Purpose) -> Stacks {
        let catalog = crate::allocators::catalog(self.allocator.clone());
        let debug_dirs = self.naming.debug_dirs.clone();
        if !self.in_process {
            return Stacks::OfAllocators(
                Box::new(Policy {
                    catalog,
                    purpose,
                    method: Method::Probes,
                    debug_dirs,
                }),
                None,
            );
        }
        // Both tools plan the same stub, so that either can use what the other has left.
        let stub = StubOptions {
            tracks_blocks: purpose != Purpose::Calls,
            sizes: self.sizes,
        };
        let policy = Policy {
            catalog,
            purpose: Purpose::Blocks,
            method: Method::Stub,
            debug_dirs,
        };
        Stacks::OfAllocators(Box::new(policy), Some(stub))
    }

    /// `more_scope` says what else limits the totals.
    pub fn builder(
        &self,
        tool: ToolName,
        source: Source,
        more_scope: Vec<String>,
        log: &Log,
    ) -> Builder {
        // Reports are compared by these lines, so the sizes are exact.
        let mut scope = Vec::new();
        if self.sizes.min > 0 {
            scope.push(format!("only sizes of {} bytes or more", self.sizes.min));
        }
        if let Some(size) = self.sizes.max {
            scope.push(format!("only sizes of {size} bytes or less"));
        }
        scope.extend(more_scope);
        let source = Some(source);
        let sample = self.sizes.sample;
        let template = Report {
            tool,
            source,
            sample,
            scope,
            ..Report::default()
        };
        Builder::new(template, &self.naming, log)
    }

    /// The options in use that leave allocations out, for a sentence.
    pub fn narrowing(&self) -> Option<String> {
        let SizeFilter { min, max, sample } = self.sizes;
        let all = [
            (min > 0, "--min-size"),
            (max.is_some(), "--max-size"),
            (sample.is_some(), "--sample"),
        ];
        let used: Vec<_> = all
            .into_iter()
            .filter(|(is_used, _)| *is_used)
            .map(|(_, name)| name)
            .collect();
        (!used.is_empty()).then(|| used.join(" and "))
    }

    /// Why a report may be empty, given the tool's own reason.
    pub fn if_empty(&self, reason: &str) -> String {
        match self.narrowing() {
            Some(options) => format!("{options} left everything out, or else {reason}"),
            None => reason.into(),
        }
    }
}
