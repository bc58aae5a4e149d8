//! The word that turns the profile on. The workload itself says what is in it.

use super::*;

const OURS: u64 = (256 << 10) - 5;

fn rates(target: Gated) -> Vec<u64> {
    printed(&target.finish(), "rate")
}

#[test]
fn it_is_announced_and_put_back() {
    let mut target = start("sessions-stripped", "rate rate rate");
    sh(&format!("mem-leak --check -p {}", target.pid())).ok();
    target.advance();
    let tool = trace("mem-leak", &target);
    target.advance();
    let log = tool.interrupt().ok().stderr;
    assert!(log.contains("turned on the profile") && log.contains("turned off the profile"));
    assert_eq!(rates(target), [0, OURS, 0]);
}

#[test]
fn the_sample_that_it_forces_is_no_leak() {
    let mut target = start("sessions-stripped", "collect");
    let tool = trace("mem-leak -f json", &target);
    target.advance();
    assert_eq!(tool.interrupt().report().under("strings.Split"), (0, 0));
}

#[test]
fn probes_and_no_hold_forbid_it() {
    let target = start("sessions-stripped", "rate");
    for option in ["--probes", "--no-hold"] {
        let line = format!("mem-leak {option} -d 1s -p {}", target.pid());
        sh(&line).fails(1, &format!("{option} forbids turning it on"));
    }
    assert_eq!(rates(target), [0]);
}

#[test]
fn a_killed_tool_does_no_harm_and_restore_undoes_it() {
    let mut target = start("sessions-stripped", "serve=5000,collect,rate rate");
    let restore = format!("mem-leak --restore -p {}", target.pid());
    let tool = trace("mem-leak", &target);
    sh(&restore).fails(1, "a tool is still tracing");
    tool.signal(Signal::SIGKILL);
    tool.finish();
    target.advance();
    // The tool's ptracer outlives it for a moment.
    until("it is restored", || {
        sh(&restore).stderr.contains("turned off the profile")
    });
    assert!(sh(&restore).ok().stderr.contains("is not patched"));
    assert_eq!(rates(target), [OURS, 0]);
}

#[test]
fn a_rate_that_the_program_has_set_meanwhile_stays() {
    for rate in [100_000, 0] {
        let mut target = start("sessions-stripped", &format!("set-rate={rate} rate"));
        let tool = trace("mem-leak -f json", &target);
        target.advance();
        let report = tool.interrupt().report();
        assert_eq!(report.warns("has been turned off"), rate == 0);
        sh(&format!("mem-leak --restore -p {}", target.pid())).ok();
        assert_eq!(rates(target), [rate]);
    }
}

#[test]
fn of_two_tools_the_last_puts_it_back() {
    let mut target = start("sessions-stripped", "rate rate");
    let first = trace("mem-leak", &target);
    let second = trace("mem-leak", &target);
    first.interrupt().ok();
    target.advance();
    second.interrupt().ok();
    assert_eq!(rates(target), [OURS, 0]);
}

#[test]
fn a_started_command_has_it_once_its_runtime_is_up() {
    let dir = scratch();
    let path = path_in(&dir, "report.json");
    let name = program("sessions-stripped");
    let line = format!("{DENSELY} -o {path} -- {name} serve=50000,collect");
    let Gated(tool) = Gated::start(&line);
    Gated(tool.wait_for("turned on the profile")).finish();
    let report = Report::parse(&std::fs::read_to_string(path).unwrap());
    assert_near(report.under("main.remember").0, 50_000 * SESSION_BYTES, 10);
}
