//! pfaults's summary as an overview.

use crate::report::SavedHeading;
use crate::report::overview::{Label, Overview, Tone, Tree, Unit};
use crate::tools::common::tables::Saved;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct SavedFaults {
    #[serde(flatten)]
    heading: SavedHeading,
    mappings: Vec<Row>,
}

#[derive(Deserialize)]
struct Row {
    pid: u32,
    comm: String,
    mapping: String,
    minor: u64,
    major: u64,
    total_us: f64,
}

impl Saved for SavedFaults {
    fn overview(reports: &[Self]) -> Overview {
        let tree = |title: &str, unit: Unit, weight: fn(&Row) -> u64| {
            let mut sums = indexmap::IndexMap::<_, u64>::new();
            for row in reports.iter().flat_map(|report| &report.mappings) {
                let sum = sums.entry((row.pid, &row.comm, &row.mapping)).or_default();
                *sum = sum.saturating_add(weight(row));
            }
            let mut tree = Tree::new(title, unit, "mapping");
            for ((pid, comm, mapping), sum) in sums {
                let process = Label::process(pid, comm);
                let mapping = Label {
                    file: process.name.clone(),
                    ..Label::new(mapping, Tone::Own)
                };
                tree.add([process, mapping], sum, 0);
            }
            tree
        };
        let faults = Unit::Count("fault");
        let trees = vec![
            tree("All faults", faults, |it| it.minor.saturating_add(it.major)),
            tree("Major faults", faults, |it| it.major),
            tree("Time in faults", Unit::Nanoseconds, |it| {
                (it.total_us * 1e3) as u64
            }),
        ];
        let headings: Vec<_> = reports.iter().map(|it| &it.heading).collect();
        Overview::of_tables("page faults", &headings, trees)
    }
}
