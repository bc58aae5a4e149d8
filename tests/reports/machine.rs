//! Saved accounts of the machine: their text, their comparison, their series and their pictures.

use super::with_files;
use crate::common::*;
use serde_json::{Value, json};

const MIB: u64 = 1 << 20;

/// A machine of 1 GiB, in which one process has some pipes.
fn account(pid: u32, piped: u64) -> Value {
    let keeper = json!({
        "kind": "process", "name": "ship\nper", "pid": pid, "comm": "ship\nper",
        "bytes": piped * MIB, "detail": "fd 3",
    });
    let file = json!({ "kind": "deleted_file", "name": "/log", "pid": null, "bytes": 64 * MIB });
    json!({
        "schema": 1, "tool": "mem-leak --explain", "target": "the machine", "processes": [],
        "machine": {
            "total_bytes": 1024 * MIB, "available_bytes": 600 * MIB,
            "parts": [
                { "kind": "free", "bytes": (768 - piped) * MIB, "holders": [] },
                { "kind": "page_cache", "bytes": 256 * MIB, "reclaimable_bytes": 200 * MIB, "holders": [file] },
                { "kind": "pipes", "bytes": piped * MIB, "holders": [keeper] },
            ],
        },
    })
}

/// Each `{}` in the options is a file with the next account.
fn with(options: &str, accounts: &[Value]) -> Outcome {
    let texts: Vec<String> = accounts.iter().map(Value::to_string).collect();
    let texts: Vec<&[u8]> = texts.iter().map(String::as_bytes).collect();
    with_files(&format!("mem-leak {options}"), &texts)
}

#[test]
fn text_has_the_parts_and_a_holder_is_the_same_after_a_restart() {
    let expected = "\
The machine has 1.0 GiB: 384.0 MiB is in use, and 600.0 MiB is available
  640.0 MiB  62%  free
  256.0 MiB  25%  page cache, of which 200.0 MiB can be reclaimed
              64.0 MiB  /log (deleted)
  128.0 MiB  12%  pipes
             128.0 MiB  pid 9 (ship\\x0aper): fd 3

Since the baseline: +100.0 MiB in use
 +100.0 MiB to   128.0 MiB  pipes
 +100.0 MiB to   128.0 MiB    pid 9 (ship\\x0aper)
";
    let shown = with(
        "--input {} --baseline {}",
        &[account(9, 128), account(7, 28)],
    );
    assert_eq!(shown.ok().stdout, expected);
}

#[test]
fn series_have_no_pids_and_a_picture_adds_up_to_what_is_in_use() {
    let page = with("--input {} -f prometheus", &[account(9, 128)])
        .ok()
        .stdout;
    let series = r#"memtap_machine_holder_bytes{tool="mem-leak",source="machine",target="the machine",kind="pipes",holder="ship\\x0aper",comm="ship\\x0aper"} 134217728"#;
    assert!(page.lines().any(|line| line == series), "{page}");

    let folded = with("--input {} -f folded", &[account(9, 128)]).ok().stdout;
    let weight = |line: &str| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap();
    assert_eq!(folded.lines().map(weight).sum::<u64>(), 384 * MIB);
}

#[test]
fn what_does_not_add_up_or_would_clash_is_refused() {
    let mut damaged = account(9, 128);
    damaged["machine"]["parts"][2]["holders"][0]["bytes"] = u64::MAX.into();
    with("--input {}", &[damaged]).fails(1, "do not add up");
    with(
        "--input {} -f prometheus --label kind=x",
        &[account(9, 128)],
    )
    .fails(2, "sets kind");
    let mut other = account(9, 128);
    other["host"] = "other".into();
    with("--input {} {} -f folded", &[account(9, 128), other]).fails(1, "one machine");
}
