//! The sentences that text has beside its figures, both piped and on a terminal.

use super::noun;
use crate::model::{HolderKind, KernelCounter, Leak, ProcessEnd, ProcessGrowth, Rate, StackHolder};
use crate::report::{Report, Stack};
use crate::text::{counted, file_name, human_bytes};
use nix::sys::signal::Signal;

const MOST_PROCESSES: usize = 10;

pub fn process_of(stack: &Stack) -> Option<String> {
    let comm = stack.comm.as_ref()?;
    Some(
        stack
            .pid
            .map_or(comm.clone(), |pid| format!("pid {pid} ({comm})")),
    )
}

pub fn interval(low: Option<u64>, high: Option<u64>) -> Option<String> {
    Some(format!("95% interval {} to {} bytes", low?, high?))
}

/// The cache of a stack's slab objects, or else its kind of kernel memory.
pub fn kernel_memory(stack: &Stack) -> Option<String> {
    match &stack.cache {
        Some(cache) => Some(format!("slab cache {cache}")),
        None => stack.kind.map(|kind| kind.words().into()),
    }
}

/// What is known of a stack besides its process and its totals.
pub fn findings(stack: &Stack) -> Vec<String> {
    let mut facts = Vec::from_iter(kernel_memory(stack));
    facts.extend(interval(stack.bytes_low, stack.bytes_high));
    if let Some(age) = stack.oldest_s {
        facts.push(format!("oldest {age:.1} s"));
    }
    match stack.leak {
        Some(Leak::Direct) => facts.push("directly lost".into()),
        Some(Leak::Indirect) => facts.push("indirectly lost".into()),
        None => {}
    }
    facts.extend(
        stack
            .growth
            .as_ref()
            .map(|growth| describe_rate(growth.rate)),
    );
    facts.extend(holders(&stack.holders, stack.bytes));
    if let Some(bytes) = stack.pinned_bytes {
        facts.push(format!("pins {} of freed memory", human_bytes(bytes)));
    }
    if stack.may_be_overstated {
        facts.push("may be overstated: some of its frees cannot be seen".into());
    }
    facts
}

/// Those with a tenth of the bytes or more, or else the largest.
pub fn holders(holders: &[StackHolder], all_bytes: u64) -> Option<String> {
    let large = holders
        .iter()
        .skip(1)
        .take_while(|it| it.bytes >= all_bytes / 10);
    let describe = |holder: &StackHolder| {
        let path = &holder.path;
        let place = holder.file.as_deref().zip(holder.line);
        let place = place.map(|(file, line)| format!(" ({}:{line})", file_name(file)));
        let what = match holder.kind {
            HolderKind::Lost => "lost".into(),
            HolderKind::Stack => format!("held by a local variable of {}", holder.name),
            HolderKind::Mapping => format!("held from {}", holder.name),
            HolderKind::Variable | HolderKind::ThreadLocal | HolderKind::Runtime(_) => {
                format!("held by {path}{}", place.unwrap_or_default())
            }
        };
        let percent = 100.0 * holder.bytes as f64 / all_bytes.max(holder.bytes).max(1) as f64;
        format!("{percent:.0}% {what}")
    };
    let described: Vec<_> = [holders.first()?]
        .into_iter()
        .chain(large)
        .map(describe)
        .collect();
    Some(described.join(", "))
}

fn describe_rate(rate: Rate) -> String {
    match (
        rate.bytes_per_s,
        rate.bytes_per_s_low.zip(rate.bytes_per_s_high),
    ) {
        (Some(0.0), None) => "no steady growth".into(),
        (Some(rate), None) => format!("growing by {rate:.0} bytes a second"),
        (Some(rate), Some((low, high))) => {
            format!("growing by {rate:.0} bytes a second (95% interval {low:.0} to {high:.0})")
        }
        (None, Some((_, high))) => format!("growth unknown: at most {high:.0} bytes a second"),
        (None, None) => "growth unknown".into(),
    }
}

pub fn suppressed(report: &Report) -> Vec<String> {
    let blocks = |count| counted(count, noun(report));
    let rules = report.suppressed.iter();
    rules
        .map(|it| {
            format!(
                "suppressed by {}: {} bytes in {}",
                it.rule,
                it.bytes,
                blocks(it.count)
            )
        })
        .collect()
}

/// What was tracked of the kernel's memory, and what its own counters say that it gained.
fn kernel_counters(counters: &[KernelCounter]) -> Vec<String> {
    if counters.is_empty() {
        return Vec::new();
    }
    let (tracked, growth) = KernelCounter::sum(counters);
    let whole = format!(
        "kernel memory: {} tracked; the whole machine's grew by {}",
        human_bytes(tracked),
        human_bytes(growth)
    );
    let notable = counters
        .iter()
        .filter(|it| it.tracked_bytes.max(it.growth_bytes.unsigned_abs()) >= 1 << 20);
    let parts = notable.map(|it| {
        format!(
            "  {}: {} tracked; grew by {}",
            it.kind.words(),
            human_bytes(it.tracked_bytes),
            human_bytes(it.growth_bytes)
        )
    });
    [whole].into_iter().chain(parts).collect()
}

/// For each process, or for the kernel, what was tracked and what the kernel says that it gained.
pub fn processes(report: &Report) -> Vec<String> {
    let mut facts = kernel_counters(&report.kernel_counters);
    for process in report.processes.iter().take(MOST_PROCESSES) {
        let growth = process
            .rss_growth_bytes
            .map_or("was not measured".into(), |bytes| {
                format!("grew by {}", human_bytes(bytes))
            });
        let pause = process
            .paused_s
            .map(|pause| format!("; paused for {:.0} ms", pause * 1e3))
            .unwrap_or_default();
        let tracked = human_bytes(process.tracked_bytes);
        facts.push(format!(
            "pid {} ({}): {tracked} tracked; its anonymous memory {growth}{pause}",
            process.pid, process.comm
        ));
        facts.extend(peak_and_end(report, process));
    }
    if report.processes.len() > MOST_PROCESSES {
        facts.push(format!(
            "JSON lists the other {} processes",
            report.processes.len() - MOST_PROCESSES
        ));
    }
    facts
}

fn peak_and_end(report: &Report, process: &ProcessGrowth) -> Option<String> {
    let peak = process.peak_bytes?;
    let has_passed = peak >= 1 << 20 && peak / 2 > process.tracked_bytes && report.peak_s.is_none();
    let ending = match process.ending {
        Some(ProcessEnd::Exited { status }) => format!("; it exited with status {status}"),
        Some(ProcessEnd::Killed { signal }) => match Signal::try_from(i32::from(signal)) {
            Ok(name) => format!("; it was killed by {name}"),
            Err(_) => format!("; it was killed by signal {signal}"),
        },
        Some(ProcessEnd::OomKilled) => "; it was ended by the OOM killer".into(),
        None => String::new(),
    };
    let hint = if has_passed {
        ", for which --peak shows the stacks"
    } else {
        ""
    };
    Some(format!(
        "  its peak was {}{hint}{ending}",
        human_bytes(peak)
    ))
}
