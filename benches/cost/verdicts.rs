//! What `--unreachable` misses, and what suppressions, `--peak` and `--explain` cost.

use crate::common::*;
use crate::race::at_most;
use std::time::Instant;

const ROUNDS: usize = 5;

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

pub fn missed_leaks() {
    println!("\nof 2,000 leaks in an old heap, those that --unreachable misses (%)");
    for (written, percent) in [("half of each block", 50), ("one byte of each block", 0)] {
        for allocator in ["glibc", "jemalloc", "tcmalloc", "mimalloc"] {
            let missed = (0..ROUNDS).map(|_| {
                let mut target =
                    Gated::start(&format!("@verdict-{allocator} in_old_heap {percent}"));
                target.advance();
                let tool = tracer(&format!(
                    "mem-leak --unreachable -f json -p {}",
                    target.pid()
                ));
                target.advance();
                let report = tool.interrupt().report().lossless();
                assert_eq!(report.under("forget"), report.totals());
                (2000 - report.totals().1) as f64 / 20.0
            });
            let what = format!("{allocator}, with {written} written");
            let missed = median(missed.collect());
            if percent == 0 {
                println!("  {what}: {missed:.1}")
            } else {
                at_most(&what, missed, 5.0)
            }
        }
    }
}

pub fn suppressions() {
    println!("\nrules against a saved report of perl (s)");
    let dir = scratch();
    let rules = path_in(&dir, "rules");
    let saved = path_in(&dir, "saved.json");
    sh(&format!("mem-leak -o {saved} -- {}", real_programs()[1].1)).ok();
    let [few, many] = [10_000, 100_000].map(|count| {
        let shapes = |n: u32| format!("leak:Perl_function_{n}\nleak:^lib*{n}.so$\n");
        std::fs::write(&rules, (0..count / 2).map(shapes).collect::<String>()).unwrap();
        let start = Instant::now();
        sh(&format!(
            "mem-leak --input {saved} --suppress {rules} -o /dev/null"
        ))
        .ok();
        start.elapsed().as_secs_f64()
    });
    at_most("10,000 rules", few, 1.0);
    println!("  100,000 rules: {many:.2}");
}

pub fn explain() {
    println!("\nthe pause of --explain (s a GiB)");
    // The smallest blocks go to the fast bins, in a random order.
    for (size, mebibytes) in [(5000, 1024), (5000, 10240), (200, 1024), (24, 768)] {
        let mut target = Gated::start(&format!("@big-glibc arenas {mebibytes} {size}"));
        target.advance();
        let per_gibibyte = (0..3).map(|_| {
            let report = sh(&format!("mem-leak --explain -f json -p {}", target.pid())).report();
            let process = report.process(target.pid());
            assert_eq!(process["parts"][0]["kind"], "heap_free");
            process["paused_s"].as_f64().unwrap() * f64::from(1 << 30)
                / number(&process["rss_bytes"]) as f64
        });
        at_most(
            &format!("{mebibytes} MiB in blocks of {size} bytes"),
            median(per_gibibyte.collect()),
            1.0,
        );
    }
}
