//! mmfilepage's reports as an overview: that of a trace, and that of `--cached`.

use crate::report::SavedHeading;
use crate::report::overview::{Label, Overview, Tone, Tree, Unit};
use crate::tools::common::tables::Saved;
use indexmap::IndexMap;
use serde::Deserialize;
use std::collections::BTreeMap;

/// The smaller files count together, under their first two directories.
const MOST_FILES: usize = 20_000;
/// By their names in JSON.
const TITLES: [(&str, &str); 8] = [
    ("alloc", "Allocated"),
    ("free", "Freed"),
    ("cache_add", "Added to the cache"),
    ("cache_del", "Removed from the cache"),
    ("f_fault", "Faults on files"),
    ("f_cow", "Copied on write"),
    ("f_kunmap", "Unmapped by the kernel"),
    ("f_uunmap", "Unmapped by the process"),
];

#[derive(Deserialize)]
pub struct SavedPages {
    #[serde(flatten)]
    heading: SavedHeading,
    unit: String,
    /// Only `--cached` has it.
    page_bytes: Option<u64>,
    #[serde(default)]
    processes: Vec<Process>,
    #[serde(default)]
    files: Vec<File>,
    /// Of all the files, though `-t` may have left some out.
    #[serde(default)]
    cached: u64,
}

#[derive(Deserialize)]
struct Process {
    pid: Option<u32>,
    comm: String,
    #[serde(flatten)]
    columns: BTreeMap<String, serde_json::Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct File {
    path: String,
    deleted: bool,
    cached: u64,
    dirty: u64,
    cache_add: u64,
    cache_del: u64,
}

impl File {
    /// The directories, and then the file unless it is too small to have a row.
    fn labels(&self, is_listed: bool) -> Vec<Label> {
        let (directory, name) = self.path.rsplit_once('/').unwrap_or(("", &self.path));
        let depth = if is_listed { usize::MAX } else { 2 };
        let parts = directory.split('/').filter(|it| !it.is_empty()).take(depth);
        let mut labels: Vec<Label> = parts.map(|it| Label::new(it, Tone::Group)).collect();
        let mark = if self.deleted { " (deleted)" } else { "" };
        labels.push(match is_listed {
            true => Label {
                file: directory.into(),
                ..Label::new(&format!("{name}{mark}"), Tone::Own)
            },
            false => Label::new("(smaller files)", Tone::Library),
        });
        labels
    }
}

fn tree_of_files(
    reports: &[SavedPages],
    title: &str,
    unit: Unit,
    weight: impl Fn(&File) -> u64,
) -> Tree {
    let mut files = IndexMap::<_, (&File, u64)>::new();
    for file in reports.iter().flat_map(|it| &it.files) {
        let (_, sum) = files.entry((&file.path, file.deleted)).or_insert((file, 0));
        *sum = sum.saturating_add(weight(file));
    }
    files.sort_by_cached_key(|_, &(_, weight)| std::cmp::Reverse(weight));
    let mut sums = IndexMap::<Vec<Label>, u64>::new();
    for (rank, (file, weight)) in files.into_values().enumerate() {
        let sum = sums.entry(file.labels(rank < MOST_FILES)).or_default();
        *sum = sum.saturating_add(weight);
    }
    let mut tree = Tree::new(title, unit, "file");
    for (labels, weight) in sums {
        tree.add(labels, weight, 0);
    }
    tree
}

fn trees_of_cache(reports: &[SavedPages], page_bytes: u64) -> Vec<Tree> {
    let bytes = |pages: u64| pages.saturating_mul(page_bytes);
    let mut cached = tree_of_files(reports, "Cached", Unit::Bytes, |it| bytes(it.cached));
    let all = reports.iter().map(|it| i128::from(bytes(it.cached)));
    let rest = u64::try_from(all.sum::<i128>() - cached.total()).unwrap_or(0);
    cached.add([Label::new("(files beyond -t)", Tone::Library)], rest, 0);
    let dirty = tree_of_files(reports, "Dirty", Unit::Bytes, |it| bytes(it.dirty));
    vec![cached, dirty]
}

fn trees_of_trace(reports: &[SavedPages]) -> Vec<Tree> {
    let counts_events = reports.iter().any(|it| it.unit == "events");
    let unit = Unit::Count(if counts_events { "event" } else { "page" });
    let of_processes = |(column, title): (&str, &str)| {
        let mut tree = Tree::new(title, unit, "process");
        for process in reports.iter().flat_map(|it| &it.processes) {
            let label = match process.pid {
                Some(pid) => Label::process(pid, &process.comm).name,
                None => process.comm.clone(),
            };
            let count = process.columns.get(column).and_then(|it| it.as_u64());
            tree.add([Label::new(&label, Tone::Own)], count.unwrap_or(0), 0);
        }
        tree
    };
    let added = tree_of_files(reports, "Added, by file", unit, |it| it.cache_add);
    let removed = tree_of_files(reports, "Removed, by file", unit, |it| it.cache_del);
    let of_files = [added, removed]
        .into_iter()
        .filter(|it| !it.paths.is_empty());
    of_files.chain(TITLES.map(of_processes)).collect()
}

impl Saved for SavedPages {
    fn overview(reports: &[Self]) -> Overview {
        let headings: Vec<_> = reports.iter().map(|it| &it.heading).collect();
        if let Some(page_bytes) = reports.first().and_then(|it| it.page_bytes) {
            let trees = trees_of_cache(reports, page_bytes);
            return Overview::of_tables("the page cache", &headings, trees);
        }
        let what = "pages and the page cache";
        Overview {
            notes: vec![super::report::NOT_WHAT_IS_KEPT.into()],
            ..Overview::of_tables(what, &headings, trees_of_trace(reports))
        }
    }
}
