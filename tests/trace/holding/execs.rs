//! An exec while the tool attaches harms nobody, and is no reason to fail.

use crate::common::*;

fn keeps_calling_exec(threads: u32, microseconds: u32) -> Gated {
    let mut target = Gated::start(&format!(
        "@elusive keeps_calling_exec {threads} {microseconds}"
    ));
    target.release();
    target
}

#[test]
fn an_exec_while_threads_are_seized_is_no_deadlock() {
    for options in [
        "--explain",
        "--in-process -d 1ms",
        "--follow -d 1ms",
        "--unreachable -d 1ms",
    ] {
        let mut target = Gated::start("@elusive calls_exec_once_held");
        target.advance();
        target.release();
        let outcome = sh(&format!("mem-leak {options} -p {}", target.pid())).ok();
        assert!(!outcome.stderr.contains("cannot"), "{}", outcome.stderr);
        until("it runs the next program", || {
            proc_field(target.pid(), "Threads") == "1"
        });
        target.finish();
    }
}

#[test]
fn an_exec_during_the_attach_is_followed() {
    for threads in [1, 8] {
        let target = keeps_calling_exec(threads, 3000);
        for options in ["", "--in-process", "--in-process --follow", "--unreachable"] {
            let outcome = sh(&format!("mem-leak {options} -d 50ms -p {}", target.pid())).ok();
            assert!(
                outcome.stderr.contains("blocks of glibc"),
                "{}",
                outcome.stderr
            );
        }
        target.finish();
    }
}
