//! `mem-leak --explain` on Go.

use super::*;

fn explain(target: &Gated) -> Value {
    let pid = target.pid();
    let report = sh(&format!("mem-leak --explain -f json -p {pid}")).report();
    assert!(list(&report["warnings"]).is_empty(), "{report:?}");
    report.process(pid).clone()
}

fn part(process: &Value, kind: &str, name: &str) -> u64 {
    let mut parts = list(&process["parts"]).iter();
    let part = parts.find(|part| part["kind"] == kind && part["name"] == name);
    number(&part.unwrap_or_else(|| panic!("no {name} in {process}"))["bytes"])
}

fn rows<'a>(process: &'a Value, name: &str) -> Option<&'a [Value]> {
    let mut tables = list(&process["runtimes"][0]["tables"]).iter();
    Some(list(&tables.find(|table| table["name"] == name)?["rows"]))
}

fn advice(process: &Value) -> String {
    format!("{} {}", process["cause"], process["next"])
}

#[test]
fn a_profile_that_is_on_has_the_stacks_from_before() {
    let mut target = start("sessions-pprof", "serve=60000,collect,pprof");
    target.advance();
    let process = explain(&target);
    let in_use = printed(&target.finish(), "inuse_space")[0];
    let first = &rows(&process, "allocations").unwrap()[0];
    assert_has_sessions_lines(&first["frames"]);
    assert_near(number(&first["bytes"]), in_use, 1);
    let objects = part(&process, "runtime_heap", "go, in use");
    assert_near(objects, 60_000 * SESSION_BYTES, 3);
}

#[test]
fn with_the_profile_off_the_advice_is_to_trace_and_old_samples_are_not_shown() {
    let mut target = start(
        "sessions-stripped",
        "gogc=10,serve=10000 serve=40000,collect",
    );
    let tool = trace("mem-leak", &target);
    target.advance();
    tool.interrupt().ok();
    target.advance();
    let process = explain(&target);
    assert!(rows(&process, "allocations").is_none());
    let objects = part(&process, "runtime_heap", "go, in use");
    assert_near(objects, 50_000 * SESSION_BYTES, 3);
    let advice = advice(&process);
    assert!(advice.contains("Its profile is off"), "{advice}");
    assert!(advice.contains(&format!("`mem-leak -p {} ", target.pid())));
}

#[track_caller]
fn assert_has_stranded(process: &Value, count: u64) {
    let first = &rows(process, "goroutines").unwrap()[0];
    let waits_at = line_of("line of the wait");
    assert_eq!(
        first["name"],
        format!("main.lookUp.func1 (sessions.go:{waits_at})")
    );
    let started_at = line_of("line of the go statement");
    let started = format!("started by main.lookUp (sessions.go:{started_at})");
    assert_eq!(
        first["details"],
        serde_json::json!(["waiting in runtime.chansend1", started])
    );
    let (bytes, found) = figures(first);
    assert!(
        found == count && bytes.is_multiple_of(2048 * count),
        "{first}"
    );
    assert_near(part(process, "stacks", "go's goroutines"), bytes, 10);
    assert!(advice(process).contains("main.lookUp.func1"), "{process}");
}

fn stranded(count: u64) -> Gated {
    let name = program("sessions-stripped");
    let mut line = command(&format!("{name} gogc=-1,strand={count}"));
    // Then none is interrupted between saying that it has started and its wait.
    let mut target = Gated::of(line.env("GODEBUG", "asyncpreemptoff=1"));
    target.advance();
    target
}

#[test]
fn goroutines_are_grouped_by_where_they_wait_and_were_started() {
    assert_has_stranded(&explain(&stranded(50_000)), 50_000);
}
