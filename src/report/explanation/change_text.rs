//! What has changed since a baseline, as text.

use super::Cut;
use super::change::{Change, ProcessChange};
use super::holders_text::{MOST_HOLDERS, holder_title, names_member, shortened, unit, with_commas};
use super::machine_text::describe;
use super::text::{WIDTH, describe_cgroup_part, describe_part};
use crate::model::{CgroupPartKind, HolderKind, MemoryKind, ProcessUsage};
use crate::text::{human_bytes, printable};
use std::io::{Result, Write};

const MOST_PARTS: usize = 6;
const MOST_STEPS: usize = 2;
/// Where the names begin.
const MARGIN: usize = 28;

fn signed(growth: i128) -> String {
    let sign = if growth > 0 { "+" } else { "" };
    format!("{sign}{}", human_bytes(growth))
}

fn write_row<Kind>(change: &Change<Kind>, what: &str, out: &mut dyn Write) -> Result<()> {
    writeln!(
        out,
        "{:>11} to {:>11}  {}",
        signed(change.growth()),
        human_bytes(change.bytes),
        shortened(&printable(what), WIDTH - MARGIN)
    )
}

/// Those that have changed by at least a hundredth of the most that any has.
fn notable<Kind>(changes: &[Change<Kind>]) -> impl Iterator<Item = &Change<Kind>> {
    let most = changes.first().map_or(0, |it| it.growth().abs());
    changes
        .iter()
        .filter(move |it| it.growth().abs() > most / 100)
}

pub fn write_cgroup(changes: &[Change<CgroupPartKind>], out: &mut dyn Write) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let growth = signed(changes.iter().map(Change::growth).sum());
    writeln!(out, "Since the baseline: {growth} charged")?;
    for change in notable(changes) {
        write_row(change, describe_cgroup_part(change.kind), out)?;
    }
    writeln!(out)
}

/// The parts that have changed, each with its holders that have changed most.
fn write_kernel_parts<'a>(
    changes: impl Iterator<Item = &'a Change<MemoryKind>>,
    cut: Cut,
    out: &mut dyn Write,
) -> Result<()> {
    let is_chosen = cut.top.is_some() || cut.min.is_some();
    for part in changes.take(MOST_PARTS) {
        write_row(part, describe(part.kind), out)?;
        let least = if is_chosen {
            0
        } else {
            part.growth().abs() / 10
        };
        let holders = part.children.iter().filter(|it| it.growth().abs() > least);
        for holder in holders.take(if is_chosen { usize::MAX } else { MOST_STEPS }) {
            write_row(holder, &format!("  {}", holder.name), out)?;
        }
    }
    Ok(())
}

pub fn write_machine(changes: &[Change<MemoryKind>], cut: Cut, out: &mut dyn Write) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let is_in_use = |it: &&Change<MemoryKind>| it.kind != MemoryKind::Free;
    let growth = signed(changes.iter().filter(is_in_use).map(Change::growth).sum());
    writeln!(out, "\nSince the baseline: {growth} in use")?;
    write_kernel_parts(notable(changes).filter(is_in_use), cut, out)
}

pub fn write(
    usage: &ProcessUsage,
    change: &ProcessChange,
    cut: Cut,
    out: &mut dyn Write,
) -> Result<()> {
    let time = change.baseline_time.as_ref();
    writeln!(
        out,
        "\nSince the baseline (pid {}{}): {} resident",
        change.baseline_pid,
        time.map_or(String::new(), |it| format!(", {}", printable(it))),
        signed(i128::from(usage.rss_bytes) - i128::from(change.baseline_rss_bytes))
    )?;
    for part in notable(&change.parts).take(MOST_PARTS) {
        write_row(part, &describe_part(part.kind, &part.name), out)?;
    }
    if notable(&change.kernel_parts).any(|it| it.growth().abs() >= 1 << 20) {
        writeln!(out, "Outside its RSS")?;
        write_kernel_parts(notable(&change.kernel_parts), cut, out)?;
    }
    let is_chosen = cut.top.is_some() || cut.min.is_some();
    for table in &change.tables {
        let rows: Vec<_> = match is_chosen {
            true => table
                .children
                .iter()
                .filter(|it| it.growth() != 0)
                .collect(),
            false => notable(&table.children).take(MOST_PARTS).collect(),
        };
        if !rows.is_empty() {
            writeln!(out, "{}", printable(&table.name))?;
        }
        for row in rows {
            let more = i128::from(row.count) - i128::from(row.baseline_count);
            write_row(row, &format!("{} ({more:+})", row.name), out)?;
        }
    }
    let holders = change.holders.as_deref().unwrap_or_default();
    let shown: Vec<_> = match is_chosen {
        true => holders.iter().filter(|it| it.growth() != 0).collect(),
        false => notable(holders).take(MOST_HOLDERS).collect(),
    };
    if !shown.is_empty() {
        writeln!(out, "Which holders have changed")?;
    }
    for holder in shown {
        write_row(holder, &holder_title(holder.kind, &holder.name), out)?;
        write_steps(holder, out)?;
    }
    Ok(())
}

/// Shows where under a holder the change is: the steps at which it stops being in one place.
fn write_steps(holder: &Change<HolderKind>, out: &mut dyn Write) -> Result<()> {
    let is_large = |step: &&Change<_>| 5 * step.growth().abs() > holder.growth().abs();
    for mut step in holder.children.iter().filter(is_large).take(MOST_STEPS) {
        while let Some(next) = step.children.first()
            && 10 * next.growth().abs() >= 9 * step.growth().abs()
            && (step.class.is_none()
                || next.class.is_some()
                || names_member(&next.name, &step.name))
        {
            step = next;
        }
        let blocks = step.count.abs_diff(step.baseline_count);
        let more = if step.count < step.baseline_count {
            "fewer"
        } else {
            "more"
        };
        let unit = unit(step.kind, blocks);
        let mut what = match blocks {
            0 => format!("no more {unit}, but of other sizes"),
            _ => format!("{} {more} {unit}", with_commas(blocks)),
        };
        if let Some(class) = &step.class {
            what += &format!(", in and under {class}");
        }
        if step.name != holder.name {
            let name = shortened(&printable(&step.name), WIDTH - MARGIN - 2);
            write_row(step, &format!("  {name}"), out)?;
        }
        let what = shortened(&printable(&what), WIDTH - MARGIN - 4);
        writeln!(out, "{:MARGIN$}    {what}", "")?;
    }
    Ok(())
}
