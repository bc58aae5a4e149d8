//! An explanation as text.

use super::{Advice, Cut, Descendants, Explained, Explanation};
use super::{change_text, holders_text, machine_text, runtime_text};
use crate::model::{CgroupPartKind, CgroupUsage, Figure, Part, PartKind, PartName, ProcessUsage};
use crate::model::{MachinePart, MemoryKind};
use crate::text::{counted, human_bytes, printable};
use std::io::{Result, Write};

/// JSON has all of each.
const MOST_PROCESSES: usize = 3;
const MOST_PARTS: usize = 10;
const MOST_BLOCKS: usize = 8;
pub const WIDTH: usize = 80;

pub fn write(explanation: &Explanation, out: &mut dyn Write) -> Result<()> {
    let processes = &explanation.processes;
    let cut = explanation.cut.unwrap_or_default();
    if let Some(time) = explanation
        .time
        .as_ref()
        .filter(|_| explanation.number.is_some())
    {
        writeln!(out, "===== at {}", printable(time))?;
    }
    if let Some(machine) = &explanation.machine {
        machine_text::write(machine, cut, out)?;
        change_text::write_machine(&explanation.machine_change, cut, out)?;
    }
    if let Some(cgroup) = &explanation.cgroup {
        write_cgroup(cgroup, cut, out)?;
        change_text::write_cgroup(&explanation.cgroup_change, out)?;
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
        write_process(process, cut, out)?;
    }
    // The largest process may have the same cause, which is then just above.
    let above = processes.first().map_or("", |it| &it.advice.cause);
    let of_cgroup = explanation.cgroup_advice.iter();
    let of_cgroup = of_cgroup.filter(|advice| !above.starts_with(&advice.cause));
    for advice in explanation.machine_advice.iter().chain(of_cgroup) {
        write_advice(advice, out)?;
    }
    if explanation.number.is_some() {
        writeln!(out)?;
    }
    Ok(())
}

fn write_process(process: &Explained, cut: Cut, out: &mut dyn Write) -> Result<()> {
    write_parts(&process.usage, out)?;
    write_kernel_parts(&process.usage, cut, out)?;
    write_unsplit_heaps(&process.usage, out)?;
    write_blocks(&process.usage, out)?;
    runtime_text::write(&process.usage, cut, out)?;
    holders_text::write(process, cut, out)?;
    if let Some(change) = &process.change {
        change_text::write(&process.usage, change, cut, out)?;
    }
    write_advice(&process.advice, out)?;
    match &process.descendants {
        Some(descendants) => write_descendants(process.usage.pid, descendants, out),
        None => Ok(()),
    }
}

fn write_kernel_parts(usage: &ProcessUsage, cut: Cut, out: &mut dyn Write) -> Result<()> {
    let is_new =
        |it: &&MachinePart| ![MemoryKind::PageTables, MemoryKind::Hugetlb].contains(&it.kind);
    let parts = usage.kernel_parts.iter().filter(is_new);
    machine_text::write_held("\nWhat else it holds, outside its RSS", parts, cut, out)
}

fn write_descendants(pid: i32, descendants: &Descendants, out: &mut dyn Write) -> Result<()> {
    let largest = &descendants.largest;
    let text = format!(
        "Also: {} under it, with {} resident in all. The largest is pid {} ({}), with {}. \
         `mem-leak --explain -p {pid} --follow` includes them.",
        counted(descendants.count, "process"),
        human_bytes(descendants.rss_bytes),
        largest.pid,
        largest.comm,
        human_bytes(largest.rss_bytes)
    );
    write_wrapped(&text, out)
}

pub fn describe_cgroup_part(kind: CgroupPartKind) -> &'static str {
    match kind {
        CgroupPartKind::Processes => "the processes' anonymous memory",
        CgroupPartKind::PageCache => "page cache",
        CgroupPartKind::Tmpfs => "tmpfs and shared memory",
        CgroupPartKind::Kernel => "page tables and other kernel memory",
        CgroupPartKind::Slab => "slab",
        CgroupPartKind::Sockets => "sockets",
        CgroupPartKind::Hugetlb => "hugetlb",
        CgroupPartKind::Other => "other",
    }
}

pub fn write_share(bytes: u64, whole: u64, what: &str, out: &mut dyn Write) -> Result<()> {
    let percent = 100.0 * bytes as f64 / whole.max(1) as f64;
    writeln!(
        out,
        "{:>11} {percent:>3.0}%  {}",
        human_bytes(bytes),
        printable(what)
    )
}

fn write_cgroup(cgroup: &CgroupUsage, cut: Cut, out: &mut dyn Write) -> Result<()> {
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
        let what = describe_cgroup_part(part.kind);
        write_share(part.bytes, cgroup.current_bytes, what, out)?;
    }
    let heading = "\nWho holds what is not the processes' anonymous memory";
    machine_text::write_held(heading, &cgroup.kernel_parts, cut, out)?;
    writeln!(out)
}

pub fn describe_part(kind: PartKind, name: &str) -> String {
    match kind {
        PartKind::HeapUsed => format!("heap in use ({name})"),
        PartKind::HeapFree => format!("heap that is free but resident ({name})"),
        PartKind::Stacks if name == PartName::EndedThreads.to_string() => {
            "stacks of ended threads".into()
        }
        PartKind::Stacks if name == PartName::LiveThreads.to_string() => "thread stacks".into(),
        PartKind::Stacks => format!("stacks ({name})"),
        PartKind::RuntimeHeap => format!("runtime's heap ({name})"),
        PartKind::CompiledCode => format!("compiled code ({name})"),
        PartKind::Anonymous => format!("other anonymous memory: {name}"),
        PartKind::LazyFree => format!("already given back (MADV_FREE): {name}"),
        PartKind::Shared => format!("shared memory: {name}"),
        PartKind::Device => format!("device or socket: {name}"),
        PartKind::File => format!("file {name}"),
    }
}

fn describe(part: &Part) -> String {
    let what = describe_part(part.kind, &part.name.to_string());
    let may_be_private = !matches!(
        part.kind,
        PartKind::Shared | PartKind::Device | PartKind::File
    );
    if may_be_private && part.private_bytes < part.bytes - part.bytes / 20 {
        format!("{what}; {} private", human_bytes(part.private_bytes))
    } else {
        what
    }
}

fn write_parts(usage: &ProcessUsage, out: &mut dyn Write) -> Result<()> {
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
    for runtime in &usage.runtimes {
        writeln!(out, "Runtime: {}", printable(&runtime.title()))?;
    }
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
    if usage.from_core {
        return writeln!(
            out,
            "From a core file, which counts swap as resident, and has no pages of files"
        );
    }
    if !usage.pss_bytes.is_unknown() {
        let [private, pss] = [usage.private_bytes, usage.pss_bytes].map(human_bytes);
        writeln!(
            out,
            "Private {private}; with its share of the rest (PSS) {pss}"
        )?;
    }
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
    )
}

fn write_unsplit_heaps(usage: &ProcessUsage, out: &mut dyn Write) -> Result<()> {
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
    Ok(())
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
