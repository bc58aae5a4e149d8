//! Page faults under settings of the whole system.

use crate::common::*;

fn set(path: &str, value: &str) {
    assert!(
        in_guest(),
        "this test changes {path}; run it with scripts/test-guests"
    );
    std::fs::write(path, value).unwrap();
}

fn trace(scenario: &str) -> Report {
    attached(
        "malloc-stacks --source faults -f json",
        &format!("@faulting {scenario}"),
    )
    .report()
}

#[test]
fn a_page_of_hugetlbfs_weighs_its_size() {
    set("/proc/sys/vm/nr_hugepages", "2");
    let report = trace("reserved");
    set("/proc/sys/vm/nr_hugepages", "0");
    assert_eq!(
        report.under("fills_huge"),
        (2 * page_size() / 8 * page_size(), 2)
    );
}

#[test]
fn a_huge_page_of_a_smaller_size_weighs_that() {
    let huge_page = page_size() / 8 * page_size();
    // Before 6.8 there is only the one size.
    let sizes = if linux_is_older_than(6, 8) {
        vec![]
    } else {
        vec![4 * page_size(), 64 * page_size()]
    };
    let switch = |bytes: u64, state| {
        set(
            &format!(
                "/sys/kernel/mm/transparent_hugepage/hugepages-{}kB/enabled",
                bytes >> 10
            ),
            state,
        );
    };
    for &size in &sizes {
        switch(huge_page, "never");
        switch(size, "madvise");
        let moved = attached(
            "malloc-stacks --source faults -f json",
            "taskset 2 @faulting moves",
        );
        let reports = [trace("sizes"), moved.report()];
        switch(size, "never");
        switch(huge_page, "inherit");
        for report in reports {
            assert_eq!(
                report.under("fills_huge"),
                (4 * huge_page, 4 * huge_page / size)
            );
        }
    }
    assert_eq!(trace("sizes").under("fills_huge"), (4 * huge_page, 4));
}

#[test]
fn faults_are_seen_on_a_cpu_that_has_come_online() {
    let switch = |state| set("/sys/devices/system/cpu/cpu1/online", state);
    let counters = |tool: &Running| {
        let links = std::fs::read_dir(format!("/proc/{}/fd", tool.pid()))
            .unwrap()
            .flatten();
        let targets = links.filter_map(|link| std::fs::read_link(link.path()).ok());
        targets
            .filter(|target| target.ends_with("anon_inode:[perf_event]"))
            .count()
    };
    let mut target = Gated::start("@faulting small");
    switch("0");
    let tool = tracer(&format!(
        "malloc-stacks --source faults -f json -p {}",
        target.pid()
    ));
    let on_one_cpu = counters(&tool);
    switch("1");
    sh(&format!("taskset -p 2 {}", target.pid())).ok();
    until("the CPU has its counters", || {
        counters(&tool) == 2 * on_one_cpu
    });
    target.advance();
    assert_eq!(
        tool.interrupt().report().under("fills_small"),
        (100 * page_size(), 100)
    );
}

#[test]
fn a_fault_that_ends_in_a_signal_is_not_taken_for_another_processs_skipped_one() {
    let mut busy = Gated::start("taskset 1 @load-glibc touch 1 50000");
    let mut target = Gated::start("taskset 2 @faulting refused");
    let start = |tool| tracer(&format!("taskset 2 {tool} -f json -p {}", target.pid()));
    let tools = ["pfaults --summary", "malloc-stacks --source faults"].map(start);
    target.advance();
    crate::while_reading_a_map(|| busy.advance());
    for tool in tools {
        tool.interrupt().report().lossless();
    }
}
