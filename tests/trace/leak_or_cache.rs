use crate::common::*;
use std::time::Duration;

fn sizes(report: &Report, kind: &str) -> Vec<u64> {
    let mut sizes: Vec<u64> = report
        .stacks()
        .iter()
        .filter(|stack| stack["leak"] == kind)
        .map(|stack| figures(stack).0)
        .collect();
    sizes.sort();
    sizes
}

#[track_caller]
fn assert_verdicts(report: Report) {
    assert_eq!(
        (sizes(&report, "direct"), sizes(&report, "indirect")),
        (vec![24, 101, 104, 105], vec![102, 103, 106, 107])
    );
}

fn check_verdicts(allocator: &str) {
    assert_verdicts(
        sh(&format!(
            "mem-leak --unreachable -f json -- @reach-{allocator} verdicts"
        ))
        .report(),
    );

    let mut target = Gated::start(&format!("@reach-{allocator} verdicts"));
    let tool = tracer(&format!(
        "mem-leak --unreachable -f json -p {}",
        target.pid()
    ));
    target.advance();
    let report = tool.interrupt().report();
    assert!(report.process(target.pid())["paused_s"].as_f64().unwrap() > 0.0);
    assert_verdicts(report);
    target.finish();
}

#[test]
fn verdicts_under_glibc() {
    check_verdicts("glibc");
}

#[test]
fn verdicts_under_jemalloc() {
    check_verdicts("jemalloc");
}

#[test]
fn verdicts_under_tcmalloc() {
    check_verdicts("tcmalloc");
}

#[test]
fn verdicts_under_mimalloc() {
    check_verdicts("mimalloc");
}

#[test]
fn a_block_from_before_tracing_can_hold_the_only_pointer() {
    assert_eq!(
        attached_midway(
            "mem-leak --unreachable -f json",
            "@reach-glibc held_by_older"
        )
        .report()
        .totals(),
        (302, 1)
    );
}

#[test]
fn slack_is_live_and_dead_stacks_are_not() {
    assert_eq!(
        sh("mem-leak --unreachable -f json -- @reach-glibc in_slack")
            .report()
            .totals(),
        (0, 0)
    );
    assert_eq!(
        sh("mem-leak --unreachable -f json -- @reach-glibc stale")
            .report()
            .totals(),
        (608, 2)
    );
}

#[test]
fn a_target_that_cannot_be_held_is_refused_first() {
    let target = Gated::start("@heap-glibc family");
    let _holder = tracer(&format!("mem-leak --follow -p {}", target.pid()));
    let outcome =
        sh(&format!("mem-leak --unreachable -p {}", target.pid())).fails(1, "already holds it");
    assert!(!outcome.stderr.contains("Tracing"));
}

#[test]
fn the_servers_leak_ranks_above_its_cache_and_pool() {
    let server = Running::start(&mut command("@server 600"));
    until("the server is at work", || {
        proc_field(server.pid(), "Threads") == "5"
    });
    let line = 1 + include_str!("../../examples/server.c")
        .lines()
        .position(|line| line.contains("malloc(48)"))
        .unwrap();
    let seconds = if emulated() { 12 } else { 3 };
    let first = |option: &str| {
        sh(&format!(
            "mem-leak {option} -d {seconds} -f json -p {}",
            server.pid()
        ))
        .report()
        .stacks()[0]
            .clone()
    };

    let growing = first("--growing");
    assert_eq!(growing["frames"][1]["line"], line, "{growing}");
    assert!(
        growing["growth"]["bytes_per_s"].as_f64().unwrap() > 100.0
            && list(&growing["growth"]["series"]).len() > 40
    );
    assert_eq!(first("--unreachable")["frames"][1]["line"], line);
}

#[test]
fn older_keeps_only_the_old() {
    let mut target = Gated::start("@heap-glibc stages");
    let tool = tracer(&format!("mem-leak --older 3s -f json -p {}", target.pid()));
    target.advance();
    // The first block grows old.
    std::thread::sleep(Duration::from_millis(3500));
    target.finish();
    let report = tool.finish().report();
    assert_eq!(report.totals(), (1000, 1));
    assert!(report.stacks()[0]["oldest_s"].as_f64().unwrap() >= 3.0);
}

#[test]
fn the_gate_counts_what_is_not_suppressed() {
    let dir = scratch();
    std::fs::write(path_in(&dir, "known"), "# known\r\nleak:^load$\r\n").unwrap();
    sh("mem-leak --unreachable --fail-over 2999 -- @leaky").fails(3, "3000 bytes");
    sh("mem-leak --fail-over 3000 -- @leaky").ok();
    let text = sh(&format!(
        "mem-leak --fail-over 0 --suppress {} -- @leaky",
        path_in(&dir, "known")
    ))
    .ok()
    .stdout;
    assert!(
        text.contains("# suppressed by leak:^load$: 3000 bytes in 3 blocks"),
        "{text}"
    );
}

#[test]
fn growth_outside_the_allocator_is_no_clean_bill_of_health() {
    let report = sh("mem-leak -f json -- @reach-glibc outside").report();
    assert!(
        report["processes"][0]["rss_growth_bytes"].as_i64().unwrap() >= 63 << 20
            && report.warns("malloc-stacks --source faults")
    );
    assert!(
        !sh("mem-leak --mmap -f json -- @reach-glibc outside")
            .report()
            .warns("explain only")
    );
}
