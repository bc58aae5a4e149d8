//! `-t`, `-m` and `--depth`, for a tree of holders.

use super::Explanation;
use super::change::Change;
use crate::model::{Holder, MachinePart};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    /// How many holders, and how many steps under each holder or step.
    pub top: Option<usize>,
    pub min: Option<u64>,
    /// How many levels. The holders are the first.
    pub depth: Option<usize>,
}

/// Siblings are in the order of their weights, the largest first.
trait Tree: Sized {
    fn weight(&self) -> u64;

    fn children(&mut self) -> &mut Vec<Self>;
}

impl Tree for Holder {
    fn weight(&self) -> u64 {
        self.bytes
    }

    fn children(&mut self) -> &mut Vec<Self> {
        &mut self.children
    }
}

impl<Kind> Tree for Change<Kind> {
    fn weight(&self) -> u64 {
        self.bytes.abs_diff(self.baseline_bytes)
    }

    fn children(&mut self) -> &mut Vec<Self> {
        &mut self.children
    }
}

impl Cut {
    /// What is left out stays in the figures of what it was under.
    fn apply(self, siblings: &mut Vec<impl Tree>, level: usize) {
        let is_too_deep = self.depth.is_some_and(|depth| level > depth);
        siblings.retain(|it| !is_too_deep && it.weight() >= self.min.unwrap_or(0));
        siblings.truncate(self.top.unwrap_or(usize::MAX));
        for sibling in siblings {
            self.apply(sibling.children(), level + 1);
        }
    }

    /// These holders have nothing under them, so the depth does not matter.
    fn apply_to_parts(self, parts: &mut [MachinePart]) {
        for MachinePart { holders, .. } in parts {
            holders.retain(|holder| holder.bytes >= self.min.unwrap_or(0));
            holders.truncate(self.top.unwrap_or(usize::MAX));
        }
    }

    /// What is left of an explanation that has had both.
    fn and(self, other: Self) -> Self {
        let least = |one: Option<usize>, other| one.into_iter().chain(other).min();
        Self {
            top: least(self.top, other.top),
            min: self.min.max(other.min),
            depth: least(self.depth, other.depth),
        }
    }
}

impl Explanation {
    pub fn cut_to(&mut self, cut: Cut) {
        if cut == Cut::default() {
            return;
        }
        self.cut = Some(cut.and(self.cut.unwrap_or_default()));
        let sum = |holders: &[Holder]| holders.iter().map(|it| it.bytes).sum::<u64>();
        if let Some(machine) = &mut self.machine {
            cut.apply_to_parts(&mut machine.parts);
        }
        for part in &mut self.machine_change {
            cut.apply(&mut part.children, 1);
        }
        if let Some(cgroup) = &mut self.cgroup {
            cut.apply_to_parts(&mut cgroup.kernel_parts);
        }
        for process in &mut self.processes {
            cut.apply_to_parts(&mut process.usage.kernel_parts);
            for table in process
                .usage
                .runtimes
                .iter_mut()
                .flat_map(|it| &mut it.tables)
            {
                table.rows.retain(|row| row.bytes >= cut.min.unwrap_or(0));
                table.rows.truncate(cut.top.unwrap_or(usize::MAX));
            }
            for table in process.change.iter_mut().flat_map(|it| &mut it.tables) {
                cut.apply(&mut table.children, 1);
            }
            if let Some(holders) = &mut process.usage.holders {
                let whole = sum(holders);
                cut.apply(holders, 1);
                process.omitted_bytes += whole - sum(holders);
            }
            if let Some(changes) = process.change.as_mut().and_then(|it| it.holders.as_mut()) {
                cut.apply(changes, 1);
            }
        }
    }
}
