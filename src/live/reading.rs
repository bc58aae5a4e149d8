//! A moment with the rates and the curves that come of the moments before it.

use super::Moment;
use crate::report::overview::{Label, Tree, Unit};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A rate is taken over about this long, or else since the moment before.
const WINDOW: Duration = Duration::from_secs(5);
const MOST_POINTS: usize = 512;

pub struct Reading {
    pub moment: Moment,
    /// One for each of its trees.
    pub tables: Vec<Table>,
}

pub struct Table {
    pub total: i128,
    /// For each second. The first moment has none.
    pub rate: Option<f64>,
    /// Seconds since the first moment, and the total then.
    pub curve: Vec<(f64, f64)>,
    pub rows: Vec<Row>,
}

pub struct Row {
    pub label: Label,
    pub amount: i128,
    pub rate: Option<f64>,
    pub count: u64,
    /// Indexes in the tree, the heaviest first.
    pub paths: Vec<usize>,
}

struct Earlier {
    at: Instant,
    total: i128,
    amounts: HashMap<Label, i128>,
}

#[derive(Default)]
struct Past {
    curve: Vec<(f64, f64)>,
    /// The least time between two of its points, but for the last.
    step: f64,
    earlier: VecDeque<Earlier>,
}

impl Past {
    fn add_point(&mut self, point: (f64, f64)) {
        if let [.., before, last] = self.curve[..]
            && last.0 - before.0 < self.step
        {
            self.curve.pop();
        }
        self.curve.push(point);
        if self.curve.len() > MOST_POINTS {
            self.curve = self.curve.iter().copied().step_by(2).collect();
            self.step = 2.0 * point.0 / MOST_POINTS as f64;
        }
    }

    fn table_of(&mut self, tree: &Tree, start: Instant, at: Instant) -> Table {
        while self.earlier.get(1).is_some_and(|it| at - it.at >= WINDOW) {
            self.earlier.pop_front();
        }
        let total = tree.total();
        self.add_point(((at - start).as_secs_f64(), total as f64));
        let is_rate = tree.unit == Unit::BytesPerSecond;
        let earlier = self.earlier.front().filter(|it| it.at < at && !is_rate);
        let rate = |now: i128, before: &dyn Fn(&Earlier) -> i128| {
            earlier.map(|it| (now - before(it)) as f64 / (at - it.at).as_secs_f64())
        };
        let rows = tree.rows().into_iter().map(|row| {
            let label = tree.label(row.label).clone();
            Row {
                rate: rate(row.change, &|it| {
                    it.amounts.get(&label).copied().unwrap_or(0)
                }),
                label,
                amount: row.change,
                count: row.count,
                paths: row.paths,
            }
        });
        let table = Table {
            total,
            rate: rate(total, &|it| it.total),
            curve: self.curve.clone(),
            rows: rows.collect(),
        };
        let amounts = table.rows.iter().map(|it| (it.label.clone(), it.amount));
        self.earlier.push_back(Earlier {
            at,
            total,
            amounts: amounts.collect(),
        });
        table
    }
}

#[derive(Default)]
pub struct History {
    start: Option<Instant>,
    /// By the title of a tree.
    pasts: HashMap<String, Past>,
}

impl History {
    pub fn add(&mut self, moment: Moment) -> Reading {
        let start = *self.start.get_or_insert(moment.at);
        let table = |tree: &Tree| {
            let past = self.pasts.entry(tree.title.clone()).or_default();
            past.table_of(tree, start, moment.at)
        };
        Reading {
            tables: moment.overview.trees.iter().map(table).collect(),
            moment,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::overview::{Overview, Tone};

    #[test]
    fn a_rate_is_of_the_last_seconds_and_the_curve_stays_small() {
        let start = Instant::now();
        let mut history = History::default();
        let read = |second: u64| {
            let mut tree = Tree::new("Stacks", Unit::Bytes, "line");
            tree.add([Label::new("leak", Tone::Own)], 100 * second, 0);
            tree.add([Label::new("cache", Tone::Own)], 9000 * second.min(50), 0);
            let overview = Overview {
                trees: vec![tree],
                ..Overview::default()
            };
            let moment = Moment::new(overview, |_, _| Ok(()));
            history.add(moment.taken_at(start + Duration::from_secs(second)))
        };
        let last = (0..=4000).map(read).last().unwrap();
        let table = &last.tables[0];
        let rates = table.rows.iter().map(|it| (&*it.label.name, it.rate));
        assert_eq!(
            Vec::from_iter(rates),
            [("cache", Some(0.0)), ("leak", Some(100.0))]
        );
        assert!((200..=MOST_POINTS).contains(&table.curve.len()));
        assert_eq!(table.curve.last(), Some(&(4000.0, 850_000.0)));
    }
}
