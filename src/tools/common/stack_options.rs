//! The options that the three stack tools share while tracing.

use crate::bpf::SizeFilter;
use crate::log::Log;
use crate::model::{Source, ToolName};
use crate::objects::allocators::{Function, Method, Policy, Purpose};
use crate::objects::symbols::Naming;
use crate::report::{Builder, Report};
use crate::source::{PtracePolicy, Stacks, StubOptions, Way};

/// How the user wants an allocator's calls captured. A budget is the share of a process's time that
/// probes may take.
#[derive(Clone, Copy, Default)]
pub enum Means {
    /// Every call, by the stub or else by probes.
    #[default]
    Exact,
    /// Probes within the budget, and the stub beyond it.
    Adaptive {
        budget: f64,
    },
    Probes {
        budget: Option<f64>,
    },
    Stub {
        is_exact: bool,
    },
}

impl Means {
    /// Whether calls may be sampled, even if no size is given for that.
    pub fn may_sample(self) -> bool {
        matches!(self, Self::Adaptive { .. } | Self::Stub { is_exact: false })
    }
}

#[derive(Clone, Default)]
pub struct StackOptions {
    pub naming: Naming,
    pub sizes: SizeFilter,
    /// The user's own allocator functions.
    pub allocator: Vec<Function>,
    pub no_hold: bool,
    /// The option that keeps the tool from writing into a target, if one was given.
    pub forbids_writing: Option<&'static str>,
    pub means: Means,
}

impl StackOptions {
    /// Only the stub can see an allocator's calls then. The error is the option that forbids it.
    pub fn without_bpf(&self) -> Result<Self, &'static str> {
        let means = Means::Stub {
            is_exact: !self.means.may_sample(),
        };
        match self.forbids_writing {
            Some(option) => Err(option),
            None => Ok(Self {
                means,
                ..self.clone()
            }),
        }
    }

    pub fn ptrace_policy(&self, wanted: PtracePolicy) -> PtracePolicy {
        if self.no_hold {
            PtracePolicy::Never
        } else {
            wanted
        }
    }

    /// `is_strict` is whether the order of events at different addresses matters. `has_mappings` is
    /// whether the report counts those too, and so has a runtime's pools already.
    pub fn allocator_stacks(
        &self,
        purpose: Purpose,
        is_strict: bool,
        has_mappings: bool,
    ) -> Stacks {
        let is_exact = !self.means.may_sample() && self.sizes.sample.is_none();
        let stub = StubOptions {
            tracks_blocks: purpose != Purpose::Calls,
            // A block of any size can hold the only pointer.
            sizes: if purpose == Purpose::Pointers {
                SizeFilter::default()
            } else {
                self.sizes
            },
            is_exact,
            is_strict,
            wipes_stack: purpose == Purpose::Pointers,
            // Each object would need a trap for its stack, which only sampling makes bearable.
            sees_pools: purpose == Purpose::Blocks && !is_exact && !has_mappings,
        };
        let (way, method) = match self.means {
            Means::Exact => (Way::StubOrProbes(stub), Method::Either),
            Means::Adaptive { budget } => (Way::ProbesThenStub { budget, stub }, Method::Either),
            Means::Probes { budget } => (Way::Probes { budget }, Method::Probes),
            Means::Stub { .. } => (Way::Stub(stub), Method::Stub),
        };
        let policy = Policy {
            catalog: crate::allocators::catalog(self.allocator.clone()),
            purpose,
            method,
            debug_dirs: self.naming.debug_dirs.clone(),
        };
        Stacks::OfAllocators(Box::new(policy), way)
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
