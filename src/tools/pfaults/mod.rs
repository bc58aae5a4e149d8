//! pfaults: a row for each page fault, or their summary.

mod args;
mod overview;
mod paths;
mod rows;
mod summary;

pub use args::Pfaults;

use crate::bpf::{FileNumbers, Hook, Kernel, PageOptions, Setup, basic, full};
use crate::limits::Limits;
use crate::log::Log;
use crate::model::{Event, Fault, Region, Summary};
use crate::objects::Objects;
use crate::report::format::Format;
use crate::run::{Blueprint, Finished, Moment, Presenter, Tool};
use crate::source::{Observer, PtracePolicy, Request, Stacks, Tracer};
use crate::text::{from_bytes, from_c_string};
use crate::tools::common::tables::Table;
use anyhow::Result;
use paths::Paths;
use rows::FaultRows;
use std::time::Duration;
use summary::{FaultReport, FaultSummary};

/// The command line's options of the same names.
#[derive(Clone, Copy)]
struct Options {
    format: Format,
    major: bool,
    slower: Duration,
    mapping: bool,
    summary: bool,
}

impl Blueprint for Options {
    type Tool = FaultTool;

    fn request(&self, _kernel: &Kernel) -> Result<Request> {
        let mut setup = Setup::new::<full::PfaultsSkelBuilder>().or::<basic::PfaultsSkelBuilder>();
        setup.hooks = [Hook::FAULT_STARTS, &[Hook::MinorFault, Hook::MajorFault]].concat();
        let regions = self.mapping || self.summary;
        setup.pages = PageOptions {
            major_only: self.major,
            slower: self.slower,
            regions,
            ..PageOptions::default()
        };
        Ok(Request {
            setup,
            stacks: Stacks::None,
            ptrace_policy: PtracePolicy::Never,
            profiles: None,
        })
    }

    fn build(&self, tracer: &Tracer, _limits: &Limits, _log: &Log) -> Result<FaultTool> {
        Ok(FaultTool {
            options: *self,
            paths: Paths::new(FileNumbers::of(&tracer.program)?),
            rows: FaultRows::default(),
            summary: FaultSummary::default(),
            seen_any: false,
        })
    }
}

struct FaultTool {
    options: Options,
    paths: Paths,
    rows: FaultRows,
    summary: FaultSummary,
    seen_any: bool,
}

impl FaultTool {
    fn add(&mut self, fault: &Fault) {
        let mapping = match fault.region {
            Region::Anonymous => "[anon]",
            Region::Heap => "[heap]",
            Region::Stack => "[stack]",
            Region::Shared => "[shmem]",
            Region::Vdso => "[vdso]",
            Region::File(id) => self.paths.of(id).unwrap_or("[unknown]"),
            Region::Unknown => "[unknown]",
        };
        self.seen_any = true;
        if self.options.summary {
            self.summary.add(fault, from_c_string(&fault.comm), mapping);
        } else if self.options.mapping {
            self.rows.add(self.options.format, fault, Some(mapping));
        } else {
            self.rows.add(self.options.format, fault, None);
        }
    }
}

impl Observer for FaultTool {
    fn event(&mut self, event: Event, _at: Duration, _objects: &Objects) {
        match event {
            Event::Fault(fault) => self.add(&fault),
            Event::File(file) => self.paths.add(file.id, from_bytes(&file.path_in_root)),
            _ => {}
        }
    }
}

struct FaultSnapshot {
    faults: FaultSummary,
    seen_any: bool,
}

impl Tool for FaultTool {
    type Snapshot = FaultSnapshot;

    fn describe(&self, _tracer: &Tracer, _certain: bool) -> Result<String> {
        Ok(if self.options.major {
            "major page faults"
        } else {
            "page faults"
        }
        .into())
    }

    fn begin(&mut self, monotonic: Duration) {
        self.rows.started_ns = monotonic.as_nanos() as u64;
    }

    fn take_rows(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.rows.bytes)
    }

    fn snapshot(&mut self, _tracer: &Tracer, summary: &Summary) -> Result<FaultSnapshot> {
        if summary.is_delta() {
            self.paths.end_interval()?;
        }
        let faults = if summary.is_delta() {
            std::mem::take(&mut self.summary)
        } else {
            self.summary.clone()
        };
        Ok(FaultSnapshot {
            faults,
            seen_any: self.seen_any,
        })
    }
}

struct FaultPresenter {
    options: Options,
    log: Log,
}

impl FaultPresenter {
    fn report(&self, snapshot: FaultSnapshot, summary: Summary) -> FaultReport {
        FaultReport {
            faults: snapshot.faults,
            summary,
            log: self.log.clone(),
        }
    }
}

impl Presenter<FaultSnapshot> for FaultPresenter {
    fn header(&self, _pids: &[i32]) -> String {
        if self.options.format != Format::Csv || self.options.summary {
            return String::new();
        }
        let more = if self.options.mapping {
            ",mapping,offset"
        } else {
            ""
        };
        format!("time_us,pid,address,access,type,elapsed_us,tid,comm{more}\n")
    }

    fn present(&mut self, snapshot: FaultSnapshot, summary: Summary) -> Finished<'_> {
        if summary.last && !snapshot.seen_any {
            self.log.print_warning(
                &summary.why_empty("no page fault passed the filters; an idle process has none"),
            );
        }
        // Without --summary, the rows have been written as they came, and there is no report.
        if !self.options.summary {
            return Finished {
                render: None,
                verdict: Ok(()),
            };
        }
        Finished {
            render: Some(
                self.report(snapshot, summary)
                    .into_render(self.options.format),
            ),
            verdict: Ok(()),
        }
    }

    fn glance(&mut self, snapshot: FaultSnapshot, summary: Summary) -> Result<Moment> {
        self.report(snapshot, summary).into_moment()
    }
}
