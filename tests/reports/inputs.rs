//! `--input` counts each block once, or refuses.

use super::{three_stacks, with_files};
use crate::common::*;
use serde_json::{Value, json};

/// Of process 812 on one host, for 2.1 s from this second, and with these fields changed.
fn trace(second: u32, changes: Value) -> String {
    let mut report = three_stacks("mem-leak");
    report["host"] = "web1".into();
    report["target"] = "pid 812 (app)".into();
    report["start_time"] = format!("2026-01-01T00:00:{second:02}Z").into();
    for (field, value) in changes.as_object().unwrap() {
        report[field] = value.clone();
    }
    report.to_string()
}

fn add(one: &str, other: &str) -> Outcome {
    with_files(
        "mem-leak -f json --input {} {}",
        &[one.as_bytes(), other.as_bytes()],
    )
}

fn saved_with(options: &str, report: &str) -> String {
    with_files(
        &format!("mem-leak -f json {options} --input {{}}"),
        &[report.as_bytes()],
    )
    .ok()
    .stdout
}

#[track_caller]
fn assert_refused(one: &str, other: &str) {
    let stderr = add(one, other).fails(1, "twice").stderr;
    assert!(
        stderr.contains("/input0") && stderr.contains("/input1"),
        "{stderr}"
    );
}

#[test]
fn a_report_that_is_given_twice_counts_once() {
    for report in [trace(0, json!({})), three_stacks("mem-leak").to_string()] {
        let indented = serde_json::to_string_pretty(&Report::parse(&report).0).unwrap();
        for copy in [&report, &indented] {
            let sum = add(&report, copy).report();
            assert!(
                sum.totals() == (6500, 54) && sum.warns("left out 1 report"),
                "{:?}",
                sum.totals()
            );
        }
    }
}

#[test]
fn traces_of_one_process_at_one_time_are_refused() {
    let first = trace(0, json!({}));
    assert_refused(&first, &trace(2, json!({})));
    assert_refused(&first, &trace(1, json!({"target": "processes named app"})));
    assert_refused(&first, &saved_with("-t 1", &first));
    assert_refused(
        &first,
        &trace(0, json!({"start_time": "2026-01-01 05:30:00+05:30"})),
    );
    let delta = |id: &str| trace(0, json!({"delta": true, "trace": id, "number": 1}));
    assert_refused(&delta("0x1"), &delta("0x2"));
}

#[test]
fn traces_that_may_share_a_part_of_a_millisecond_are_refused() {
    // It lasts 2.1 s.
    let first = trace(0, json!({"start_ms": 0}));
    assert_refused(&first, &trace(2, json!({"start_ms": 100})));
    assert_refused(&first, &trace(2, json!({"start_ms": 101})));
    let next = trace(2, json!({"start_ms": 102}));
    assert_eq!(add(&first, &next).report().totals(), (13_000, 108));
}

#[test]
fn stacks_without_a_pid_go_by_their_target() {
    let of =
        |target: &str| trace(0, json!({"target": target})).replace("\"pid\":812", "\"pid\":null");
    assert_refused(&of("all processes"), &of("pid 812 (app)"));
    assert_refused(&of("pid 9 (db), 812 (app)"), &of("pid 812 (app)"));
    assert_eq!(
        add(&of("pid 9 (db)"), &of("pid 812 (app)"))
            .report()
            .totals(),
        (13_000, 108)
    );
}

#[test]
fn a_saved_sum_remembers_what_is_in_it() {
    let other_host = trace(0, json!({"host": "web2"}));
    let sum = add(&trace(0, json!({})), &other_host).ok().stdout;
    assert_refused(&sum, &other_host);
    assert_eq!(
        add(&sum, &trace(0, json!({"host": "web3"})))
            .report()
            .totals(),
        (19_500, 162)
    );
}

#[test]
fn other_times_processes_and_hosts_are_added_up() {
    let first = trace(0, json!({"pid_namespace": "0x1"}));
    let others = [
        trace(3, json!({})),
        trace(2, json!({"start_ms": 100})),
        trace(0, json!({})).replace("812", "813"),
        trace(0, json!({"host": "web2"})),
        trace(0, json!({"pid_namespace": "0x2"})),
    ];
    for other in others {
        assert_eq!(
            add(&first, &other).report().totals(),
            (13_000, 108),
            "{other}"
        );
    }
}

#[test]
fn one_file_can_have_several_traces_each_with_several_reports() {
    let numbered = |number: u32| {
        trace(
            10,
            json!({"trace": "0x1", "number": number, "duration_s": number}),
        )
    };
    let reports = [
        trace(0, json!({"duration_s": 1})),
        trace(0, json!({})),
        numbered(1),
        numbered(2),
        trace(20, json!({})),
    ];
    let sum = with_files(
        "mem-leak -f json --input {}",
        &[reports.join("\n").as_bytes()],
    )
    .report();
    assert_eq!(sum.totals(), (19_500, 162));
}
