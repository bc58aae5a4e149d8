//! What `--in-process` reports.

mod trends;

use crate::common::*;
use serde_json::Value;

const LEAKS: &str = "mem-leak --in-process -f json";
const CALLS: &str = "malloc-stacks --source calls --in-process -f json";

/// The truth is within twice the interval's reach, which a right estimate misses once in 10,000
/// runs.
#[track_caller]
fn assert_near(stack: &Value, truth: u64) {
    let [low, bytes, high] =
        ["bytes_low", "bytes", "bytes_high"].map(|field| number(&stack[field]) as i64);
    assert!(low < bytes && bytes < high, "it is no estimate: {stack}");
    assert!(
        (2 * low - bytes..=2 * high - bytes).contains(&(truth as i64)),
        "{truth} is far from {low}..{high}"
    );
}

#[test]
fn a_quiet_process_is_exact_under_each_allocator() {
    for allocator in [
        "glibc",
        "static",
        "musl",
        "musl-static",
        "jemalloc",
        "jemalloc-static",
        "tcmalloc",
        "mimalloc",
    ] {
        let program = format!("@heap-{allocator} family");
        assert_eq!(
            attached(LEAKS, &program).report().lossless().totals(),
            (5624, 7),
            "{allocator}"
        );
        assert_eq!(
            sh(&format!("{LEAKS} -- {program}"))
                .report()
                .under("family"),
            (5624, 7),
            "{allocator}"
        );
        assert_eq!(
            attached(CALLS, &program).report().totals(),
            (1_054_288, 11),
            "{allocator}"
        );
    }
}

#[test]
fn new_is_counted_once_and_bad_alloc_is_caught() {
    for allocator in ["glibc", "static", "jemalloc", "tcmalloc", "mimalloc"] {
        let report = attached(LEAKS, &format!("@objects-{allocator} objects"))
            .report()
            .lossless();
        let rounds = sh(&format!("@objects-{allocator} rounds_aligned_sizes")).status == 0;
        // The C++ library's new asks malloc for at least a byte, and in older versions for a
        // multiple of the alignment.
        let rounding = match allocator {
            "glibc" | "static" if rounds => 1 + 58,
            "glibc" | "static" => 1,
            _ => 0,
        };
        assert_eq!(report.totals(), (1186 + rounding, 7), "{allocator}");
        assert_frames(
            report.of_size(40),
            &["shop::Cart::open(int)", "objects", "main"],
        );
        let calls = attached(CALLS, &format!("@objects-{allocator} objects")).report();
        assert_eq!(calls.totals(), (101_523 + rounding, 12), "{allocator}");
    }
    for allocator in ["glibc", "static", "jemalloc", "tcmalloc", "over-mimalloc"] {
        let report = attached(LEAKS, &format!("@objects-{allocator} throwing"))
            .report()
            .lossless();
        assert_eq!(figures(report.of_size(33)), (33, 3), "{allocator}");
    }
}

#[test]
fn other_interfaces_and_languages() {
    assert_eq!(
        attached(LEAKS, "@extended extended").report().totals(),
        (5110, 2)
    );
    let pool = "--allocator 'alloc:pool_get(_,size)' --allocator 'free:pool_put(_,ptr)'";
    for program in ["custom", "custom-endbr"] {
        let report = attached(&format!("{LEAKS} {pool}"), &format!("@{program} pooled"))
            .report()
            .lossless();
        assert_eq!(
            (report.under("pool_get"), report.totals()),
            ((112, 2), (119, 3))
        );
    }
    for program in ["rust-system", "rust-jemalloc"] {
        assert_eq!(
            sh(&format!("{LEAKS} -- @{program}"))
                .report()
                .under("workload::forgetful"),
            (6256, 3)
        );
    }
    assert_eq!(
        sh(&format!("{LEAKS} -- @cgo")).report().under("leak_in_c"),
        (200 * 88, 200)
    );
    assert_eq!(
        attached(LEAKS, "@family-glibc fibers")
            .report()
            .under("on_fiber"),
        (100, 4)
    );
}

#[test]
fn preloaded_and_loaded_later() {
    let report = sh(&format!(
        "{LEAKS} -- env LD_PRELOAD=libjemalloc.so.2 @heap-glibc family"
    ))
    .report();
    assert_eq!(report.under("family"), (5624, 7));
    let report = sh(&format!("{LEAKS} -- @frames-glibc late_allocator")).report();
    assert_frames(report.of_size(4321), &["late_allocator", "main"]);
}

#[test]
fn an_allocator_in_moved_text() {
    let program = "@delicate-static moves_its_text";
    for outcome in [
        sh(&format!("{LEAKS} -- {program}")),
        attached_midway(LEAKS, program),
    ] {
        assert_frames(
            outcome.report().of_size(60_060),
            &["after_the_move", "moves_its_text", "main"],
        );
    }
}

#[test]
fn each_child_is_counted_separately() {
    let report = sh(&format!("{LEAKS} -- @family-glibc forks 5"))
        .report()
        .lossless();
    assert_eq!(
        (report.under("worker"), report.through("worker").len()),
        ((1500, 5), 5)
    );
}

#[test]
fn a_leak_is_found_among_churn() {
    let report = attached(
        &format!("{LEAKS} --sample 64k"),
        "@busy-glibc leak_in_churn 100000 50",
    )
    .report()
    .lossless();
    assert_frames(&report.stacks()[0], &["leak", "leak_in_churn"]);
    assert_near(&report.stacks()[0], 48_000_000);
    assert!(
        number(&report.stacks()[0]["bytes_high"]) < 60_000_000
            && report.through("churn").is_empty()
    );
}

#[test]
fn a_busy_process_is_sampled_without_being_asked() {
    let report = attached(CALLS, "@busy-glibc leak_in_churn 100000 50")
        .report()
        .lossless();
    assert_near(report.only("churn"), 50 * 48_000_000);
    let text = attached(
        "mem-leak --in-process",
        "@busy-glibc leak_in_churn 100000 1",
    )
    .ok()
    .stdout;
    assert!(text.contains("95% interval"), "{text}");
}

#[test]
fn realloc_and_nested_calls_are_not_counted_twice() {
    for allocator in ["glibc", "musl", "jemalloc", "tcmalloc", "mimalloc"] {
        let report = attached(
            &format!("{LEAKS} --sample 8k"),
            &format!("@busy-{allocator} regrown 50000"),
        )
        .report();
        assert_near(report.only("last_size"), 50_000_000);
        assert_near(report.only("by_realloc_alone"), 25_000_000);
        assert_eq!(report.under("first_size"), (0, 0), "{allocator}");
    }
}

#[test]
fn a_full_table_is_thinned() {
    let report = attached(
        &format!("{LEAKS} --sample 1k"),
        "@busy-glibc leak_in_churn 1000000 0",
    )
    .report()
    .lossless();
    assert_near(&report["totals"], 480_000_000);
}

#[test]
fn the_peak_is_kept() {
    for mode in ["", "--in-process"] {
        let report = attached(
            &format!("mem-leak {mode} --peak -f json"),
            "@busy-glibc rises_and_falls",
        )
        .report();
        assert_eq!(
            (report.under("hump"), report.totals()),
            ((20 << 20, 20), (20 << 20, 20))
        );
    }
}
