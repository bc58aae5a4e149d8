//! Go: its heap by its own profile, its goroutines, and its frames with no symbols.
//! `MEMTAP_GO_PROGRAMS` is a folder that has the workloads as another release has built them.

mod explain;
mod switch;

use crate::common::*;
use nix::sys::signal::Signal;
use serde_json::Value;

const SESSION_BYTES: u64 = 1024;
/// So many samples that no figure is off by its tolerance once in a million runs.
const DENSELY: &str = "mem-leak --sample 16K -f json";

fn program(name: &str) -> String {
    match std::env::var("MEMTAP_GO_PROGRAMS") {
        Ok(folder) => format!("{folder}/go-{name}"),
        Err(_) => workload(&format!("go-{name}")),
    }
}

fn start(name: &str, steps: &str) -> Gated {
    Gated::start(&format!("{} {steps}", program(name)))
}

fn trace(tool: &str, target: &Gated) -> Running {
    default_tracer(&format!("{tool} -p {}", target.pid()))
}

/// The line of sessions.go that has this comment.
fn line_of(comment: &str) -> usize {
    let mut lines = include_str!("../workloads/go/sessions.go").lines();
    1 + lines.position(|line| line.ends_with(comment)).unwrap()
}

/// The figures that the workload has printed after this word.
fn printed(outcome: &Outcome, word: &str) -> Vec<u64> {
    let figure = |line: &str| {
        line.strip_prefix(word)?
            .trim_matches([' ', ';'])
            .parse()
            .ok()
    };
    outcome.stderr.lines().filter_map(figure).collect()
}

/// `frames` are those of a stack that allocates sessions.
#[track_caller]
fn assert_has_sessions_lines(frames: &Value) {
    for (function, comment) in [
        ("main.newSession", "line of the session"),
        ("main.remember", "line of its caller"),
    ] {
        let all = list(frames).iter();
        let found: Vec<_> = all.filter(|it| it["function"] == function).collect();
        assert_eq!(found.len(), 1, "{function} in {frames}");
        assert_eq!(found[0]["line"], line_of(comment));
        assert!(found[0]["file"].as_str().unwrap().ends_with("/sessions.go"));
    }
}

#[test]
fn what_stays_in_use_is_blamed_and_garbage_is_not() {
    for name in ["sessions", "sessions-stripped"] {
        let mut target = start(name, "serve=50000,collect");
        let tool = trace(DENSELY, &target);
        target.advance();
        let report = tool.interrupt().report().lossless();
        let stack = &report.stacks()[0];
        assert_frames(stack, &["main.newSession", "main.remember", "main.serve"]);
        assert_has_sessions_lines(&stack["frames"]);
        assert_eq!(frame(stack, "main.newSession")["inlined"], true);
        let (bytes, count) = figures(stack);
        assert_near(bytes, 50_000 * SESSION_BYTES, 10);
        assert_near(count, 50_000, 10);
        assert!(number(&stack["bytes_low"]) < bytes && bytes < number(&stack["bytes_high"]));
        assert!(report.under("main.render").0 < 50_000);
    }
}

#[test]
fn a_profile_that_is_on_gives_pprofs_figure_less_what_came_before() {
    let mut target = start(
        "sessions-pprof",
        "serve=30000,collect,pprof serve=30000,collect,pprof,rate",
    );
    target.advance();
    let tool = trace("mem-leak --probes -f json", &target);
    target.advance();
    let outcome = tool.interrupt();
    assert!(!outcome.stderr.contains("turned"), "{}", outcome.stderr);
    let workload = target.finish();
    let [before, after] = printed(&workload, "inuse_space")[..] else {
        panic!("{}", workload.stderr)
    };
    assert_near(outcome.report().under("main.remember").0, after - before, 1);
    assert_eq!(printed(&workload, "rate"), [512 << 10]);
}

#[test]
fn a_report_owns_up_to_what_no_collection_has_judged() {
    let mut target = start(
        "sessions-stripped",
        "gogc=-1,serve=10000 collect,serve=10000 forget,collect",
    );
    let mut tool = trace(DENSELY, &target);
    for warning in ["has not been collected during", "as of its last collection"] {
        target.advance();
        tool.signal(Signal::SIGUSR1);
        tool = tool.wait_for(warning);
    }
    target.advance();
    let reports = tool.interrupt().ok().reports();
    let [before, between, after] = &reports[..] else {
        panic!("{} reports", reports.len())
    };
    for report in [before, between] {
        let heap = &report.process(target.pid())["collected_heap"];
        assert_near(number(&heap["unjudged_bytes"]), 10_000 * 5 * 1024, 10);
    }
    assert!(before.stacks().is_empty() && before.warns("no collection has shown"));
    assert_eq!(list(&before["unwatched"]).len(), 1);
    assert_near(between.under("main.remember").0, 10_000 * SESSION_BYTES, 22);
    assert_eq!(after.under("main.remember"), (0, 0));
}

#[test]
fn growing_follows_a_leak_from_one_collection_to_the_next() {
    let mut target = start("sessions-stripped", "grow=14");
    let tool = trace(&format!("{DENSELY} --growing"), &target);
    target.advance();
    let report = tool.interrupt().report();
    // How fast it grew, and how steadily, is up to this machine's load.
    let series = list(&report.only("main.remember")["growth"]["series"]);
    let bytes: Vec<u64> = series.iter().map(|point| number(&point[1])).collect();
    assert!(bytes.is_sorted() && bytes.len() > 5, "{bytes:?}");
    assert_near(bytes[bytes.len() - 1], 14 << 20, 20);
    assert_near(report.under("main.replace").0, 16 << 20, 20);
}

#[test]
fn sizes_are_filtered_and_a_gate_judges_the_heap() {
    let mut target = start("sessions-stripped", "grow=8");
    let filtered = trace(&format!("{DENSELY} --min-size 2K"), &target);
    let gate = trace("mem-leak --fail-over 1M", &target);
    target.advance();
    let report = filtered.interrupt().report();
    assert_eq!(report.under("main.remember"), (0, 0));
    assert_near(report.under("main.replace").0, 16 << 20, 20);
    gate.interrupt().fails(3, "more than --fail-over");
}

#[test]
fn a_gate_does_not_pass_a_command_that_ends_before_its_profile_is_read() {
    let name = program("sessions-stripped");
    let outcome = sh(&format!("mem-leak --fail-over 1G -- {name} serve=1"));
    outcome.fails(1, "cannot vouch");
}

#[test]
fn cs_blocks_stand_beside_gos_and_their_stacks_go_on_into_go() {
    for means in ["--max-overhead none", "--in-process --sample 1"] {
        let mut target = start("calls", "");
        let tool = trace(&format!("mem-leak -f json {means}"), &target);
        target.advance();
        let report = tool.interrupt().report();
        assert_near(report.under("main.keepInGo").0, 16 << 20, 10);
        for (bytes, function) in [(111, "keep_in_c"), (222, "keep_after_callback")] {
            let wrapper = format!("main._Cfunc_{function}");
            let frames = [
                "runtime.asmcgocall",
                "runtime.cgocall",
                &wrapper,
                "main.callC",
            ];
            assert_frames(report.of_size(bytes), &frames);
        }
    }
}

#[test]
fn exact_leaves_the_sampled_heap_out_and_says_so() {
    let mut target = start("calls", "");
    let tool = trace("mem-leak --exact -f json", &target);
    target.advance();
    let report = tool.interrupt().report();
    assert!(report.warns("Go's heap is left out") && report["estimated"] == false);
    assert_eq!(report.under("main.keepInGo"), (0, 0));
    assert_frames(report.of_size(111), &["main.callC"]);
}

/// Before Go 1.21, nothing on arm64's system stack leads back to the goroutine's.
#[cfg(target_arch = "x86_64")]
#[test]
fn stacks_go_on_through_the_system_stack() {
    let mut target = start("sessions-stripped", "gogc=-1,strand=5000");
    let tool = trace("malloc-stacks --source faults -f json", &target);
    target.advance();
    let report = tool.interrupt().report();
    let stacks = report.through("runtime.stackalloc");
    let is_new = |stack: &&Value| functions(stack).contains(&"runtime.newproc1");
    let stacks: Vec<_> = stacks.into_iter().filter(is_new).collect();
    let is_whole = |stack: &&Value| {
        stack["complete"] == true && functions(stack).ends_with(&CALLERS_OF_GO_STATEMENT)
    };
    let (all, _) = sum(stacks.iter().copied());
    assert!(all >= 5000 * 1024, "{all}");
    assert_near(sum(stacks.into_iter().filter(is_whole)).0, all, 1);
}

#[cfg(target_arch = "x86_64")]
const CALLERS_OF_GO_STATEMENT: [&str; 5] = [
    "main.lookUp",
    "main.strand",
    "main.main",
    "runtime.main",
    "runtime.goexit",
];

#[test]
fn a_release_that_is_not_known_gets_a_warning_and_no_guess() {
    let dir = scratch();
    let path = path_in(&dir, "future");
    let mut bytes = std::fs::read(program("sessions-stripped")).unwrap();
    let is_info = |bytes: &[u8]| bytes.starts_with(b"\xff Go buildinf:") && &bytes[33..] == b"go1.";
    let info = bytes.windows(37).position(is_info).unwrap();
    bytes[info + 37..info + 39].copy_from_slice(b"99");
    std::fs::write(&path, bytes).unwrap();
    // Another test's fork may still have that open for writing.
    sh(&format!("install {path} {path}.run")).ok();

    let mut target = Gated::start(&format!("{path}.run serve=20000,rate"));
    let pid = target.pid();
    let outcome = sh(&format!("mem-leak -d 1s -p {pid}")).fails(1, "Go 1.99");
    assert!(outcome.stderr.contains("is not among those that are known"));
    target.advance();
    let report = sh(&format!("mem-leak --explain -f json -p {pid}")).report();
    assert!(report.warns("Go 1.99"));
    assert!(report.process(pid)["runtimes"][0]["tables"].is_null());
    assert_eq!(printed(&target.finish(), "rate"), [0]);
}
