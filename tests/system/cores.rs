//! `mem-leak --explain --core`, on the kernel's cores.

use crate::common::dumped::{assert_same_holders, held};
use crate::common::*;
use nix::sys::signal::Signal;
use serde_json::Value;

/// The path of the core of a workload that has done its scenario, and what was said of it alive.
fn dump(dir: &tempfile::TempDir, scenario: &str, filter: &str) -> (String, Value) {
    let core = path_in(dir, "core");
    crate::set("kernel/core_pattern", &core);
    crate::set("kernel/core_uses_pid", "0");
    let shell = "sh -c 'ulimit -c unlimited; exec $0 $1'";
    let mut target = Gated::start(&format!("{shell} @dumped-glibc {scenario}"));
    target.advance();
    let pid = target.pid();
    let live = sh(&format!("mem-leak --explain --pause -f json -p {pid}")).report();
    std::fs::write(format!("/proc/{pid}/coredump_filter"), filter).unwrap();
    target.0.signal(Signal::SIGABRT);
    target.0.finish();
    crate::set("kernel/core_pattern", "core");
    (core, live.process(pid).clone())
}

fn explain(core: &str) -> Outcome {
    sh(&format!("mem-leak --explain -f json --core {core}"))
}

#[test]
fn a_kernels_core_gives_the_live_answer_and_a_part_of_it_is_marked() {
    let dir = scratch();
    let (core, live) = dump(&dir, "blank", "0x33");
    let report = explain(&core).report();
    let process = &report["processes"][0];
    assert_same_holders(process, &live);
    assert!(held(process, "variable", "zeros") >= 6 << 20, "{process}");
    for name in ["zeros", "untouched"] {
        assert_eq!(
            held(process, "variable", name),
            held(&live, "variable", name)
        );
    }

    let file = std::fs::File::options().write(true).open(&core).unwrap();
    file.set_len(file.metadata().unwrap().len() - (100 << 10))
        .unwrap();
    let report = explain(&core).report();
    let process = &report["processes"][0];
    assert!(report.warns("cut short"), "{report:?}");
    assert!(
        process["holders"].is_null() || held(process, "lost", "") == 0,
        "{process}"
    );
}

#[test]
fn what_a_core_leaves_out_gets_no_block_called_lost() {
    let dir = scratch();
    let report = explain(&dump(&dir, "secret", "0x33").0).report();
    let process = &report["processes"][0];
    assert!(
        report.warns("MADV_DONTDUMP") && held(process, "lost", "") == 0,
        "{report:?}"
    );
    assert!(number(&process["unplaced_bytes"]) >= 4 << 20);

    explain(&dump(&dir, "holders", "0x10").0).fails(1, "coredump_filter");
}
