//! Runs of a tool, one after another, do not keep a wait from timing out.

use crate::common::*;
use procfs::process::Process;
use std::time::{Duration, Instant};

/// How often each thread but the first has gone to sleep, if all five are asleep now.
fn sleeps(pid: u32) -> Option<Vec<u64>> {
    let tasks = Process::new(pid as i32)
        .unwrap()
        .tasks()
        .unwrap()
        .flatten()
        .skip(1);
    let asleep = tasks
        .filter_map(|task| task.status().ok())
        .filter(|status| status.state.starts_with('S'));
    Some(
        asleep
            .filter_map(|status| status.voluntary_ctxt_switches)
            .collect::<Vec<_>>(),
    )
    .filter(|it| it.len() == 5)
}

#[test]
fn an_explanation_wakes_no_thread_that_has_a_time_out() {
    let mut target = Gated::start("@elusive times_out 1000");
    target.release();
    let mut before = None;
    until("the threads are in their waits", || {
        std::thread::sleep(Duration::from_millis(100));
        std::mem::replace(&mut before, sleeps(target.pid()))
            .is_some_and(|earlier| Some(earlier) == before)
    });
    for _ in 0..3 {
        let explanation = sh(&format!("mem-leak --explain -f json -p {}", target.pid())).report();
        assert!(
            explanation["processes"][0]["paused_s"].is_f64()
                && list(&explanation["warnings"]).is_empty()
        );
        assert_eq!(sleeps(target.pid()), before);
    }
}

#[test]
fn a_signal_that_another_thread_takes_breaks_no_wait_for_signals() {
    let signals = if emulated() { 500 } else { 20_000 };
    let mut target = Gated::start(&format!("@elusive polls_amid_signals {signals}"));
    let tool = tracer(&format!("mem-leak -p {}", target.pid()));
    target.advance();
    tool.interrupt().ok();
    target.finish();
}

#[test]
fn a_wait_does_not_get_the_deadline_of_an_earlier_one() {
    attached("mem-leak", "@elusive waits_for_a_signal_then_for_ever").ok();
}

#[test]
fn a_wait_ends_under_one_short_trace_after_another() {
    assert_waits_end_under_short_traces(|line| line.into());
}

/// `adapt` is applied to the lines of both the target and the tool.
pub fn assert_waits_end_under_short_traces(adapt: impl Fn(&str) -> String) {
    for options in [
        "--in-process -d 1ms",
        "--unreachable -d 1ms",
        "--explain --pause",
    ] {
        let mut target = Gated::start(&adapt("@elusive times_out 2"));
        target.release();
        let pid = target.pid();
        until("the threads have started", || {
            proc_field(pid, "Threads") != "1"
        });
        let overdue = Instant::now() + Duration::from_secs(3);
        // The first run cannot know how long the waits had lasted, but the one after their time is
        // up has to end them.
        let mut runs_since_overdue = 0;
        while proc_field(pid, "Threads") != "1" {
            assert!(runs_since_overdue < 10, "{options}");
            runs_since_overdue += u32::from(Instant::now() > overdue);
            let outcome = sh(&adapt(&format!("mem-leak {options} -p {pid}")));
            // Only the target can tell why it has ended.
            assert!(
                outcome.status == 0,
                "{options}: {outcome:?} {:?}",
                target.0.finish()
            );
        }
        target.finish();
    }
}
