//! Of two tools that start on one process at the same time, each is either refused or right.

use crate::common::*;
use std::time::Duration;

const PROBES: &str = "mem-leak";
const STUB: &str = "mem-leak --in-process";

/// Returns how many of the two have traced the process.
fn race(first: &str, second: &str, delay: Duration) -> usize {
    let mut target = Gated::start("@elusive waits_then_leaks");
    target.advance();
    let start =
        |tool: &str| Running::start(&mut command(&format!("{tool} -f json -p {}", target.pid())));
    let first = start(first);
    std::thread::sleep(delay);
    let second = start(second);
    // After any warnings, each gives its refusal, or says that it is tracing.
    let tools = [first, second].map(|mut tool| {
        while tool.stderr.lines().all(|line| line.contains(": warning: ")) {
            tool = tool.wait_for("");
        }
        tool
    });
    target.finish();
    let mut traces = 0;
    for outcome in tools.map(Running::finish) {
        if outcome.status == 0 {
            assert_eq!(outcome.report().totals(), (3000, 3));
            traces += 1;
        } else {
            outcome.fails(1, "stop that");
        }
    }
    traces
}

#[test]
fn one_of_probes_and_a_stub_gets_the_process() {
    for milliseconds in [0, 40, 120] {
        for (first, second) in [(PROBES, STUB), (STUB, PROBES), (STUB, STUB)] {
            assert_eq!(race(first, second, Duration::from_millis(milliseconds)), 1);
        }
    }
    assert_eq!(race(PROBES, PROBES, Duration::ZERO), 2);
}

#[test]
fn tools_in_different_containers_do_not_spoil_each_other() {
    let stub_elsewhere = format!("unshare --mount-proc {STUB}");
    for milliseconds in [0, 40, 120] {
        for (first, second) in [(PROBES, &*stub_elsewhere), (&stub_elsewhere, PROBES)] {
            assert!(race(first, second, Duration::from_millis(milliseconds)) <= 1);
        }
    }
}
