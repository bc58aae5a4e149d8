mod hoards;
mod skips;

use crate::common::*;
use nix::sys::signal::Signal;
use std::time::{Duration, Instant};

/// A pipe takes two objects: its header and its ring of buffers. Deeper paths are the slab's own
/// upkeep.
pub fn of_pipes(report: &Report) -> Vec<&serde_json::Value> {
    report
        .stacks()
        .iter()
        .filter(|stack| {
            functions(stack)
                .iter()
                .take(3)
                .any(|name| *name == "alloc_pipe_info")
        })
        .collect()
}

/// The socket itself, and not what a security module or the slab's upkeep adds to it.
fn is_socket(stack: &serde_json::Value) -> bool {
    matches!(functions(stack)[..], [allocator, "sk_prot_alloc", ..] if allocator.contains("kmem_cache_alloc"))
}

/// Asks a tool for a report, and waits until it is in the log.
fn next_report(tool: &Running, log: &str) -> Report {
    let read = || std::fs::read_to_string(log).unwrap();
    let before = read().len();
    tool.signal(Signal::SIGUSR1);
    until("there is a new report", || {
        let text = read();
        text.len() > before && text.ends_with('\n')
    });
    Report::parse(read().lines().last().unwrap())
}

#[test]
fn kmalloc_paths_of_a_known_job() {
    let report = sh("kmalloc-top --only -f json -- @pages-glibc pipes 400").report();
    let count = sum(of_pipes(&report)).1;
    assert!(
        count <= 800 && count + number(&report["lost"]["events"]) >= 800,
        "{count}"
    );
    let stack = of_pipes(&report)[0];
    assert!(stack["pid"].is_null() && stack["comm"].is_null() && stack["complete"] == true);
    assert!(
        functions(stack)[0].contains("kmalloc"),
        "{:?}",
        functions(stack)
    );
    assert_eq!(
        (
            &frame(stack, "alloc_pipe_info")["module"],
            &frame(stack, "alloc_pipe_info")["kernel"]
        ),
        (&"kernel".into(), &true.into())
    );
}

#[test]
fn a_command_only_sets_the_time_unless_told_otherwise() {
    let mut other = Gated::start("@pages-glibc pipes 300");
    let [all, only] = ["", "--only"]
        .map(|option| tracer(&format!("kmalloc-top -f json {option} -c 'sleep 600'")));
    other.advance();
    assert!(all.interrupt().report().under("alloc_pipe_info").1 >= 590);
    assert_eq!(only.interrupt().report().under("alloc_pipe_info").1, 0);
}

#[test]
fn the_classic_options() {
    let text = sh(
        "kmalloc-top -t 1 -e do_exit,execve -m 5 -o -DMAXMAPENTRIES=9 --only -- @pages-glibc \
         pipes 50",
    )
    .ok();
    assert!(
        text.stderr
            .contains("ignoring the SystemTap option `-DMAXMAPENTRIES=9`")
    );
    let header = "Will exclude stacks containing: do_exit|execve\nWill print only the top 1 stacks.\nWill \
         print stacks with counts >= 5.\n\nThis path seen ";
    assert!(
        text.stdout.starts_with(header)
            && text.stdout.contains("\nNum stacks after filtering: 1\n"),
        "{}",
        text.stdout
    );
    assert!(
        sh("kmalloc-top -o -p4")
            .ok()
            .stdout
            .contains("tp_btf/kmalloc")
    );
}

#[test]
fn pipes_are_held_and_then_gone() {
    let dir = scratch();
    let mut target = Gated::start("@pages-glibc pipes 2000");
    let log = path_in(&dir, "log.json");
    let tool = tracer(&format!(
        "mem-leak --kernel --buffer-size 64M -i 1h -o {log} -p {}",
        target.pid()
    ));
    target.advance();
    next_report(&tool, &log);
    target.advance();
    tool.interrupt().ok();
    let reports: Vec<Report> = std::fs::read_to_string(&log)
        .unwrap()
        .lines()
        .map(Report::parse)
        .collect();
    let held = sum(of_pipes(&reports[0])).1;
    let left = sum(of_pipes(&reports[1])).1;
    let lost = number(&reports[1]["lost"]["events"]);
    assert!(
        held <= 4000 && held + lost >= 4000 && left <= lost && left < held / 4,
        "{held} held, {left} left, {lost} lost"
    );
}

#[test]
fn socket_churn_shows_no_growth() {
    const KEPT: u64 = 50;
    let dir = scratch();
    let mut target = Gated::start(&format!("@pages-glibc sockets 1000 {KEPT}"));
    let log = path_in(&dir, "log.json");
    let tool = tracer(&format!(
        "mem-leak --kernel --buffer-size 64M -i 1h -o {log} -p {}",
        target.pid()
    ));
    target.advance();

    // Files and sockets are freed after an RCU grace period, and only the report shows when that
    // has happened.
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        let report = next_report(&tool, &log);
        let lost = number(&report["lost"]["events"]);
        let growth: Vec<_> = report
            .stacks()
            .iter()
            .filter(|stack| figures(stack).1 > 2 * KEPT + lost)
            .map(|stack| (figures(stack), functions(stack)))
            .collect();
        // The kept sockets come from the same path as the closed ones, so the report is seen to
        // count both ways.
        let sockets = report
            .through("inet_create")
            .into_iter()
            .filter(|stack| is_socket(stack));
        let sockets = sum(sockets).1;
        if growth.is_empty() && sockets.abs_diff(KEPT) <= lost {
            assert!(
                sockets > 0 && lost < 500,
                "too little was seen: {sockets} sockets, {lost} events lost"
            );
            break;
        }
        assert!(
            Instant::now() < deadline,
            "{sockets} sockets, {lost} events lost, growth in {growth:?}"
        );
    }
    tool.interrupt().ok();
}

#[test]
fn faults_are_weighed_by_the_code_that_touched() {
    let report = attached(
        "malloc-stacks --source faults -f json",
        "@pages-glibc touches 2 3000",
    )
    .report();
    let count = report.under("touch").1;
    assert!(
        count <= 6000 && count + number(&report["lost"]["events"]) >= 6000,
        "{count}"
    );
    assert_frames(&report.stacks()[0], &["touch", "touch_region"]);
}
