//! Tests that change the whole system. Only `scripts/test-guests` runs them.

mod common;
use common::*;

fn set(name: &str, value: &str) {
    assert!(in_guest(), "this test changes a sysctl; run it with scripts/test-guests");
    std::fs::write(format!("/proc/sys/{name}"), value).unwrap();
}

#[test]
fn hidden_kernel_symbols_give_addresses_and_the_reason() {
    set("kernel/kptr_restrict", "2");
    let outcome = sh("kmalloc-top -f json --only -- @pages-glibc pipes 10");
    set("kernel/kptr_restrict", "0");
    let report = outcome.report();
    let frame = &report.stacks()[0]["frames"][0];
    assert!(frame["function"].is_null() && frame["address"].as_str().unwrap().starts_with("0xffff"));
    assert!(report.warns("kptr_restrict"));
}

#[test]
fn dropped_caches_are_charged_to_whoever_drops_them() {
    let dir = scratch();
    std::fs::read(cold_file(&dir, "cached", 2000)).unwrap();
    let tool = tracer("mmfilepage -f json");
    set("vm/drop_caches", "1");
    assert!(number(&tool.interrupt().report().process(std::process::id())["cache_del"]) >= 2000);
}

#[test]
fn a_kernel_thread_has_no_heap() {
    assert!(in_guest(), "PID 2 is a kernel thread only outside containers; run this with scripts/test-guests");
    sh("mem-leak -p 2").fails(1, "is a kernel thread");
    sh("kmalloc-top -d 100ms -p 2").ok();
}
