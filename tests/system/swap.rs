//! Targets that have their memory in swap.

use crate::common::*;
use procfs::process::{MMPermissions, MMapPath};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

struct Swap {
    file: String,
    _dir: tempfile::TempDir,
}

impl Swap {
    fn on() -> Self {
        assert!(
            in_guest(),
            "this test turns swap on; run it with scripts/test-guests"
        );
        let dir = scratch();
        let file = path_in(&dir, "swap");
        std::fs::write(&file, vec![0; 128 << 20]).unwrap();
        sh(&format!("busybox mkswap {file}")).ok();
        sh(&format!("busybox swapon {file}")).ok();
        Self { file, _dir: dir }
    }
}

impl Drop for Swap {
    fn drop(&mut self) {
        sh(&format!("busybox swapoff {}", self.file));
    }
}

/// Sends all the memory that the process can write to swap.
fn page_out(pid: u32) {
    page_out_of(pid, |_| true);
}

fn page_out_of(pid: u32, is_wanted: impl Fn(&MMapPath) -> bool) {
    // A new page cannot be paged out while it is in another CPU's batch. This empties those first.
    crate::set("vm/compact_memory", "1");
    // SAFETY: no pointers.
    let pidfd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
    assert!(pidfd >= 0);
    // SAFETY: the descriptor is new.
    let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd as i32) };
    let is_private_data = MMPermissions::WRITE | MMPermissions::PRIVATE;
    for mapping in mappings(pid) {
        if mapping.perms.contains(is_private_data) && is_wanted(&mapping.pathname) {
            let (start, end) = mapping.address;
            let range = [start, end - start];
            let (call, advice) = (libc::SYS_process_madvise, libc::MADV_PAGEOUT);
            // SAFETY: the kernel only reads the range.
            unsafe { libc::syscall(call, pidfd.as_raw_fd(), &range, 1, advice, 0) };
        }
    }
    assert!(kibibytes(pid, "VmSwap") > 0);
}

#[test]
fn a_process_that_is_in_swap_is_traced_and_its_pointers_there_count() {
    let _swap = Swap::on();
    for allocator in ["glibc", "jemalloc", "tcmalloc", "mimalloc"] {
        let mut target = Gated::start(&format!("@reach-{allocator} verdicts"));
        let pid = target.pid();
        page_out(pid);
        let tool = tracer(&format!("mem-leak --unreachable -f json -p {pid}"));
        target.advance();
        page_out(pid);
        let report = tool.interrupt().report().lossless();
        let lost = [24, 101, 102, 103, 104, 105, 106, 107];
        assert_eq!(report.totals(), (lost.iter().sum(), 8), "{allocator}");
        assert_eq!(report.under("lose"), report.totals());
        target.finish();
    }
}

#[test]
fn the_record_of_a_slab_keeps_no_block_though_it_is_in_swap() {
    let _swap = Swap::on();
    let folder = workload("fetched/glibc-sid");
    let library = workload("fetched/sid-mimalloc.so");
    let loader = format!("{folder}/ld-linux.so --library-path {folder} --preload {library}");
    let mut target = Gated::start(&format!("{loader} @known lost_firsts"));
    let pid = target.pid();
    let tool = tracer(&format!("mem-leak --unreachable -f json -p {pid}"));
    target.advance();
    page_out(pid);
    let report = tool.interrupt().report();
    assert_eq!(report.under("lose"), ((32 << 20) - 2048, 14));
}

#[test]
fn an_explanation_leaves_a_heap_in_swap_and_calls_none_of_it_lost() {
    let _swap = Swap::on();
    let mut target = Gated::of(&mut on_small_pages("@big-glibc damaged"));
    target.advance();
    let pid = target.pid();
    page_out(pid);
    let swapped = 1024 * kibibytes(pid, "VmSwap");
    assert!(swapped > 9_000_000, "{swapped}");

    let report = sh(&format!("mem-leak --explain -f json -p {pid}")).report();
    let process = report.process(pid);
    assert_near(number(&process["swap_bytes"]), swapped, 1);
    assert_near(1024 * kibibytes(pid, "VmSwap"), swapped, 1);
    let reason = process["heaps"][0]["not_split"].as_str();
    assert!(reason.is_some_and(|it| it.contains("swap")), "{process}");
    let mut holders = process["holders"].as_array().into_iter().flatten();
    assert!(holders.all(|holder| holder["kind"] != "lost"), "{process}");
    let cause = process["cause"].as_str();
    assert!(cause.is_some_and(|it| it.contains("swap")), "{process}");
    target.finish();
}

#[test]
fn an_allocator_whose_variables_are_in_swap_is_not_called_unknown() {
    let _swap = Swap::on();
    for allocator in ["jemalloc", "tcmalloc", "mimalloc", "musl"] {
        let mut target = Gated::start(&format!("@slabs-{allocator} scattered"));
        target.advance();
        let pid = target.pid();
        page_out(pid);
        let report = sh(&format!("mem-leak --explain -f json -p {pid}")).report();
        let heaps = list(&report.process(pid)["heaps"]);
        assert_eq!(heaps[0]["allocator"], allocator, "{heaps:?}");
        let reason = heaps[0]["not_split"].as_str();
        assert!(reason.is_some_and(|it| it.contains("swap")), "{heaps:?}");
        assert!(allocator != "musl" || heaps.len() == 1, "{heaps:?}");
    }
}

#[test]
fn a_page_that_is_being_moved_is_told_from_those_in_swap() {
    let _swap = Swap::on();
    let mut target = Gated::start("@big-glibc moving");
    let pid = target.pid();
    target.advance();
    page_out_of(pid, |path| *path == MMapPath::Stack);
    moving::assert_heap_is_split_each_time(pid, 8);
}
