//! A stack that recurs is recognised, not walked. That must never change the answer.

use crate::common::*;
use std::collections::BTreeMap;

const REPEATS: u64 = 300;

type Profile = BTreeMap<String, (u64, u64)>;

/// The figures of the complete stacks that pass through `function`, each multiplied.
fn profile(report: &Report, function: &str, factor: u64) -> Profile {
    let mut profile = Profile::new();
    for stack in report.through(function).into_iter().filter(|stack| stack["complete"] == true) {
        let ((bytes, count), total) = (figures(stack), profile.entry(functions(stack).join(";")).or_default());
        *total = (total.0 + bytes * factor, total.1 + count * factor);
    }
    profile
}

#[track_caller]
fn check(workload: &str, stacks: usize) {
    let scenario = workload.split(' ').nth(1).unwrap();
    for tool in ["mem-leak -f json", "malloc-stacks --source calls -f json"] {
        let run = |repeats| attached(tool, &format!("env REPEAT={repeats} {workload}")).report().lossless();
        let expected = profile(&run(1), scenario, REPEATS);
        assert!(expected.len() >= stacks, "{expected:#?}");
        assert_eq!(profile(&run(REPEATS), scenario, 1), expected, "{tool}");
    }
}

#[test]
fn twins_near_and_far() {
    // The last has more words than a shape can hold.
    for depth in [0, 70, 200] {
        check(&format!("@frames-glibc twins {depth}"), 2);
    }
}

#[test]
fn stacks_that_only_a_frame_pointer_tells_apart() {
    check("@frames-glibc stretched", 6);
}

#[test]
fn awkward_frames_and_signals() {
    for scenario in ["awkward", "signalled", "interrupted"] {
        check(&format!("@frames-glibc {scenario}"), 1);
    }
}

#[test]
fn calls_within_an_allocator_still_count_once() {
    for workload in ["heap-musl family", "heap-mimalloc family", "objects-glibc objects", "objects-tcmalloc objects"] {
        check(&format!("@{workload}"), 3);
    }
}

#[test]
fn a_library_that_takes_anothers_place() {
    let scenario = "@frames-glibc plugins @plugin-a.so @plugin-b.so";
    let report = sh(&format!("mem-leak -f json -- env REPEAT=40 {scenario}")).report().lossless();
    assert_eq!((report.under("from_a"), report.under("from_b")), ((40 * 111, 40), (40 * 222, 40)));
}

#[test]
fn kernel_paths_that_share_a_system_call_and_a_caller() {
    const OPENS: u64 = 3000;
    let files = "/proc/uptime /proc/cmdline /proc/cmdline /proc/self/stat /proc/stat";
    let run = |repeats| attached("kmalloc-top -f json", &format!("env REPEAT={repeats} @pages-glibc opens {files}"));
    let (once, often) = (run(1).report(), run(OPENS).report().lossless());
    let (expected, found) = (profile(&once, "do_dentry_open", OPENS), profile(&often, "do_dentry_open", 1));
    let lost = number(&often["lost"]["events"]);
    // The slab's own upkeep has paths too, which come and go.
    let steady: Vec<_> = found.iter().filter(|(_, (_, count))| *count > OPENS / 2).collect();
    assert!(steady.len() >= 3, "{found:#?}");
    for (path, &(_, count)) in steady {
        assert!((count..=count + lost).contains(&expected[path].1), "{path}: {count}, not {:?}", expected[path]);
    }
}
