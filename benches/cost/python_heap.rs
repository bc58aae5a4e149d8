//! What `--explain` costs on a Python program with many objects.

use crate::common::*;
use crate::holders::explain;
use crate::race::at_most;
use serde_json::Value;
use std::time::Instant;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads/keepers.py");
const OBJECTS: u64 = 10_000_000;

pub fn many_objects() {
    println!("\n--explain on Python with {OBJECTS} objects");
    let mut target = Gated::start(&format!("/usr/bin/python3 {SCRIPT} many {OBJECTS}"));
    target.advance();
    let start = Instant::now();
    let (process, peak_bytes) = explain(target.pid());
    let seconds = start.elapsed().as_secs_f64();
    let first = &process["holders"][0];
    assert_eq!(first["name"], "__main__.SESSIONS");
    assert_near(number(&first["count"]), OBJECTS, 1);
    target.advance();
    let stated: Value = serde_json::from_str(&target.finish().stderr).unwrap();
    println!(
        "  {} MiB resident; the tool took {:.0} MB",
        number(&process["rss_bytes"]) >> 20,
        peak_bytes / 1e6
    );
    at_most("seconds", seconds, 10.0);
    let pause = stated["longest_pause_s"].as_f64().unwrap();
    at_most("the longest pause, in ms", pause * 1e3, 200.0);
}
