//! The start of an overview of pfaults or mmfilepage, which are made from their JSON.

use super::{Overview, Tree, length};
use crate::report::data::SavedHeading;
use crate::text::counted;
use indexmap::IndexSet;

impl Overview {
    /// `what` says what is counted. There is a heading for each interval that the trees add up.
    pub fn of_tables(what: &str, headings: &[&SavedHeading], mut trees: Vec<Tree>) -> Self {
        let tool = headings.first().map_or("", |it| &it.tool);
        let all_of = |field: fn(&SavedHeading) -> &Option<String>| {
            let values = headings.iter().filter_map(|it| field(it).clone());
            values.collect::<IndexSet<String>>()
        };
        let targets = all_of(|it| &it.target)
            .into_iter()
            .map(|it| format!(", {it}"));
        let mut circumstances = Vec::from_iter(all_of(|it| &it.host));
        circumstances.extend(all_of(|it| &it.end_time).into_iter().max());
        let seconds: f64 = headings.iter().map(|it| it.duration_s).sum();
        circumstances.extend((seconds > 0.0).then(|| format!("over {}", length(seconds))));

        let warnings = headings.iter().flat_map(|it| it.warnings.iter().cloned());
        let mut warnings: IndexSet<String> = warnings.collect();
        // An earlier release saved its losses, but not its warnings.
        let lost = headings
            .iter()
            .map(|it| it.lost.events)
            .fold(0, u64::saturating_add);
        if lost > 0 && warnings.is_empty() {
            warnings.insert(format!("the trace lost {}", counted(lost, "event")));
        }
        // The first stays even if it is empty, to say so.
        let others = trees.split_off(1.min(trees.len()));
        trees.extend(others.into_iter().filter(|tree| !tree.paths.is_empty()));
        let total = |tree: &Tree| format!("{}: {}.", tree.title, tree.amount(tree.total()));
        Self {
            title: format!("{tool}: {what}{}", targets.collect::<String>()),
            circumstances,
            finding: vec![trees.iter().map(total).collect::<Vec<_>>().join(" ")],
            culprits: trees.first().map(Tree::culprits).unwrap_or_default(),
            warnings: warnings.into_iter().collect(),
            trees,
            ..Self::default()
        }
    }
}
