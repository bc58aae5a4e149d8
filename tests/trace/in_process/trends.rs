//! Rates and peaks, exact and sampled. The unit tests of `analysis::leaks` try each a hundred
//! times.

use super::{LEAKS, assert_near};
use crate::common::*;
use serde_json::Value;

/// That of the workload's leaks.
const RATE: f64 = 1e6;

fn seconds() -> u32 {
    if emulated() { 12 } else { 3 }
}

fn figure(stack: &Value, name: &str) -> f64 {
    stack["growth"][name]
        .as_f64()
        .unwrap_or_else(|| panic!("no {name} in {}", stack["growth"]))
}

fn check_buffer(scenario: &str, function: &str) {
    let check = |mode: &str| {
        let program = format!("@trends {scenario} {}", seconds());
        let report = attached(&format!("mem-leak {mode} --growing -f json"), &program).report();
        let first = &report.stacks()[0];
        assert_eq!(functions(first)[1], function, "{}", first["growth"]);
        assert!(
            (0.7 * RATE..1.3 * RATE).contains(&figure(first, "bytes_per_s")),
            "{}",
            first["growth"]
        );
    };
    // They mostly sleep, so they can run side by side.
    std::thread::scope(|scope| {
        scope.spawn(|| check("--in-process"));
        check("");
    });
}

#[test]
fn a_buffer_that_grows_by_realloc_is_first() {
    check_buffer("appends", "append");
}

#[test]
fn a_buffer_that_grows_by_doubling_is_first() {
    check_buffer("doubles", "double_when_full");
}

#[test]
fn a_sampled_rate_has_an_interval_and_one_that_cannot_be_shown_has_a_bound() {
    let dir = scratch();
    let saved = path_in(&dir, "saved.json");
    sh(&format!(
        "{LEAKS} --growing --sample 32k -o {saved} -- @trends leaks_beside_a_cache {}",
        seconds()
    ))
    .ok();
    let render = |options: &str| sh(&format!("mem-leak --input {saved} {options}")).ok();
    let report = render("-f json").report();
    let leak = &report.stacks()[0];
    assert_eq!(functions(leak)[1], "leak");
    let [low, rate, high] =
        ["bytes_per_s_low", "bytes_per_s", "bytes_per_s_high"].map(|name| figure(leak, name));
    // A right estimate is twice the interval's reach from the truth once in 10,000 runs.
    assert!(
        low > RATE / 3.0 && (2.0 * low - rate..2.0 * high - rate).contains(&RATE),
        "{}",
        leak["growth"]
    );

    let cache = report.only("refresh_cache");
    assert!(
        cache["growth"]["bytes_per_s"].is_null() && figure(cache, "bytes_per_s_high") > 0.0,
        "{}",
        cache["growth"]
    );
    let text = render("").stdout;
    assert!(
        text.contains("a second (95% interval") && text.contains("growth unknown: at most"),
        "{text}"
    );
    let table = render("--by-function -f json").report();
    let row = |name: &str| {
        list(&table["functions"])
            .iter()
            .find(|row| row["function"] == name)
            .unwrap()
            .clone()
    };
    assert!(
        row("leak")["bytes_per_s"] == rate && row("refresh_cache")["bytes_per_s"].is_null(),
        "{}",
        table["functions"]
    );
}

#[test]
fn the_sampled_peak_of_a_flat_heap_is_not_its_highest_estimate() {
    let report = sh(&format!(
        "{LEAKS} --peak --sample 64k -- @trends stays_flat 30"
    ))
    .report();
    assert_near(&report["totals"], 10_000_000);

    // Left to itself, the stub ends up with less than one sample in the heap, and the highest
    // estimate is over 60 MB.
    let report = sh(&format!("{LEAKS} --peak -- @trends stays_flat 200")).report();
    for bytes in [
        report.totals().0,
        number(&report["processes"][0]["peak_bytes"]),
    ] {
        assert!((2_000_000..30_000_000).contains(&bytes), "{bytes}");
    }
    assert!(number(&report["totals"]["bytes_high"]) > 10_000_000);
    assert!(number(&report["totals"]["bytes_low"]) < 12_000_000);
}

#[test]
fn an_empty_sampled_report_does_not_say_that_all_was_freed() {
    for options in ["", "--sample 64M"] {
        let report = sh(&format!("{LEAKS} {options} -- @trends leaks_a_little")).report();
        assert!(
            report.warns("may be outstanding") && !report.warns("was freed"),
            "{}",
            report["warnings"]
        );
    }
}
