//! Tests that change the whole system, or need a kernel that preempts. Only `scripts/test-guests`
//! runs them.

mod common;
#[path = "system/cores.rs"]
mod cores;
#[path = "system/faults.rs"]
mod faults;
#[path = "system/machine.rs"]
mod machine;
#[path = "system/stuck.rs"]
mod stuck;
#[path = "system/swap.rs"]
mod swap;

use common::*;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType, libbpf_sys};

fn set(name: &str, value: &str) {
    assert!(
        in_guest(),
        "this test changes a sysctl; run it with scripts/test-guests"
    );
    std::fs::write(format!("/proc/sys/{name}"), value).unwrap();
}

#[test]
fn hidden_kernel_symbols_give_addresses_and_the_reason() {
    set("kernel/kptr_restrict", "2");
    let outcome = sh("kmalloc-top -f json --only -- @pages-glibc pipes 10");
    set("kernel/kptr_restrict", "0");
    let report = outcome.report();
    let frame = &report.stacks()[0]["frames"][0];
    assert!(
        frame["function"].is_null() && frame["address"].as_str().unwrap().starts_with("0xffff")
    );
    assert!(report.warns("kptr_restrict"));
}

#[test]
fn kernel_stacks_that_a_sysctl_cuts_are_marked() {
    // The setting is locked until the programs of earlier tests are freed.
    let set_depth = |frames: &str| {
        assert!(
            in_guest(),
            "this test changes a sysctl; run it with scripts/test-guests"
        );
        until("the depth is set", || {
            std::fs::write("/proc/sys/kernel/perf_event_max_stack", frames).is_ok()
        });
    };
    set_depth("6");
    let outcomes = ["kmalloc-top", "malloc-stacks"]
        .map(|tool| attached(&format!("{tool} -f json"), "@pages-glibc gains"));
    set_depth("127");
    for report in outcomes.map(Outcome::report) {
        assert!(
            report.totals().1 > 0 && report.percent_complete() == 0.0,
            "{report:?}"
        );
    }
}

#[test]
fn a_cpu_that_comes_online_is_warned_of() {
    assert!(
        in_guest(),
        "this test takes a CPU offline; run it with scripts/test-guests"
    );
    let switch = |state| std::fs::write("/sys/devices/system/cpu/cpu1/online", state).unwrap();
    let target = Gated::start("@pages-glibc gains");
    let start = |tool| tracer(&format!("{tool} -p {}", target.pid()));
    let before = start("pfaults");
    switch("0");
    let during = start("malloc-stacks --source faults");
    switch("1");
    let after = start("pfaults");
    let logs = [before, during, after].map(|tool| tool.interrupt().ok().stderr);
    let warned = logs
        .each_ref()
        .map(|log| log.contains("1 CPUs came online"));
    assert_eq!(warned, [true, true, false], "{logs:?}");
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
    assert!(
        in_guest(),
        "PID 2 is a kernel thread only outside containers; run this with scripts/test-guests"
    );
    sh("mem-leak -p 2").fails(1, "is a kernel thread");
    sh("kmalloc-top -d 100ms -p 2").ok();
}

/// Keeps CPU 0 in the middle of reading a BPF map, when the kernel skips perf programs for whoever
/// preempts it.
fn while_reading_a_map(work: impl FnOnce() + Send) {
    let options = libbpf_sys::bpf_map_create_opts {
        sz: size_of::<libbpf_sys::bpf_map_create_opts>() as _,
        ..Default::default()
    };
    let map = MapHandle::create(MapType::Array, Some("busy"), 4, 1 << 16, 1, &options).unwrap();
    let mut value = vec![1; 1 << 16];
    std::thread::scope(|scope| {
        let work = scope.spawn(work);
        scope.spawn(move || {
            sh(&format!("taskset -p 1 {}", nix::unistd::gettid())).ok();
            while !work.is_finished() {
                assert!(map.lookup_into(&[0; 4], &mut value, MapFlags::ANY).unwrap());
            }
        });
    });
}

#[test]
fn a_skipped_fault_is_a_loss_only_to_the_process_that_took_it() {
    const FAULTS: u64 = 100_000;
    let [mut busy, idle] =
        [(); 2].map(|()| Gated::start(&format!("taskset 1 @load-glibc touch 1 {FAULTS}")));
    let tools =
        [&busy, &idle].map(|target| tracer(&format!("taskset 2 pfaults -p {}", target.pid())));
    while_reading_a_map(|| busy.advance());
    let [busy, idle] = tools.map(|tool| tool.interrupt().ok());
    let rows = busy.stdout.lines().count() as u64;
    let lost = warned_losses(&busy.stderr);
    assert!(
        rows < FAULTS - 1000 && rows + lost >= FAULTS,
        "{rows} rows: {}",
        busy.stderr
    );
    assert_eq!(warned_losses(&idle.stderr), 0, "{}", idle.stderr);
}

/// A new cgroup that counts memory, and a command line that runs `program` in it.
fn in_cgroup(name: &str, program: &str) -> (String, String) {
    assert!(
        in_guest(),
        "this test turns a cgroup controller on; run it with scripts/test-guests"
    );
    std::fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory").unwrap();
    let dir = format!("/sys/fs/cgroup/{name}");
    std::fs::create_dir_all(&dir).unwrap();
    let line = format!("sh -c 'echo $$ >{dir}/cgroup.procs && {program}'");
    (dir, line)
}

#[test]
fn a_process_that_dies_at_its_cgroups_limit_has_the_killer_and_the_stack_named() {
    let (dir, line) = in_cgroup(
        "limited",
        &format!("exec {} spike 200 0", workload("big-glibc")),
    );
    std::fs::write(format!("{dir}/memory.max"), "40M").unwrap();
    let target = Gated::start(&line);
    let tool = tracer(&format!("mem-leak -f json -p {}", target.pid()));
    assert_eq!(target.0.finish().status, -9);
    for outcome in [tool.finish(), sh(&format!("mem-leak -f json -- {line}"))] {
        let report = &outcome.reports()[0];
        assert!(
            report.warns("was ended by the OOM killer") && report.under("hoard()").0 > 30 << 20,
            "{outcome:?}"
        );
        assert_eq!(report["processes"][0]["ending"]["how"], "oom_killed");
    }
}

#[test]
fn all_of_a_cgroups_memory_is_accounted_for() {
    let files = scratch();
    let fill = format!(
        "cat {} >/dev/null",
        cold_file(&files, "cached", (20 << 20) / page_size() as usize)
    );
    let (dir, line) = in_cgroup(
        "explained",
        &format!("{fill} && exec {} everything", workload("big-glibc")),
    );
    let mut target = Gated::start(&line);
    target.advance();
    let report = sh(&format!("mem-leak --explain -f json --cgroup {dir}")).report();
    let parts = list(&report["cgroup"]["parts"]);
    let mebibytes = |kind: &str| {
        number(&parts.iter().find(|part| part["kind"] == kind).unwrap()["bytes"]) >> 20
    };
    let current: u64 = std::fs::read_to_string(format!("{dir}/memory.current"))
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    assert!(
        parts
            .iter()
            .map(|part| number(&part["bytes"]))
            .sum::<u64>()
            .abs_diff(current)
            < current / 100
    );
    let found = ["processes", "page_cache", "tmpfs", "other"].map(mebibytes);
    assert!(
        found[0] >= 75
            && (19..26).contains(&found[1])
            && (23..=24).contains(&found[2])
            && found[3] < 2,
        "{found:?}"
    );
    assert!(number(&report.process(target.pid())["rss_bytes"]) >= 100 << 20);
}
