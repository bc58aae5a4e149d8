//! The account of the machine as text, and what a process or a cgroup holds in the kernel.

use super::Cut;
use super::holders_text::shortened;
use super::text::{WIDTH, write_share};
use crate::model::{MachineHolder, MachinePart, MachineUsage, MemoryKind};
use crate::text::{human_bytes, printable};
use std::io::{Result, Write};

/// A smaller part or holder is left to JSON, unless `-t` or `-m` asks for it.
const WORTH_A_LINE: u64 = 1 << 20;
/// These keep the answer to one screen.
const MOST_OF_A_PART: usize = 3;
const MOST_HOLDERS: usize = 12;
/// Where the names of holders begin.
const MARGIN: usize = 24;

pub fn describe(kind: MemoryKind) -> &'static str {
    match kind {
        MemoryKind::Processes => "processes' own memory",
        MemoryKind::PageCache => "page cache",
        MemoryKind::Shared => "tmpfs and shared memory",
        MemoryKind::Slab => "slab",
        MemoryKind::Pipes => "pipes",
        MemoryKind::Sockets => "sockets",
        MemoryKind::PageTables => "page tables",
        MemoryKind::KernelStacks => "kernel stacks",
        MemoryKind::Vmalloc => "vmalloc",
        MemoryKind::Percpu => "per-CPU memory",
        MemoryKind::Hugetlb => "hugetlb",
        MemoryKind::Compressed => "zram and zswap",
        MemoryKind::Free => "free",
        MemoryKind::Unknown => "unknown: the kernel does not say",
    }
}

/// How many of each part's holders to show. Every part's first comes before any part's second.
fn shares_of_the_screen(parts: &[&MachinePart], cut: Cut) -> Vec<usize> {
    if cut.top.is_some() || cut.min.is_some() {
        return parts.iter().map(|part| part.holders.len()).collect();
    }
    let mut shares = vec![0; parts.len()];
    let mut left = MOST_HOLDERS;
    for rank in 0..MOST_OF_A_PART {
        for (part, share) in parts.iter().zip(&mut shares) {
            let least = WORTH_A_LINE.max(if rank > 0 { part.bytes / 20 } else { 0 });
            if left > 0 && part.holders.get(rank).is_some_and(|it| it.bytes >= least) {
                *share += 1;
                left -= 1;
            }
        }
    }
    shares
}

fn write_holder(holder: &MachineHolder, out: &mut dyn Write) -> Result<()> {
    let mut text = printable(&holder.title()).into_owned();
    let detail = holder.detail.as_deref().map(printable).unwrap_or_default();
    let fits = MARGIN + text.len() + detail.len() + 2 <= WIDTH;
    if fits && !detail.is_empty() {
        text = format!("{text}: {detail}");
    }
    let size = human_bytes(holder.bytes);
    writeln!(out, "{size:>width$}  {text}", width = MARGIN - 2)?;
    if !fits && !detail.is_empty() && holder.pid.is_some() {
        let detail = shortened(&detail, 2 * WIDTH);
        writeln!(out, "{:MARGIN$}  {detail}", "")?;
    }
    Ok(())
}

fn with_reclaimable(part: &MachinePart) -> String {
    let what = describe(part.kind);
    let kept = part.bytes.saturating_sub(part.reclaimable_bytes);
    match part.reclaimable_bytes {
        ..WORTH_A_LINE => what.into(),
        _ if kept < part.bytes / 100 => format!("{what}, which can be reclaimed"),
        bytes => format!("{what}, of which {} can be reclaimed", human_bytes(bytes)),
    }
}

/// With no `whole`, there are no percentages.
fn write_parts(
    parts: &[&MachinePart],
    whole: Option<u64>,
    cut: Cut,
    out: &mut dyn Write,
) -> Result<()> {
    for (part, share) in parts.iter().zip(shares_of_the_screen(parts, cut)) {
        let what = with_reclaimable(part);
        match whole {
            Some(whole) => write_share(part.bytes, whole, &what, out)?,
            None => writeln!(out, "{:>11}       {what}", human_bytes(part.bytes))?,
        }
        for holder in &part.holders[..share] {
            write_holder(holder, out)?;
        }
    }
    Ok(())
}

pub fn write(machine: &MachineUsage, cut: Cut, out: &mut dyn Write) -> Result<()> {
    let is_free = |part: &&MachinePart| part.kind == MemoryKind::Free;
    let in_use = machine.parts.iter().filter(|part| !is_free(part));
    writeln!(
        out,
        "The machine has {}: {} is in use, and {} is available",
        human_bytes(machine.total_bytes),
        human_bytes(in_use.map(|part| part.bytes).sum::<u64>()),
        human_bytes(machine.available_bytes)
    )?;
    let (large, mut small): (Vec<_>, Vec<_>) = machine.parts.iter().partition(|part| {
        part.bytes >= WORTH_A_LINE || is_free(part) || part.kind == MemoryKind::Unknown
    });
    write_parts(&large, Some(machine.total_bytes), cut, out)?;
    small.retain(|part| part.bytes > 0);
    if small.is_empty() {
        return Ok(());
    }
    let names: Vec<&str> = small.iter().map(|part| describe(part.kind)).collect();
    let bytes = small.iter().map(|part| part.bytes).sum();
    write_share(bytes, machine.total_bytes, &names.join(", "), out)
}

/// Nothing at all, unless some part is worth it.
pub fn write_held<'a>(
    heading: &str,
    parts: impl IntoIterator<Item = &'a MachinePart>,
    cut: Cut,
    out: &mut dyn Write,
) -> Result<()> {
    let parts = parts.into_iter().filter(|it| it.bytes >= WORTH_A_LINE);
    let parts: Vec<&MachinePart> = parts.collect();
    if !parts.is_empty() {
        writeln!(out, "{heading}")?;
    }
    write_parts(&parts, None, cut, out)
}
