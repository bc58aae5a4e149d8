//! Checks that the figures of a saved explanation add up, so that no format need doubt them.

use super::change::Change;
use super::{Explained, Explanation};
use crate::model::{Holder, MachinePart};
use anyhow::{Result, ensure};

/// More than any machine has, and little enough that no sum of them overflows.
const MOST_BYTES: u64 = 1 << 52;

fn fit(figures: impl IntoIterator<Item = u64>, whole: u64) -> bool {
    figures.into_iter().map(u128::from).sum::<u128>() <= whole.into()
}

fn holders_fit(holders: &[Holder], bytes: u64, count: u64) -> bool {
    let is_sound =
        |it: &Holder| it.own_count <= it.count && holders_fit(&it.children, it.bytes, it.count);
    fit(holders.iter().map(|it| it.bytes), bytes)
        && fit(holders.iter().map(|it| it.count), count)
        && holders.iter().all(is_sound)
}

fn changes_fit<Kind>(changes: &[Change<Kind>]) -> bool {
    let figures = |it: &Change<Kind>| [it.bytes, it.count, it.baseline_bytes, it.baseline_count];
    fit(changes.iter().flat_map(figures), 4 * MOST_BYTES)
        && changes.iter().all(|it| changes_fit(&it.children))
}

fn parts_fit(parts: &[MachinePart], whole: u64) -> bool {
    let is_sound = |part: &MachinePart| {
        part.reclaimable_bytes <= part.bytes
            && fit(part.holders.iter().map(|it| it.bytes), part.bytes)
    };
    fit(parts.iter().map(|part| part.bytes), whole.min(MOST_BYTES)) && parts.iter().all(is_sound)
}

fn process_fits(process: &Explained) -> bool {
    let usage = &process.usage;
    let holders = usage.holders.as_deref().unwrap_or_default();
    let rows = usage
        .runtimes
        .iter()
        .flat_map(|it| &it.tables)
        .flat_map(|it| &it.rows);
    let of_runtimes = usage.runtimes.iter().map(|it| it.heap_used_bytes);
    fit(
        rows.flat_map(|row| [row.bytes, row.count])
            .chain(of_runtimes),
        MOST_BYTES,
    ) && fit(usage.parts.iter().map(|part| part.bytes), MOST_BYTES)
        && fit([usage.unplaced_bytes, process.omitted_bytes], MOST_BYTES)
        && holders_fit(holders, MOST_BYTES, MOST_BYTES)
        && parts_fit(&usage.kernel_parts, MOST_BYTES)
        && process.change.iter().all(|change| {
            change.baseline_heap_used_bytes <= MOST_BYTES
                && changes_fit(&change.parts)
                && changes_fit(&change.tables)
                && changes_fit(&change.kernel_parts)
                && changes_fit(change.holders.as_deref().unwrap_or_default())
        })
}

impl Explanation {
    pub fn check_sums(&self) -> Result<()> {
        ensure!(
            self.machine
                .iter()
                .all(|it| parts_fit(&it.parts, it.total_bytes))
                && changes_fit(&self.machine_change),
            "the figures of the machine do not add up"
        );
        ensure!(
            self.cgroup
                .iter()
                .all(|it| parts_fit(&it.kernel_parts, MOST_BYTES)),
            "the figures of the cgroup do not add up"
        );
        for process in &self.processes {
            ensure!(
                process_fits(process),
                "the figures of process {} do not add up",
                process.usage.pid
            );
        }
        Ok(())
    }
}
