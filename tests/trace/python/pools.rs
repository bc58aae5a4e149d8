//! The small objects in pymalloc's pools.

use super::{at_line, scenario};
use crate::common::*;
use nix::sys::signal::Signal;
use std::os::unix::fs::FileExt;

fn trace(options: &str, target: &Gated) -> Running {
    default_tracer(&format!("mem-leak -f json {options} -p {}", target.pid()))
}

/// How many pointers in the process's tables of functions lead into a stub. That lies at a low address,
/// so a number or a short string can look like one. But that is not among other such pointers, or
/// else it is a constant that the file has too.
fn pointers_to_stubs(pid: u32) -> usize {
    use procfs::process::{MMPermissions, MMapPath};
    let all = mappings(pid);
    let path_has = |map: &procfs::process::MemoryMap, text| matches!(&map.pathname, MMapPath::Path(path) if path.to_string_lossy().contains(text));
    let stubs: Vec<_> = all.iter().filter(|it| path_has(it, "memtap")).collect();
    let code: Vec<_> = (all
        .iter()
        .filter(|it| it.perms.contains(MMPermissions::EXECUTE)))
    .collect();
    let is_in = |maps: &[&procfs::process::MemoryMap], word| {
        (maps.iter()).any(|it| (it.address.0..it.address.1).contains(&word))
    };
    let memory = std::fs::File::open(format!("/proc/{pid}/mem")).unwrap();
    let mut count = 0;
    for map in all.iter().filter(|it| path_has(it, "python3")) {
        if !map.perms.contains(MMPermissions::WRITE) {
            continue;
        }
        let (start, end) = map.address;
        let words_of = |bytes: &[u8]| -> Vec<u64> {
            (bytes.as_chunks().0.iter().map(|it| u64::from_ne_bytes(*it))).collect()
        };
        let mut bytes = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut bytes, start).unwrap();
        let words = words_of(&bytes);
        // The file may end before the mapping does.
        bytes.fill(0);
        let file = std::fs::File::open(format!("/proc/{pid}/map_files/{start:x}-{end:x}"));
        assert!(file.unwrap().read_at(&mut bytes, map.offset).unwrap() > 0);
        let originals = words_of(&bytes);
        let is_entry = |index: &usize| {
            let [before, word, after] = [index - 1, *index, index + 1].map(|it| words[it]);
            let is_in_table = is_in(&code, before) || is_in(&code, after);
            is_in(&stubs, word) && word != originals[*index] && is_in_table
        };
        count += (1..words.len() - 1).filter(is_entry).count();
    }
    count
}

#[test]
fn a_quiet_process_gets_the_stub_and_is_left_as_it_was() {
    let mut target = Gated::start(&scenario("small_objects"));
    let tool = trace("", &target);
    assert_eq!(pointers_to_stubs(target.pid()), 8);
    target.advance();
    let outcome = tool.interrupt();
    assert!(
        outcome.stderr.contains("gets the stub"),
        "{}",
        outcome.stderr
    );
    let report = outcome.report().lossless();
    assert!(!report.warns("pools"), "{}", report["warnings"]);
    // A tuple of two is 56 bytes, or 64 from Python 3.14. There are at least 500 samples.
    assert_near(at_line(&report, "small_objects").0, 300_000 * 60, 40);
    assert_eq!(pointers_to_stubs(target.pid()), 0);
    assert_eq!(patched_bytes(target.pid()), 0);
    target.finish();
}

#[test]
fn free_lists_do_not_move_the_blame() {
    let target = Gated::start(&scenario("recycled"));
    let tool = trace("--sample 1k", &target);
    let printed = target.finish().stderr;
    let report = tool.finish().report().lossless();
    let sizes: Vec<u64> = (printed.split_whitespace().map(|it| it.parse().unwrap())).collect();
    let marks = ["floats", "tuples", "lists", "dicts", "grown"];
    assert_eq!(sizes.len(), marks.len());
    for (mark, bytes) in marks.into_iter().zip(sizes) {
        assert_near(at_line(&report, mark).0, bytes, 25);
    }
    assert!(at_line(&report, "garbage").0 < 20_000);
}

#[test]
fn probes_write_nothing_and_warn() {
    let mut target = Gated::start(&scenario("small_objects"));
    let tool = trace("--probes", &target);
    target.advance();
    assert_eq!(stubs(target.pid()), 0);
    assert!(tool.interrupt().report().warns("pools of its own"));
    target.finish();
}

#[test]
fn what_a_killed_tool_leaves_is_taken_over_or_restored() {
    let mut target = Gated::start(&scenario("small_objects"));
    let pid = target.pid();
    for _ in 0..2 {
        let tool = trace("", &target);
        tool.signal(Signal::SIGKILL);
        tool.finish();
        until("it is let go", || proc_field(pid, "TracerPid") == "0");
        assert_eq!(pointers_to_stubs(pid), 8);
    }
    target.advance();
    sh(&format!("mem-leak --restore -p {pid}")).ok();
    assert_eq!(pointers_to_stubs(pid), 0);
    assert_eq!(patched_bytes(pid), 0);
    target.finish();
}

#[test]
fn tracemalloc_can_start_during_a_trace_and_stop_after_it() {
    let mut target = Gated::start(&scenario("profiled"));
    let tool = trace("", &target);
    target.advance();
    tool.interrupt().report().lossless();
    assert_eq!(patched_bytes(target.pid()), 0);
    // The tables are tracemalloc's now, so another trace leaves them alone.
    assert!(trace("", &target).interrupt().report().warns("pools"));
    target.finish();
}
