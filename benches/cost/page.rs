//! The size of the page for a very large report, and how soon it can be used.

use crate::common::*;
use crate::race::at_most;
use serde_json::{Value, json};
use std::io::{BufWriter, Write};

const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/page");
const STACKS: u64 = 100_000;
const DEPTH: u64 = 30;
const FUNCTIONS: u64 = 20_000;

/// At each call, stacks part in one of four ways, so they have only their first few frames in common.
fn stack(number: u64) -> Value {
    let mut frames = vec![json!({"function": "main", "file": "main.cpp", "line": 1})];
    let mut place = 0u64;
    let mut choices = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    for _ in 1..DEPTH {
        place = (place * 4 + 1 + choices % 4) * 7919 % FUNCTIONS;
        choices /= 4;
        let function = format!("shop::Part{}::step{place}(int)", place % 97);
        let file = format!("part{}.cpp", place % 97);
        frames.push(json!({"function": function, "file": file, "line": place}));
    }
    frames.reverse();
    json!({"pid": 812, "comm": "shop", "bytes": 64 + number % 4096, "count": 1, "complete": true, "frames": frames})
}

pub fn many_stacks() {
    println!("\nthe page of {STACKS} stacks of {DEPTH} frames");
    let dir = scratch();
    let saved = path_in(&dir, "saved.json");
    let page = path_in(&dir, "page.html");
    let mut out = BufWriter::new(std::fs::File::create(&saved).unwrap());
    let bytes: u64 = (0..STACKS).map(|number| 64 + number % 4096).sum();
    let totals = json!({"bytes": bytes, "count": STACKS});
    write!(
        out,
        r#"{{"schema":1,"tool":"mem-leak","totals":{totals},"stacks":["#
    )
    .unwrap();
    for number in 0..STACKS {
        let end = if number + 1 < STACKS { "," } else { "]}" };
        write!(out, "{}{end}", stack(number)).unwrap();
    }
    out.flush().unwrap();
    sh(&format!("mem-leak --input {saved} -o {page}")).ok();
    at_most(
        "its size in MB",
        std::fs::metadata(&page).unwrap().len() as f64 / 1e6,
        10.0,
    );

    run(command("npm ci --ignore-scripts --silent").current_dir(TESTS)).ok();
    let times = sh(&format!("node {TESTS}/time.js {page}")).ok().stdout;
    let seconds: Vec<f64> = times.lines().map(|it| it.parse().unwrap()).collect();
    println!("  a zoom takes {:.2} s", seconds[1]);
    at_most("the seconds until it can be used", seconds[0], 2.0);
}
