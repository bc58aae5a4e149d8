//! The account of a machine that nothing else is using, and the holders of a cgroup.

use crate::common::machine::*;
use crate::common::*;
use crate::{in_cgroup, set};

const MIB: u64 = 1 << 20;

/// A hoard that went uncounted would be in `unknown`, and one that was counted twice would come off
/// `free`.
#[test]
fn little_is_unknown_and_nothing_is_counted_twice() {
    assert!(in_guest(), "run this with scripts/test-guests");
    // An earlier test may have left the kernel's huge page of zeros, which can be 32 MiB.
    set("vm/drop_caches", "2");
    let scenarios = [
        "pipes 256",
        "tcp 24",
        "udp 24",
        "local 24",
        "bpf_percpu 4 4",
        "threads 500",
    ];
    let hoarders = scenarios.map(hoarder);
    let free = <procfs::Meminfo as procfs::Current>::current()
        .unwrap()
        .mem_free;
    let report = account("");
    let machine = &report["machine"];
    let bytes = |kind| number(&part_of(&machine["parts"], kind)["bytes"]);
    let in_use = number(&machine["total_bytes"]) - bytes("free");
    assert!(bytes("unknown") < in_use / 50, "{machine}");
    assert!(bytes("free") > free - 16 * MIB, "{machine}");
    let pipes = held_in(&machine["parts"], "pipes", "pid", hoarders[0].pid());
    assert_eq!(pipes, 256 * MIB);
}

#[test]
fn a_cgroup_has_the_holders_and_the_files_that_it_is_charged_for() {
    let files = scratch();
    let half = 2 * MIB / page_size();
    let shared = cold_file(&files, "shared", half as usize);
    std::fs::read(&shared).unwrap();
    let append = format!("head -c {} /dev/zero >>{shared}", 2 * MIB);
    let program = format!("{append} && exec {} pipes 16", workload("hoards"));
    let (dir, line) = in_cgroup("hoarding", &program);
    let mut target = Gated::start(&line);
    target.advance();

    let report = sh(&format!("mem-leak --explain -f json --cgroup {dir}")).report();
    let parts = &report["cgroup"]["kernel_parts"];
    assert_eq!(held_in(parts, "pipes", "pid", target.pid()), 16 * MIB);
    assert_eq!(held_in(parts, "page_cache", "name", &*shared), 2 * MIB);
    let cause = report["cgroup_advice"]["cause"].as_str().unwrap();
    assert!(cause.contains("16 pipes"), "{cause}");

    let cached = sh(&format!(
        "mmfilepage --cached {shared} --cgroup {dir} -f json"
    ))
    .report();
    assert_eq!(number(&cached["cached"]), half);
}
