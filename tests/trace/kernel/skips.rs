//! Events that the kernel skips, and records that cannot be read. Only a kernel that preempts a
//! tracepoint's program skips many, so the first two tests matter most in the guest with Linux 7.

#[path = "../tool_maps.rs"]
#[allow(clippy::duplicate_mod)]
mod tool_maps;

use crate::common::*;
use libbpf_rs::MapCore;
use nix::sys::signal::Signal;
use std::os::fd::{AsFd, AsRawFd};

const WAKES: u64 = 400;

/// How often the kernel has skipped one of the tool's programs, for whatever process.
fn all_skips(tool: &Running) -> u64 {
    let infos = std::fs::read_dir(format!("/proc/{}/fdinfo", tool.pid()))
        .unwrap()
        .flatten();
    let infos: String = infos
        .filter_map(|entry| std::fs::read_to_string(entry.path()).ok())
        .collect();
    infos
        .lines()
        .filter_map(|line| {
            line.strip_prefix("recursion_misses:")?
                .trim()
                .parse::<u64>()
                .ok()
        })
        .sum()
}

/// Lets a process preempt another again and again, mostly inside the kernel, while each of `tools`
/// traces it or, if that is not `of_the_waker`, an idle one.
fn trace_in_a_crowd<const N: usize>(tools: [&str; N], of_the_waker: bool) -> [Outcome; N] {
    let mut waker = Gated::start(&format!(
        "@crowd interrupts {WAKES} {}",
        if emulated() { 3000 } else { 200 }
    ));
    let targets = tools.map(|_| Gated::start("@heap-glibc forever"));
    let mut pids = targets.iter().map(|idle| {
        if of_the_waker {
            waker.pid()
        } else {
            idle.pid()
        }
    });
    let tools = tools.map(|tool| tracer(&format!("{tool} -f json -p {}", pids.next().unwrap())));
    let bystander = Running::start(&mut command("@crowd hammers"));
    waker.advance();
    drop(bystander);
    let skips = tools.each_ref().map(all_skips);
    println!("the kernel skipped {skips:?} runs");
    let preempts = in_guest() && !linux_is_older_than(7, 0);
    assert!(
        !preempts || skips[0] > 0,
        "nothing was skipped, so nothing is tested"
    );
    tools.map(Running::interrupt)
}

#[test]
fn another_processs_skipped_event_is_no_loss() {
    let tools = [
        "mem-leak --unreachable --fail-over 0",
        "kmalloc-top",
        "mmfilepage",
    ];
    for outcome in trace_in_a_crowd(tools, false) {
        outcome.report().lossless();
    }
}

#[test]
fn a_targets_skipped_event_is_made_good_or_counted() {
    let [leaks, gains, kmallocs] =
        trace_in_a_crowd(["mem-leak --mmap", "malloc-stacks", "kmalloc-top"], true);
    for outcome in [leaks, gains] {
        let report = outcome.report();
        let seen = report.under("maps_one").1;
        let lost = number(&report["lost"]["events"]);
        println!("{seen} mappings were seen, and {lost} events lost");
        // One is lost only when two threads are preempted at once, in a program and in its spare.
        assert!(
            (WAKES * 99 / 100..=WAKES).contains(&seen) && seen + lost >= WAKES,
            "{seen} seen, {lost} lost"
        );
    }
    // The hook on kmalloc has no spare.
    let report = kmallocs.report();
    let seen = report.under("single_open").1;
    let lost = number(&report["lost"]["events"]);
    println!("{seen} kmallocs were seen, and {lost} lost");
    assert!(
        seen > WAKES / 2 && seen + lost >= WAKES,
        "{seen} seen, {lost} lost"
    );
}

/// Makes the next record of a stopped tool's ring look as if it were still being written, as it is
/// when its writer has been preempted. Only the reader's position can be changed, so that is moved
/// on to a word with the top bit set.
fn jam_ring(tool: u32) {
    const BUSY: u32 = 1 << 31;
    let ring = tool_maps::map_of(tool, "ring");
    let page = page_size() as usize;
    let size = ring.max_entries() as usize;
    let map = |bytes, protection, offset: usize| {
        // SAFETY: a new mapping, wherever the kernel puts it.
        let start = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                bytes,
                protection,
                libc::MAP_SHARED,
                ring.as_fd().as_raw_fd(),
                offset as _,
            )
        };
        assert_ne!(start, libc::MAP_FAILED);
        start
    };
    let read = map(page, libc::PROT_READ | libc::PROT_WRITE, 0).cast::<usize>();
    let sent = map(page + size, libc::PROT_READ, page).cast::<usize>();
    // SAFETY: each position is the first word of its page, and the records follow the second.
    unsafe {
        let word_at = |position: usize| sent.byte_add(page + position % size).cast::<u32>().read();
        *read = (*read..*sent)
            .step_by(8)
            .find(|&position| word_at(position) & BUSY != 0)
            .unwrap();
    }
}

#[test]
fn records_that_cannot_be_read_fail_the_gate() {
    let mut target = Gated::start("@heap-glibc paths 100");
    let tool = tracer(&format!(
        "mem-leak --fail-over 1G -f json -p {}",
        target.pid()
    ));
    tool.signal(Signal::SIGSTOP);
    until("the tool has stopped", || {
        proc_field(tool.pid(), "State").starts_with('T')
    });
    target.advance();
    jam_ring(tool.pid());
    tool.signal(Signal::SIGINT);
    tool.signal(Signal::SIGCONT);
    let outcome = tool.finish().fails(1, "cannot vouch");
    assert!(
        outcome.reports()[0].warns("could not be read from the buffer"),
        "{outcome:?}"
    );
}
