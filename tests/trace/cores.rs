//! `mem-leak --explain --core`, on gcore's cores. tests/system has the kernel's.

use crate::common::dumped::{assert_same_holders, held};
use crate::common::*;
use serde_json::Value;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::CommandExt;

/// The path of the core of a workload that has done its scenario, and what was said of it alive.
fn dump(dir: &tempfile::TempDir, line: &str) -> (String, Value) {
    // Each further arena would add 64 MiB of zeros.
    let mut target = Gated::of(command(line).env("MALLOC_ARENA_MAX", "1"));
    target.advance();
    let pid = target.pid();
    let live = sh(&format!("mem-leak --explain --pause -f json -p {pid}")).report();
    (gcore(dir, pid), live.process(pid).clone())
}

fn gcore(dir: &tempfile::TempDir, pid: u32) -> String {
    let core = path_in(dir, "core");
    sh(&format!(
        "gdb -nx -batch -readnever -p {pid} -ex 'gcore {core}'"
    ))
    .ok();
    core
}

fn explain(core: &str, options: &str) -> Outcome {
    sh(&format!(
        "mem-leak --explain -f json --core {core} {options}"
    ))
}

#[test]
fn a_core_gives_anyone_the_live_answer() {
    for allocator in ["glibc", "jemalloc"] {
        let dir = scratch();
        let [tool, program] = ["tool", "program"].map(|name| path_in(&dir, name));
        std::fs::copy(env!("CARGO_BIN_EXE_mem-leak"), &tool).unwrap();
        std::fs::copy(workload(&format!("dumped-{allocator}")), &program).unwrap();
        let (core, live) = dump(&dir, &format!("{program} holders"));
        std::fs::set_permissions(&core, PermissionsExt::from_mode(0o644)).unwrap();
        let mut as_nobody = command(&format!("{tool} --explain -f json --core {core}"));
        let report = run(as_nobody.uid(65534).gid(65534)).report();
        assert_same_holders(&report["processes"][0], &live);
        assert!(list(&report["warnings"]).is_empty(), "{report:?}");
    }
}

#[test]
fn only_the_program_that_ran_gives_names() {
    let [dir, elsewhere] = [scratch(), scratch()];
    let program = path_in(&dir, "program");
    sh(&format!("cp @dumped-glibc {program}")).ok();
    let (core, live) = dump(&dir, &format!("{program} holders"));
    let root = elsewhere.path().display();
    sh(&format!("cp --parents {program} {root}")).ok();
    sh(&format!(
        "cp --remove-destination @dumped-jemalloc {program}"
    ))
    .ok();

    let report = explain(&core, "").report();
    assert!(report.warns(&format!("{program} (build id")), "{report:?}");
    let process = &report["processes"][0];
    assert_eq!(held(process, "variable", "orders"), 0);
    assert!(
        held(process, "lost", "").abs_diff(4 << 20) < 100 << 10,
        "{process}"
    );

    let report = explain(&core, &format!("--sysroot {root}")).report();
    assert_same_holders(&report["processes"][0], &live);
}

#[test]
fn pages_of_zeros_are_owned_up_to() {
    let dir = scratch();
    let (core, _) = dump(&dir, "@dumped-glibc blank");
    let report = explain(&core, "").report();
    let warning = report["warnings"][0].as_str().unwrap();
    let mebibytes = warning
        .strip_prefix("a further ")
        .unwrap()
        .split_once(" MiB");
    let mebibytes: f64 = mebibytes.unwrap().0.parse().unwrap();
    assert!((10.7..11.3).contains(&mebibytes), "{warning}");
}

#[test]
fn what_epoll_may_hold_is_owned_up_to() {
    let dir = scratch();
    let target = Running::start(&mut command("@dumped-glibc polling")).wait_for("polling");
    let pid = target.pid();
    until("it waits", || proc_field(pid, "State").starts_with('S'));
    let report = explain(&gcore(&dir, pid), "").report();
    assert!(report.warns("used epoll"), "{report:?}");
}

#[test]
fn what_is_no_whole_core_is_refused_with_its_cure() {
    let dir = scratch();
    let (core, _) = dump(&dir, "@dumped-glibc secret");
    let other = path_in(&dir, "other");
    let refused = |make: &str, message: &str| {
        sh(&format!("sh -c '{make} <{core} >{other}'")).ok();
        explain(&other, "").fails(1, message);
    };
    refused("head -c 0", "it is empty");
    refused("head -c 100", "cut short");
    refused("head -c 1M", "cut short at 1.0 MiB of");
    refused("tail -c 1M", "not a core file");
    refused("gzip -1", &format!("`gzip -dc {other} > unpacked.core`"));
    for (magic, program) in [
        (&b"\x28\xb5\x2f\xfd.."[..], "zstd"),
        (b"\xfd7zXZ\0", "xz"),
        (b"\x04\x22\x4d\x18..", "lz4"),
    ] {
        std::fs::write(&other, magic).unwrap();
        explain(&other, "").fails(1, &format!("`{program} -dc"));
    }
    explain("@dumped-glibc", "").fails(1, "a program or a library");
    explain("/dev/zero", "").fails(1, "not a regular file");

    let (machine, name) = if cfg!(target_arch = "x86_64") {
        (183, "arm64")
    } else {
        (62, "x86-64")
    };
    let file = std::fs::File::options().write(true).open(&core).unwrap();
    file.write_all_at(&[machine], 18).unwrap();
    explain(&core, "").fails(1, &format!("from an {name} machine"));
}
