//! mem-leak's report, with the warnings that keep it from looking like a clean bill of health.

use super::{MemLeak, NOTABLE_GROWTH};
use crate::report::{Growth, ProcessGrowth, Report, Stack};
use crate::session::Summary;
use crate::text::human_bytes;
use crate::tools::presenter::Gather;
use anyhow::Result;

/// Kernel objects that are known to be freed in bulk, by a function in their stack.
const FREED_IN_BULK: [&str; 4] = ["skb", "mas_", "mt_", "io_alloc_req"];

const SAMPLES_FOR_A_TREND: u64 = 16;

impl Gather for MemLeak {
    fn gather(&mut self, summary: &Summary) -> Result<Report> {
        let (options, mut live) = (&self.options, Vec::new());
        for books in self.books.values_mut() {
            if !self.ended {
                books.measure();
            }
            live.push(books.figures(summary.duration, &options.selector(), options.unreachable));
        }
        let (mut rows, mut processes) = (Vec::new(), Vec::new());
        for figures in live.iter().chain(&self.exited) {
            processes.extend(figures.process.clone());
            rows.extend(figures.tallies.rows().map(|(index, row)| {
                let growth = self.ledger.growth.as_ref().map(|growth| growth.of(index, figures.life.clone()));
                let growth = growth.map(|growth| if options.unreachable { share(growth, row.bytes) } else { growth });
                (index, Stack { growth, may_be_overstated: self.freed_unseen.contains(&index), ..row })
            }));
        }
        let if_empty = match () {
            () if options.unreachable => "something points to every block that was allocated while tracing",
            () if !options.older.is_zero() => "nothing that was allocated while tracing is as old as --older",
            () => {
                "all that was allocated while tracing was freed, or nothing was allocated; what came before is not seen"
            }
        };
        let mut report = self.reporter.report(&self.recorder, rows, summary, if_empty);
        report.scope.extend(options.scope());
        processes.sort_by_key(|process| (std::cmp::Reverse(process.rss_growth_bytes), process.pid));

        let unexplained = processes.iter().filter_map(|process| self.unexplained(process)).take(3);
        let unseen = options.kernel.then(|| self.unseen_frees(&mut report)).flatten();
        let warnings: Vec<String> = unexplained.chain(unseen).chain(self.unseen_growth()).collect();
        warnings.into_iter().for_each(|warning| self.reporter.warn(&mut report, warning));
        report.processes = processes;
        Ok(report)
    }
}

/// A series is of all the stack's blocks, and lost ones are only a part of those.
fn share(growth: Growth, lost: u64) -> Growth {
    let share = (lost as f64 / growth.series.last().map_or(1, |sample| sample.1.max(1)) as f64).min(1.0);
    let series = growth.series.into_iter().map(|(time, bytes)| (time, (bytes as f64 * share) as u64)).collect();
    Growth { bytes_per_s: growth.bytes_per_s * share, series }
}

impl MemLeak {
    fn unexplained(&self, process: &ProcessGrowth) -> Option<String> {
        let growth = process
            .rss_growth_bytes
            .filter(|&growth| growth >= NOTABLE_GROWTH && process.tracked_bytes < growth as u64 / 2)?;
        let (pid, is_live) = (process.pid, crate::target::live_thread(process.pid, 0).is_some());
        let target = if is_live { format!("-p {pid}") } else { "-- COMMAND".into() };
        let mappings = if self.options.mmap {
            String::new()
        } else {
            format!(", or `mem-leak --mmap {target}` for its own mappings")
        };
        let narrowed = self.options.tracing.narrowing().map(|options| format!("trace without {options}, or "));
        Some(format!(
            "{} ({pid}) grew by {}, of which tracked blocks explain only {}; {}run `malloc-stacks --source faults {target}` \
             to see who touches the rest{mappings}",
            process.comm,
            human_bytes(growth),
            human_bytes(process.tracked_bytes),
            narrowed.unwrap_or_default(),
        ))
    }

    fn unseen_growth(&self) -> Option<String> {
        let sample = self.options.tracing.sample;
        (self.options.growing && sample > 1).then(|| {
            format!(
                "with --sample, a stack that grew by less than about {} may be missing, or may not seem steady; \
                 lower it, or trace for longer",
                human_bytes(SAMPLES_FOR_A_TREND * sample)
            )
        })
    }

    fn unseen_frees(&self, report: &mut Report) -> Option<String> {
        let is_hooked = self.program.program("on_bulk_free").is_ok();
        for stack in report.stacks.iter_mut().filter(|_| !is_hooked) {
            let mut callers = stack.frames.iter().take(4).filter_map(|frame| frame.function.as_deref());
            stack.may_be_overstated |= callers.any(|name| FREED_IN_BULK.iter().any(|part| name.contains(part)));
        }
        let marked = report.stacks.iter().filter(|stack| stack.may_be_overstated);
        let mut callers: Vec<String> = marked.filter_map(|stack| Some(stack.frames.get(1)?.name())).collect();
        let stacks = callers.len();
        callers.sort();
        callers.dedup();
        callers.truncate(8);
        let which = format!(
            "{stacks} stacks are marked as perhaps overstated{}{}",
            if stacks > 0 { ": " } else { "" },
            callers.join(", ")
        );
        match is_hooked {
            true => (stacks > 0)
                .then(|| format!("some objects were freed with no trace, and their address used again; {which}")),
            false => Some(format!(
                "this kernel allows no fentry, so bulk frees (kmem_cache_free_bulk: socket buffers, kfree_rcu) are seen \
                 only when the address is used again; {which}"
            )),
        }
    }
}
