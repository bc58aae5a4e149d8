//! Memory that is not what it seems: given back, lent by the kernel, outside RSS, or shared since a
//! fork.

use super::*;
use std::os::unix::process::CommandExt;

#[test]
fn lazily_freed_pages_are_already_given_back() {
    let target = big("@big-glibc lazy");
    let process = explain(target.pid(), "");
    assert_near(bytes_of(&process, "lazy_free"), 48 * MIB, 5);
    assert_near(bytes_of(&process, "heap_used"), 8 * MIB, 5);
    assert_cause(&process, "already been given back");
}

#[test]
fn what_jemalloc_has_freed_lazily_is_not_its_free_memory() {
    let dir = scratch();
    let line = format!("@extents-jemalloc decayed {}", path_in(&dir, "allocated"));
    let options = "dirty_decay_ms:5,muzzy_decay_ms:-1,thp:never";
    let mut target = Gated::of(command(&line).env("MALLOC_CONF", options));
    target.advance();
    let process = explain(target.pid(), "");
    assert_near(
        number(&named(&process, "lazy_free", "jemalloc")["bytes"]),
        64 * MIB,
        5,
    );
    assert_near(bytes_of(&process, "heap_used"), 32 * MIB, 2);
    assert!(
        number(&named(&process, "heap_used", "jemalloc")["bytes"])
            > 8 * bytes_of(&process, "heap_free")
    );
}

#[test]
fn a_sockets_ring_is_no_file() {
    let target = big("@big-glibc ring");
    let process = explain(target.pid(), "");
    assert_eq!(bytes_of(&process, "device"), 16 * MIB, "{process}");
    assert_cause(&process, "a socket's ring");
    assert_cause(&process, "cannot reclaim");
}

#[test]
fn page_tables_can_be_the_cause() {
    let target = big("@big-glibc sparse");
    let process = explain(target.pid(), "");
    assert_near(number(&process["page_table_bytes"]), 16 * MIB, 5);
    assert_cause(&process, "is page tables");
}

/// The parent, and its child, which has yet to write to what they share.
fn forked_worker() -> (Gated, u32) {
    let parent = big("@big-glibc worker");
    let mut processes = procfs::process::all_processes().unwrap().flatten();
    let child = processes
        .find(|it| it.stat().is_ok_and(|stat| stat.ppid == parent.pid() as i32))
        .unwrap();
    (parent, child.pid as u32)
}

fn explain_without_sys_admin(pid: u32) -> Value {
    const CAP_SYS_ADMIN: libc::c_ulong = 21;
    let mut tool = command(&format!("mem-leak --explain -f json -p {pid}"));
    // SAFETY: prctl is async-signal-safe.
    unsafe {
        tool.pre_exec(|| {
            Ok(
                nix::errno::Errno::result(libc::prctl(libc::PR_CAPBSET_DROP, CAP_SYS_ADMIN))
                    .map(drop)?,
            )
        });
    }
    run(&mut tool).report().process(pid).clone()
}

#[test]
fn what_a_worker_has_copied_is_private() {
    let (mut parent, worker) = forked_worker();
    let heap_in_mebibytes = |process: &Value| {
        let heap = named(process, "heap_used", "glibc");
        ["bytes", "private_bytes", "pss_bytes"].map(|name| (number(&heap[name]) + MIB / 2) / MIB)
    };
    let before = explain(worker, "");
    assert_eq!(heap_in_mebibytes(&before), [32, 0, 16]);
    assert_cause(&before, "the rest is shared since a fork");
    // The block that has only been read takes no room, though it is in a mapping that is shared.
    let unprivileged = (!linux_is_older_than(6, 7)).then(|| explain_without_sys_admin(worker));
    for process in unprivileged.iter().chain([&before]) {
        let largest = list(&process["blocks"])
            .iter()
            .find(|group| number(&group["size"]) >= 64 * MIB)
            .unwrap();
        assert!(number(&largest["resident_bytes"]) < 3 * MIB, "{largest}");
    }

    parent.advance();
    let after = explain(worker, "");
    assert_eq!(heap_in_mebibytes(&after), [32, 32, 32]);
    assert_near(number(&after["pss_bytes"]), kernels_sum(worker, "Pss"), 5);
    assert_cause(&after, "It was forked");
}

#[test]
fn a_mapping_in_the_place_of_a_freed_block_is_not_free_memory() {
    let report = sh("mem-leak -f json -- @big-glibc remapped").report();
    let parts = &report["processes"][0]["unexplained"];
    assert!(
        number(&parts["freed_bytes"]) < MIB
            && number(&parts["other_bytes"]) >= 16 * MIB - uncounted_bytes(1),
        "{parts}"
    );
}

#[test]
fn what_a_worker_copies_is_growth_and_what_its_parent_is_left_with_is_not() {
    let (mut parent, worker) = forked_worker();
    let tool = tracer(&format!("mem-leak -f json -p {worker},{}", parent.pid()));
    parent.advance();
    let report = tool.interrupt().report();
    let process = report.process(worker);
    assert_near(number(&process["rss_growth_bytes"]), 32 * MIB, 2);
    assert_near(number(&process["unexplained"]["copied_bytes"]), 32 * MIB, 2);
    assert!(
        report.warns("is copies of pages that it had shared since a fork"),
        "{}",
        report["warnings"]
    );
    assert!(
        report.process(parent.pid())["rss_growth_bytes"]
            .as_i64()
            .unwrap()
            < MIB as i64,
        "{report:?}"
    );
}
