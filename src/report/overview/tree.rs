//! Weighted paths, from which a flame graph and a table are drawn: stacks, the ways from holders to
//! their blocks, or processes and their mappings.

use super::{Culprit, Unit, percent};
use crate::text::printable;
use indexmap::IndexSet;
use serde::Serialize;

const MOST_CULPRITS: usize = 5;

/// What a label is coloured by.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Tone {
    /// The program's own code, or whatever else the reader is looking for.
    #[default]
    Own,
    Library,
    Kernel,
    /// A process, or something else that only groups what is under it.
    Group,
}

#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Label {
    /// As a screen has room for it.
    pub name: String,
    /// Empty unless it is longer than that.
    pub whole_name: String,
    /// The file or the module.
    pub file: String,
    pub line: Option<u32>,
    pub tone: Tone,
}

impl Label {
    pub fn new(name: &str, tone: Tone) -> Self {
        Self {
            name: name.into(),
            tone,
            ..Self::default()
        }
    }

    pub fn process(pid: impl std::fmt::Display, comm: &str) -> Self {
        Self::new(&format!("{comm} ({pid})"), Tone::Group)
    }

    pub fn place(&self) -> String {
        match self.line {
            Some(line) => format!("{}:{line}", self.file),
            None => self.file.clone(),
        }
    }
}

#[derive(Default)]
pub struct Path {
    /// Outermost first.
    pub labels: Vec<u32>,
    /// The label of the table's row that it counts in.
    pub row: u32,
    pub weight: u64,
    /// Its weight in the baseline.
    pub before: u64,
    pub count: u64,
    /// Of the weight, if that is an estimate.
    pub variance: f64,
    /// By the index of a span of the chart: how much its weight rose in that.
    pub changes: Vec<(u32, i64)>,
}

impl Path {
    /// The last label is its row.
    pub fn new(labels: Vec<u32>, weight: u64) -> Self {
        Self {
            row: labels.last().copied().unwrap_or_default(),
            labels,
            weight,
            ..Self::default()
        }
    }

    /// Without a baseline, that is its whole weight.
    pub fn change(&self) -> i128 {
        i128::from(self.weight) - i128::from(self.before)
    }
}

pub struct Tree {
    pub title: String,
    pub unit: Unit,
    /// What a row is, what any label is, and what the paths count if they do. All are singular.
    pub row_noun: &'static str,
    pub label_noun: Option<&'static str>,
    pub count_noun: Option<&'static str>,
    /// Whether a path can have shrunk.
    pub is_compared: bool,
    /// Whether `weight` and `before` say nothing but by their difference.
    pub has_only_changes: bool,
    /// If the weights have intervals: the bytes for each sample.
    pub sample: Option<u64>,
    pub labels: IndexSet<Label, foldhash::fast::RandomState>,
    pub paths: Vec<Path>,
}

/// The paths that have one row.
pub struct Row {
    pub label: u32,
    pub change: i128,
    pub count: u64,
    /// Their indexes.
    pub paths: Vec<usize>,
}

impl Tree {
    pub fn new(title: &str, unit: Unit, row_noun: &'static str) -> Self {
        Self {
            title: title.into(),
            unit,
            row_noun,
            label_noun: None,
            count_noun: None,
            is_compared: false,
            has_only_changes: false,
            sample: None,
            labels: IndexSet::default(),
            paths: Vec::new(),
        }
    }

    /// This is where the target's text loses the characters that a terminal would act on.
    pub fn number(&mut self, mut label: Label) -> u32 {
        for text in [&mut label.name, &mut label.whole_name, &mut label.file] {
            *text = printable(text).into_owned();
        }
        self.labels.insert_full(label).0 as u32
    }

    pub fn label(&self, number: u32) -> &Label {
        &self.labels[number as usize]
    }

    /// A path of no weight is left out.
    pub fn add(&mut self, labels: impl IntoIterator<Item = Label>, weight: u64, before: u64) {
        if weight > 0 || before > 0 {
            let labels = labels.into_iter().map(|it| self.number(it)).collect();
            self.paths.push(Path {
                before,
                ..Path::new(labels, weight)
            });
        }
    }

    pub fn total(&self) -> i128 {
        self.paths.iter().map(Path::change).sum()
    }

    /// What has grown most comes first.
    pub fn rows(&self) -> Vec<Row> {
        let mut indexes: Vec<usize> = (0..self.paths.len()).collect();
        indexes.sort_by_key(|&it| (self.paths[it].row, -self.paths[it].change()));
        let groups = indexes.chunk_by(|&one, &next| self.paths[one].row == self.paths[next].row);
        let row = |group: &[usize]| {
            let paths = group.iter().map(|&index| &self.paths[index]);
            Row {
                label: self.paths[group[0]].row,
                change: paths.clone().map(Path::change).sum(),
                count: paths.map(|it| it.count).fold(0, u64::saturating_add),
                paths: group.into(),
            }
        };
        let mut rows: Vec<Row> = groups.map(row).collect();
        rows.sort_by_key(|row| -row.change);
        rows
    }

    /// With its sign, if it is a change.
    pub fn amount(&self, change: i128) -> String {
        let sign = if self.is_compared && change > 0 {
            "+"
        } else {
            ""
        };
        format!("{sign}{}", self.unit.text(change))
    }

    pub fn culprits(&self) -> Vec<Culprit> {
        let mut rows = self.rows();
        rows.retain(|row| row.change > 0);
        let total: i128 = rows.iter().map(|row| row.change).sum();
        let culprit = |row: &Row| Culprit {
            share: percent(row.change as f64, total as f64),
            amount: self.amount(row.change),
            name: self.label(row.label).name.clone(),
            place: self.label(row.label).place(),
            holders: None,
        };
        let notable = rows.iter().filter(|row| row.change >= total / 200);
        notable.take(MOST_CULPRITS).map(culprit).collect()
    }
}
