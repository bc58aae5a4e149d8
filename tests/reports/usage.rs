//! An option that would have no effect is a usage error.

use super::FIXTURES;
use crate::common::*;

/// Each option makes the line a usage error that names it.
#[track_caller]
fn assert_refused(line: &str, options: &[&str]) {
    for option in options {
        sh(&format!("{line} {option}")).fails(2, option.split(' ').next().unwrap());
    }
}

const OF_OUTPUT: [&str; 4] = ["--format json", "--output x", "--interval 1", "--delta"];
const OF_FILTERS: [&str; 5] = [
    "--top 1",
    "--exclude x",
    "--depth 2",
    "--by-function",
    "--baseline x",
];
const OF_LIMITS: [&str; 3] = ["--buffer-size 1M", "--max-processes 9", "--max-threads 9"];

#[test]
fn restore_takes_only_pids() {
    let line = "mem-leak --restore -p 2147483647";
    assert_refused(line, &[&OF_OUTPUT[..], &OF_FILTERS, &OF_LIMITS].concat());
    assert_refused(
        line,
        &[
            "--duration 1",
            "--growing",
            "--fail-over 0",
            "--no-hold",
            "--name x",
            "--explain",
        ],
    );
    sh(&format!("{line} -q")).fails(1, "there is no process");
}

#[test]
fn check_takes_nothing_that_is_about_a_report() {
    for tool in [
        "mem-leak",
        "malloc-stacks",
        "kmalloc-top",
        "pfaults",
        "mmfilepage",
    ] {
        assert_refused(
            &format!("{tool} --check"),
            &[&OF_OUTPUT[..], &["--duration 1", "--output-dir x"]].concat(),
        );
    }
    for tool in ["mem-leak", "malloc-stacks", "kmalloc-top"] {
        assert_refused(
            &format!("{tool} --check"),
            &[&OF_FILTERS[..], &["--weight count", "--max-overhead 5%"]].concat(),
        );
    }
    assert_refused(
        "mem-leak --check",
        &[
            "--fail-over 0",
            "--growing",
            "--peak",
            "--older 1",
            "--suppress x",
        ],
    );
}

#[test]
fn explain_takes_nothing_that_is_about_a_trace() {
    let line = "mem-leak --explain -p 2147483647";
    assert_refused(line, &OF_LIMITS);
    assert_refused(
        line,
        &["--duration 1", "--sysroot /", "--core x", "--delta"],
    );
    assert_refused(&format!("{line} --output-dir x"), &["--keep 1"]);
    assert_refused(&format!("{line} --pause"), &["--no-hold", "--max-hold 1"]);
    assert_refused(
        "mem-leak --explain --core x",
        &["--interval 1", "--pause", "--follow", "--input x"],
    );
    assert_refused("mem-leak --explain --name x", &["--follow"]);
    for trace in ["mem-leak -p 2147483647", "mem-leak -c true"] {
        assert_refused(trace, &["--pause", "--core x", "--sysroot /"]);
    }
    assert_refused(
        line,
        &[
            "--exclude x",
            "--by-function",
            "--all-frames",
            "--max-depth 9",
            "--max-stacks 9",
            "--push-timeout 1",
        ],
    );
}

#[test]
fn input_takes_nothing_that_is_about_a_trace() {
    for tool in ["mem-leak", "malloc-stacks", "kmalloc-top"] {
        let line = format!("{tool} --input {FIXTURES}/schema-1/{tool}.json");
        assert_refused(
            &line,
            &[&OF_LIMITS[..], &["--follow", "--wait-all"]].concat(),
        );
        sh(&format!("{line} --output-dir x --keep 1")).fails(2, "--keep");
        // A variable may be meant for other runs, so it is no error where it has no use.
        sh(&format!("env MEMTAP_MAX_HOLD=1s {line}")).ok();
    }
    assert_refused("mem-leak --input x", &["--max-hold 1", "--restore"]);
}

#[test]
fn a_trace_takes_no_option_that_its_others_make_idle() {
    for (line, options) in [
        (
            "mem-leak --kernel",
            &[
                "--no-hold",
                "--max-hold 1",
                "--max-depth 9",
                "--debug-dir /",
                "--merge",
                "--all-frames",
            ][..],
        ),
        ("mem-leak -p 2147483647 --no-hold", &["--max-hold 1"]),
        (
            "mem-leak -p 2147483647 -f folded",
            &["--growing", "--all-frames"],
        ),
        ("mem-leak -p 2147483647 -o x", &["--keep 1"]),
        (
            "malloc-stacks -p 2147483647 --baseline x",
            &["--merge", "--push-timeout 1"],
        ),
        ("malloc-stacks -p 2147483647 --by-function", &["--merge"]),
        ("kmalloc-top", &["--merge", "--all-frames", "--max-files 9"]),
        ("pfaults", &["-i 1", "--max-files 9"]),
        ("pfaults --summary", &["--mapping"]),
        ("mmfilepage -f prometheus", &["--by-command"]),
        ("mmfilepage -f csv --by-file", &["--wide"]),
        ("mmfilepage", &["--max-files 9"]),
    ] {
        assert_refused(&format!("{line} -d 1ms"), options);
    }
}

#[test]
fn a_file_has_the_format_that_its_name_promises() {
    let dir = scratch();
    let write = |name: &str, options: &str| {
        sh(&format!(
            "mem-leak --input {FIXTURES}/schema-1/mem-leak.json {options} -o {}",
            path_in(&dir, name)
        ))
    };
    for name in ["a.xhtml", "a.PNG", "a.png", "a.pdf", "a.xml", "a.yaml"] {
        write(name, "").fails(2, "output; choose a format with -f");
    }
    for (name, options) in [
        ("a.txt.gz", ""),
        ("a.svg.gz", "-f svg"),
        ("a.json.zst", ""),
        ("a.gz", "-f json"),
    ] {
        write(name, options).fails(2, "would not be compressed");
    }
    assert_eq!(std::fs::read_dir(&dir).unwrap().count(), 0);
    for tool in [
        "malloc-stacks -p 2147483647",
        "kmalloc-top",
        "pfaults",
        "mmfilepage",
    ] {
        sh(&format!("{tool} -d 1ms -o {}", path_in(&dir, "a.png")))
            .fails(2, "there is no png output");
    }

    for (name, options, start) in [
        ("a.log", "", "====="),
        ("a.2026-01-01", "", "====="),
        ("a.jsonl", "", "{"),
        ("a.html", "-f svg", "<?xml"),
    ] {
        write(name, options).ok();
        assert!(
            std::fs::read_to_string(path_in(&dir, name))
                .unwrap()
                .starts_with(start),
            "{name}"
        );
    }
}
