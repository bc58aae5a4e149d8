//! `mem-leak --explain` on heaps of jemalloc, against jemalloc's own counts.

use crate::common::*;
use serde_json::Value;

const MIB: u64 = 1 << 20;

#[derive(Debug)]
struct Heap {
    used: u64,
    free: u64,
    bookkeeping: u64,
}

fn explain(options: &str, pid: u32) -> Heap {
    let output = sh(&format!("mem-leak --explain {options} -f json -p {pid}"))
        .ok()
        .stdout;
    let report: Value = serde_json::from_str(&output).unwrap();
    let process = &report["processes"][0];
    assert_eq!(process["pid"], pid);
    let parts = process["parts"].as_array().unwrap();
    let bytes = |part: &Value| part["bytes"].as_u64().unwrap();
    assert_near(
        parts.iter().map(bytes).sum(),
        process["rss_bytes"].as_u64().unwrap(),
        1,
    );
    let sum = |kind: &str, name: &str| {
        parts
            .iter()
            .filter(|part| part["kind"] == kind && part["name"] == name)
            .map(bytes)
            .sum()
    };
    let heap = Heap {
        used: sum("heap_used", "jemalloc"),
        free: sum("heap_free", "jemalloc"),
        bookkeeping: sum("anonymous", "jemalloc's bookkeeping"),
    };
    assert!(heap.used > 0 && heap.bookkeeping > 0, "{output}");
    heap
}

/// The heap of a scenario of extents.c, and the bytes that jemalloc says are allocated.
fn heap_of(program: &str, scenario: &str, malloc_conf: &str, options: &str) -> (Heap, u64) {
    let dir = scratch();
    let file = path_in(&dir, "allocated");
    let start = if malloc_conf.contains("thp") {
        command
    } else {
        on_small_pages
    };
    let line = format!("@{program} {scenario} {file} 128");
    let mut target = Gated::of(start(&line).env("MALLOC_CONF", malloc_conf));
    target.advance();
    let line = std::fs::read_to_string(file).unwrap();
    let (pid, allocated) = line.split_once(' ').unwrap();
    let heap = explain(options, pid.parse().unwrap());
    target.advance();
    target.finish();
    (heap, allocated.parse().unwrap())
}

#[track_caller]
fn check_fragmented(program: &str, scenario: &str, malloc_conf: &str, options: &str) {
    let (heap, allocated) = heap_of(program, scenario, malloc_conf, options);
    assert_near(heap.used, allocated, 1);
    assert!(heap.free > heap.used / 2, "{heap:?}");
}

#[test]
fn many_threads_and_arenas_in_a_library_and_in_a_stripped_program() {
    for program in ["extents-jemalloc", "extents-jemalloc-static"] {
        check_fragmented(program, "fragmented", "narenas:16", "");
    }
}

#[test]
fn options_that_change_the_heap() {
    for malloc_conf in [
        "thp:always,metadata_thp:always",
        "retain:false",
        "tcache:false",
        "narenas:1",
    ] {
        check_fragmented("extents-jemalloc", "fragmented", malloc_conf, "");
    }
}

#[test]
fn a_process_that_is_not_held() {
    check_fragmented("extents-jemalloc", "fragmented", "", "--no-hold");
}

#[test]
fn a_forked_child() {
    check_fragmented("extents-jemalloc", "forked", "", "");
}

#[test]
fn blocks_in_the_caches_of_threads_are_free() {
    let (heap, allocated) = heap_of("extents-jemalloc", "cached", "", "");
    assert!(
        allocated > 8 * MIB,
        "the caches hold only {allocated} bytes"
    );
    assert!(heap.used < 2 * MIB && heap.free > 8 * MIB, "{heap:?}");
}

#[test]
fn dirty_extents_are_free_and_untouched_pages_do_not_count() {
    let (heap, _) = heap_of(
        "extents-jemalloc",
        "large",
        "dirty_decay_ms:-1,thp:never",
        "",
    );
    assert_near(heap.used, 32 * MIB, 1);
    // Each block has one of jemalloc's pages to spare, and on arm64 those are of 64 KiB.
    assert_near(heap.free, 64 * MIB, 3);
}

#[test]
fn redis_after_three_keys_of_every_four_are_deleted() {
    let redis = Redis::start();
    let ask = |request: &str| {
        sh(&format!(
            "redis-cli -h 127.0.0.1 -p {} {request}",
            redis.port
        ))
        .ok()
        .stdout
    };
    ask(
        r#"eval "for i = 1, 200000 do redis.call('set', 'key' .. i, string.rep('x', 100 + i % 301)) end" 0"#,
    );
    ask(r#"eval "for i = 1, 200000 do if i % 4 > 0 then redis.call('del', 'key' .. i) end end" 0"#);
    assert_eq!(ask("dbsize").trim(), "50000");
    // The server shrinks its table and takes its allocator's figures on a timer.
    until("jemalloc's parts agree with the server", || {
        let heap = explain("", redis.server.pid());
        let info = ask("info memory");
        let allocated = info
            .lines()
            .find_map(|line| line.strip_prefix("allocator_allocated:"))
            .unwrap();
        let allocated: u64 = allocated.trim().parse().unwrap();
        heap.used.abs_diff(allocated) * 10 <= allocated && heap.free > heap.used
    });
}
