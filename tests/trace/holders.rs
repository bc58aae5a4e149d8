//! Who holds a heap, against what the workload has built and what LeakSanitizer finds.
//! `MEMTAP_SEEDS=200` tries more heaps.

mod programs;

use crate::common::*;
use serde_json::Value;

const ALLOCATORS: [&str; 5] = ["glibc", "jemalloc", "tcmalloc", "mimalloc", "musl"];
/// What the scenario `moving` loses.
const LOST_BLOCKS: u64 = 1000;

fn built(line: &str) -> Gated {
    let mut target = Gated::start(line);
    target.advance();
    target
}

fn explain(target: &Gated, options: &str) -> Value {
    let pid = target.pid();
    let line = format!("mem-leak --explain -f json -p {pid} {options}");
    sh(&line).report().process(pid).clone()
}

fn total(values: &Value, is_wanted: impl Fn(&Value) -> bool, field: &str) -> u64 {
    let wanted = list(values).iter().filter(|it| is_wanted(it));
    wanted.map(|it| number(&it[field])).sum()
}

/// Of the holders of this kind whose name starts so.
fn held(process: &Value, kind: &str, name: &str, field: &str) -> u64 {
    let is_wanted =
        |it: &Value| it["kind"] == kind && it["name"].as_str().unwrap().starts_with(name);
    total(&process["holders"], is_wanted, field)
}

fn in_use(process: &Value) -> u64 {
    total(&process["parts"], |it| it["kind"] == "heap_used", "bytes")
}

struct Built {
    kind: String,
    name: String,
    usable_bytes: u64,
    count: u64,
}

fn mixed(program: &str, seed: u64) -> (Gated, Vec<Built>) {
    let dir = scratch();
    let file = path_in(&dir, "truth");
    let target = built(&format!("{program} mixed {seed} {file}"));
    let parse = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        Built {
            kind: words[0].into(),
            name: words[1].into(),
            usable_bytes: words[2].parse().unwrap(),
            count: words[4].parse().unwrap(),
        }
    };
    let truth = std::fs::read_to_string(file).unwrap();
    (target, truth.lines().map(parse).collect())
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("MEMTAP_SEEDS").map_or(3, |it| it.parse().unwrap())
}

#[track_caller]
fn assert_as_built(process: &Value, truth: &[Built], what: &str) {
    assert_eq!(truth.len(), 7);
    for Built {
        kind,
        name,
        usable_bytes,
        count,
    } in truth
    {
        // musl alone does not count its rounding, of up to a quarter, as usable.
        let rounding = if what.starts_with("musl") {
            usable_bytes / 4
        } else {
            0
        };
        for (field, expected, more) in [("bytes", usable_bytes, rounding), ("count", count, 0)] {
            let found = held(process, kind, name, field);
            assert!(
                (expected - expected / 20..=expected + expected / 20 + more).contains(&found),
                "{what}: {name} has {field} {found}, not {expected}: {:#}",
                process["holders"]
            );
        }
    }
    let placed = total(&process["holders"], |_| true, "bytes");
    assert_eq!(
        placed + number(&process["unplaced_bytes"]),
        in_use(process),
        "{what}"
    );
    assert!(placed >= in_use(process) / 1000 * 999, "{what}");
}

#[test]
fn each_owner_has_what_it_was_given_whatever_points_into_that() {
    for (first, allocator) in (0..).step_by(1000).zip(ALLOCATORS) {
        // There its frames and its thread-local variables have no names.
        if allocator == "musl" && cfg!(target_arch = "aarch64") {
            continue;
        }
        for seed in seeds().map(|seed| first + seed) {
            let (target, truth) = mixed(&format!("@owners-{allocator}"), seed);
            assert_as_built(
                &explain(&target, ""),
                &truth,
                &format!("{allocator} {seed}"),
            );
        }
    }
}

#[test]
fn a_still_picture_of_a_static_program_has_the_same() {
    let (target, truth) = mixed("@owners-static", 7);
    assert_as_built(&explain(&target, "--pause"), &truth, "--pause");
}

#[test]
fn lost_bytes_are_those_of_leak_sanitizer() {
    for seed in seeds() {
        let (target, _) = mixed("@owners-glibc", seed);
        let lost = held(&explain(&target, ""), "lost", "", "bytes");
        let judged = sh(&format!("@owners-lsan mixed {seed} /dev/null")).stderr;
        let summary = judged.split("SUMMARY: LeakSanitizer: ").nth(1).unwrap();
        assert_near(lost, summary.split(' ').next().unwrap().parse().unwrap(), 5);
    }
}

#[test]
fn with_no_symbols_a_variable_is_a_module_and_an_offset() {
    let (target, truth) = mixed("@owners-unnamed", 1);
    let process = explain(&target, "");
    let symbols = std::fs::read(workload("owners-glibc")).unwrap();
    let symbols = object::File::parse(&*symbols).unwrap();
    let accounts = object::Object::symbol_by_name(&symbols, "accounts").unwrap();
    let name = format!(
        "owners-unnamed+{:#x}",
        object::ObjectSymbol::address(&accounts)
    );
    assert_near(
        held(&process, "variable", &name, "count"),
        truth[0].count,
        1,
    );
}

#[test]
fn a_program_that_keeps_moving_its_pointers_loses_only_what_it_has_lost() {
    for allocator in ALLOCATORS {
        for how in ["arrays", "lists", "everything", "replace"] {
            // The workload keeps a processor busy, so the others get just one way each.
            if allocator != "glibc" && how != "replace" {
                continue;
            }
            let target = built(&format!("@owners-{allocator} moving {how}"));
            let process = explain(&target, "");
            let what = format!("{allocator} {how}: {:#}", process["holders"]);
            let lost = list(&process["holders"])
                .iter()
                .find(|it| it["kind"] == "lost")
                .expect(&what);
            let is_planted = |it: &Value| {
                it["block_size"].as_u64() >= Some(5000) && it["count"] == it["own_count"]
            };
            let planted = |field| total(&lost["children"], is_planted, field);
            assert!(
                (LOST_BLOCKS - 10..=LOST_BLOCKS).contains(&planted("count")),
                "{what}"
            );
            let others = number(&lost["bytes"]) - planted("bytes");
            assert!(others < in_use(&process) / 1000, "{what}");
        }
    }
}

#[test]
fn a_list_that_grows_at_its_head_stays_its_owners() {
    let process = explain(&built("@owners-glibc growing"), "");
    assert!(
        held(&process, "variable", "history", "count") >= 40_000,
        "{process:#}"
    );
}

#[test]
fn what_only_a_register_holds_is_not_lost() {
    let target = built("@owners-glibc in_register");
    until("its thread waits", || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", target.pid())).unwrap();
        threads.flatten().all(|it| {
            std::fs::read_to_string(it.path().join("stat"))
                .unwrap()
                .contains(") S ")
        })
    });
    // On arm64 the wait has saved the register, so the thread is left asleep, and is not unwound.
    let function = if cfg!(target_arch = "x86_64") {
        "wait_with_list"
    } else {
        ""
    };
    assert_eq!(
        held(&explain(&target, ""), "stack", function, "count"),
        10_000
    );
    let unheld = explain(&target, "--no-hold");
    assert_eq!(held(&unheld, "lost", "", "count"), 0);
}

#[test]
fn what_lies_beside_a_root_is_lost_and_what_is_in_unusual_memory_is_not() {
    let process = explain(&built("@owners-glibc corners"), "");
    let holders = &process["holders"];
    // A stale word on a stack can keep one of the list's blocks.
    assert_near(held(&process, "lost", "", "count"), 2001, 1);
    assert!(held(&process, "lost", "", "bytes") > 5 << 20, "{holders:#}");
    assert_eq!(
        held(&process, "mapping", "[shmem]", "count"),
        400,
        "{holders:#}"
    );
    assert_near(held(&process, "mapping", "unnamed", "count"), 600, 1);
}

#[test]
fn short_of_memory_it_gives_the_sizes_and_says_why() {
    let target = built("@owners-glibc large 200000 100 0");
    let line = format!(
        "mem-leak --explain -f json --max-memory 2M -p {}",
        target.pid()
    );
    let outcome = sh(&line).ok();
    assert!(
        outcome.stderr.contains("too many blocks or pointers for 2"),
        "{}",
        outcome.stderr
    );
    let process = outcome.report().process(target.pid()).clone();
    assert!(process["holders"].is_null());
    assert!(
        process["cause"]
            .as_str()
            .unwrap()
            .contains("100000 blocks of 104 bytes"),
        "{process:#}"
    );
}

#[test]
fn the_cause_names_the_holder() {
    let target = built("@owners-glibc large 80000 500 0");
    let process = explain(&target, "");
    let cause = process["cause"].as_str().unwrap();
    assert!(
        cause.starts_with("The variable registry (owners.c:"),
        "{cause}"
    );
    assert_eq!(held(&process, "variable", "registry", "count"), 40_001);
    assert_eq!(held(&process, "variable", "accounts", "count"), 20_000);
    assert_near(held(&process, "lost", "", "count"), 20_000, 1);
}

/// The blocks that a holder has, of all the stacks.
fn of_stacks(report: &Report, name: &str) -> u64 {
    let stacks = list(&report.0["stacks"])
        .iter()
        .filter(|it| it["holders"].is_array());
    stacks
        .map(|stack| total(&stack["holders"], |it| it["name"] == name, "count"))
        .sum()
}

#[test]
fn a_trace_gives_each_stack_the_holder_of_its_blocks() {
    let work = "@owners-glibc large 8000 100 0";
    let mut reports = vec![sh(&format!("mem-leak --holders -f json -- {work}")).report()];
    for options in ["", "--in-process --sample 1"] {
        let mut target = Gated::start(work);
        let tool = tracer(&format!(
            "mem-leak --holders -f json {options} -p {}",
            target.pid()
        ));
        target.advance();
        reports.push(tool.interrupt().report());
    }
    for report in &reports {
        assert_eq!(of_stacks(report, "registry"), 4001);
        assert_eq!(of_stacks(report, "accounts"), 2000);
        assert_near(of_stacks(report, "lost"), 2000, 1);
    }
    let screen = last_screen(&on_terminal(&format!(
        "mem-leak --holders -- {}",
        work.replace("@owners-glibc", &workload("owners-glibc"))
    )));
    assert!(screen.contains("% held by registry"), "{screen}");
}
