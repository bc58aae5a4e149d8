//! A process that is held with ptrace behaves as one that is not.

mod births;
mod copies;
mod execs;
mod kills;
mod rivals;
mod silent;
mod stuck;
pub mod waits;

use crate::common::*;
use nix::sys::signal::Signal;

const TOOLS: [&str; 3] = ["mem-leak", "malloc-stacks", "malloc-stacks --source calls"];

#[test]
fn a_stopped_tool_stops_no_target() {
    let mut target = Gated::start("@delicate-glibc makes_every_stop");
    let tool = tracer(&format!(
        "mem-leak --follow --max-hold 200ms -f json -p {}",
        target.pid()
    ));
    tool.signal(Signal::SIGSTOP);
    target.advance();
    tool.signal(Signal::SIGCONT);
    target.finish();
    let report = tool.finish().report();
    assert_eq!(report.under("makes_every_stop"), (77, 1));
    assert!(
        report["joined_late"] == 1 && !list(&report["warnings"]).is_empty(),
        "the child ran without probes"
    );
}

#[test]
fn ignored_signals_restart_no_time_out() {
    sh("mem-leak -- @delicate-glibc waits_time_out").ok();
}

#[test]
fn ignored_signals_cut_no_transfer_short() {
    for scenario in [
        "transfers_are_whole",
        "a_write_to_a_terminal_is_whole",
        "a_write_to_a_terminal_is_whole as_its_master",
        "a_message_is_whole",
        "a_message_is_whole with_room",
        "a_descriptor_arrives",
        "a_descriptor_ends_a_message",
    ] {
        sh(&format!("mem-leak -- @delicate-glibc {scenario}")).ok();
    }
}

#[test]
fn some_runs_hold_nothing() {
    // The shell waits until it has been let go, which would be for ever if it were held.
    let script = r#"sh -c 'until grep -q "TracerPid:.0" /proc/$$/status; do :; done'"#;
    for tool in ["malloc-stacks", "malloc-stacks --source faults"] {
        sh(&format!("{tool} -- {script}")).ok();
    }
    let target = Gated::start("@heap-glibc family");
    let tool = tracer(&format!(
        "mem-leak --follow --no-hold -f json -p {}",
        target.pid()
    ));
    assert_eq!(proc_field(target.pid(), "TracerPid"), "0");
    target.finish();
    assert_eq!(tool.finish().report().totals(), (5624, 7));
}

#[test]
fn a_sanitizer_runs_its_own_leak_check() {
    for tool in TOOLS {
        let outcome = sh(&format!("{tool} -- @sanitized")).ok();
        assert_eq!(
            outcome.stderr.contains("--no-hold"),
            tool != "malloc-stacks",
            "{}",
            outcome.stderr
        );
    }
}

#[test]
fn a_sanitizer_is_let_go_even_if_the_tool_is_stopped() {
    let mut shell = Gated::start(&format!(
        "sh -c 'echo; read go; GATE= exec {} nothing'",
        workload("delicate-asan")
    ));
    let tool = tracer(&format!(
        "mem-leak --follow --max-hold 50ms -p {}",
        shell.pid()
    ));
    tool.signal(Signal::SIGSTOP);
    shell.release();
    shell.finish();
}

#[test]
fn an_explanation_says_so_if_its_pause_has_ended_early() {
    let mut target = Gated::start("@known mixed");
    target.advance();
    let line = format!(
        "env MEMTAP_MAX_HOLD=50ms mem-leak --explain --pause -p {}",
        target.pid()
    );
    let is_paused = || proc_field(target.pid(), "State").starts_with('t');
    // A pause can be over before the tool is stopped.
    until("the long pause is cut short", || {
        let tool = Running::start(&mut command(&line));
        while !proc_field(tool.pid(), "State").starts_with('Z') {
            if is_paused() {
                tool.signal(Signal::SIGSTOP);
                until("it goes on", || !is_paused());
                tool.signal(Signal::SIGCONT);
            }
        }
        let outcome = tool.finish();
        let has_failed = outcome.status != 0;
        if has_failed {
            outcome.fails(1, "it ran for a part of the time");
        }
        has_failed
    });
}

#[test]
fn a_debugger_can_debug() {
    let outcome = sh("mem-leak -o /dev/null -- gdb -q -batch -ex run /bin/true").ok();
    assert!(
        outcome.stdout.contains("exited normally") && outcome.stderr.contains("--no-hold"),
        "{outcome:?}"
    );
}

#[test]
fn a_command_inherits_what_it_would_from_a_shell() {
    let signals = |tool: &str| {
        let env = "env --ignore-signal=PIPE,CHLD,INT --block-signal=USR1";
        [env, "env"].map(|env| {
            sh(&format!(
                "{env} {tool} grep -E '^Sig(Blk|Ign)' /proc/self/status"
            ))
            .ok()
            .stdout
        })
    };
    for tool in ["mem-leak", "malloc-stacks", "pfaults"] {
        assert_eq!(
            signals(&format!("{tool} -o /dev/null --")),
            signals(""),
            "{tool}"
        );
    }
}

#[test]
fn a_program_that_copies_its_breakpoints_survives_and_fails_the_gate() {
    let program = "@delicate-static moves_its_text";
    let started = sh(&format!("mem-leak --probes -f json -- {program}"));
    for outcome in [
        started,
        attached("mem-leak -f json", program),
        attached_midway("mem-leak -f json", program),
    ] {
        assert!(outcome.report().warns("--in-process"));
    }
    assert_ne!(
        attached_midway("mem-leak --probes --fail-over 1000", program).status,
        0
    );
}

#[test]
fn a_program_that_copies_a_library_survives() {
    assert!(
        attached("mem-leak -f json", "@delicate-glibc moves_its_library")
            .report()
            .warns("--in-process")
    );
}

#[test]
fn a_child_that_is_not_followed_survives_a_copy_of_its_code() {
    for program in ["@delicate-static", "@delicate-glibc"] {
        let report = attached(
            "mem-leak -f json",
            &format!("{program} has_a_child_that_moves_code"),
        )
        .report();
        assert_eq!(report.totals(), (77, 1), "{program}");
    }
}

#[test]
fn a_program_that_may_copy_code_is_not_probed_without_a_hold() {
    for program in [
        "@delicate-static moves_its_text",
        "@delicate-glibc moves_its_library",
    ] {
        let target = Gated::start(program);
        sh(&format!("mem-leak --no-hold -d 1ms -p {}", target.pid()))
            .fails(1, "leave out --no-hold");
        target.finish();
    }
}

#[test]
fn frames_in_moved_text_are_whole_and_named() {
    for program in [
        "@delicate-static moves_its_text",
        "@delicate-glibc moves_its_text",
    ] {
        let started = sh(&format!("malloc-stacks -f json -- {program}"));
        for outcome in [started, attached_midway("malloc-stacks -f json", program)] {
            assert_frames(
                outcome.report().of_size(16 * page_size()),
                &["after_the_move", "moves_its_text", "main"],
            );
        }
    }
}

#[test]
fn the_brake_counts_what_other_processes_probes_cost() {
    let report = sh(
        "mem-leak --probes -f json --max-overhead 60% -- @load-glibc beside_workers 1 20000000 200",
    )
    .report();
    assert!(report.warns("--max-overhead"), "{}", report["warnings"]);
}
