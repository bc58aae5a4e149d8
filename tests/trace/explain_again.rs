//! `mem-leak --explain` with `--baseline`, `-i` and `--follow`, on running processes.

use crate::common::dumped::held;
use crate::common::*;

const MIB: u64 = 1 << 20;

fn at_first_step(scenario: &str) -> Gated {
    let mut target = Gated::start(&format!("@dumped-glibc {scenario}"));
    target.advance();
    target
}

#[test]
fn a_baseline_from_before_a_restart_names_the_holder_that_grew() {
    let dir = scratch();
    let saved = path_in(&dir, "old.json.gz");
    let first = at_first_step("growing");
    sh(&format!("mem-leak --explain -p {} -o {saved}", first.pid())).ok();
    let mut second = at_first_step("growing");
    second.advance();
    let pid = second.pid();
    let report = sh(&format!(
        "mem-leak --explain -p {pid} --baseline {saved} -f json"
    ))
    .report();
    let change = &report.process(pid)["change"];
    assert_eq!(change["baseline_pid"], first.pid());
    for (list, name) in [("holders", "orders"), ("parts", "glibc")] {
        let most = &change[list][0];
        let growth = number(&most["bytes"]) - number(&most["baseline_bytes"]);
        assert!(
            most["name"] == name && growth.abs_diff(6 * MIB) < MIB / 10,
            "{change}"
        );
    }
}

#[test]
fn it_repeats_until_the_process_exits_or_it_is_told_to_stop() {
    let dir = scratch();
    let mut target = at_first_step("growing");
    let pid = target.pid();
    let start = |name: &str, options: &str| {
        let file = path_in(&dir, name);
        let line = format!("mem-leak --explain --no-hold -p {pid} -o {file} {options}");
        (Running::start(&mut command(&line)), file)
    };
    let await_lines = |file: &str, count: usize| {
        let text = || std::fs::read_to_string(file).unwrap_or_default();
        until("it has reported", || text().matches('\n').count() >= count);
        text()
            .lines()
            .take(count)
            .map(Report::parse)
            .collect::<Vec<_>>()
    };

    let (tool, file) = start("asked.json", "-i 1h");
    await_lines(&file, 1);
    target.advance();
    tool.signal(nix::sys::signal::Signal::SIGUSR1);
    let reports = await_lines(&file, 2);
    tool.interrupt().ok();
    for (report, (place, mebibytes)) in reports.iter().zip([(1, 2), (2, 8)]) {
        let orders = held(report.process(pid), "variable", "orders");
        assert!(report["number"] == place && orders.abs_diff(mebibytes * MIB) < MIB / 10);
    }
    let text = sh(&format!("mem-leak --input {file}")).ok().stdout;
    assert_eq!(text.matches("===== at 2").count(), 2, "{text}");

    start("timed.json", "-i 10ms -d 50ms").0.finish().ok();

    let (tool, file) = start("all.json", "-i 10ms");
    await_lines(&file, 2);
    target.finish();
    assert!(tool.finish().ok().stderr.contains("has gone"));
}

#[test]
fn large_children_are_mentioned_and_follow_includes_them() {
    let target = at_first_step("family");
    let pid = target.pid();
    let explain = |options: &str| sh(&format!("mem-leak --explain -p {pid} {options}")).ok();
    let text = explain("").stdout;
    assert!(
        text.contains("Also: 2 processes under it") && text.contains("--follow"),
        "{text}"
    );

    let report = explain("--follow -f json").report();
    let processes = list(&report["processes"]);
    assert_eq!(processes.len(), 3);
    assert!(held(&processes[0], "variable", "orders").abs_diff(30 * MIB) < MIB / 2);
    assert!(processes[2]["pid"] == pid && processes[2]["descendants"].is_null());

    let alone = explain("-f json").report();
    assert_eq!(
        alone.process(pid)["descendants"]["largest"]["pid"],
        processes[0]["pid"]
    );
}
