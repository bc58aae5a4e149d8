//! mmfilepage: pages and page cache, by process and by file.

mod args;
mod cached;
mod files;
mod metrics;
mod mounts;
mod overview;
mod processes;
mod report;

pub use args::Mmfilepage;

use crate::arch::HAS_FAULT_TRACEPOINTS;
use crate::bpf::{Hook, Kernel, PageCounts, PageOptions, Setup, basic, full};
use crate::limits::Limits;
use crate::log::Log;
use crate::model::{Event, Losses, Summary};
use crate::objects::Objects;
use crate::report::Render;
use crate::report::format::Format;
use crate::run::{Blueprint, Finished, Moment, Presenter, Tool};
use crate::source::{Observer, PtracePolicy, Request, Stacks, Tracer};
use crate::tools::common::tables::Table;
use anyhow::Result;
use files::Files;
use metrics::PageMetrics;
use processes::Processes;
use report::{PageReport, PageTable};
use std::time::Duration;

/// The command line's options of the same names.
#[derive(Clone, Copy)]
struct Options {
    format: Format,
    events: bool,
    wide: bool,
    by_command: bool,
    by_file: bool,
    is_delta: bool,
}

impl Blueprint for Options {
    type Tool = PageTool;

    fn request(&self, kernel: &Kernel) -> Result<Request> {
        let mut setup =
            Setup::new::<full::MmfilepageSkelBuilder>().or::<basic::MmfilepageSkelBuilder>();
        setup.pages = PageOptions {
            events_as_one: self.events,
            by_file: self.by_file,
            ..PageOptions::default()
        };
        if self.wide {
            let unmaps = [Hook::UnmapPages, Hook::UnmapHuge, Hook::UnmapPage];
            setup.hooks.extend(
                unmaps
                    .into_iter()
                    .filter(|&hook| kernel.allows_fentry(hook)),
            );
            // Before 6.2 the tracepoint has a third argument, and misses most changes.
            if (setup.hooks.is_empty() || !HAS_FAULT_TRACEPOINTS)
                && kernel.tracepoint("rss_stat") == Some(2)
            {
                setup.hooks.push(Hook::RssChange);
            }
            setup
                .hooks
                .extend(Hook::FAULT_STARTS.iter().chain(&[Hook::Fault]));
        }
        if self.by_file {
            setup.hooks.extend([Hook::LruInsertion, Hook::FreshPages]);
        }
        Ok(Request {
            setup,
            stacks: Stacks::None,
            ptrace_policy: PtracePolicy::Never,
            profiles: None,
        })
    }

    fn build(&self, tracer: &Tracer, limits: &Limits, log: &Log) -> Result<PageTool> {
        // The columns are those of `report::COLUMNS`. Every kernel supplies the first four.
        let mut supplied = vec![true; 4];
        if self.wide {
            let sees_unmaps =
                tracer.program.has(Hook::UnmapPages) || tracer.program.has(Hook::UnmapPage);
            let sees_copies =
                (sees_unmaps && HAS_FAULT_TRACEPOINTS) || tracer.program.has(Hook::RssChange);
            supplied.extend([true, sees_copies, sees_unmaps, sees_unmaps]);
            if !sees_unmaps {
                log.say("this kernel allows no fentry, which the unmap columns need");
            }
        }
        Ok(PageTool {
            counts: PageCounts::of(&tracer.program)?,
            processes: Processes::new(self.by_command, limits.stack_bytes() / 256),
            files: self
                .by_file
                .then(|| Files::new(&tracer.program, self.is_delta))
                .transpose()?,
            supplied,
        })
    }
}

struct PageTool {
    counts: PageCounts,
    processes: Processes,
    /// None without `--by-file`.
    files: Option<Files>,
    /// For each column that is shown, whether this kernel can fill it.
    supplied: Vec<bool>,
}

impl Observer for PageTool {
    fn event(&mut self, event: Event, _at: Duration, _objects: &Objects) {
        match event {
            Event::Pages(process) => self.processes.add_reaped(process),
            Event::File(file) => {
                if let Some(files) = &mut self.files {
                    files.add(&file);
                }
            }
            _ => {}
        }
    }
}

impl Tool for PageTool {
    type Snapshot = PageReport;

    fn describe(&self, _tracer: &Tracer, _certain: bool) -> Result<String> {
        Ok("pages and the page cache".into())
    }

    fn read_counts(&mut self) -> Result<()> {
        self.processes.set_live(self.counts.processes()?);
        self.files.as_mut().map_or(Ok(()), Files::read_counts)
    }

    fn add_losses(&self, losses: &mut Losses) {
        if let Some(files) = &self.files {
            files.add_losses(losses);
        }
    }

    fn snapshot(&mut self, _tracer: &Tracer, summary: &Summary) -> Result<PageReport> {
        let processes = self.processes.rows(&self.supplied);
        if summary.is_delta() {
            self.processes.end_interval();
        }
        Ok(PageReport {
            shown_columns: self.supplied.len(),
            processes,
            files: self.files.as_ref().map(Files::rows),
        })
    }
}

struct PagePresenter {
    options: Options,
    /// The selection, unless it is of all processes or is by number.
    subset: Option<String>,
    /// Set if the format is Prometheus's.
    metrics: Option<PageMetrics>,
    log: Log,
}

impl PagePresenter {
    fn table(&self, report: PageReport, summary: Summary) -> PageTable {
        PageTable {
            report,
            options: self.options,
            summary,
            log: self.log.clone(),
        }
    }
}

impl Presenter<PageReport> for PagePresenter {
    fn header(&self, pids: &[i32]) -> String {
        if self.options.format != Format::Text {
            return String::new();
        }
        let pids = pids
            .iter()
            .map(i32::to_string)
            .collect::<Vec<_>>()
            .join(",");
        let mode = if pids.is_empty() {
            "mode - All Pids".into()
        } else {
            format!("mode Specific Pid, traced pid: {pids}")
        };
        let subset = self
            .subset
            .as_ref()
            .map(|subset| format!("# only {}\n", crate::text::printable(subset)));
        format!(
            "Starting data collection\n{mode}\n{}\n",
            subset.unwrap_or_default()
        )
    }

    fn present(&mut self, report: PageReport, summary: Summary) -> Finished<'_> {
        if report.processes.is_empty() && !(summary.is_delta() && summary.is_one_of_several) {
            self.log.print_warning(
                &summary
                    .why_empty("no page was allocated, freed or cached; the target may be idle"),
            );
        }
        let render: Render<'_> = match self
            .metrics
            .as_mut()
            .map(|metrics| metrics.page(&report, &summary))
        {
            Some(page) => Box::new(move |out| page.write(out)),
            None => self.table(report, summary).into_render(self.options.format),
        };
        Finished {
            render: Some(render),
            verdict: Ok(()),
        }
    }

    fn glance(&mut self, report: PageReport, summary: Summary) -> Result<Moment> {
        self.table(report, summary).into_moment()
    }
}
