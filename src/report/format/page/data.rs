//! What the page's script is given. `script/types.d.ts` describes the same for that side.

use crate::report::overview::{Chart, Label, Overview, Path, Tree, Unit};
use crate::text::printable;
use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;
use std::io::BufWriter;

#[derive(Serialize)]
struct Data<'a> {
    chart: Option<Chart>,
    trees: Vec<SentTree<'a>>,
}

/// It has a list for each field of the paths, since like numbers compress best together.
#[derive(Serialize)]
struct SentTree<'a> {
    title: &'a str,
    unit: Unit,
    row_noun: &'a str,
    label_noun: Option<&'a str>,
    count_noun: Option<&'a str>,
    is_compared: bool,
    has_only_changes: bool,
    sample: Option<u64>,
    labels: Vec<&'a Label>,
    steps: Vec<u32>,
    rows: Vec<u32>,
    weights: Vec<u64>,
    befores: Vec<u64>,
    counts: Vec<u64>,
    variances: Vec<f32>,
    changes: Vec<&'a [(u32, i64)]>,
}

/// In order, a path mostly begins as the one before does, and only the rest of it is sent.
fn steps_of(paths: &[&Path]) -> Vec<u32> {
    let mut steps = Vec::new();
    let mut previous: &[u32] = &[];
    for Path { labels, .. } in paths {
        let pairs = previous.iter().zip(labels);
        let shared = pairs.take_while(|(one, other)| one == other).count();
        steps.extend([shared as u32, (labels.len() - shared) as u32]);
        steps.extend(&labels[shared..]);
        previous = labels;
    }
    steps
}

/// It is empty if no path has anything in that field.
fn column<'a, T: Default + PartialEq>(paths: &[&'a Path], field: impl Fn(&'a Path) -> T) -> Vec<T> {
    let values: Vec<T> = paths.iter().map(|path| field(path)).collect();
    let has_any = values.iter().any(|it| *it != T::default());
    if has_any { values } else { Vec::new() }
}

fn sent(tree: &Tree) -> SentTree<'_> {
    let mut paths: Vec<&Path> = tree.paths.iter().collect();
    paths.sort_by_key(|path| &path.labels);
    SentTree {
        title: &tree.title,
        unit: tree.unit,
        row_noun: tree.row_noun,
        label_noun: tree.label_noun,
        count_noun: tree.count_noun,
        is_compared: tree.is_compared,
        has_only_changes: tree.has_only_changes,
        sample: tree.sample,
        labels: tree.labels.iter().collect(),
        steps: steps_of(&paths),
        rows: paths.iter().map(|it| it.row).collect(),
        weights: paths.iter().map(|it| it.weight).collect(),
        befores: column(&paths, |it| it.before),
        counts: column(&paths, |it| it.count),
        variances: column(&paths, |it| it.variance as f32),
        changes: column(&paths, |it| &it.changes[..]),
    }
}

/// As gzipped JSON.
pub fn pack(overview: &Overview) -> Result<Vec<u8>> {
    let mut chart = overview.chart.clone();
    for curve in chart.iter_mut().flat_map(|it| &mut it.curves) {
        curve.name = printable(&curve.name).into_owned();
    }
    let data = Data {
        chart,
        trees: overview.trees.iter().map(sent).collect(),
    };
    let mut packed = Vec::new();
    let mut zipped = BufWriter::new(GzEncoder::new(&mut packed, Compression::default()));
    serde_json::to_writer(&mut zipped, &data)?;
    zipped
        .into_inner()
        .map_err(|it| it.into_error())?
        .finish()?;
    Ok(packed)
}
