//! Python's heap. scripts/test-pythons runs these on other versions.

use super::{MIB, assert_cause, big, bytes_of, explain, named};
use crate::common::*;
use serde_json::Value;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads/keepers.py");

fn scenario(name: &str) -> String {
    let python = std::env::var("MEMTAP_PYTHON").unwrap_or("/usr/bin/python3".into());
    format!("{python} {SCRIPT} {name}")
}

/// Of a holder or a step, and all that are under it: the outermost whose path ends so.
fn bytes_at(nodes: &Value, end: &str) -> u64 {
    let of_node = |node: &Value| match node["name"].as_str().unwrap().ends_with(end) {
        true => number(&node["bytes"]),
        false => bytes_at(&node["children"], end),
    };
    list(nodes).iter().map(of_node).sum()
}

fn count_of(process: &Value, class: &str) -> u64 {
    let rows = list(&process["runtimes"][0]["tables"][0]["rows"]);
    number(&rows.iter().find(|row| row["name"] == class).unwrap()["count"])
}

#[track_caller]
fn assert_everywhere(process: &Value) {
    let holders = &process["holders"];
    // A list adds 3% to its items, an Event 19%, and a set or a cache up to 25%.
    for (holder, end, mebibytes) in [
        ("__main__.Event.history", ".history[].payload", 5),
        ("__main__.LINKED", ".payload", 2),
        ("__main__.QUEUE", "QUEUE", 2),
        ("__main__.UNIQUE", "UNIQUE[]", 2),
        ("__main__.counter", ".<closure>.seen", 3),
        ("__main__.lookup", "lookup", 4),
        ("__main__.GENERATORS", ".<locals>.backlog", 2),
        ("__main__.ERRORS", ".<locals>.evidence", 2),
        ("__main__.BUFFERS", "BUFFERS[]", 4),
        ("__main__.PAGES", "PAGES[]", 2),
        ("__main__.SETTINGS", ".routes", 1),
        ("__main__.SETTINGS", ".*", 1),
        ("__main__.*", ".*", 1),
        ("__main__.handler.<locals>.body", ".body", 3),
        ("__main__.worker.<locals>.batch", ".batch", 4),
    ] {
        let found = list(holders).iter().find(|it| it["name"] == holder);
        let found = found.unwrap_or_else(|| panic!("no {holder} in {holders}"));
        assert_eq!(found["kind"], "python");
        let bytes = bytes_at(&found["children"], end);
        assert!(
            bytes.abs_diff(mebibytes * MIB) < mebibytes * MIB / 12,
            "{end} in {found}"
        );
    }
    let forgotten = bytes_at(holders, "no variable leads to)");
    assert!((6 * MIB..8 * MIB).contains(&forgotten), "{forgotten}");
    assert_eq!(count_of(process, "__main__.Event"), 7 << 12);
    assert!(!process.to_string().contains("hunter2"));

    // No block counts both for an object and for malloc's holders.
    let placed: u64 = list(holders).iter().map(|it| number(&it["bytes"])).sum();
    let in_pools = number(&process["runtimes"][0]["heap_used_bytes"]);
    assert_near(placed, bytes_of(process, "heap_used") + in_pools, 1);
}

#[test]
fn objects_are_found_wherever_they_are_kept_both_live_and_in_a_core() {
    let target = big(&scenario("everywhere"));
    let pid = target.pid();
    assert_everywhere(&explain(pid, ""));
    let dir = scratch();
    let core = path_in(&dir, "core");
    sh(&format!(
        "gdb -nx -batch -readnever -p {pid} -ex 'gcore {core}'"
    ))
    .ok();
    let report = sh(&format!("mem-leak --explain -f json --core {core}")).report();
    assert_everywhere(report.process(pid));
}

#[test]
fn the_first_holder_agrees_with_tracemalloc_and_the_collector() {
    for allocator in ["pymalloc", "malloc"] {
        let mut target = Gated::of(command(&scenario("sessions")).env("PYTHONMALLOC", allocator));
        target.advance();
        let pid = target.pid();
        let process = explain(pid, "");
        let stated: Value = serde_json::from_str(&target.finish().stderr).unwrap();
        let first = &process["holders"][0];
        assert_eq!(first["name"], "__main__.SESSIONS", "{process}");
        assert_eq!(first["file"], SCRIPT);
        assert_eq!(first["type"], "__main__.Session");
        assert_eq!(
            count_of(&process, "__main__.Session"),
            number(&stated["count"])
        );
        assert!(!process.to_string().contains("hunter2"));
        // malloc adds a header to each object, which tracemalloc does not count.
        if allocator == "pymalloc" {
            assert_near(number(&first["bytes"]), number(&stated["bytes"]), 5);
            assert_cause(&process, "__main__.SESSIONS (keepers.py) holds");
            let next = process["next"].as_str().unwrap();
            assert!(next.contains(&format!("`mem-leak -p {pid}")) && !next.contains("faults"));
        }
    }
}

#[test]
fn arenas_that_a_few_objects_pin_are_free() {
    let target = big(&scenario("fragmented"));
    let process = explain(target.pid(), "");
    let [used, free] = ["python, in use", "python, free"]
        .map(|name| number(&named(&process, "runtime_heap", name)["bytes"]));
    assert_near(free, 40 * MIB, 5);
    assert!(used < 10 * MIB, "{used}");
    assert_cause(&process, "which Python keeps");
}

#[test]
fn what_has_grown_since_a_baseline_is_in_every_format() {
    let mut target = Gated::start(&scenario("sessions"));
    let pid = target.pid();
    let dir = scratch();
    let [before, after] = ["before.json", "after.json"].map(|name| path_in(&dir, name));
    sh(&format!("mem-leak --explain -p {pid} -o {before}")).ok();
    target.advance();
    sh(&format!("mem-leak --explain -p {pid} -o {after}")).ok();
    let show = |options: &str| {
        sh(&format!("mem-leak --input {after} {options}"))
            .ok()
            .stdout
    };
    let text = show(&format!("--baseline {before} -f text"));
    for wanted in [
        "Runtime: python 3.",
        "30,000  __main__.Session",
        "__main__.Session (+30000)",
    ] {
        assert!(text.contains(wanted), "{text}");
    }
    let changes = text.split_once("Which holders have changed\n").unwrap().1;
    assert!(
        changes
            .lines()
            .next()
            .unwrap()
            .ends_with("__main__.SESSIONS"),
        "{text}"
    );
    assert!(show("-f folded").contains(";__main__.SESSIONS[] (__main__.Session) "));
}

#[test]
fn an_unknown_version_gets_a_warning_and_no_guess() {
    let dir = scratch();
    let target = big(&format!("{} {SCRIPT} fragmented", unknown_python(&dir)));
    let report = sh(&format!("mem-leak --explain -f json -p {}", target.pid())).report();
    assert!(report.warns("Python's heap is not read, because 3.99"));
    let process = report.process(target.pid());
    assert_eq!(process["runtimes"][0]["name"], "python");
    assert_eq!(bytes_of(process, "runtime_heap"), 0);
    assert!(process["next"].as_str().unwrap().contains("tracemalloc"));
}
