//! `--explain` with no target, and what a process holds outside its RSS. Other tests share the
//! machine, so these look only at their own workloads' holders.

use super::{MIB, assert_cause};
use crate::common::machine::*;
use crate::common::*;
use serde_json::Value;
use std::os::unix::process::CommandExt;

struct Hoard {
    scenario: String,
    part: &'static str,
    bytes: u64,
    /// Some words of the cause that `-p` gives.
    cause: &'static str,
}

fn hoards(dir: &tempfile::TempDir) -> Vec<Hoard> {
    let cpus = libbpf_rs::num_possible_cpus().unwrap() as u64;
    let per_cpu = 8u64.div_ceil(cpus);
    let hoard = |scenario: &str, part, bytes, cause| Hoard {
        scenario: scenario.into(),
        part,
        bytes,
        cause,
    };
    let inotify = format!("inotify {} 32 1000", dir.path().display());
    // With pages of some size, a message of 32 KiB and its header take one block of 64 KiB.
    let doubled_from = |page: u64| {
        if page_size() >= page {
            16 * MIB
        } else {
            8 * MIB
        }
    };
    vec![
        hoard("pipes 8", "pipes", 8 * MIB, "8 pipes"),
        hoard("tcp 8", "sockets", 8 * MIB, "TCP 127.0.0.1:"),
        hoard("udp 8", "sockets", doubled_from(16 << 10), "UDP 127.0.0.1:"),
        hoard("local 8", "sockets", doubled_from(64 << 10), "Unix, unread"),
        hoard("ring 8", "sockets", 8 * MIB, "ring"),
        hoard("page_tables 8", "page_tables", 8 * MIB, "page tables"),
        hoard("bpf_arrays 2 4", "vmalloc", 8 * MIB, "named hoard (2 maps)"),
        hoard(
            &format!("bpf_percpu 1 {per_cpu}"),
            "percpu",
            per_cpu * cpus * MIB,
            "hoard_percpu",
        ),
        hoard("memfd 8", "shared", 8 * MIB, "/memfd:hoard"),
        hoard("sysv 8", "shared", 8 * MIB, "System V segment"),
        hoard("epoll 40 1000", "slab", 40_000 * 192, "1000 descriptors"),
        hoard(&inotify, "slab", 32_000 * 256, "1000 unread events"),
    ]
}

/// What a process holds in the parts that only its descriptors lead to.
fn in_buffers(parts: &Value, pid: u32) -> u64 {
    let kinds = ["pipes", "sockets", "slab", "shared"];
    kinds
        .iter()
        .map(|kind| held_in(parts, kind, "pid", pid))
        .sum()
}

#[test]
fn each_hoard_is_found_in_its_process() {
    let dir = scratch();
    let hoards = hoards(&dir);
    let targets: Vec<Gated> = hoards.iter().map(|it| hoarder(&it.scenario)).collect();
    let controls = ["closed_epoll 10 1000", "drained_pipe 4"].map(hoarder);
    let threads = hoarder("threads 128");
    let forked = hoarder("processes 3 32");

    let machine = account("");
    let parts = &machine["machine"]["parts"];
    let pids: Vec<String> = targets.iter().map(|it| it.pid().to_string()).collect();
    let line = format!("mem-leak --explain --no-hold -f json -p {}", pids.join(","));
    let processes = sh(&line).report();
    for (hoard, target) in hoards.iter().zip(&targets) {
        println!("{}", hoard.scenario);
        let process = processes.process(target.pid());
        for parts in [parts, &process["kernel_parts"]] {
            assert_near(
                held_in(parts, hoard.part, "pid", target.pid()),
                hoard.bytes,
                10,
            );
        }
        assert_cause(process, hoard.cause);
    }
    for control in &controls {
        assert!(in_buffers(parts, control.pid()) < MIB);
    }
    // The stack and the variables of each are on top of its quarter.
    let share = held_in(parts, "processes", "pid", forked.pid());
    assert!((8 * MIB..14 * MIB).contains(&share), "{share}");
    let stacks = held_in(parts, "kernel_stacks", "pid", threads.pid());
    assert_eq!(stacks, 129 * page_size().max(16 << 10));
}

/// The kernel may reclaim these at any time, if seldom so soon. So there are several tries.
#[test]
fn negative_dentries_have_their_directory_and_a_deleted_file_its_process() {
    let is_found = |_| {
        let dir = scratch();
        let path = dir.path().display().to_string();
        hoarder(&format!("dentries {path} 12000")).finish();
        let log = path_in(&dir, "log");
        let keeper = hoarder(&format!("deleted {log} 4"));
        let report = account("");
        let parts = &report["machine"]["parts"];
        let found = [
            held_in(parts, "slab", "name", path),
            held_in(parts, "page_cache", "name", log),
            held_in(parts, "page_cache", "pid", keeper.pid()),
        ];
        println!("{found:?}");
        let expected = [12_000 * 192, 4 * MIB, 4 * MIB];
        let is_near =
            |(found, expected): (u64, u64)| (expected * 9 / 10..=expected).contains(&found);
        found.into_iter().zip(expected).all(is_near)
    };
    assert!((0..3).any(is_found));
}

#[test]
fn the_walks_find_each_steady_file_once_while_others_come_and_go() {
    const FILES: u64 = 3000;
    let dir = scratch();
    let mut churn = Gated::start(&format!("@churn around {} {FILES}", dir.path().display()));
    churn.advance();
    churn.release();
    let steady = format!("/proc/{}/root{}/steady", churn.pid(), dir.path().display());

    let cached = sh(&format!("mmfilepage --cached {steady} -f json")).report();
    let path_of = |file: &Value| file["path"].as_str().unwrap().to_string();
    let mut found: Vec<String> = list(&cached["files"]).iter().map(path_of).collect();
    let mut expected: Vec<String> = (0..FILES).map(|it| format!("{steady}/{it}")).collect();
    found.sort();
    expected.sort();
    assert!(
        found == expected,
        "{} files, {}",
        found.len(),
        cached["warnings"]
    );

    let report = account("");
    let held = held_in(&report["machine"]["parts"], "shared", "name", steady);
    assert_eq!(held, number(&cached["cached"]) * page_size());
}

#[test]
fn an_account_is_saved_compared_repeated_and_exported() {
    let dir = scratch();
    let saved = path_in(&dir, "series.json");
    let mut target = Gated::start("@hoards memfd 24");
    let tool = Running::start(&mut command(&format!(
        "mem-leak --explain -i 1h -o {saved}"
    )));
    let count = || {
        std::fs::read_to_string(&saved)
            .unwrap_or_default()
            .matches('\n')
            .count()
    };
    until("there is an account", || count() == 1);
    tool.signal(nix::sys::signal::Signal::SIGUSR1);
    until("there is another", || count() == 2);
    tool.interrupt().ok();

    target.advance();
    let later = account(&format!("--baseline {saved}"));
    let name = format!("/memfd:hoard, in pid {} (hoards)", target.pid());
    let changes = list(&part_of(&later["machine_change"], "shared")["children"]);
    let change = changes.iter().find(|it| it["name"] == name).unwrap();
    assert_eq!(number(&change["bytes"]), 24 * MIB);

    let options = "-f prometheus --label site=a";
    let page = sh(&format!("mem-leak --explain {options}")).ok().stdout;
    let parts = page
        .lines()
        .filter(|it| it.starts_with("memtap_machine_bytes{"));
    let values = parts.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
    assert_eq!(
        values.sum::<u64>(),
        number(&later["machine"]["total_bytes"])
    );
    assert!(page.contains("site=\"a\""), "{page}");
}

#[test]
fn without_bpf_there_is_what_proc_has_and_a_word_on_the_rest() {
    const NOBODY: u32 = 65534;
    let dir = scratch();
    // A copy that this process wrote could still be open in another test's child, and so be busy.
    let programs = [env!("CARGO_BIN_EXE_mem-leak").into(), workload("hoards")];
    sh(&format!(
        "cp {} {}",
        programs.join(" "),
        dir.path().display()
    ))
    .ok();
    let [tool, program] = ["mem-leak", "hoards"].map(|name| path_in(&dir, name));
    let tables = hoarder("page_tables 8");
    let segment = hoarder("sysv 8");
    let mut own = Gated::of(command(&format!("{program} memfd 4")).uid(NOBODY));
    own.advance();
    let report = run(command(&format!("{tool} --explain -f json")).uid(NOBODY)).report();
    let parts = &report["machine"]["parts"];
    assert_near(
        held_in(parts, "page_tables", "pid", tables.pid()),
        8 * MIB,
        10,
    );
    assert_eq!(held_in(parts, "shared", "pid", segment.pid()), 8 * MIB);
    assert_eq!(held_in(parts, "shared", "pid", own.pid()), 4 * MIB);
    assert!(report.warns("without BPF, pipes") && report.warns("slab's caches"));
}
