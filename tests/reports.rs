//! Formats, filters and saved reports. These need no privileges.

mod common;
#[path = "reports/explanations.rs"]
mod explanations;
#[path = "reports/inputs.rs"]
mod inputs;
#[path = "reports/machine.rs"]
mod machine;
#[path = "reports/summary.rs"]
mod summary;
#[path = "reports/usage.rs"]
mod usage;

use common::*;
use serde_json::{Value, json};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

fn call(function: &str, line: u32) -> Value {
    json!({"address": format!("{:#x}", 0x5000 + line), "function": function, "module": "/opt/app",
           "offset": format!("{:#x}", 0x1000 + line), "file": "app.c", "line": line, "inlined": false,
           "kernel": false, "build_id": "abcd", "symbol_offset": "0x1e", "symbol_size": "0x40"})
}

fn stack(bytes: u64, count: u64, path: &[(&str, u32)]) -> Value {
    let frames: Vec<Value> = path
        .iter()
        .map(|&(function, line)| call(function, line))
        .collect();
    let histogram = json!([{"size": 1u64 << (bytes / count).ilog2(), "count": count}]);
    json!({"pid": 812, "comm": "app", "bytes": bytes, "count": count, "complete": true, "frames": frames, "histogram": histogram})
}

fn report_of(tool: &str, stacks: Vec<Value>) -> Value {
    let (bytes, count) = sum(&stacks);
    json!({"schema": 1, "tool": tool, "duration_s": 2.1, "totals": {"bytes": bytes, "count": count},
           "lost": {"events": 0, "stacks": 0}, "stacks": stacks})
}

fn three_stacks(tool: &str) -> Value {
    let load = [("load", 12), ("main", 30)];
    report_of(
        tool,
        vec![
            stack(3000, 3, &load),
            stack(2000, 50, &[("parse", 7), ("main", 31)]),
            stack(1500, 1, &[load[0], ("retry", 20)]),
        ],
    )
}

/// Each `{}` in the line is a file that holds the next text.
fn with_files(line: &str, texts: &[&[u8]]) -> Outcome {
    let dir = scratch();
    let mut line = line.to_string();
    for (index, text) in texts.iter().enumerate() {
        let path = path_in(&dir, &format!("input{index}"));
        std::fs::write(&path, text).unwrap();
        line = line.replacen("{}", &path, 1);
    }
    sh(&line)
}

fn render(report: &Value, options: &str) -> String {
    let line = format!(
        "{} --input {{}} {options}",
        report["tool"].as_str().unwrap()
    );
    with_files(&line, &[report.to_string().as_bytes()])
        .ok()
        .stdout
}

fn classic(text: &str) -> String {
    text.lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| format!("{line}\n"))
        .collect()
}

#[test]
fn the_classic_layouts() {
    assert_eq!(
        classic(&render(&three_stacks("mem-leak"), "-t 1")),
        "=============end============\nbytes(not free yet): 3000\nvalue \
         |-------------------------------------------------- count\n  512 \
         |@@@                                                3\n 0x500c : load+0x1e/0x40 \
         [/opt/app] at app.c:12\n 0x501e : main+0x1e/0x40 [/opt/app] at \
         app.c:30\n\ntotal_unfreed_bytes 6500[~0MB]\n"
    );
    let stacks = three_stacks("malloc-stacks");
    assert_eq!(
        render(&stacks, "-t 1 -f stap"),
        "load+0x1e [/opt/app]\nmain+0x1e [/opt/app]\n3000\n\n"
    );
    assert_eq!(
        render(&stacks, "-t 1 -f bpftrace --weight count"),
        "@malloc_calls[\n    parse+30\n    main+30\n]: 50\n"
    );
    assert!(
        classic(&render(&three_stacks("kmalloc-top"), "-m 2")).ends_with(
            "Num stacks before filtering: 3\nNum stacks after filtering: 2\nTotal kmallocs \
             (before filtering): 54\nTotal kmallocs (after filtering): 53\nThe filter stacks have \
             98.1 of the total kmallocs\n"
        )
    );
}

/// FlameGraph's stackcollapse-stap.pl cuts a line at its last `+`, and keeps what follows the last
/// ` : `.
#[test]
fn stap_lines_keep_their_names_when_the_offset_is_cut_off() {
    let cxx = "/lib/libstdc++.so.6";
    for (frame, line) in [
        (
            json!({"module": "/opt/app", "offset": "0x121e"}),
            "app+0x121e+0x0 [/opt/app]",
        ),
        (
            json!({"module": cxx, "offset": "0x9a"}),
            r"libstdc++.so.6+0x9a+0x0 [/lib/libstdc\x2b\x2b.so.6]",
        ),
        (
            json!({"function": "new", "module": cxx, "symbol_offset": "0x1c"}),
            r"new+0x1c [/lib/libstdc\x2b\x2b.so.6]",
        ),
        (json!({"function": "operator+"}), "operator++0x0"),
        (json!({"function": "404"}), "404+0x0"),
        (
            json!({"function": "f<a ? b : c, [u8; 4]>%d"}),
            r"f<a ? b: c, [u8: 4]>\x25d",
        ),
        (json!({"address": "0x7f00"}), "0x7f00"),
    ] {
        let mut report = report_of("malloc-stacks", vec![stack(10, 1, &[])]);
        report["stacks"][0]["frames"] = json!([frame]);
        assert_eq!(render(&report, "-f stap"), format!("{line}\n10\n\n"));
    }
}

/// FlameGraph's stackcollapse-bpftrace.pl starts a stack only at the line `@[`.
#[test]
fn the_manuals_command_gives_bpftrace_stacks_the_map_that_the_script_reads() {
    let example = include_str!("../docs/formats.md")
        .lines()
        .find(|line| line.contains("| stackcollapse-bpftrace.pl"));
    let filter = example.unwrap().split(" | ").nth(1).unwrap();
    let stacks = render(&three_stacks("malloc-stacks"), "-t 1 -f bpftrace");
    let renamed = with_files(&format!("{filter} {{}}"), &[stacks.as_bytes()])
        .ok()
        .stdout;
    assert_eq!(renamed, "@[\n    load+30\n    main+30\n]: 3000\n");
}

#[test]
fn filters() {
    let folded = |options: &str| render(&three_stacks("mem-leak"), &format!("-f folded {options}"));
    assert_eq!(
        folded(""),
        "app;main;load 3000\napp;main;parse 2000\napp;retry;load 1500\n"
    );
    assert_eq!(
        folded("--weight count -t 2"),
        "app;main;parse 50\napp;main;load 3\n"
    );
    assert_eq!(folded("-m 2k"), "app;main;load 3000\n");
    assert_eq!(folded("-e '^parse$,ret{1,2}ry'"), "app;main;load 3000\n");
    assert_eq!(
        folded("--include load -e main -t 1"),
        "app;retry;load 1500\n"
    );
    assert_eq!(folded("-e /opt/"), "");
    assert_eq!(folded("--depth 1"), "app;load 4500\napp;parse 2000\n");
    assert_eq!(
        Report::parse(&render(&three_stacks("mem-leak"), "-f json -t 1")).totals(),
        (6500, 54)
    );
}

#[test]
fn cut_stacks_and_estimates_are_marked_in_every_format() {
    let mut report = three_stacks("malloc-stacks");
    report["stacks"][0]["complete"] = false.into();
    report["estimated"] = true.into();
    for format in ["text", "folded", "svg", "stap", "bpftrace"] {
        let text = render(&report, &format!("-f {format}"));
        assert!(
            text.contains("[truncated]") && text.contains("estimated"),
            "{format}: {text}"
        );
    }
}

#[test]
fn inputs_merge_and_baselines_match_by_names() {
    let old = three_stacks("mem-leak").to_string();
    let new = report_of(
        "mem-leak",
        vec![
            stack(9000, 9, &[("load", 112), ("main", 130)]),
            stack(1500, 1, &[("load", 112), ("retry", 120)]),
        ],
    )
    .to_string();
    let files = [new.as_bytes(), old.as_bytes()];
    let merged = with_files("mem-leak -f json --input {} --input {}", &files).report();
    assert_eq!(
        (
            merged.totals(),
            figures(&merged.stacks()[0]),
            merged.stacks().len()
        ),
        ((17_000, 64), (12_000, 12), 3)
    );
    assert!(
        merged.stacks()[0]["frames"][0]["line"].is_null(),
        "the two disagree on it"
    );

    let text = with_files("mem-leak --input {} --baseline {}", &files)
        .ok()
        .stdout;
    let headings: Vec<&str> = text
        .lines()
        .filter(|line| line.contains(" bytes, from "))
        .collect();
    assert_eq!(
        headings,
        [
            "grew: +6000 bytes, from 3000 to 9000",
            "shrank: -2000 bytes, from 2000 to 0",
            "total: +4000 bytes, from 6500 to 10500"
        ]
    );
    assert!(
        with_files("mem-leak -f folded --input {} --baseline {}", &files)
            .ok()
            .stdout
            .starts_with("app;main;load 3000 9000\n")
    );
    with_files("mem-leak --fail-over 5000 --input {} --baseline {}", &files).fails(3, "6000 bytes");
}

#[test]
fn a_rule_for_one_inputs_file_leaves_anothers_alone() {
    let a = report_of(
        "mem-leak",
        vec![stack(1000, 1, &[("setup", 4), ("main", 9)])],
    )
    .to_string();
    let b = a.replace("app", "other").replace("1000", "5000");
    let files = [a.as_bytes(), b.as_bytes(), b"leak:app.c"];
    with_files("mem-leak --fail-over 0 --input {} {} --suppress {}", &files).fails(3, "5000 bytes");
    with_files(
        "mem-leak --fail-over 0 --input {} {} --include other",
        &files,
    )
    .fails(3, "5000 bytes");
    let merged = with_files("mem-leak -f json --input {} {}", &files).report();
    let frame = frame(merged.of_size(6000), "setup");
    assert!(
        ["file", "line", "module"]
            .iter()
            .all(|key| frame[key].is_null())
            && merged["total_stacks"] == 1,
        "{frame}"
    );
}

#[test]
fn a_filtered_report_is_not_taken_for_whole() {
    let part = render(&three_stacks("mem-leak"), "-t 1 -f json");
    let whole = three_stacks("mem-leak").to_string();
    with_files("mem-leak --fail-over 4000 --input {}", &[part.as_bytes()]).fails(1, "cannot vouch");
    with_files(
        "mem-leak --input {} --baseline {}",
        &[whole.as_bytes(), part.as_bytes()],
    )
    .fails(0, "baseline was filtered");
}

#[test]
fn neither_an_estimate_nor_a_trace_that_was_stopped_early_passes_the_gate() {
    let whole = three_stacks("mem-leak").to_string();
    with_files(
        "mem-leak --fail-over 1M --input {} {}",
        &[whole.as_bytes(); 2],
    )
    .ok();
    for (field, cause) in [
        ("estimated", "are estimates"),
        ("stopped_early", "stopped early"),
    ] {
        let mut report = three_stacks("mem-leak");
        report[field] = true.into();
        let report = report.to_string();
        with_files(
            "mem-leak --fail-over 1M --input {} {}",
            &[whole.as_bytes(), report.as_bytes()],
        )
        .fails(1, cause);
        with_files("mem-leak --fail-over 0 --input {}", &[report.as_bytes()])
            .fails(3, "more than --fail-over");
    }
}

#[test]
fn a_report_reads_the_same_however_it_was_saved() {
    let mut report = three_stacks("mem-leak");
    let expected = render(&report, "");
    report["later"] = json!({});
    report["stacks"][0]["later"] = json!([1]);
    report["stacks"][0]["frames"][0]["later"] = json!("");
    let pretty = serde_json::to_string_pretty(&report)
        .unwrap()
        .replace('\n', "\r\n");
    let earlier = report_of("mem-leak", vec![]);
    let utf16: Vec<u8> = format!("\u{feff}{pretty}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for text in [
        format!("\u{feff}\n\n{pretty}\n\n").into_bytes(),
        format!("{earlier}\n{report}\n").into_bytes(),
        utf16,
    ] {
        assert_eq!(
            with_files("mem-leak --input {}", &[&text]).ok().stdout,
            expected
        );
        assert_eq!(
            with_files("sh -c 'cat {} | mem-leak --input -'", &[&text])
                .ok()
                .stdout,
            expected
        );
    }
}

#[test]
fn a_report_opens_in_less_memory_than_its_text_takes() {
    // Each stack has one frame of its own, and the rest from 500 that all share.
    let shared: Vec<String> = (0..500)
        .map(|line| call(&format!("function_{line}"), line).to_string())
        .collect();
    let stack = |index: usize| {
        let own = call("own", index as u32);
        let rest = shared[index % 470..][..30].join(",");
        format!(r#"{{"bytes":2,"count":1,"complete":true,"frames":[{own},{rest}]}}"#)
    };
    let stacks = (0..24_000).map(stack).collect::<Vec<_>>().join(",");
    let text = format!(
        r#"{{"schema":1,"tool":"mem-leak","totals":{{"bytes":48000,"count":24000}},"stacks":[{stacks}]}}"#
    );
    assert!(text.len() > 147_000_000, "{}", text.len());
    let line = "sh -c 'ulimit -v 100000; cat {} | mem-leak --input - -f folded --depth 1 --merge'";
    assert_eq!(
        with_files(line, &[text.as_bytes()]).ok().stdout,
        "own 48000\n"
    );
}

#[test]
fn a_bad_report_is_named_with_its_place_and_cause() {
    let good = three_stacks("mem-leak").to_string();
    for (text, message) in [
        (
            good[..100].to_string(),
            "input0: line 1, column 100: the report is cut short",
        ),
        (
            format!("{good}\n{}", &good[..9]),
            "line 2, column 9: the last report is cut short",
        ),
        (
            r#"{"schema": 2, "tool": "mem-leak", "stacks": 7}"#.into(),
            "line 1, column 13: the report has schema 2",
        ),
        (
            "\n{\"tool\": \"kmalloc-top\"}".into(),
            "line 2, column 23: the report is from kmalloc-top",
        ),
        (
            format!("{}\n{good}", three_stacks("kmalloc-top")),
            "open it with `kmalloc-top --input`",
        ),
        (
            "{\n\"joined_late\": -1\n}".into(),
            "line 2, at its end: invalid value",
        ),
        (
            format!("{good}\nDone."),
            "line 2, column 1: this is not JSON",
        ),
        ("\x1f".into(), "may be cut short or damaged"),
        (
            format!("{good}\n{}", good.replace("\"0x500c\"", "\"five\"")),
            "line 2, column",
        ),
        ("time_us,pid\n".into(), "this is not JSON"),
        ("{}".into(), "not a memtap report"),
        (String::new(), "the file is empty"),
    ] {
        with_files("mem-leak --input {}", &[text.as_bytes()]).fails(1, message);
    }
}

#[test]
fn hostile_names_stay_text() {
    let name = "=a;b,\"c\"\n<script>x</script>\u{1b}[2J\u{9b} 7";
    let mut report = report_of("malloc-stacks", vec![stack(10, 1, &[(name, 1)])]);
    report["stacks"][0]["comm"] = name.into();
    report["target"] = name.into();
    for format in ["text", "json", "folded", "svg", "stap", "bpftrace"] {
        let text = render(&report, &format!("-f {format}"));
        assert!(
            !text.contains(['\u{1b}', '\u{9b}']) && !text.contains("\n<script>"),
            "{format}: {text}"
        );
    }
    assert_eq!(
        Report::parse(&render(&report, "-f json")).stacks()[0]["comm"],
        name
    );
    let folded = render(&report, "-f folded");
    assert!(
        folded.matches(';').count() == 1
            && folded.ends_with("_7 10\n")
            && folded.lines().count() == 1,
        "{folded}"
    );
    assert!(!render(&report, "-f svg").contains("<script>x"));
}

#[test]
fn go_reads_the_same_totals_from_pprof() {
    let dir = scratch();
    let mut report = three_stacks("mem-leak");
    report["stacks"][0]["frames"][0]["inlined"] = true.into();
    let profile = path_in(&dir, "heap.pb.gz");
    render(&report, &format!("-o {profile}"));
    let pprof = |options: &str| {
        sh(&format!(
            "go tool pprof -symbolize=none {options} {profile}"
        ))
        .ok()
        .stdout
    };
    let top = pprof("-top -lines -unit=B");
    assert!(
        [
            "Type: inuse_space",
            "of 6500B total",
            "load app.c:12",
            "inline",
            "Build ID: abcd"
        ]
        .iter()
        .all(|it| top.contains(it)),
        "{top}"
    );
    assert!(pprof("-top -sample_index=inuse_objects").contains("of 54 total"));
}

#[test]
fn suppression_files_as_people_save_them() {
    let report = three_stacks("mem-leak").to_string();
    let suppress = |rules: &str| {
        with_files(
            "mem-leak -f json --suppress {} --input {}",
            &[rules.as_bytes(), report.as_bytes()],
        )
    };
    let kept =
        suppress("\u{feff}# ours\r\n\r\n  leak:^par*e$  # why\r\nleak: retry\rleak:^oad").report();
    assert_eq!(
        (
            kept.stacks().len(),
            list(&kept["suppressed"]).iter().map(figures).collect()
        ),
        (1, vec![(2000, 50), (1500, 1), (0, 0)])
    );
    assert!(suppress("leak:app.c").report().stacks().is_empty());
    suppress("leak:a\n\nrace:b\n").fails(1, "input0: line 3: `race:b` is not a rule");
}

/// A release must open every report that an earlier one saved, and lose nothing of it.
#[test]
fn saved_reports_of_schema_1_open_whole() {
    for (tool, name) in [
        ("malloc-stacks", ""),
        ("malloc-stacks", "-sampled-braked"),
        ("kmalloc-top", ""),
        ("mem-leak", ""),
        ("mem-leak", "-unreachable-growing"),
    ] {
        let path = format!("{FIXTURES}/schema-1/{tool}{name}.json");
        let saved = Report::parse(&std::fs::read_to_string(&path).unwrap());
        assert!(!saved.stacks().is_empty());
        assert_eq!(
            sh(&format!("{tool} -f json --input {path}")).report().0,
            saved.0,
            "{path}"
        );
    }
    for tool in ["pfaults", "mmfilepage"] {
        sh(&format!("mem-leak --input {FIXTURES}/schema-1/{tool}.json"))
            .fails(1, &format!("is from {tool}"));
    }
}

#[test]
fn bad_usage_is_status_2() {
    for (line, message) in [
        ("mem-leak", "say what to trace"),
        ("malloc-stacks --source calls", "say what to trace"),
        ("mem-leak -p 1 --name x", "one kind of target"),
        ("mem-leak --follow -- true", "--pid"),
        ("mem-leak --kernel --unreachable", "cannot be used with"),
        (
            "mem-leak --unreachable --sample 1k -p 1",
            "cannot be used with",
        ),
        (
            "mem-leak --fail-over 0 --sample 1k -p 1",
            "cannot be used with",
        ),
        ("mem-leak --input x -d 1", "cannot be used with"),
        (
            "kmalloc-top --input x --max-stacks 9",
            "cannot be used with",
        ),
        ("mem-leak --max-overhead 0.2 -p 1", "such as 20%"),
        ("mem-leak -p 1 -d soon", "such as 30s"),
        ("mem-leak -p 1 -e 'a('", "--exclude"),
        ("mem-leak -p 1 -o out.csv", "no csv output"),
        ("pfaults --only", "started command"),
        ("mmfilepage -f svg", "possible values: text, csv, json"),
        (
            "mmfilepage -f prometheus --events -d 1ms",
            "leave out --events",
        ),
        ("mmfilepage --user root", "started command"),
    ] {
        sh(line).fails(2, message);
    }
}

#[test]
fn help_ends_with_examples() {
    for tool in [
        "malloc-stacks",
        "mem-leak",
        "kmalloc-top",
        "pfaults",
        "mmfilepage",
    ] {
        let help = sh(&format!("{tool} --help")).ok().stdout;
        assert!(
            help.split_once("\nExamples:\n")
                .unwrap()
                .1
                .lines()
                .all(|line| line.starts_with("  ")),
            "{help}"
        );
        assert_eq!(
            sh(&format!("{tool} --version")).ok().stdout,
            format!("{tool} {}\n", env!("CARGO_PKG_VERSION"))
        );
    }
}
