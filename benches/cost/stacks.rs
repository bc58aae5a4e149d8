//! How many stacks are whole on real programs, and how long starting and naming take.

use crate::common::*;
use crate::race::{at_least, at_most, median};
use std::process::Stdio;
use std::time::Instant;

pub fn completeness() {
    println!("\nallocator calls with a complete stack, from the first instruction (%)");
    let dir = scratch();
    let java = path_in(&dir, "Job.java");
    std::fs::write(
        &java,
        "class Job { public static void main(String[] a) { System.out.println(new \
         java.util.TreeSet<>(java.util.List.of(2, 1))); } }",
    )
    .unwrap();
    let runtimes = [
        (
            "node",
            "node -e 'let a = []; for (let i \
             = 0; i < 2e5; i++) a.push(JSON.stringify({i}), Buffer.alloc(i % 99))'"
                .into(),
        ),
        ("java", format!("java {java}")),
    ];
    for (name, line) in real_programs().into_iter().chain(runtimes) {
        let outcome = run(
            command(&format!("malloc-stacks --source calls -f json -- {line}")).current_dir(&dir),
        );
        if outcome.status == 127 {
            println!("  not measured: {name} is not installed");
            continue;
        }
        let report = outcome.report().lossless();
        let what = format!("{name}, of {} calls,", report.totals().1);
        let share = report.percent_complete();
        let is_generated = ["node", "java"].contains(&name);
        at_least(&what, share, if is_generated { 99.0 } else { 99.9 });
    }
}

fn seconds(work: impl Fn() -> Instant) -> f64 {
    median(
        (0..5)
            .map(|_| work())
            .zip(std::iter::repeat_with(Instant::now))
            .map(|(start, end)| (end - start).as_secs_f64())
            .collect(),
    )
}

pub fn start_and_naming() {
    println!("\nstarting and naming (s; median of 5)");
    for (name, line, library, limit) in [
        ("sqlite3", "sqlite3", "libsqlite3", 0.5),
        ("clang", "clang -fsyntax-only -x c -", "libLLVM", 3.0),
    ] {
        let target = Running::start(command(line).stdin(Stdio::piped()));
        until("it is loaded", || {
            std::fs::read_to_string(format!("/proc/{}/maps", target.pid()))
                .unwrap()
                .contains(library)
        });
        std::thread::sleep(std::time::Duration::from_millis(300));
        let times = (0..5).map(|_| {
            let start = Instant::now();
            let _tool = tracer(&format!("mem-leak -p {}", target.pid()));
            start.elapsed().as_secs_f64()
        });
        at_most(
            &format!("the time to the Tracing line for {name}"),
            median(times.collect()),
            limit,
        );
    }
    let dir = scratch();
    let naming = seconds(|| {
        let mut target = Gated::start("@heap-glibc paths 20000");
        let out = path_in(&dir, "out");
        let tool = tracer(&format!("mem-leak --exact -o {out} -p {}", target.pid()));
        target.advance();
        let start = Instant::now();
        tool.interrupt().ok();
        assert!(std::fs::metadata(out).unwrap().len() > 20_000 * 20 * 50);
        start
    });
    at_most(
        "the time from Ctrl-C to exit with 20,000 stacks",
        naming,
        2.0,
    );
}
