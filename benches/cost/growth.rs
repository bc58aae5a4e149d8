//! Costs that could grow with the target: its threads, libraries, mappings and processes.

use crate::common::*;
use crate::overhead::nanoseconds;
use crate::race::{at_most, median, race};

fn run(tool: &str, scenario: &str) -> f64 {
    let tool = if tool.is_empty() {
        String::new()
    } else {
        format!("{tool} -o /dev/null --")
    };
    nanoseconds(&sh(&format!("{tool} @load-glibc {scenario}")).ok())
}

fn typical(tool: &str, scenario: &str) -> f64 {
    median([(); 5].map(|()| run(tool, scenario)).into())
}

pub fn size_of_target() {
    let dir = scratch();
    for index in 0..2000 {
        std::fs::copy(
            workload("plugin-a.so"),
            path_in(&dir, &format!("{index}.so")),
        )
        .unwrap();
    }
    let folder = dir.path().display();
    println!("\nthe cost of each new thread or library, by how many there are (µs)");
    for tool in ["", "malloc-stacks", "mem-leak"] {
        let each = |scenario: String| typical(tool, &scenario) / 1e3;
        let [few_threads, many_threads] =
            [400, 4000].map(|count| each(format!("idle_threads 1 {count}")));
        let [few, many] = [200, 2000].map(|count| each(format!("libraries 1 {count} {folder} 0")));
        let among_mappings = each(format!("libraries 1 20 {folder} 60000"));
        println!(
            "  {:<14}threads: {few_threads:.0} of 400, {many_threads:.0} of 4,000; libraries: \
             {few:.0} of 200, {many:.0} of 2,000, {among_mappings:.0} among 60,000 mappings",
            if tool.is_empty() { "untraced" } else { tool }
        );
        if !tool.is_empty() {
            at_most(
                "a thread's cost at 4,000 against 400",
                many_threads / few_threads,
                1.5,
            );
            at_most("a library's cost at 2,000 against 200", many / few, 1.5);
            at_most(
                "a dlopen among 60,000 mappings, in ms,",
                among_mappings / 1e3,
                10.0,
            );
        }
    }
}

pub fn processes() {
    let spawn = |tool| move || run(tool, "spawn 1 200") / 1e3;
    let [whole, stacks, leak, _] = race(
        "a fork and exec",
        "µs",
        11,
        [
            ("untraced", &spawn("")),
            ("malloc-stacks", &spawn("malloc-stacks")),
            ("mem-leak", &spawn("mem-leak")),
            ("mem-leak --in-process", &spawn("mem-leak --in-process")),
        ],
    );
    at_most(
        "malloc-stacks against untraced",
        stacks.with(&whole, |added, whole| 1.0 + added / whole),
        1.5,
    );
    at_most(
        "the ms under mem-leak",
        leak.with(&whole, |added, whole| (added + whole) / 1e3),
        4.0,
    );

    let beside =
        |tool, workers: u32| move || run(tool, &format!("beside_workers 1 20000 {workers}"));
    race(
        "malloc and free beside idle workers",
        "ns a pair",
        5,
        [
            ("untraced", &beside("", 0)),
            ("mem-leak, alone", &beside("mem-leak", 0)),
            ("mem-leak, beside 400", &beside("mem-leak", 400)),
            (
                "counting calls, beside 400",
                &beside("malloc-stacks --source calls", 400),
            ),
        ],
    );
}
