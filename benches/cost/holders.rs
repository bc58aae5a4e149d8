//! What `--explain` costs on a large heap, and how often it takes a moving pointer for a lost one.

use crate::common::*;
use crate::race::at_most;
use serde_json::Value;
use std::time::Instant;

/// With its 24-byte node and two headers, a payload of this size makes a GiB of 10 million blocks.
const PAYLOAD: u64 = 168;

struct Cost {
    seconds: f64,
    peak_bytes: f64,
    /// As one of the target's own threads has measured it.
    longest_pause_s: f64,
}

/// Also returns the most memory that the tool took.
pub fn explain(pid: u32) -> (Value, f64) {
    let line = format!("mem-leak --explain --max-memory 8G -f json -p {pid}");
    let tool = Running::start(&mut command(&line));
    let mut peak = 0;
    let status = format!("/proc/{}/status", tool.pid());
    while let Some(kibibytes) = std::fs::read_to_string(&status).ok().and_then(|status| {
        let line = status.lines().find(|line| line.starts_with("VmHWM"))?;
        line.split_whitespace().nth(1)?.parse::<u64>().ok()
    }) {
        peak = kibibytes * 1024;
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    (tool.finish().report().process(pid).clone(), peak as f64)
}

fn holder<'a>(process: &'a Value, name: &str) -> &'a Value {
    let mut holders = list(&process["holders"]).iter();
    holders.find(|it| it["name"] == name).unwrap()
}

/// A target that is `at_work` measures its own pauses, and is read once more than an idle one.
fn cost(allocator: &str, blocks: u64, threads: u64, at_work: bool) -> Cost {
    let mut work = command(&format!(
        "@owners-{allocator} large {blocks} {PAYLOAD} {threads}"
    ));
    let mut target = Gated::of(work.envs(at_work.then_some(("BEAT", "1"))));
    target.advance();
    let start = Instant::now();
    let (process, peak_bytes) = explain(target.pid());
    let seconds = start.elapsed().as_secs_f64();
    assert_near(
        number(&holder(&process, "registry")["count"]),
        blocks / 2,
        1,
    );
    assert_near(number(&holder(&process, "lost")["count"]), blocks / 4, 1);
    target.advance();
    let longest_pause_s = target.finish().stderr.trim().parse::<f64>().unwrap() / 1e6;
    let state = if at_work { "at work" } else { "idle" };
    println!(
        "  {allocator}, {state}, {blocks} blocks in {} MiB, {threads} more threads: {seconds:.1} s, \
         {:.0} MB, paused for {:.0} ms by its own account",
        number(&process["rss_bytes"]) >> 20,
        peak_bytes / 1e6,
        process["paused_s"].as_f64().unwrap() * 1e3,
    );
    Cost {
        seconds,
        peak_bytes,
        longest_pause_s,
    }
}

pub fn large_heaps() {
    println!("\n--explain on a large heap");
    let mut pauses = Vec::new();
    for at_work in [false, true] {
        let usual = cost("glibc", 10_000_000, 0, at_work);
        let tenfold = cost("glibc", 100_000_000, 0, at_work);
        at_most("seconds for 10 million blocks", usual.seconds, 6.0);
        at_most("MB for them", usual.peak_bytes / 1e6, 400.0);
        let times = tenfold.seconds / usual.seconds;
        at_most("ten times the blocks, in times the time", times, 11.0);
        pauses = vec![("1 GiB", usual), ("10 GiB", tenfold)];
    }
    pauses.push(("2,000 threads", cost("glibc", 1_000_000, 2000, true)));
    for (what, cost) in pauses {
        let what = format!("the longest pause with {what}, in ms");
        at_most(&what, cost.longest_pause_s * 1e3, 200.0);
    }
    for allocator in ["jemalloc", "tcmalloc", "mimalloc", "musl"] {
        cost(allocator, 10_000_000, 0, true);
    }
}

pub fn moving_pointers() {
    println!("\nlive bytes that --explain calls lost, at worst in 20 runs (%)");
    for how in ["arrays", "lists", "everything", "replace"] {
        let mut target = Gated::start(&format!("@owners-glibc moving {how}"));
        target.advance();
        let share = |_| {
            let (process, _) = explain(target.pid());
            let lost = holder(&process, "lost");
            let all: u64 = list(&process["holders"])
                .iter()
                .map(|it| number(&it["bytes"]))
                .sum();
            let planted = number(&lost["children"][0]["bytes"]);
            assert_near(planted, 5_000_000, 1);
            100.0 * (number(&lost["bytes"]) - planted) as f64 / all as f64
        };
        at_most(how, (0..20).map(share).fold(0.0, f64::max), 0.1);
    }
}
