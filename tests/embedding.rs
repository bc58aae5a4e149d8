//! `LeakCheck` inside a program whose allocator is not safe across a fork. It needs root.

mod common;

use common::*;
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The process that has made the first allocation. A child inherits this by a fork, and loses it by
/// an exec.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Stands for an allocator whose lock another thread held at the fork. That would hang the child,
/// and this ends it.
struct UnsafeAcrossFork;

// SAFETY: the work is left to the system's allocator.
unsafe impl GlobalAlloc for UnsafeAcrossFork {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let own = std::process::id();
        if OWNER
            .compare_exchange(0, own, Relaxed, Relaxed)
            .is_err_and(|owner| owner != own)
        {
            std::process::abort();
        }
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: UnsafeAcrossFork = UnsafeAcrossFork;

#[test]
fn the_ptracer_runs_nothing_in_a_copy_of_the_host() {
    let mut target = Gated::start("@elusive waits_then_leaks");
    target.advance();
    let check = memtap::LeakCheck::attach_in_process(target.pid()).unwrap();
    target.advance();
    let report = check.finish().unwrap();
    assert_eq!(
        (report.bytes(), report.count(), patched_bytes(target.pid())),
        (3000, 3, 0),
        "{report}"
    );
    target.finish();
}

#[test]
fn the_ptracer_still_learns_when_a_wait_would_have_ended() {
    let mut target = Gated::start("@elusive times_out 2");
    target.release();
    let pid = target.pid();
    until("the threads have started", || {
        proc_field(pid, "Threads") != "1"
    });
    let mut checks = 0;
    while proc_field(pid, "Threads") != "1" {
        checks += 1;
        assert!(checks < 40);
        memtap::LeakCheck::attach_in_process(pid)
            .unwrap()
            .finish()
            .unwrap();
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    target.finish();
}

#[test]
fn the_variable_alone_makes_no_ptracer() {
    let outcome = run(command("mem-leak --version").env("MEMTAP_PTRACER", "1000 false")).ok();
    assert!(outcome.stdout.contains(env!("CARGO_PKG_VERSION")));
}
