//! Explains `big.cpp`'s scenario `moving`, whose huge pages the kernel keeps splitting.

use super::*;

pub fn assert_heap_is_split_each_time(pid: u32, runs: u32) {
    let splits = || procfs::vmstat().unwrap()["thp_split_page"];
    let before = splits();
    for _ in 0..runs {
        let report = sh(&format!("mem-leak --explain -f json -p {pid}")).report();
        let process = report.process(pid);
        assert!(process["heaps"][0]["not_split"].is_null(), "{process}");
        assert_near(bytes_of(process, "heap_used"), 10_000 * 1008, 1);
    }
    assert!(splits() > before + 10, "no page was moved meanwhile");
}
