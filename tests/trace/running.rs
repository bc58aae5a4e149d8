use crate::common::*;
use nix::sys::signal::Signal;
use std::process::Stdio;

const TOOLS: [&str; 5] = [
    "malloc-stacks",
    "mem-leak",
    "kmalloc-top",
    "pfaults",
    "mmfilepage",
];

#[test]
fn every_way_of_stopping_gives_the_report() {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        let mut target = Gated::start("@heap-glibc stages");
        // The tests themselves may be run under nohup.
        let tool = tracer(&format!(
            "env --default-signal=HUP mem-leak -f json -p {}",
            target.pid()
        ));
        target.advance();
        tool.signal(signal);
        assert_eq!(tool.finish().report().totals(), (1000, 1));
    }
    let target = Gated::start("@heap-glibc stages");
    let report = sh(&format!("mem-leak -f json -d 300ms -p {}", target.pid())).report();
    assert!(report["duration_s"].as_f64().unwrap() >= 0.3 && report.warns("the report is empty"));
}

#[test]
fn under_nohup_a_hang_up_does_not_end_the_trace() {
    let mut target = Gated::start("@heap-glibc stages");
    let tool = tracer(&format!(
        "env --ignore-signal=HUP mem-leak -f json -p {}",
        target.pid()
    ));
    target.advance();
    tool.signal(Signal::SIGHUP);
    // A tool that took the signal would have detached by then.
    std::thread::sleep(std::time::Duration::from_secs(1));
    target.finish();
    assert_eq!(tool.finish().ok().report().totals(), (2000, 3));
}

#[test]
fn interim_reports_are_cumulative() {
    let dir = scratch();
    for (option, signal) in [("-i 100ms", None), ("", Some(Signal::SIGUSR1))] {
        let mut target = Gated::start("@heap-glibc stages");
        let log = path_in(&dir, &format!("{}.json", option.len()));
        let tool = tracer(&format!(
            "malloc-stacks --source calls {option} -o {log} -p {}",
            target.pid()
        ));
        target.advance();
        if let Some(signal) = signal {
            tool.signal(signal);
        }
        until("there is a report", || {
            std::fs::read_to_string(&log)
                .unwrap_or_default()
                .contains("\"totals\":{\"bytes\":1000,")
        });
        target.finish();
        tool.finish().ok();
        assert_eq!(
            Report::parse(
                std::fs::read_to_string(&log)
                    .unwrap()
                    .lines()
                    .last()
                    .unwrap()
            )
            .totals(),
            (2000, 3)
        );
    }
}

#[test]
fn a_commands_failure_is_passed_on() {
    for tool in ["mem-leak", "mmfilepage"] {
        assert_eq!(sh(&format!("{tool} -c 'exit 7'")).status, 7);
        assert_eq!(sh(&format!("{tool} -c 'kill -USR2 $$'")).status, 128 + 12);
        sh(&format!("{tool} -- no-such-program")).fails(127, "no-such-program: command not found");
    }
}

#[test]
fn a_command_that_the_tool_ends_has_not_failed() {
    // The shell runs a trap only between commands, so it idles in short ones.
    let script = "trap \"echo terminated >&2; exit 9\" TERM; echo started >&2; while true; do sleep 0.1; \
         done";
    let outcome = tracer(&format!("malloc-stacks -- sh -c '{script}'"))
        .wait_for("started")
        .interrupt()
        .ok();
    assert!(
        outcome.stderr.contains("terminated\n") && outcome.stdout.contains("total: "),
        "{outcome:?}"
    );
}

#[test]
fn a_commands_stdout_stays_out_of_data() {
    assert!(
        sh("mmfilepage -- echo hello")
            .ok()
            .stdout
            .contains("hello\n")
    );
    let outcome = sh("mmfilepage -q -f csv -- echo hello").ok();
    assert!(
        outcome
            .stdout
            .starts_with("pid,comm,alloc,free,cache_add,cache_del\n")
            && outcome.stderr == "hello\n",
        "{outcome:?}"
    );
}

#[test]
fn check_names_the_hooks() {
    for (tool, hook) in TOOLS.into_iter().zip([
        "mmap_lock",
        "uprobe",
        "kmalloc",
        "page-faults",
        "mm_page_alloc",
    ]) {
        assert!(
            sh(&format!("{tool} --check")).ok().stdout.contains(hook),
            "{tool}"
        );
    }
}

#[test]
fn the_brake_detaches_and_says_why() {
    let mut target = Gated::start("@heap-glibc forever");
    target.release();
    let report = sh(&format!(
        "mem-leak --probes --max-overhead 2% -f json -p {}",
        target.pid()
    ))
    .report();
    assert!(
        report.warns("more than --max-overhead 2%"),
        "{}",
        report["warnings"]
    );
    let idle = Gated::start("@heap-glibc forever");
    assert!(
        !sh(&format!(
            "mem-leak --probes --max-overhead 2% -d 1.2 -f json -p {}",
            idle.pid()
        ))
        .report()
        .warns("--max-overhead")
    );
}

#[test]
fn a_command_outlives_the_brake_and_the_gate_does_not_pass() {
    // The command runs until `finish` closes its stdin.
    let script = format!(
        "{} forever & read line; kill $!; exit 7",
        workload("heap-glibc")
    );
    for (options, status, message) in [
        ("", 7, "detached after"),
        ("--fail-over 1G", 1, "stopped early"),
    ] {
        let mut tool = command(&format!(
            "mem-leak --probes --max-overhead 2% -f json {options} -- sh -c '{script}'"
        ));
        let tool = Running::start(tool.stdin(Stdio::piped())).wait_for("runs on, untraced");
        assert_eq!(
            tool.finish().fails(status, message).reports()[0]["stopped_early"],
            true
        );
    }
    let tool =
        tracer("malloc-stacks --source calls --probes --max-overhead 2% -- @heap-glibc forever");
    assert!(
        tool.wait_for("runs on, untraced")
            .interrupt()
            .ok()
            .stdout
            .contains("# stopped early")
    );
}

#[test]
fn two_tools_on_one_target() {
    let target = Gated::start("@heap-glibc family");
    let tools = ["mem-leak", "mem-leak", "malloc-stacks --source calls"]
        .map(|tool| tracer(&format!("{tool} -f json -p {}", target.pid())));
    target.finish();
    assert_eq!(
        tools.map(|tool| tool.finish().report().totals()),
        [(5624, 7), (5624, 7), (1_054_288, 11)]
    );
}

#[test]
fn the_library_checks_another_process() {
    let mut target = Gated::start("@heap-glibc stages");
    let check = memtap::LeakCheck::attach(target.pid()).unwrap();
    target.advance();
    assert_eq!(check.report().unwrap().bytes(), 1000);
    target.finish();
    let report = check.finish().unwrap();
    assert_eq!(
        (report.bytes(), report.count(), report.is_exact()),
        (2000, 3, true)
    );
    let frame = report.stacks().next().unwrap().frames().nth(1).unwrap();
    assert_eq!(
        (frame.function(), frame.file().unwrap().ends_with("heap.c")),
        (Some("stages"), true)
    );
    assert_eq!(Report::parse(&report.to_json()).totals(), (2000, 3));
    assert!(
        memtap::LeakCheck::attach(4_194_303)
            .err()
            .unwrap()
            .to_string()
            .contains("no process")
    );
}
