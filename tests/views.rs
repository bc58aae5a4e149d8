//! The table of functions, and what a terminal shows. These need no privileges.

mod common;
use common::*;
use serde_json::{Value, json};

const VECTOR: &str =
    "void std::vector<int, std::allocator<int> >::_M_realloc_insert<int const&>(int const&)";
const FILL: &str = "shop::Cart<std::pair<int, long> >::fill(std::basic_string_view<char>) const";

fn stack(bytes: u64, path: &[&str]) -> Value {
    let frame = |function: &&str| json!({"function": function, "module": "/opt/app", "file": "/home/build/src/app.cpp", "line": function.len()});
    let frames: Vec<Value> = path
        .iter()
        .chain(&["main", "__libc_start_main", "_start"])
        .map(frame)
        .collect();
    json!({"pid": 812, "comm": "app", "bytes": bytes, "count": 1, "complete": true, "frames": frames})
}

fn saved(dir: &tempfile::TempDir, name: &str, stacks: Vec<Value>) -> String {
    let (bytes, count) = sum(&stacks);
    let path = path_in(dir, name);
    let report = json!({"schema": 1, "tool": "mem-leak", "totals": {"bytes": bytes, "count": count},
                        "warnings": ["something was lost"], "stacks": stacks});
    std::fs::write(&path, report.to_string()).unwrap();
    path
}

fn recursive() -> Vec<Value> {
    vec![
        stack(700, &["copy", "walk", "walk", "walk"]),
        stack(200, &["walk", "walk"]),
        stack(100, &["copy", "a,\"b"]),
    ]
}

/// One large stack, and thirty small ones.
fn many() -> Vec<Value> {
    let small = (1..=30).map(|number| stack(number, &["malloc", &format!("small_{number}")]));
    small
        .chain([stack(
            3 << 20,
            &["malloc", "operator new(unsigned long)", VECTOR, FILL],
        )])
        .collect()
}

#[test]
fn functions_weigh_with_and_without_their_callees_and_recursion_counts_once() {
    let dir = scratch();
    let line = format!(
        "mem-leak --input {} --by-function",
        saved(&dir, "r.json", recursive())
    );
    let report = sh(&format!("{line} -f json")).report();
    let row = |name: &str| {
        let row = list(&report["functions"])
            .iter()
            .find(|row| row["function"] == name)
            .unwrap();
        (figures(row), number(&row["self_bytes"]))
    };
    assert_eq!(
        ["walk", "copy", "main"].map(row),
        [((900, 2), 200), ((800, 2), 800), ((1000, 3), 0)]
    );

    let text = sh(&format!("{line} -t 4")).ok().stdout;
    let words: Vec<&str> = text.lines().nth(4).unwrap().split_whitespace().collect();
    assert_eq!(words, ["900", "90.00%", "200", "2", "walk", "[app]"]);
    let csv = sh(&format!("{line} -f csv")).ok().stdout;
    let rows: Vec<Vec<String>> = csv::Reader::from_reader(csv.as_bytes())
        .deserialize()
        .map(Result::unwrap)
        .collect();
    assert!(
        csv.starts_with("function,bytes,count,self_bytes,")
            && rows[5][..4] == ["a,\"b", "100", "1", "0"],
        "{csv}"
    );
    sh(&format!("{line} -f svg")).fails(2, "use -f text, csv or json");
}

#[test]
fn functions_are_compared_with_a_baseline() {
    let dir = scratch();
    let new = saved(&dir, "new.json", recursive());
    let old = saved(&dir, "old.json", vec![stack(5000, &["walk"])]);
    let text = sh(&format!(
        "mem-leak --input {new} --baseline {old} --by-function -t 1"
    ))
    .ok()
    .stdout;
    let words: Vec<&str> = text.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(words, ["-4100", "-4800", "5000", "900", "walk", "[app]"]);
}

#[test]
fn python_functions_of_one_name_stay_apart_by_package_and_match_across_releases() {
    let python = |release: u8, bytes: u64, package: &str| {
        let frame = |function, file| json!({"kind": "python", "function": function, "file": format!("/srv/{release}/{file}"), "line": 1});
        let frames = [
            frame("_start", format!("{package}/views.py")),
            frame("<module>", "app.py".into()),
        ];
        json!({"bytes": bytes, "count": 1, "complete": true, "frames": [{"function": "malloc"}, {"function": "copy"}, frames[0], frames[1]]})
    };
    let dir = scratch();
    let old = saved(
        &dir,
        "old.json",
        vec![python(1, 900, "orders"), python(1, 100, "users")],
    );
    let new = saved(
        &dir,
        "new.json",
        vec![python(2, 900, "orders"), python(2, 800, "users")],
    );
    let text = sh(&format!("mem-leak --input {new} --baseline {old} -m 1"))
        .ok()
        .stdout;
    assert!(
        text.contains("grew: +700") && text.contains("users/") && !text.contains("orders/"),
        "{text}"
    );
    let table = sh(&format!("mem-leak --input {new} --by-function"))
        .ok()
        .stdout;
    assert!(
        table.contains("_start (users/views.py)") && table.contains("_start (orders/views.py)"),
        "{table}"
    );
    let screen = on_terminal(&format!("mem-leak --input {new}"));
    assert!(
        screen.contains("_start") && !screen.contains("is under _start"),
        "{screen}"
    );
}

#[test]
fn a_terminal_gets_ten_stacks_and_a_summary_that_fits() {
    let dir = scratch();
    let line = format!("mem-leak --input {}", saved(&dir, "r.json", many()));
    let text = on_terminal(&line);
    assert!(
        text.contains("small_22") && !text.contains("small_21") && !text.contains("_start"),
        "{text}"
    );
    assert!(
        text.contains("  vector::_M_realloc_insert ") && !text.contains("/home/build"),
        "{text}"
    );
    let summary = last_screen(&text);
    let top = summary
        .lines()
        .skip_while(|line| !line.starts_with("Total: 3.0 MiB in 31 blocks"))
        .nth(1)
        .unwrap();
    assert_eq!(
        top.split_whitespace().collect::<Vec<_>>(),
        ["99.9%", "3.0", "MiB", "Cart::fill", "app.cpp:75"]
    );
    assert!(
        summary.contains("21 more stacks not shown above; use -t 31")
            && summary.contains("something was lost")
    );

    assert!(on_terminal(&format!("{line} -t 31")).contains("small_1 "));
    assert!(last_screen(&on_terminal(&format!("{line} --by-function"))).contains("Cart::fill"));
    let piped = sh(&line).ok().stdout;
    assert!(piped.contains("small_1 ") && piped.contains(FILL) && piped.contains("_start"));
}

#[test]
fn a_flame_graph_has_short_labels_and_whole_tooltips() {
    let dir = scratch();
    let svg = sh(&format!(
        "mem-leak -f svg --input {}",
        saved(&dir, "r.json", many())
    ))
    .ok()
    .stdout;
    assert!(
        svg.contains(">Cart::fill</text>")
            && svg.contains("<title>shop::Cart&lt;std::pair&lt;int, long&gt;")
    );
    assert!(
        svg.contains("dataset.label"),
        "zooming would bring the long names back"
    );
}
