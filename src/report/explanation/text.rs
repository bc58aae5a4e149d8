//! An explanation as text.

use super::{Advice, Explained, Explanation};
use crate::model::{CgroupPartKind, CgroupUsage, Part, PartKind, PartName, ProcessUsage};
use crate::text::{counted, human_bytes, printable};
use std::io::{Result, Write};

/// JSON has all of each.
const MOST_PROCESSES: usize = 3;
const MOST_PARTS: usize = 10;
const MOST_BLOCKS: usize = 8;
const WIDTH: usize = 80;

pub fn write(explanation: &Explanation, out: &mut dyn Write) -> Result<()> {
    let processes = &explanation.processes;
    if let Some(cgroup) = &explanation.cgroup {
        write_cgroup(cgroup, out)?;
    }
    if processes.len() > 1 {
        writeln!(
            out,
            "{}, by RSS, in which shared pages count for each:",
            counted(processes.len() as u64, "process")
        )?;
        for Explained { usage, .. } in processes {
            writeln!(
                out,
                "{:>11}  pid {} ({})",
                human_bytes(usage.rss_bytes),
                usage.pid,
                printable(&usage.comm)
            )?;
        }
        writeln!(out)?;
    }
    // The largest comes last, where a terminal leaves it in view.
    for (index, process) in processes.iter().take(MOST_PROCESSES).rev().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        write_process(&process.usage, out)?;
        write_advice(&process.advice, out)?;
    }
    if let Some(advice) = &explanation.cgroup_advice {
        write_advice(advice, out)?;
    }
    Ok(())
}

fn write_share(bytes: u64, whole: u64, what: &str, out: &mut dyn Write) -> Result<()> {
    let percent = 100.0 * bytes as f64 / whole.max(1) as f64;
    writeln!(
        out,
        "{:>11} {percent:>3.0}%  {}",
        human_bytes(bytes),
        printable(what)
    )
}

fn write_cgroup(cgroup: &CgroupUsage, out: &mut dyn Write) -> Result<()> {
    let limit = cgroup
        .max_bytes
        .map(|max| format!(", of at most {}", human_bytes(max)))
        .unwrap_or_default();
    writeln!(
        out,
        "cgroup {}: {} charged{limit}",
        printable(&cgroup.path),
        human_bytes(cgroup.current_bytes)
    )?;
    for part in cgroup.parts.iter().filter(|part| part.bytes > 0) {
        let what = match part.kind {
            CgroupPartKind::Processes => "the processes' anonymous memory",
            CgroupPartKind::PageCache => "page cache",
            CgroupPartKind::Tmpfs => "tmpfs and shared memory",
            CgroupPartKind::Kernel => "page tables and other kernel memory",
            CgroupPartKind::Slab => "slab",
            CgroupPartKind::Sockets => "sockets",
            CgroupPartKind::Hugetlb => "hugetlb",
            CgroupPartKind::Other => "other",
        };
        write_share(part.bytes, cgroup.current_bytes, what, out)?;
    }
    writeln!(out)
}

fn describe(
    &Part {
        kind,
        ref name,
        bytes,
        private_bytes,
        ..
    }: &Part,
) -> String {
    let what = match kind {
        PartKind::HeapUsed => format!("heap in use ({name})"),
        PartKind::HeapFree => format!("heap that is free but resident ({name})"),
        PartKind::Stacks if *name == PartName::EndedThreads => "stacks of ended threads".into(),
        PartKind::Stacks => "thread stacks".into(),
        PartKind::Anonymous => format!("other anonymous memory: {name}"),
        PartKind::LazyFree => format!("already given back (MADV_FREE): {name}"),
        // Nobody expects these to be private.
        PartKind::Shared => return format!("shared memory: {name}"),
        PartKind::Device => return format!("device or socket: {name}"),
        PartKind::File => return format!("file {name}"),
    };
    if private_bytes < bytes - bytes / 20 {
        format!("{what}; {} private", human_bytes(private_bytes))
    } else {
        what
    }
}

fn write_process(usage: &ProcessUsage, out: &mut dyn Write) -> Result<()> {
    let rss = usage.rss_bytes;
    let threads = counted(usage.threads as u64, "thread");
    let pause = usage
        .paused_s
        .map(|pause| format!("; paused for {:.0} ms", pause * 1e3))
        .unwrap_or_default();
    writeln!(
        out,
        "pid {} ({}): {} resident, {threads}{pause}",
        usage.pid,
        printable(&usage.comm),
        human_bytes(rss)
    )?;
    let shown = usage
        .parts
        .iter()
        .take(MOST_PARTS)
        .take_while(|part| part.bytes >= rss / 200)
        .count();
    let (large, small) = usage.parts.split_at(shown);
    for part in large {
        write_share(part.bytes, rss, &describe(part), out)?;
    }
    if !small.is_empty() {
        write_share(
            small.iter().map(|part| part.bytes).sum(),
            rss,
            &counted(small.len() as u64, "smaller part"),
            out,
        )?;
    }
    let [private, pss] = [usage.private_bytes, usage.pss_bytes].map(human_bytes);
    writeln!(
        out,
        "Private {private}; with its share of the rest (PSS) {pss}"
    )?;
    let [swap, huge, hugetlb, tables] = [
        usage.swap_bytes,
        usage.huge_page_bytes,
        usage.hugetlb_bytes,
        usage.page_table_bytes,
    ]
    .map(human_bytes);
    writeln!(
        out,
        "Swap {swap}; huge pages {huge} in RSS and {hugetlb} beside it; page tables {tables}"
    )?;
    for heap in &usage.heaps {
        if let Some(reason) = &heap.not_split {
            let cure = if heap.may_have_changed {
                " If a busy thread was changing it, another try may work."
            } else {
                ""
            };
            write_wrapped(
                &format!(
                    "The heap of {} is not split, because {reason}.{cure}",
                    heap.allocator
                ),
                out,
            )?;
        }
    }
    write_blocks(usage, out)
}

fn write_blocks(usage: &ProcessUsage, out: &mut dyn Write) -> Result<()> {
    // A program with an allocator of its own still has a few of glibc's blocks.
    let mut groups = usage
        .blocks
        .iter()
        .take(MOST_BLOCKS)
        .filter(|group| group.resident_bytes >= usage.rss_bytes / 200)
        .peekable();
    if groups.peek().is_some() {
        writeln!(
            out,
            "\n{:>11} {:>10} {:>10}  type",
            "resident", "blocks", "size"
        )?;
    }
    for group in groups {
        let class = printable(group.class.as_deref().unwrap_or("-"));
        writeln!(
            out,
            "{:>11} {:>10} {:>10}  {class}",
            human_bytes(group.resident_bytes),
            group.count,
            group.size
        )?;
    }
    Ok(())
}

fn write_advice(advice: &Advice, out: &mut dyn Write) -> Result<()> {
    writeln!(out)?;
    write_wrapped(&format!("Likely cause: {}", advice.cause), out)?;
    write_wrapped(&format!("Next: {}", advice.next), out)
}

/// A command stays on one line, so that it can be copied.
fn write_wrapped(text: &str, out: &mut dyn Write) -> Result<()> {
    let mut line = String::new();
    let mut in_command = false;
    let text = printable(text);
    let words = text.split(|c| {
        in_command ^= c == '`';
        c == ' ' && !in_command
    });
    for word in words {
        if !line.is_empty() && line.len() + word.len() >= WIDTH {
            writeln!(out, "{}", std::mem::replace(&mut line, " ".into()))?;
        }
        line += &if line.is_empty() {
            word.into()
        } else {
            format!(" {word}")
        };
    }
    writeln!(out, "{line}")
}
