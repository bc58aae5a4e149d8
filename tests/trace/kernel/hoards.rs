//! Kernel memory of every kind, in known amounts, followed to the line that asked for it.

use super::next_report;
use crate::common::*;
use serde_json::Value;
use std::time::{Duration, Instant};

const MIB: u64 = 1 << 20;

/// A trace of these targets that has a report for each `next_report`, and the log that it writes.
fn trace<'a>(
    targets: impl IntoIterator<Item = &'a Gated>,
    dir: &tempfile::TempDir,
) -> (Running, String) {
    let pids: Vec<_> = targets.into_iter().map(|it| it.pid().to_string()).collect();
    let log = path_in(dir, "log.json");
    let line = format!(
        "mem-leak --kernel --buffer-size 32M -i 1h -o {log} -p {}",
        pids.join(",")
    );
    (tracer(&line), log)
}

/// The kernel frees much only after a grace period, and only a report shows when that is over.
#[track_caller]
fn first_report_that(tool: &Running, log: &str, is_wanted: impl Fn(&Report) -> bool) -> Report {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        let report = next_report(tool, log);
        if is_wanted(&report) {
            return report;
        }
        assert!(Instant::now() < deadline, "{:#?}", report.stacks().first());
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn of_process(report: &Report, pid: u32) -> impl Iterator<Item = &Value> {
    report
        .stacks()
        .iter()
        .filter(move |stack| stack["pid"] == pid)
}

/// The stack's kernel frames come first, and then the process's, among which `function` has a line.
#[track_caller]
fn assert_goes_on_to(stack: &Value, function: &str) {
    let frames = list(&stack["frames"]);
    let edge = frames
        .iter()
        .position(|frame| frame["kernel"] != true)
        .unwrap();
    assert!(edge > 0 && frames[edge..].iter().all(|frame| frame["kernel"] != true));
    assert!(number(&frame(stack, function)["line"]) > 0);
    assert!(
        stack["complete"] == true && functions(stack).contains(&"main"),
        "{stack}"
    );
}

#[test]
fn each_kind_is_counted_once_at_its_line_until_it_is_freed() {
    let cpus = libbpf_rs::num_possible_cpus().unwrap() as u64;
    let hoards = [
        ("pipes 4", "fill_pipe", "pipes", 4 * MIB),
        ("local 4", "send_message", "sockets", 4 * MIB),
        ("ring 4", "make_ring", "sockets", 4 * MIB),
        ("page_tables 4", "read_far_apart", "page_tables", 4 * MIB),
        ("memfd 4", "spool", "shared", 4 * MIB),
        // The list of a large area's pages is an area too, and a small one's is a slab object.
        ("bpf_arrays 1 40", "create_map", "vmalloc", 40 * MIB),
        ("bpf_arrays 4 1", "create_map", "vmalloc", 4 * MIB),
        ("bpf_percpu 1 2", "create_map", "percpu", 2 * cpus * MIB),
    ];
    let mut targets = hoards.map(|(scenario, ..)| Gated::start(&format!("@hoards {scenario}")));
    // Its own pages are no memory of the kernel's. It also keeps the trace going.
    let mut toucher = Gated::start("@pages-glibc touches 1 2000");
    let dir = scratch();
    let (tool, log) = trace(targets.iter().chain([&toucher]), &dir);
    targets.iter_mut().for_each(Gated::advance);
    toucher.advance();

    let report = next_report(&tool, &log);
    for ((scenario, function, kind, bytes), target) in hoards.into_iter().zip(&targets) {
        println!("{scenario}");
        let at_line =
            || of_process(&report, target.pid()).filter(|it| functions(it).contains(&function));
        assert_near(sum(at_line()).0, bytes, 10);
        assert_goes_on_to(at_line().next().unwrap(), function);
        // With larger pages, a socket's messages fit in slab objects.
        if scenario != "local 4" || page_size() == 4096 {
            assert_near(sum(at_line().filter(|it| it["kind"] == kind)).0, bytes, 10);
        }
    }
    assert!(sum(of_process(&report, toucher.pid())).0 < 200 * page_size());

    let counters = list(&report["kernel_counters"]);
    let tracked = counters.iter().map(|it| number(&it["tracked_bytes"]));
    assert_eq!(tracked.sum::<u64>(), report.totals().0);
    // Only in a guest does nothing else change the machine's counters.
    if in_guest() {
        let growth = counters
            .iter()
            .map(|it| it["growth_bytes"].as_i64().unwrap());
        assert_near(growth.sum::<i64>() as u64, report.totals().0, 30);
    }

    let pids = targets.each_ref().map(Gated::pid);
    for target in targets {
        target.finish();
    }
    let left = |report: &Report| sum(pids.iter().flat_map(|&pid| of_process(report, pid))).0;
    // A free that the kernel has skipped leaves a page behind, and is counted as lost.
    let allowed = |report: &Report| MIB + number(&report["lost"]["events"]) * page_size();
    first_report_that(&tool, &log, |report| left(report) < allowed(report));
    tool.interrupt().ok();
}

/// epoll's items are freed by kfree_rcu. The two processes take theirs at once, so they share slabs.
#[test]
fn objects_that_are_freed_with_no_event_go_and_their_neighbours_stay() {
    const ITEMS: u64 = 20 * 500;
    let mut targets =
        ["epoll", "closed_epoll"].map(|it| Gated::start(&format!("@hoards {it} 20 500")));
    let dir = scratch();
    let (tool, log) = trace(&targets, &dir);
    let [keeper, closer] = &mut targets;
    keeper.release();
    closer.advance();

    let items = |report: &Report, target: &Gated| {
        let stacks =
            of_process(report, target.pid()).filter(|it| functions(it).contains(&"add_to_epoll"));
        // Where caches are merged, this one may have another's name.
        let is_item = |stack: &&Value| {
            stack["cache"].is_string()
                && matches!(
                    functions(stack)[1],
                    "ep_insert" | "do_epoll_ctl" | "do_epoll_ctl_file"
                )
        };
        // The same function also makes one small object for each descriptor that is watched.
        let counts = stacks.filter(is_item).map(|stack| figures(stack).1);
        counts.max().unwrap_or(0)
    };
    let report = first_report_that(&tool, &log, |report| {
        items(report, keeper) + number(&report["lost"]["events"]) >= ITEMS
            && items(report, closer) < ITEMS / 10
    });
    assert!(items(&report, keeper) <= ITEMS);
    assert!(
        items(&report, keeper) > ITEMS * 9 / 10,
        "{}",
        report["lost"]
    );
    assert!(
        report
            .stacks()
            .iter()
            .all(|stack| stack["may_be_overstated"].is_null())
    );
    tool.interrupt().ok();
}

#[test]
fn stacks_can_be_made_to_end_at_the_kernels_edge() {
    let mut target = Gated::start("@hoards pipes 8");
    let tool = tracer(&format!(
        "mem-leak --kernel --no-user-stacks -f json -p {}",
        target.pid()
    ));
    target.advance();
    let report = tool.interrupt().report();
    assert_near(report.totals().0, 8 * MIB, 10);
    assert!(report.stacks().iter().all(|stack| stack["pid"].is_null()));
    assert!(report.through("fill_pipe").is_empty());
}

/// The C library has no unwind rules at its call of clone, and a map's entries come in an interrupt.
#[test]
fn new_threads_and_the_entries_of_a_map_are_followed_to_their_lines() {
    let mut targets = ["@hoards threads 200", "@hashmap entries 8000"].map(Gated::start);
    let dir = scratch();
    let (tool, log) = trace(&targets, &dir);
    targets.iter_mut().for_each(Gated::advance);
    let report = next_report(&tool, &log);
    tool.interrupt().ok();

    // The kernel keeps the stacks of a few threads that have gone, and hands those out first.
    let stacks = report.through("start_thread").into_iter();
    let count = sum(stacks.filter(|stack| stack["kind"] == "vmalloc")).1;
    let at_hand = 2 * libbpf_rs::num_possible_cpus().unwrap() as u64;
    assert!(count <= 200 && count + at_hand + 20 >= 200, "{count}");
    assert_near(report.under("add_entry").0, 8000 * 1024, 15);
}

/// Without `--only` the whole system is traced. The namespace keeps the tool from opening the files
/// of other tests' processes.
#[test]
fn kmalloc_top_follows_a_target_or_any_process_into_its_code() {
    for start in ["kmalloc-top --only", "unshare -pf --mount-proc kmalloc-top"] {
        let line = format!("{start} --user-stacks --buffer-size 64M -f json -- @hoards pipes 3");
        let report = sh(&line).report();
        let mut stacks = super::of_pipes(&report);
        stacks.retain(|stack| stack["comm"] == "hoards");
        let count = sum(stacks.iter().copied()).1;
        assert!(
            count <= 6 && count + number(&report["lost"]["events"]) >= 6,
            "{count}"
        );
        assert_goes_on_to(stacks[0], "pipes");
        assert!(stacks[0]["kind"].is_null());
    }
}

#[test]
fn text_names_the_kind_and_what_the_stacks_show() {
    let mut target = Gated::start("@hoards pipes 2");
    let tool = tracer(&format!("mem-leak --kernel -p {}", target.pid()));
    target.advance();
    let text = tool.interrupt().ok().stdout;
    for fact in [
        " objects, pages of pipes, ",
        " objects, slab cache ",
        "\n# these stacks allocated the memory; another process may hold it",
        "\n# kernel memory: 2.0 MiB tracked; the whole machine's grew by ",
    ] {
        assert!(text.contains(fact), "no {fact:?} in {text}");
    }
}
