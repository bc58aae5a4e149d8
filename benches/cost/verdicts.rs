//! What `--unreachable` misses, and what suppressions cost.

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
