//! The gate passes no work that was cut short, and no process whose children were not traced.

use super::GATE;
use crate::common::*;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use std::os::unix::process::CommandExt;

#[test]
fn a_command_that_a_signal_cuts_short_is_no_pass() {
    for scenario in ["late", "late_and_polite"] {
        let line = format!("{GATE} -- @endings {scenario}");
        // A time-out signals the tool alone.
        let tool = tracer(&line).wait_for("waiting");
        tool.signal(Signal::SIGTERM);
        tool.finish()
            .fails(1, "cut short: a signal ended the trace early");

        // Ctrl-C reaches the command too.
        let tool = Running::start(command(&line).process_group(0)).wait_for("waiting");
        killpg(Pid::from_raw(tool.pid() as i32), Signal::SIGINT).unwrap();
        tool.finish()
            .fails(1, "cut short: a signal ended the trace early");
    }
    sh(&format!("{GATE} -d 200ms -- @endings late")).fails(1, "the command was still running");
    sh(&format!("{GATE} -- @endings killed")).fails(137, "the command was ended by SIGKILL");
    sh(&format!("{GATE} -- @endings kills_its_child")).ok();
}

#[test]
fn a_saved_report_of_work_that_was_cut_short_is_no_pass() {
    let dir = scratch();
    let saved = path_in(&dir, "saved.json");
    for (target, status) in [
        ("-d 200ms -- @endings late", 0),
        ("-- @endings killed", 137),
    ] {
        assert_eq!(
            sh(&format!("mem-leak --unreachable -o {saved} {target}")).status,
            status
        );
        sh(&format!("mem-leak --fail-over 0 --input {saved}")).fails(1, "cut short");
    }
}

#[test]
fn a_process_is_judged_for_the_time_that_was_asked_for() {
    let target = Gated::start("@endings late");
    let gate = format!("{GATE} -p {}", target.pid());
    sh(&format!("{gate} -d 100ms")).ok();
    tracer(&gate).interrupt().ok();
    tracer(&format!("{gate} -d 1h"))
        .interrupt()
        .fails(1, "a signal ended the trace early");
    let tool = tracer(&gate);
    target.0.signal(Signal::SIGTERM);
    tool.finish()
        .fails(1, &format!("a signal ended endings ({})", target.pid()));
}

/// Returns the gate's outcome, and the PIDs that the target's children have printed.
fn with_children(options: &str, target: Gated) -> (Outcome, Vec<String>) {
    let tool = tracer(&format!("{GATE} {options} -p {}", target.pid()));
    let children = target.finish().stderr.lines().map(String::from).collect();
    (tool.finish(), children)
}

#[test]
fn children_that_were_not_traced_are_named_and_are_no_pass() {
    let mut has_a_worker = Gated::start("@endings has_a_worker");
    has_a_worker.advance();
    for target in [
        Gated::start("@endings workers 3"),
        Gated::start("@endings daemonises"),
        has_a_worker,
    ] {
        let (outcome, children) = with_children("", target);
        let stderr = outcome.fails(1, "children that were not traced").stderr;
        let verdict = stderr
            .lines()
            .find(|line| line.contains("cannot vouch"))
            .unwrap();
        assert!(
            !children.is_empty() && children.iter().all(|pid| verdict.contains(pid)),
            "{children:?}: {verdict}"
        );
    }
    with_children("", Gated::start("@endings workers 30"))
        .0
        .fails(1, "and 25 more");
}

#[test]
fn followed_children_are_judged_and_threads_are_no_children() {
    with_children("--follow", Gated::start("@endings workers 3"))
        .0
        .fails(3, "more than --fail-over 0");
    with_children("", Gated::start("@endings threads")).0.ok();
}
