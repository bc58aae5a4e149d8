//! mem-leak's report, with the warnings that keep it from looking like a clean bill of health.

use super::changes::Changes;
use super::{Options, growth, kernel, lag};
use crate::analysis::leaks::{PeakSnapshot, SpaceSnapshot, TimelineSnapshot};
use crate::log::Log;
use crate::model::{
    Descriptions, KernelCounter, ProcessEnd, ProcessGrowth, Row, Source, StackCurve, Summary,
    Timeline, ToolName, interval,
};
use crate::objects::Objects;
use crate::report::gate::CUT_SHORT;
use crate::report::{Builder, Report, Stack, StackSnapshot};
use crate::run::{Finished, Moment, Presenter};
use crate::text::human_bytes;
use crate::tools::common::presenter::StackOutput;
use anyhow::Result;

const SAMPLES_FOR_A_TREND: u64 = 16;

pub struct LeakSnapshot {
    pub spaces: Vec<SpaceSnapshot>,
    /// With `--peak`, its rows are reported in place of the spaces' own.
    pub peak: Option<PeakSnapshot>,
    pub timeline: Option<TimelineSnapshot>,
    pub objects: Objects,
    pub descriptions: Descriptions,
    /// Empty unless it is of the kernel.
    pub kernel_counters: Vec<KernelCounter>,
}

pub struct LeakPresenter {
    pub reporter: Reporter,
    pub output: StackOutput,
    /// The targets that were given by number.
    pub pids: Vec<i32>,
}

impl Presenter<LeakSnapshot> for LeakPresenter {
    fn present(&mut self, snapshot: LeakSnapshot, summary: Summary) -> Finished<'_> {
        let mut report = self.reporter.report(snapshot, &summary);
        // Only these were to run to their end. A program may well end its own children with a
        // signal.
        for process in report
            .processes
            .iter()
            .filter(|process| self.pids.contains(&process.pid))
        {
            if matches!(
                process.ending,
                Some(ProcessEnd::Killed { .. } | ProcessEnd::OomKilled)
            ) {
                report.unwatched.push(format!(
                    "{CUT_SHORT}: a signal ended {} ({})",
                    process.comm, process.pid
                ));
            }
        }
        self.output.finish(report, Some(&summary))
    }

    fn glance(&mut self, snapshot: LeakSnapshot, summary: Summary) -> Result<Moment> {
        Ok(self.output.moment(self.reporter.report(snapshot, &summary)))
    }
}

pub struct Reporter {
    options: Options,
    builder: Builder,
    changes: Changes,
    /// Whether a process is left out because an earlier report had its end.
    has_forgotten: bool,
}

impl Reporter {
    pub fn new(options: &Options, log: &Log) -> Self {
        let mut scope = Vec::new();
        if !options.older.is_zero() {
            scope.push(format!(
                "only what has been outstanding for {}",
                humantime::format_duration(options.older)
            ));
        }
        if options.unreachable {
            scope.push("only what nothing points to".into());
        }
        if options.peak {
            scope.push("as it was when the tracked total was highest".into());
        }
        if options.mmap {
            scope.push("with the program's own anonymous mappings".into());
        }
        let source = if options.kernel {
            Source::Kernel
        } else {
            Source::Heap
        };
        Self {
            builder: options
                .stacks
                .builder(ToolName::MemLeak, source, scope, log),
            options: options.clone(),
            changes: Changes::default(),
            has_forgotten: false,
        }
    }

    pub fn report(&mut self, snapshot: LeakSnapshot, summary: &Summary) -> Report {
        let LeakSnapshot {
            spaces,
            peak,
            timeline,
            objects,
            descriptions,
            kernel_counters,
        } = snapshot;
        let timeline = timeline.map(|it| self.name_curves(it, &objects, &descriptions));
        let mut processes: Vec<ProcessGrowth> =
            spaces.iter().filter_map(SpaceSnapshot::process).collect();
        processes.sort_by_key(|process| (std::cmp::Reverse(process.rss_growth_bytes), process.pid));
        let heaps = processes.iter().flat_map(|it| &it.collected_heap);
        let sample = heaps.map(|heap| heap.sample).filter(|&it| it > 1).max();
        let summary = &Summary {
            sample: summary.sample.max(sample),
            ..summary.clone()
        };
        let had_forgotten = self.has_forgotten;
        self.has_forgotten |= summary.forgets_the_dead
            && !summary.is_delta()
            && spaces.iter().any(|space| space.has_exited);
        let peak_s = peak.as_ref().map(|peak| peak.time.as_secs_f64());
        let peak_bound = peak.as_ref().and_then(|peak| peak.upper_bound);
        let (mut rows, objects) = match peak {
            Some(PeakSnapshot { rows, .. }) => (rows, objects),
            None if summary.is_delta() => {
                self.changes.next(spaces, objects, summary.forgets_the_dead)
            }
            None => (
                spaces
                    .into_iter()
                    .flat_map(SpaceSnapshot::into_rows)
                    .collect(),
                objects,
            ),
        };
        let doubtful = self.take_doubtful(&mut rows, &objects, &descriptions);
        let stacks = StackSnapshot {
            rows,
            objects,
            descriptions,
        };
        let is_unjudged = processes.iter().any(lag::is_unjudged);
        let if_empty = if is_unjudged {
            "no collection has shown yet which objects are in use".into()
        } else {
            self.if_empty(summary)
        };
        let mut report = self.builder.build(stacks, summary, &if_empty);
        if is_unjudged {
            report
                .unwatched
                .push("a heap was not collected during the trace".into());
        }
        if summary.is_delta() {
            report.baseline = Some(
                report
                    .stacks
                    .iter()
                    .filter_map(|stack| stack.baseline)
                    .sum(),
            );
        }
        if had_forgotten {
            report
                .scope
                .push("without the processes that had ended by the report before".into());
            report
                .unwatched
                .push("processes that had ended were left out".into());
        }

        report.peak_bytes_high = peak_bound;
        report.update_intervals();
        let mut warnings: Vec<_> = processes
            .iter()
            .filter_map(|it| growth::warning(it, &report, &self.options))
            .take(3)
            .collect();
        warnings.extend(
            processes
                .iter()
                .find_map(|it| growth::pools_warning(it, &self.options)),
        );
        for process in processes
            .iter()
            .filter(|process| process.ending == Some(ProcessEnd::OomKilled))
            .take(3)
        {
            warnings.push(format!(
                "{} ({}) was ended by the OOM killer",
                process.comm, process.pid
            ));
        }
        let lags = processes
            .iter()
            .flat_map(|it| lag::warnings(it, &self.options));
        warnings.extend(lags.take(6));
        warnings.extend(kernel::unexplained_growth(&kernel_counters, &self.options));
        warnings.extend(self.unseen_growth(report.sample));
        warnings.extend(unseen_peak(&report));
        for warning in warnings {
            self.builder.warn(&mut report, warning);
        }
        Report {
            processes,
            kernel_counters,
            peak_s,
            doubtful,
            timeline,
            ..report
        }
    }

    fn name_curves(
        &mut self,
        TimelineSnapshot { timeline, curves }: TimelineSnapshot,
        objects: &Objects,
        descriptions: &Descriptions,
    ) -> Timeline {
        let stacks: Vec<_> = curves.iter().map(|(stack, _)| &**stack).collect();
        let frames = self.builder.own_frames(&stacks, objects, descriptions);
        let named = frames.into_iter().zip(curves);
        let curves = named.map(|(frame, (_, bytes))| StackCurve { frame, bytes });
        Timeline {
            stacks: curves.collect(),
            ..timeline
        }
    }

    /// With `--unreachable`, a row that is lost in neither way is of blocks that are in doubt.
    fn take_doubtful(
        &mut self,
        rows: &mut Vec<Row>,
        objects: &Objects,
        descriptions: &Descriptions,
    ) -> Vec<Stack> {
        let rows: Vec<Row> = rows
            .extract_if(.., |row| self.options.unreachable && row.leak.is_none())
            .filter(|row| row.totals.count > 0)
            .map(|row| Row {
                stack: row.stack,
                totals: row.totals,
                ..Row::default()
            })
            .collect();
        if rows.is_empty() {
            return Vec::new();
        }
        self.builder.name_stacks(StackSnapshot {
            rows,
            objects: objects.clone(),
            descriptions: descriptions.clone(),
        })
    }

    fn if_empty(&self, summary: &Summary) -> String {
        let sample = self
            .options
            .stacks
            .sizes
            .sample
            .max(summary.sample)
            .filter(|&sample| sample > 1);
        let losses = &summary.losses;
        let reason = if let Some(sample) = sample {
            let (_, most) = interval(0, 0.0, sample);
            &format!(
                "no sampled block is left, but up to {} may be outstanding in blocks that were \
                 not sampled; trace for longer, or with a smaller --sample",
                human_bytes(most)
            )
        } else if losses.lost.events > 0 || losses.late > 0 || !losses.unwatched.is_empty() {
            "no block that was seen is left, but some may have been missed"
        } else if self.options.unreachable {
            "something points to every block that was allocated while tracing and is still there"
        } else if !self.options.older.is_zero() {
            "nothing that was allocated while tracing is as old as --older"
        } else {
            "all that was allocated while tracing was freed, or nothing was allocated; what came \
             before is not seen, but `mem-leak --explain` shows it"
        };
        self.options.stacks.if_empty(reason)
    }

    fn unseen_growth(&self, sample: Option<u64>) -> Option<String> {
        let sample = sample?;
        (self.options.growing && sample > 1).then(|| {
            format!(
                "with sampling, a stack that grew by less than about {} may be missing, or may \
                 not seem steady; lower --sample, or trace for longer",
                human_bytes(SAMPLES_FOR_A_TREND * sample)
            )
        })
    }
}

/// The peak is taken from a moment that was sampled well enough to measure, and a higher one may
/// not have been.
fn unseen_peak(report: &Report) -> Option<String> {
    let most = report
        .peak_bytes_high
        .filter(|&most| most / 3 > report.totals.bytes)?;
    Some(format!(
        "at times the samples were too sparse to rule out a higher peak, of up to {}; give a \
         smaller --sample",
        human_bytes(most)
    ))
}
