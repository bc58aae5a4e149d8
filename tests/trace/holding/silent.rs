//! The tool ends, and says why, when a file system is silent or a memory map is locked for good.

use crate::common::*;

/// At the step before the server falls silent.
fn served(scenario: &str, dir: &tempfile::TempDir) -> Gated {
    let folder = dir.path().display();
    let mut target = Gated::start(&format!("@silent {scenario} {folder} @plugin-a.so"));
    target.advance();
    target
}

/// The server's end would fail every request, and so end any wait.
#[track_caller]
fn assert_still_silent(target: &Gated) {
    let pid = target.pid();
    let server = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    assert!(!proc_field(server.trim().parse().unwrap(), "State").starts_with('Z'));
}

#[test]
fn a_file_whose_server_is_silent_is_left_out() {
    let dir = scratch();
    let mut target = served("has_code_from_it", &dir);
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
    // An answer is trusted for a moment.
    std::thread::sleep(std::time::Duration::from_millis(150));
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
fn a_tool_that_is_stuck_gives_up_and_puts_the_others_code_back() {
    let dir = scratch();
    let mut stuck = served("has_its_map_locked", &dir);
    let healthy = Gated::start("@heap-glibc stages");
    let tool = tracer(&format!(
        "mem-leak --in-process -p {},{}",
        healthy.pid(),
        stuck.pid()
    ));
    assert!(patched_bytes(healthy.pid()) > 0);
    stuck.advance();
    tool.wait_for("has had to wait for")
        .interrupt()
        .fails(1, &format!("process {} has locked", stuck.pid()))
        .fails(1, &format!("--restore -p {}", stuck.pid()));
    assert_eq!(patched_bytes(healthy.pid()), 0);
    assert_still_silent(&stuck);
    stuck.finish();
    healthy.finish();
}
