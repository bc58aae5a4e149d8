//! Saved explanations: their text, their pictures, their cuts and their comparison.

use super::{FIXTURES, with_files};
use crate::common::*;
use serde_json::{Value, json};

const MIB: u64 = 1 << 20;

fn fixture(name: &str) -> Value {
    let text = std::fs::read_to_string(format!("{FIXTURES}/explained/{name}.json")).unwrap();
    serde_json::from_str(&text).unwrap()
}

/// Each `{}` in the options is a file with the next explanation. Their keys are sorted.
fn with(options: &str, explanations: &[&Value]) -> Outcome {
    let texts: Vec<String> = explanations.iter().map(|it| it.to_string()).collect();
    let texts: Vec<&[u8]> = texts.iter().map(String::as_bytes).collect();
    with_files(&format!("mem-leak {options}"), &texts)
}

fn shown(options: &str) -> Outcome {
    with(&format!("--input {{}} {options}"), &[&fixture("holders")]).ok()
}

fn heap_used(process: &Value) -> u64 {
    number(&process["parts"][0]["bytes"])
}

/// The sums of the last columns of folded lines.
fn weights<const N: usize>(folded: &str) -> [u64; N] {
    std::array::from_fn(|column| {
        let weight = |line: &str| line.rsplit(' ').nth(N - 1 - column)?.parse::<u64>().ok();
        folded.lines().map(|line| weight(line).unwrap()).sum()
    })
}

#[test]
fn the_table_shows_where_the_bytes_are_and_skips_the_plumbing() {
    let expected = "
Who holds the heap (323.7 MiB in use)
  150.7 MiB  47%  g_orders                         orders.cc:14
                    125,000 x Order, and 375,000 blocks under them
  138.0 MiB  43%  lost: nothing points to it
                    83,000 x ZCodec, each with a block of 1,512 bytes
   29.0 MiB   9%  server
                    server.db.dict: 100,000 x entry
   19.8 MiB           server.db.dict.value: 100,000 blocks of 200 bytes
    6.1 MiB           server.db.dict.key: 100,000 blocks of 56 bytes
    4.0 MiB   1%  stack: serve
                    1 block of 4,194,304 bytes
     1008 B   0%  smaller holders
    2.0 MiB   1%  not placed: no holder was found, but it may have one
";
    for options in ["", "--explain"] {
        let text = shown(options).stdout;
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn long_and_hostile_names_stay_text_within_80_columns() {
    let long = format!("\\u001b[2J;{}", "é::long<int>".repeat(20));
    let text = fixture("holders").to_string();
    let text = ["server", "ZCodec", "orders.cc"]
        .iter()
        .fold(text, |text, name| text.replace(name, &long));
    for options in ["", "-m 0", "--baseline {}", "-f folded", "-f svg"] {
        let mut files = vec![text.as_bytes()];
        let baseline = fixture("holders").to_string();
        files.extend(options.contains("{}").then_some(baseline.as_bytes()));
        let out = with_files(&format!("mem-leak --input {{}} {options}"), &files)
            .ok()
            .stdout;
        assert!(!out.contains('\x1b'), "{out}");
        let fits = out.lines().all(|line| line.chars().count() <= 80);
        assert!(fits || options.starts_with("-f"), "{out}");
    }
}

#[test]
fn explanations_of_every_release_are_read_whole() {
    for name in ["schema-1", "schema-1-several", "holders"] {
        let mut saved = fixture(name);
        let read = with("--input {} -f json", &[&saved]).report();
        for process in saved["processes"].as_array_mut().unwrap() {
            let fields = process.as_object_mut().unwrap();
            fields.entry("holders").or_insert(Value::Null);
            fields.entry("unplaced_bytes").or_insert(json!(0));
            fields.entry("omitted_bytes").or_insert(json!(0));
        }
        assert_eq!(read.0, saved);
    }
    let old = fixture("schema-1");
    let text = with("--input {}", &[&old]).ok().stdout;
    assert!(
        text.contains("29.8 MiB  89%  heap in use (glibc)\n"),
        "{text}"
    );
    assert!(!text.to_lowercase().contains("private") && !text.contains("Who holds"));
    let folded = with("--input {} -f folded", &[&old]).ok().stdout;
    assert_eq!(folded, "orders;[not placed] 31207840\n");
}

#[test]
fn a_pipe_is_told_to_be_an_explanation_or_stacks() {
    for (file, text) in [
        ("explained/holders", "g_orders"),
        ("schema-1/mem-leak", "malloc"),
    ] {
        let line = format!("sh -c 'gzip <{FIXTURES}/{file}.json | mem-leak --input -'");
        assert!(sh(&line).ok().stdout.contains(text));
    }
}

#[test]
fn a_cut_keeps_the_sums() {
    for (options, names, levels) in [
        ("-t 2", &["g_orders", "lost"][..], 4),
        ("-m 20M", &["g_orders", "lost", "server"], 4),
        ("-t 1 --depth 2", &["g_orders"], 2),
    ] {
        let report = shown(&format!("-f json {options}")).report();
        let process = report.process(812);
        let holders = list(&process["holders"]);
        assert_eq!(
            holders.iter().map(|it| &it["name"]).collect::<Vec<_>>(),
            names
        );
        let others = number(&process["omitted_bytes"]) + number(&process["unplaced_bytes"]);
        assert_eq!(sum(holders).0 + others, heap_used(process));
        let path = std::iter::successors(holders.first(), |it| it["children"].get(0));
        assert_eq!(path.count(), levels);
        let folded = shown(&format!("-f folded {options}")).stdout;
        assert_eq!(weights(&folded), [heap_used(process)]);
    }
    let text = shown("-t 1 --depth 1").stdout;
    assert!(
        text.contains("orders.cc:14\n  171.0 MiB  53%  smaller holders\n"),
        "{text}"
    );
}

#[test]
fn the_pictures_draw_the_same_tree() {
    let folded = shown("-f folded").stdout;
    let line = "orders;server;server.db (db);server.db.dict (entry);server.db.dict.key 6400000\n";
    assert!(folded.contains(line), "{folded}");
    assert_eq!(
        weights(&folded),
        [heap_used(&fixture("holders")["processes"][0])]
    );

    let dir = scratch();
    let [svg, pprof] = ["a.svg", "a.pb.gz"].map(|name| path_in(&dir, name));
    shown(&format!("-o {svg}"));
    let svg = std::fs::read_to_string(svg).unwrap();
    assert!(
        svg.contains("who holds the heap") && svg.contains("server.db.dict.key (6,400,000 bytes")
    );
    shown(&format!("-o {pprof}"));
    let mut profile = Vec::new();
    let file = std::fs::File::open(pprof).unwrap();
    std::io::copy(&mut flate2::read::GzDecoder::new(file), &mut profile).unwrap();
    let profile = String::from_utf8_lossy(&profile);
    assert!(profile.contains("inuse_space") && profile.contains("server.db.dict.key"));
}

/// The fixture as it was before a restart, with 10 MiB less under `server` and a holder since gone.
fn earlier() -> Value {
    let mut saved = fixture("holders");
    let process = &mut saved["processes"][0];
    process["pid"] = json!(700);
    let mut less = |pointer: &str, amount: u64| {
        let figure = process.pointer_mut(pointer).unwrap();
        *figure = json!(number(figure) - amount);
    };
    less("/rss_bytes", 10 * MIB);
    less("/parts/0/bytes", 10 * MIB);
    for depth in 0..4 {
        let step = format!("/holders/2{}", "/children/0".repeat(depth));
        less(&format!("{step}/bytes"), 10 * MIB);
        less(&format!("{step}/count"), 50_000);
    }
    less(
        "/holders/2/children/0/children/0/children/0/own_count",
        50_000,
    );
    process["holders"][3]["name"] = json!("warm_up");
    saved
}

#[test]
fn a_baseline_shows_which_holder_and_part_grew_across_a_restart() {
    let compare = |options: &str| {
        let line = format!("--input {{}} --baseline {{}} {options}");
        with(&line, &[&fixture("holders"), &earlier()]).ok()
    };
    let expected = "
Since the baseline (pid 700, 2026-01-05T03:00:00Z): +10.0 MiB resident
  +10.0 MiB to   323.7 MiB  heap in use (glibc)
Which holders have changed
  +10.0 MiB to    29.0 MiB  server
  +10.0 MiB to    19.8 MiB    server.db.dict.value
                                50,000 more blocks
   +4.0 MiB to     4.0 MiB  stack: serve
                                1 more block
   -4.0 MiB to         0 B  stack: warm_up
";
    let text = compare("").stdout;
    assert!(text.contains(expected), "{text}");

    let report = compare("-f json -t 1").report();
    let changes = list(&report.process(812)["change"]["holders"]);
    assert_eq!((changes.len(), &changes[0]["name"]), (1, &json!("server")));
    assert_eq!(
        number(&changes[0]["bytes"]) - number(&changes[0]["baseline_bytes"]),
        10 * MIB
    );
    let heap = heap_used(report.process(812));
    assert_eq!(
        weights(&compare("-f folded").stdout),
        [heap - 10 * MIB, heap]
    );

    let saved = compare("-f json").report();
    assert_eq!(with("--input {}", &[&saved]).ok().stdout, text);
}

#[test]
fn a_baseline_without_holders_compares_the_parts() {
    let files = [&fixture("holders"), &fixture("schema-1")];
    let outcome = with("--input {} --baseline {}", &files).ok();
    assert!(
        outcome
            .stdout
            .contains("+294.0 MiB to   323.7 MiB  heap in use"),
        "{outcome:?}"
    );
    assert!(!outcome.stdout.contains("Which holders") && outcome.stderr.contains("only its parts"));
    let folded = with("--input {} --baseline {} -f folded", &files);
    folded.fails(1, "no holders");
}

#[test]
fn what_does_not_go_with_an_explanation_is_refused() {
    let whole = fixture("holders");
    for option in [
        "--merge",
        "--fail-over 0",
        "--exclude x",
        "--weight count",
        "--debug-dir /",
    ] {
        let name = option.split(' ').next().unwrap();
        with(&format!("--input {{}} {option}"), &[&whole]).fails(2, name);
    }
    with("--input {} -f prometheus", &[&whole]).fails(2, "no prometheus output");
    with("--input {} -m 5ms", &[&whole]).fails(2, "give a size");

    let stacks = format!("{FIXTURES}/schema-1/mem-leak.json");
    with(&format!("--input {{}} {stacks}"), &[&whole]).fails(1, "not an explanation");
    with(&format!("--input {stacks} {{}}"), &[&whole]).fails(1, "open it alone");
    sh(&format!("mem-leak --explain --input {stacks}")).fails(1, "not an explanation");

    let cut = shown("-f json -t 1").report();
    with("--input {} --baseline {}", &[&whole, &cut]).fails(1, "saved without -t");
    with("--input {} --baseline {}", &[&cut, &whole]).fails(1, "saved without -t");

    let mut changed = whole.clone();
    changed["processes"][0]["holders"][0]["bytes"] = json!(1);
    with("--input {}", &[&changed]).fails(1, "do not add up");
    changed["schema"] = json!(2);
    with("--input {}", &[&changed]).fails(1, "upgrade memtap");
    let text = std::fs::read(format!("{FIXTURES}/explained/holders.json")).unwrap();
    with_files("mem-leak --input {}", &[&text[..500]]).fails(1, "cut short");
}
