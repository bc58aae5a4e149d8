//! mmfilepage's series for Prometheus.

use super::report::{COLUMNS, PageReport};
use crate::model::Summary;
use crate::report::format::metrics::{DEFAULT_TOP, Exporter, Health, Page, heaviest};
use crate::text::printable;
use foldhash::HashMap;

pub struct PageMetrics {
    exporter: Exporter,
    /// None for a column that is not shown, or that this kernel cannot supply.
    total: [Option<u64>; 8],
    by_command: HashMap<String, [u64; 8]>,
}

impl PageMetrics {
    pub fn new(exporter: Exporter) -> Self {
        Self {
            exporter,
            total: [Some(0), Some(0), Some(0), Some(0), None, None, None, None],
            by_command: HashMap::default(),
        }
    }

    /// Each report is of an interval.
    pub fn page(&mut self, report: &PageReport, summary: &Summary) -> Page {
        for row in &report.processes {
            let of_command = self
                .by_command
                .entry(printable(&row.comm).into())
                .or_default();
            for (index, pages) in row.columns.iter().enumerate() {
                let Some(pages) = pages else { continue };
                *self.total[index].get_or_insert(0) += pages;
                of_command[index] += pages;
            }
        }
        let losses = &summary.losses;
        let health = Health {
            lost: losses.lost,
            late: losses.late,
            warnings: losses.warnings.len(),
            is_delta: true,
        };
        let mut page = self.exporter.page(
            &[("source", "pages"), ("target", &summary.target)],
            &health,
            Some(summary),
        );
        let top = heaviest(&mut self.by_command, DEFAULT_TOP, |counts| {
            counts[..4].iter().sum()
        });
        for (index, column) in COLUMNS.iter().enumerate() {
            let Some(total) = self.total[index] else {
                continue;
            };
            page.add(
                "memtap_pages_total",
                "Pages, by mmfilepage's column.",
                &[("column", column.name)],
                total as f64,
            );
            for (comm, counts) in &top {
                let help = "Pages, for the top commands.";
                let labels = [("column", column.name), ("comm", comm)];
                page.add(
                    "memtap_command_pages_total",
                    help,
                    &labels,
                    counts[index] as f64,
                );
            }
        }
        page
    }
}
