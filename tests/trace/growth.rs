//! Each process's peak and end, and the growth that its blocks do not explain.

use crate::common::*;
use serde_json::json;

const MIB: u64 = 1 << 20;

fn unexplained(report: &Report, part: &str) -> u64 {
    number(&report["processes"][0]["unexplained"][part])
}

#[test]
fn every_report_has_each_processs_peak_and_its_end() {
    let endings = [
        (7, 7, json!({"how": "exited", "status": 7})),
        (-9, 137, json!({"how": "killed", "signal": 9})),
    ];
    for (end, status, ending) in endings {
        let outcome = sh(&format!("mem-leak -f json -- @big-glibc spike 30 {end}"));
        let report = &outcome.reports()[0];
        let process = &outcome.reports()[0]["processes"][0];
        assert_eq!(
            (outcome.status, &process["ending"], report.under("hoard()")),
            (status, &ending, (MIB, 1))
        );
        assert_eq!(
            number(&process["peak_bytes"]) - number(&process["tracked_bytes"]),
            29 * MIB
        );
    }
    let text = sh("mem-leak -- @big-glibc spike 30 0").ok().stdout;
    assert!(
        text.contains(
            "its peak was 30.1 MiB, for which --peak shows the stacks; it exited with status 0"
        ),
        "{text}"
    );
}

#[test]
fn freed_memory_that_stays_is_blamed_on_the_blocks_that_pin_it() {
    let mut target = Gated::start("@big-glibc fragments");
    let tool = tracer(&format!("mem-leak -f json -p {}", target.pid()));
    target.advance();
    for report in [
        tool.interrupt().report(),
        sh("mem-leak -f json -- @big-glibc fragments").report(),
    ] {
        assert!(
            (39_000_000..43_000_000).contains(&unexplained(&report, "freed_bytes")),
            "{}",
            report["processes"]
        );
        assert!(number(&report.only("pin()")["pinned_bytes"]) > 39_000_000);
        assert!(
            report.warns("is freed but still resident, and the blocks from pin() (big.cpp:"),
            "{}",
            report["warnings"]
        );
    }
}

#[test]
fn what_a_child_frees_at_once_is_blamed_too() {
    let report = sh("mem-leak -f json -- @big-glibc fragments_in_child").report();
    // What it has touched by the tool's first look can count as old, if that is under 4 MiB.
    assert!(
        unexplained(&report, "freed_bytes") > 35_000_000,
        "{}",
        report["processes"]
    );
}

#[test]
fn a_mapping_of_another_size_is_no_part_of_the_peak() {
    for (limit, mebibytes) in [("--min-size", 16), ("--max-size", 8)] {
        let report = sh(&format!(
            "mem-leak --mmap --peak {limit} 10M -f json -- @big-glibc shared"
        ))
        .report();
        assert_eq!(report.under("shared()"), (mebibytes * MIB, 1));
        assert_eq!(
            number(&report["processes"][0]["peak_bytes"]) / MIB,
            mebibytes
        );
    }
}

#[test]
fn stacks_and_shared_memory_are_named() {
    for options in [
        "-- @big-glibc stacks",
        "--peak -- @big-glibc stacks",
        "-- @big-glibc unguarded_stacks",
    ] {
        let report = sh(&format!("mem-leak -f json {options}")).report();
        assert!(
            unexplained(&report, "stack_bytes") >= 24 * MIB
                && report.warns("is the stacks of threads"),
            "{options}"
        );
    }
    // A guest's programs and libraries are shared memory too, so they have to be loaded by then.
    let report = attached("mem-leak -f json", "@big-glibc shared").report();
    let shared = unexplained(&report, "shared_bytes") / MIB;
    assert!(
        shared == 24 && report.warns("is shared memory; `mem-leak --mmap"),
        "{shared}"
    );
}

#[test]
fn mappings_of_shared_memory_count() {
    for option in ["", "--in-process"] {
        let report = sh(&format!(
            "mem-leak --mmap {option} -f json -- @big-glibc shared"
        ))
        .report();
        assert_eq!(report.under("shared()"), (24 * MIB, 2));
        assert!(
            report.totals().0 < 24 * MIB + 100_000 && !report.warns("explain only"),
            "{:?}",
            report.totals()
        );
    }
}

#[test]
fn faults_on_shared_memory_are_called_so() {
    let report = attached("pfaults --summary -f json", "@big-glibc shared").report();
    let row = list(&report["mappings"])
        .iter()
        .find(|row| row["mapping"] == "[shmem]")
        .unwrap();
    // Older kernels retry a write to shared memory, and count every retried fault as major.
    let kind = if linux_is_older_than(6, 0) {
        "major"
    } else {
        "minor"
    };
    assert_eq!(number(&row[kind]), 24 * MIB / page_size());
}

#[test]
fn pages_of_tmpfs_are_no_page_cache_either_way() {
    let target = Gated::start("@big-glibc tmpfs");
    let pid = target.pid();
    let tool = tracer(&format!("mmfilepage -f json -p {}", target.pid()));
    target.finish();
    let report = tool.finish().report();
    let [alloc, added, deleted] =
        ["alloc", "cache_add", "cache_del"].map(|column| number(&report.process(pid)[column]));
    assert!(
        alloc * page_size() >= 8 * MIB && added < 100 && deleted == 0,
        "{alloc} {added} {deleted}"
    );
}
