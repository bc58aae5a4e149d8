//! What it costs to know the line of each page that the kernel allocates, and when it is freed.

use crate::common::*;
use crate::overhead::{memtap, nanoseconds, untraced, with_tracefs};
use crate::race::{at_most, race};

const ROUNDS: usize = 21;
const PAGES: u64 = 200_000;
/// perf writes 8 KiB of stack for each page, and its buffer has to hold them all.
const PAGES_FOR_PERF: u64 = 12_800;
/// The workload leaves its last portion allocated.
const PAGES_LEFT: u64 = 64;

/// perf takes a stack only where a page is allocated, as mem-leak does. The time that it would then
/// need to unwind them is not counted.
fn perf(data: &str) -> f64 {
    let outcome = with_tracefs(&format!(
        "perf record --call-graph dwarf -m 128M -o {data} -e kmem:mm_page_alloc \
         -e kmem:mm_page_free/call-graph=no/ -- {} spool 1 {PAGES_FOR_PERF}",
        workload("load-glibc")
    ))
    .finish()
    .ok();
    let written = std::fs::metadata(data).unwrap().len();
    assert!(written > PAGES_FOR_PERF * 8192, "{}", outcome.stderr);
    std::fs::remove_file(data).unwrap();
    nanoseconds(&outcome)
}

pub fn with_both_stacks() {
    let dir = scratch();
    let data = path_in(&dir, "perf.data");
    let work = format!("@load-glibc spool 1 {PAGES}");
    let ours = || {
        memtap("mem-leak --kernel --buffer-size 32M", &work, |report| {
            let stacks = report.through("spool_pages").into_iter();
            let shared = sum(stacks.filter(|stack| stack["kind"] == "shared"));
            assert_eq!(shared.0, PAGES_LEFT * page_size());
        })
    };
    let [_, ours, peer] = race(
        "a page allocated and freed, with the kernel's stack and the process's",
        "ns a page",
        ROUNDS,
        [
            ("untraced", &|| untraced(&work)),
            ("mem-leak --kernel", &ours),
            ("perf record --call-graph dwarf", &|| perf(&data)),
        ],
    );
    at_most("mem-leak --kernel against perf", ours.over(&peer), 0.2);
}
