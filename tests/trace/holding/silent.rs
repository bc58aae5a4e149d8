//! The tool ends, and says why, when a file system is silent or a memory map is locked for good.

use crate::common::silent::*;
use crate::common::*;

#[test]
fn a_file_whose_server_is_silent_is_left_out() {
    assert_left_out("");
}

#[test]
fn so_is_one_whose_server_answers_only_the_first_question() {
    assert_left_out("answers_at_first");
}

#[track_caller]
fn assert_left_out(server: &str) {
    let dir = scratch();
    let mut target = served_with("has_code_from_it", &dir, server);
    target.advance();
    let report = sh(&format!("mem-leak -f json -d 1ms -p {}", target.pid())).report();
    assert!(
        report.warns("served.so: its file system does not answer"),
        "{}",
        report.0
    );
    assert_still_silent(&target);
    target.finish();
}

#[test]
fn a_server_that_falls_silent_during_the_trace_keeps_no_report_back() {
    let dir = scratch();
    let mut target = served("has_code_from_it", &dir);
    let tool = tracer(&format!("mem-leak -v -f json -p {}", target.pid()));
    assert!(tool.stderr.contains("served.so: "), "{}", tool.stderr);
    target.advance();
    assert_eq!(tool.interrupt().report().under("leaks"), (1000, 1));
    assert_still_silent(&target);
    until("it has been let go", || {
        proc_field(target.pid(), "TracerPid") == "0"
    });
    target.finish();
}

#[test]
fn a_process_whose_memory_map_is_locked_is_skipped() {
    let dir = scratch();
    let mut stuck = served("has_its_map_locked", &dir);
    stuck.advance();
    let mut healthy = Gated::start("@heap-glibc stages");
    let pids = format!("-p {},{}", healthy.pid(), stuck.pid());
    let explaining = Running::start(&mut command(&format!(
        "mem-leak --explain -p {}",
        stuck.pid()
    )));
    let tool = tracer(&format!("mem-leak -f json {pids}"));
    healthy.advance();
    let report = tool.interrupt().report();
    assert!(report.warns("has locked its memory map"), "{}", report.0);
    assert_eq!(report.totals(), (1000, 1));
    explaining.finish().fails(1, "has locked its memory map");
    assert_still_silent(&stuck);
    stuck.finish();
}

#[test]
fn a_map_that_is_locked_during_the_trace_keeps_no_report_back() {
    let dir = scratch();
    let mut stuck = served("has_its_map_locked", &dir);
    let mut healthy = Gated::start("@heap-glibc stages");
    let tool = tracer(&format!(
        "mem-leak --in-process -f json -p {},{}",
        healthy.pid(),
        stuck.pid()
    ));
    assert!(patched_bytes(healthy.pid()) > 0);
    stuck.advance();
    healthy.advance();
    let report = tool.interrupt().report();
    assert!(
        report.warns(&format!("--restore -p {}", stuck.pid())),
        "{}",
        report.0
    );
    assert_eq!(figures(report.of_size(1000)), (1000, 1));
    assert_eq!(patched_bytes(healthy.pid()), 0);
    assert_still_silent(&stuck);
    stuck.finish();
    healthy.finish();
}

#[test]
fn no_probe_comes_or_goes_while_another_process_with_the_file_is_stuck() {
    let dir = scratch();
    let mut stuck = served("has_its_map_locked", &dir);
    let twin = Gated::start(&path_in(&dir, "silent has_code_from_it"));
    let line = format!("mem-leak --probes -f json -p {}", twin.pid());
    let first = tracer(&line);
    stuck.advance();
    let report = first.interrupt().report();
    assert!(report.warns("the probes stay"), "{}", report.0);
    sh(&format!("{line} -d 1ms")).fails(1, &format!("process {} may have the same", stuck.pid()));
    assert_still_silent(&stuck);
    stuck.finish();
    until("the probes have gone", || patched_bytes(twin.pid()) == 0);
}

#[test]
fn an_explanation_that_is_stuck_is_given_up() {
    let dir = scratch();
    let mut target = served("has_code_from_it", &dir);
    target.advance();
    let output = format!("/proc/{}/root{}", target.pid(), path_in(&dir, "report"));
    let line = format!("mem-leak --explain -o {output} -p {}", target.pid());
    let tool = Running::start(&mut command(&line)).wait_for("gave up waiting");
    assert_still_silent(&target);
    target.finish();
    tool.finish().fails(1, "whose file system does not answer");
}
