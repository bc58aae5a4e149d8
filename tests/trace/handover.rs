//! A running process is traced by probes while that is cheap, and by the stub from then on.

use crate::common::*;

const CHANGED: &str = "now has the stub";

/// Returns once the quiet part is over, which the tool has traced without the stub.
fn after_quiet(tool: &str, program: &str) -> (Gated, Running) {
    let mut target = Gated::start(&format!("@journal-{program} changes_pace 20000"));
    let tool = tracer(&format!("{tool} -f json -p {}", target.pid()));
    target.advance();
    assert_eq!(stubs(target.pid()), 0);
    (target, tool)
}

/// A right estimate is this near in all but one run of 10,000.
#[track_caller]
fn assert_covers(stack: &serde_json::Value, truth: u64) {
    let bytes = number(&stack["bytes"]);
    let [low, high] = ["bytes_low", "bytes_high"].map(|it| stack[it].as_u64().unwrap_or(bytes));
    let wide = (2 * low).saturating_sub(bytes)..=2 * high - bytes;
    assert!(wide.contains(&truth), "{truth} is far from {stack}");
}

#[test]
fn a_process_that_is_quiet_then_busy_then_quiet_is_traced_throughout() {
    let programs = ["glibc", "jemalloc", "static"];
    for program in programs.into_iter().take(if emulated() { 1 } else { 3 }) {
        // The budget leaves room for the quiet part even under emulation.
        let (mut target, tool) = after_quiet("mem-leak --max-overhead 30% -v", program);
        target.advance();
        let tool = tool.wait_for(CHANGED).wait_for("its probes have seen");
        target.advance();
        let report = tool.interrupt().report().lossless();
        assert_eq!(patched_bytes(target.pid()), 0);
        target.finish();

        assert!(report["stopped_early"].is_null());
        assert_eq!(figures(report.only("leak_while_quiet")), (1_000_000, 1));
        assert_eq!(report.under("fill_cache"), (0, 0), "{program}");
        assert_eq!(report.under("serve_request"), (0, 0), "{program}");
        assert_covers(report.only("leak_while_busy"), 20_000_000);
    }
}

#[test]
fn calls_are_counted_on_both_sides_of_the_change() {
    let (mut target, tool) =
        after_quiet("malloc-stacks --source calls --max-overhead 30%", "glibc");
    target.advance();
    let tool = tool.wait_for(CHANGED);
    target.finish();
    let report = tool.finish().report().lossless();
    assert_eq!(report.under("fill_cache"), (600_000, 300));
    assert_covers(report.only("leak_while_busy"), 20_000_000);
}

#[test]
fn a_parent_gets_the_stub_where_the_kernel_is_too_slow_with_the_probes_of_its_children() {
    let old = (!linux_is_older_than(6, 12)).then(|| Lacking::name("uprobe_unregister_nosync"));
    let mut target = Gated::start("@family-glibc keeps_forking 20");
    let line = format!("mem-leak -v --follow -f json -p {}", target.pid());
    let tool = default_tracer(&old.as_ref().map_or(line.clone(), |old| old.line(&line)));
    target.release();
    let tool = tool
        .wait_for("makes children, so it now has the stub")
        .wait_for("its probes have seen");
    target.finish();
    assert_eq!(tool.finish().report().under("worker"), (20 * 300, 20));
}

#[test]
fn the_change_needs_no_option() {
    let mut target = Gated::start("@heap-glibc forever");
    let tool = default_tracer(&format!("mem-leak -f json -p {}", target.pid()));
    target.release();
    let report = tool.wait_for(CHANGED).interrupt().report();
    assert!(report["stopped_early"].is_null());
}

#[test]
fn a_process_that_gets_little_of_a_processor_changes_too() {
    let _rival = Running::start(&mut command("taskset -c 0 sh -c 'while :; do :; done'"));
    let mut target = Gated::start("taskset -c 0 @heap-glibc forever");
    // That leaves it about 3% of the processor, nearly all of which goes to the probes.
    sh(&format!("renice -n 15 -p {}", target.pid())).ok();
    let tool = default_tracer(&format!("mem-leak -p {}", target.pid()));
    target.release();
    until("it has the stub", || stubs(target.pid()) > 0);
    tool.interrupt().ok();
}

#[test]
fn without_the_stub_the_tool_stops_at_the_budget_and_names_the_ways_on() {
    for (option, way_on) in [
        ("--probes", "leaving out --probes"),
        ("--no-hold", "leaving out --probes and --no-hold"),
        ("", "the stub is refused: it has only"),
    ] {
        let (mut target, tool) =
            after_quiet(&format!("mem-leak --max-overhead 30% {option}"), "glibc");
        if option.is_empty() {
            // This leaves room for the workers' stacks, but not for ten stubs as well.
            limit_data(target.pid(), 60 << 20);
        }
        target.advance();
        let outcome = tool.finish();
        let says = |text| outcome.stderr.contains(text);
        assert!(says(way_on) && says("--max-overhead none"), "{outcome:?}");
        let report = outcome.report();
        assert_eq!(report["stopped_early"], true);
        assert_eq!(report.under("fill_cache"), (600_000, 300));
        assert_eq!(stubs(target.pid()), 0);
        target.finish();
    }
}

fn limit_data(pid: u32, more: u64) {
    let bytes = 1024 * kibibytes(pid, "VmData") + more;
    let limit = libc::rlimit {
        rlim_cur: bytes,
        rlim_max: bytes,
    };
    // SAFETY: the limit outlives the call.
    let result =
        unsafe { libc::prlimit(pid as i32, libc::RLIMIT_DATA, &limit, std::ptr::null_mut()) };
    assert_eq!(result, 0);
}

#[test]
fn an_exact_trace_uses_probes_where_the_stub_is_refused() {
    let target = Gated::start("@heap-glibc family");
    limit_data(target.pid(), 8 << 20);
    let tool = tracer(&format!("mem-leak --exact -f json -p {}", target.pid()));
    assert_eq!(stubs(target.pid()), 0);
    target.finish();
    let outcome = tool.finish();
    assert!(outcome.stderr.contains("gets probes"), "{outcome:?}");
    assert_eq!(outcome.report().lossless().totals(), (5624, 7));
}

#[test]
fn a_process_that_probes_could_not_see_gets_the_stub_at_once() {
    let mut target = Gated::start("@delicate-static moves_its_text");
    target.advance();
    let tool = default_tracer(&format!("mem-leak -f json -p {}", target.pid()));
    target.finish();
    let report = tool.finish().report();
    assert_frames(
        report.of_size(60_060),
        &["after_the_move", "moves_its_text"],
    );
}

#[test]
fn with_no_budget_probes_stay() {
    let pairs = if emulated() { 5_000 } else { 50_000 };
    let mut target = Gated::start(&format!("@load-glibc loop 1 {pairs}"));
    let tool = tracer(&format!(
        "mem-leak --max-overhead none -f json -p {}",
        target.pid()
    ));
    target.advance();
    assert_eq!(stubs(target.pid()), 0);
    target.finish();
    assert_eq!(tool.finish().report().under("pairs").1, pairs / 1000);
}
