//! Turns weighed raw stacks into a report.

use crate::bpf::Setup;
use crate::bpf::types::stack_end;
use crate::notes::Notes;
use crate::probes::{Catalog, Function, Policy, Purpose};
use crate::report::{Frame, OVERFLOW_LABEL, Report, SCHEMA, Sameness, Stack, merge_stacks};
use crate::session::Summary;
use crate::stacks::{RawStack, Recorder, StackIndex};
use crate::symbols::{Namer, Naming};
use std::collections::BTreeMap;

/// The options that the three stack tools share while tracing.
#[derive(Clone, Default)]
pub struct Tracing {
    pub naming: Naming,
    pub min_size: u64,
    pub max_size: Option<u64>,
    pub sample: u64,
    pub allocator: Vec<Function>,
    pub measure_costs: bool,
}

impl Tracing {
    pub fn configure(&self, setup: &mut Setup) {
        setup.settings.min_size = self.min_size;
        setup.settings.max_size = self.max_size.unwrap_or(u64::MAX);
        setup.settings.sample = self.sample;
    }

    pub fn policy(&self, purpose: Purpose, return_probes: bool) -> Policy {
        Policy {
            catalog: Catalog::new(self.allocator.clone()),
            purpose,
            return_probes,
            measure_costs: self.measure_costs,
        }
    }

    /// Reports are compared by these lines, so the sizes are exact.
    fn scope(&self) -> Vec<String> {
        let lines = [
            (self.min_size > 0).then(|| format!("only sizes of {} bytes or more", self.min_size)),
            self.max_size.map(|size| format!("only sizes of {size} bytes or less")),
        ];
        lines.into_iter().flatten().collect()
    }

    /// The options in use that leave allocations out, for a sentence.
    pub fn narrowing(&self) -> Option<String> {
        let all =
            [(self.min_size > 0, "--min-size"), (self.max_size.is_some(), "--max-size"), (self.sample > 0, "--sample")];
        let used: Vec<_> = all.into_iter().filter_map(|(is_used, name)| is_used.then_some(name)).collect();
        (!used.is_empty()).then(|| used.join(" and "))
    }
}

pub struct Reporter {
    template: Report,
    narrowing: Option<String>,
    namer: Namer,
    notes: Notes,
}

fn cause(end: stack_end) -> &'static str {
    match end {
        stack_end::END_COMPLETE => "are complete",
        stack_end::END_TOO_DEEP => {
            "are deeper than --max-depth (or, in the kernel, 127 or kernel.perf_event_max_stack)"
        }
        stack_end::END_NO_RULE => "end in code with neither unwind rules nor a frame pointer",
        stack_end::END_UNSUPPORTED_RULE => "end at a rule that cannot be followed, or in an unreadable file",
        stack_end::END_UNREADABLE => "end where the stack could not be read",
        stack_end::END_NOT_CODE => "end at a return address that is not in code",
        stack_end::END_NOT_64_BIT => "are of 32-bit code",
        _ => "came before their file's table was loaded, and could not be copied whole",
    }
}

impl Reporter {
    pub fn new(tool: &str, source: &str, tracing: &Tracing, notes: &Notes) -> Self {
        let mut template = Report {
            schema: SCHEMA,
            tool: tool.into(),
            source: Some(source.into()),
            host: nix::unistd::gethostname().ok().map(|name| name.to_string_lossy().into()),
            estimated: tracing.sample > 0,
            sample: (tracing.sample > 0).then_some(tracing.sample),
            scope: tracing.scope(),
            ..Report::default()
        };
        template.weight = Some(template.weight());
        Self {
            template,
            narrowing: tracing.narrowing(),
            namer: Namer::new(&tracing.naming, notes.clone()),
            notes: notes.clone(),
        }
    }

    /// Each row has its figures filled in. `if_empty` says why there may be none.
    pub fn report(
        &mut self,
        recorder: &Recorder,
        rows: Vec<(StackIndex, Stack)>,
        summary: &Summary,
        if_empty: &str,
    ) -> Report {
        let raw: Vec<Option<&RawStack>> =
            rows.iter().map(|(index, _)| recorder.store.get(*index).map(|stack| &**stack)).collect();
        let mut named =
            self.namer.name(&raw.iter().copied().flatten().collect::<Vec<_>>(), recorder.objects.as_ref()).into_iter();
        let (mut stacks, mut overflow) = (Vec::with_capacity(rows.len()), Vec::new());
        let mut ends = BTreeMap::<u32, (u64, u64)>::new();
        for ((_, row), raw) in rows.into_iter().zip(raw) {
            let Some(raw) = raw else {
                overflow.push(Stack { frames: vec![Frame::label(OVERFLOW_LABEL).into()], ..row });
                continue;
            };
            let end = ends.entry(raw.end.0).or_default();
            *end = (end.0 + 1, end.1 + row.count);
            stacks.push(Stack {
                pid: raw.space.as_ref().map(|space| space.pid),
                comm: raw.space.as_ref().map(|space| space.comm.borrow().clone()),
                complete: raw.end == stack_end::END_COMPLETE,
                frames: named.next().unwrap_or_default(),
                ..row
            });
        }
        for (end, (stacks, count)) in ends {
            self.notes.detail(&format!("{stacks} stacks, with a count of {count}, {}", cause(stack_end(end))));
        }
        // Kernel stacks that differed only in the tracing's own frames are one.
        if recorder.objects.is_none() {
            stacks = merge_stacks(stacks, Sameness::Address, true, None);
        }
        stacks.extend(merge_stacks(overflow, Sameness::Address, false, None));

        let mut report = Report {
            duration_s: summary.seconds(),
            totals: stacks.iter().map(Stack::totals).sum(),
            total_stacks: stacks.len() as u64,
            lost: summary.lost(),
            joined_late: summary.losses.late,
            stopped_early: summary.stopped_early,
            target: Some(summary.target.clone()),
            start_time: Some(humantime::format_rfc3339_seconds(summary.start_time).to_string()),
            warnings: [self.notes.warnings(), summary.losses.warnings.clone()].concat(),
            stacks,
            ..self.template.clone()
        };
        if report.stacks.is_empty() {
            let narrowed = self.narrowing.as_ref().map(|options| format!("{options} left everything out, or else "));
            self.warn(&mut report, summary.why_empty(&(narrowed.unwrap_or_default() + if_empty)));
        }
        report
    }

    /// For what is true of this report only.
    pub fn warn(&self, report: &mut Report, warning: String) {
        self.notes.print_warning(&warning);
        report.warnings.push(warning);
    }
}
