//! `mem-leak --explain`.

mod advice;
mod frameless;
mod kinds;
mod machine;
mod paths;
mod python;
mod releases;
mod slabs;
mod unreadable;

use crate::common::*;
use serde_json::Value;

const MIB: u64 = 1 << 20;

/// A workload that has done its scenario.
fn big(line: &str) -> Gated {
    let mut target = Gated::of(&mut on_small_pages(line));
    target.advance();
    target
}

/// Its parts must add up to the kernel's own figure.
fn explain(pid: u32, options: &str) -> Value {
    let mut process = Value::Null;
    let mut rss = 0;
    // Some machines take idle pages of files back at any time.
    until("no pages are reclaimed meanwhile", || {
        let before = kernels_rss(pid);
        let report = sh(&format!("mem-leak --explain -f json -p {pid} {options}")).report();
        process = report.process(pid).clone();
        rss = kernels_rss(pid);
        rss >= before
    });
    let parts: u64 = list(&process["parts"])
        .iter()
        .map(|part| number(&part["bytes"]))
        .sum();
    assert_eq!(parts, number(&process["rss_bytes"]));
    assert_near(parts, rss, 1);
    for part in list(&process["parts"]) {
        let [private, pss, all] =
            ["private_bytes", "pss_bytes", "bytes"].map(|name| number(&part[name]));
        assert!(private <= pss && pss <= all, "{part}");
    }
    process
}

fn kernels_rss(pid: u32) -> u64 {
    kernels_sum(pid, "Rss")
}

fn kernels_sum(pid: u32, field: &str) -> u64 {
    let rollup = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    1024 * rollup
        .split(&format!("\n{field}:"))
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse::<u64>()
        .unwrap()
}

fn named<'a>(process: &'a Value, kind: &str, name: &str) -> &'a Value {
    let part = list(&process["parts"])
        .iter()
        .find(|part| part["kind"] == kind && part["name"] == name);
    part.unwrap_or_else(|| panic!("no {kind} of {name}: {process}"))
}

#[track_caller]
fn assert_cause(process: &Value, words: &str) {
    assert!(
        process["cause"].as_str().unwrap().contains(words),
        "{process}"
    );
}

#[test]
fn the_arenas_agree_with_mallinfo() {
    // The small blocks end up in the fast bins and the threads' caches, where they are marked as in
    // use.
    for (program, size, options) in [
        ("glibc", 5000, ""),
        ("glibc", 100, ""),
        ("stripped", 600, "--no-hold"),
    ] {
        let target = big(&format!("@big-{program} arenas 320 {size}"));
        let process = explain(target.pid(), options);
        let stated = target.finish().stderr;
        let stated: Vec<u64> = stated
            .split_whitespace()
            .filter_map(|word| word.parse().ok())
            .collect();
        assert_near(bytes_of(&process, "heap_used"), stated[0], 5);
        assert_near(bytes_of(&process, "heap_free"), stated[1], 1);
        assert_eq!(process["heaps"][0]["arenas"], 5);
        assert_near(
            number(&process["blocks"][0]["count"]),
            320 * MIB / size / 100,
            2,
        );
        let next = process["next"].as_str().unwrap();
        assert!(
            next.contains("MALLOC_ARENA_MAX") && next.contains("malloc_trim"),
            "{next}"
        );
        assert_eq!(process["paused_s"].is_null(), options == "--no-hold");
    }
}

#[test]
fn each_kind_of_memory_is_a_part_and_none_is_brought_in() {
    for options in ["", "--no-hold"] {
        let target = big("@big-glibc everything");
        until("it waits", || {
            proc_field(target.pid(), "State").starts_with('S')
        });
        let sizes = || (kernels_rss(target.pid()), kibibytes(target.pid(), "VmPTE"));
        let before = sizes();
        let process = explain(target.pid(), options);
        assert_eq!(sizes(), before);
        for (kind, mebibytes) in [
            ("heap_used", 40),
            ("stacks", 24),
            ("shared", 24),
            ("anonymous", 12),
        ] {
            // Transparent huge pages can round each of them up.
            let found = bytes_of(&process, kind) / MIB;
            assert!(
                (mebibytes..mebibytes * 3 / 2 + 1).contains(&found),
                "{found} MiB of {kind}: {process}"
            );
        }
        // The block that has only been read is the larger, but all its pages are the kernel's page
        // of zeros.
        assert_eq!(process["blocks"][0]["count"], 2, "{process}");
        let names: Vec<_> = list(&process["parts"])
            .iter()
            .map(|part| part["name"].as_str().unwrap())
            .collect();
        assert!(
            names.iter().any(|it| it.ends_with("/libc.so.6"))
                && names.iter().any(|it| it.contains("memfd:frames"))
        );
        target.finish();
    }
}

#[test]
fn blocks_are_told_by_size_and_class_and_none_of_their_data_is_shown() {
    for program in ["glibc", "stripped", "no-rtti"] {
        let target = big(&format!("@big-{program} objects"));
        let process = explain(target.pid(), "");
        let groups = list(&process["blocks"]).iter().map(|it| {
            (
                it["type"].as_str(),
                number(&it["size"]),
                number(&it["count"]),
            )
        });
        let expected = [
            (Some("shop::Order"), 200, 100_000),
            (Some("shop::Box<long>"), 200, 30_000),
            (None, 200, 20_000),
        ];
        assert_eq!(groups.take(3).collect::<Vec<_>>(), expected, "{program}");

        let text = sh(&format!("mem-leak --explain -p {}", target.pid()))
            .ok()
            .stdout;
        assert!(
            text.contains("--min-size 185 --max-size 200") && text.contains("shop::Order"),
            "{text}"
        );
        assert!(
            ![text, process.to_string()]
                .iter()
                .any(|it| it.contains("secret") || it.contains("constant"))
        );
        target.finish();
    }
}

#[test]
fn pages_that_a_fork_has_left_shared_stay_so() {
    let mut target = big("@big-glibc forked");
    assert!(bytes_of(&explain(target.pid(), ""), "heap_used") > 60 * MIB);
    let tool = tracer(&format!("mem-leak --unreachable -p {}", target.pid()));
    target.advance();
    tool.interrupt().ok();
    let own = kernels_sum(target.pid(), "Private_Dirty");
    assert!(own < 8 * MIB, "{own}");
}

#[test]
fn fast_bins_can_be_trimmed_and_a_block_can_span_mappings() {
    let target = big("@big-glibc awkward");
    let process = explain(target.pid(), "");
    assert!(
        number(&process["heaps"][0]["returnable_bytes"]) > 20 * MIB,
        "{process}"
    );
    assert!(
        list(&process["blocks"])
            .iter()
            .any(|it| number(&it["bytes"]) > 400 * MIB && number(&it["resident_bytes"]) < 5 * MIB)
    );
}

#[test]
fn aligned_blocks_have_their_own_size_and_class() {
    let target = big("@big-glibc aligned");
    let process = explain(target.pid(), "");
    let [tables, grown, ..] = list(&process["blocks"]) else {
        panic!("{process}")
    };
    assert!(
        tables["count"] == 20 && tables["type"].to_string().contains("Table"),
        "{process}"
    );
    assert_eq!(number(&grown["size"]) / MIB, 3, "{process}");
}

#[test]
fn a_memfd_is_shared_memory_however_it_is_mapped() {
    let target = big("@big-glibc privately");
    assert!(bytes_of(&explain(target.pid(), ""), "shared") >= 16 * MIB);
}

#[test]
fn a_foreign_heap_is_not_split() {
    let snmalloc = workload("fetched/crates-snmalloc.so");
    let target = big(&format!("env LD_PRELOAD={snmalloc} @big-glibc objects"));
    let process = explain(target.pid(), "");
    assert_eq!(
        bytes_of(&process, "heap_used") + bytes_of(&process, "heap_free"),
        0
    );
    assert!(
        process["heaps"].to_string().contains("only glibc's")
            && bytes_of(&process, "anonymous") > 9 * MIB,
        "{process}"
    );
}

/// The program keeps all its blocks, and has overwritten the header of one.
#[test]
fn damage_to_a_heap_is_left_unplaced_and_is_not_called_lost() {
    let target = big("@big-glibc damaged");
    let process = explain(target.pid(), "");
    assert_near(bytes_of(&process, "heap_used"), 10_000 * 1008, 1);
    assert!(number(&process["unplaced_bytes"]) >= 1000, "{process}");
    let mut holders = list(&process["holders"]).iter();
    assert!(holders.all(|holder| holder["kind"] != "lost"), "{process}");
}

#[test]
fn a_page_that_the_kernel_is_moving_is_not_taken_for_one_in_swap() {
    let mut target = Gated::start("@big-glibc moving");
    target.advance();
    moving::assert_heap_is_split_each_time(target.pid(), if emulated() { 2 } else { 15 });
}

#[test]
fn it_needs_no_privileges_beyond_the_targets_own() {
    let dir = scratch();
    let copy = |from: &str, name: &str| {
        std::fs::copy(from, path_in(&dir, name))
            .map(|_| path_in(&dir, name))
            .unwrap()
    };
    let tool = copy(env!("CARGO_BIN_EXE_mem-leak"), "tool");
    let program = copy(&workload("big-glibc"), "explained-big");
    let as_nobody = |line: &str| {
        let mut command = command(line);
        std::os::unix::process::CommandExt::uid(&mut command, 65534);
        std::os::unix::process::CommandExt::gid(&mut command, 65534);
        command
    };
    let mut target = Gated::of(&mut as_nobody(&format!("{program} objects")));
    target.advance();
    let report = run(&mut as_nobody(&format!(
        "{tool} --explain -f json --name explained-big"
    )))
    .report();
    assert_eq!(
        report.process(target.pid())["blocks"][0]["type"],
        "shop::Order"
    );

    let ours = big("@big-glibc stacks");
    run(&mut as_nobody(&format!(
        "{tool} --explain -p {}",
        ours.pid()
    )))
    .fails(1, "needs root");
}

#[test]
fn what_cannot_be_explained_is_refused() {
    sh("mem-leak --explain --pause").fails(2, "pauses nothing");
    sh("mem-leak --explain -p 1 -f prometheus").fails(2, "no prometheus output");
    sh("mem-leak --explain --name nobody-has-it").fails(1, "nothing to explain");
    sh("mem-leak --explain -p 1 --unreachable").fails(2, "cannot be used with");
}

/// Every field that the first release wrote is still there, and has the same type.
#[test]
fn the_fields_of_schema_1_are_kept() {
    fn check(old: &Value, new: &Value, path: &str) {
        match old {
            Value::Object(fields) => {
                for (name, field) in fields {
                    check(
                        field,
                        new.get(name)
                            .unwrap_or_else(|| panic!("{path}.{name} has gone")),
                        name,
                    );
                }
            }
            Value::Array(items) => items
                .iter()
                .take(1)
                .for_each(|item| check(item, &new[0], path)),
            _ => assert_eq!(
                std::mem::discriminant(old),
                std::mem::discriminant(new),
                "{path}"
            ),
        }
    }
    let old: Value =
        serde_json::from_str(include_str!("../fixtures/explained/schema-1.json")).unwrap();
    let target = big("@big-glibc objects");
    let new = sh(&format!("mem-leak --explain -f json -p {}", target.pid())).report();
    check(&old, &new.0, "");
    assert_eq!(
        [&old["schema"], &old["tool"]],
        [&new["schema"], &new["tool"]]
    );
}
