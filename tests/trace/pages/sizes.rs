//! A fault weighs what it mapped. tests/system/faults.rs has the sizes that need a setting of the
//! whole system.

use crate::common::*;

fn huge_page() -> u64 {
    page_size() / 8 * page_size()
}

fn trace(options: &str, scenario: &str) -> Report {
    attached(
        &format!("malloc-stacks --source faults -f json {options}"),
        &format!("@faulting {scenario}"),
    )
    .report()
}

#[test]
fn a_huge_page_weighs_its_size_and_the_page_of_zeros_nothing() {
    for options in ["", "--weight time"] {
        let report = trace(options, "sizes").lossless();
        assert_eq!(
            report.under("fills_huge"),
            (4 * huge_page(), 4),
            "{options}; are transparent huge pages off?"
        );
        assert_eq!(
            report.under("fills_small"),
            (100 * page_size(), 100),
            "{options}"
        );
        assert_eq!(report.under("reads_zeros"), (0, 104), "{options}");
    }
}

#[test]
fn the_report_says_that_it_shows_who_touched_first() {
    for format in ["text", "json"] {
        let outcome = attached(
            &format!("malloc-stacks --source faults -f {format}"),
            "@faulting sizes",
        )
        .ok();
        assert!(
            outcome.stdout.contains("touched each page first"),
            "{}",
            outcome.stdout
        );
    }
}

#[test]
fn a_copy_on_write_of_a_huge_page_is_of_small_ones() {
    let report = trace("--follow", "copy_on_write");
    let in_place = report
        .through("copies")
        .into_iter()
        .filter(|stack| stack["count"] == 10);
    assert_eq!(sum(in_place), (10 * page_size(), 10), "{report:?}");
}

#[test]
fn a_fault_on_a_file_weighs_the_pages_around_it_too() {
    let dir = scratch();
    let path = path_in(&dir, "warm");
    std::fs::write(&path, vec![7; 200 * page_size() as usize]).unwrap();
    let report = trace("", &format!("file {path} 200")).lossless();
    let (bytes, faults) = report.under("reads_file");
    assert!(
        bytes == 200 * page_size() && faults < 100,
        "{bytes} bytes in {faults} faults"
    );
    assert_eq!(report.under("copies"), (10 * page_size(), 10));
}

#[test]
fn a_huge_page_that_threads_race_for_counts_once() {
    let report = trace("", "races");
    // Where a fault does not say whether its page was present, the loser of a race is taken to have
    // copied one.
    let (bytes, faults) = report.under("fills_huge");
    assert!(
        (0..=faults * page_size()).contains(&(bytes - 8 * huge_page())),
        "{bytes} bytes in {faults} faults"
    );
    let (bytes, faults) = report.under("fills_small");
    assert!(
        bytes == faults * page_size() && faults + number(&report["lost"]["events"]) >= 8000,
        "{bytes}, {faults}"
    );
}

#[test]
fn pages_that_are_populated_on_request_count_as_faults() {
    let dir = scratch();
    let run = |options| {
        trace(
            options,
            &format!("on_request {} 64", cold_file(&dir, "cold", 64)),
        )
        .lossless()
    };
    // A function can take a fault of its own too, on its code.
    let in_kernel = |report: &Report, function| {
        sum(report
            .through(function)
            .into_iter()
            .filter(|stack| stack["frames"][0]["kernel"] == true))
    };
    let all = run("");
    assert_eq!(in_kernel(&all, "populates"), (300 * page_size(), 300));
    assert_eq!(in_kernel(&all, "locks"), (8 * page_size(), 8));
    assert_eq!(in_kernel(&all, "populates_file").0, 64 * page_size());

    // Only the mmap lock's tracepoints show which of them have waited for the disk.
    if linux_is_older_than(6, 1) {
        return;
    }
    let major = run("--major --weight time");
    assert_eq!(
        (
            in_kernel(&major, "populates_file"),
            major.under("populates").1
        ),
        ((64 * page_size(), 64), 0)
    );
    assert!(number(&major["totals"]["time_ns"]) > 10_000, "{major:?}");
}
