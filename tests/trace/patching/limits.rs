//! The stub respects a process's limits, and an attach that fails at any step leaves nothing
//! behind.

use super::{TOOL, assert_refused, at_work};
use crate::common::*;
use nix::sys::signal::Signal;

fn restricted(scenario: &str) -> Gated {
    at_work(&format!("@restricted-glibc {scenario}"))
}

#[track_caller]
fn assert_traced(target: Gated) {
    let locked = kibibytes(target.pid(), "VmLck");
    let tool = tracer(&format!("{TOOL} -p {}", target.pid()));
    assert_eq!(kibibytes(target.pid(), "VmLck"), locked);
    target.finish();
    assert_eq!(tool.finish().report().under("leaks"), (3000, 3));
}

#[test]
fn the_stub_takes_none_of_the_memory_that_may_be_locked() {
    assert_traced(restricted("locks_its_memory 5400"));
    assert_refused(restricted("locks_its_memory 600"), "", "RLIMIT_MEMLOCK");
    // Without munlock, the first limit is too low for the second mmap, and the second lets all the
    // calls succeed.
    assert_refused(
        restricted("locks_its_memory_for_good 5400"),
        "",
        "RLIMIT_MEMLOCK",
    );
    assert_refused(restricted("locks_its_memory_for_good 7980"), "", "munlock");
}

#[test]
fn the_stub_does_not_take_the_last_of_a_limit() {
    for (scenario, limit) in [
        ("has_little_address_space", "RLIMIT_AS"),
        ("has_little_data", "RLIMIT_DATA"),
    ] {
        assert_refused(restricted(&format!("{scenario} 2200")), "", limit);
        assert_traced(restricted(&format!("{scenario} 50000")));
    }
    assert_refused(restricted("has_no_descriptor_left"), "", "RLIMIT_NOFILE");
}

#[test]
fn a_failure_with_the_second_allocator_unmaps_the_first_stub() {
    let target = at_work("@restricted-jemalloc-static maps_nothing_near_its_libraries");
    let before = mappings(target.pid());
    let outcome = sh(&format!("{TOOL} -v -d 1ms -p {}", target.pid())).fails(1, "seccomp");
    assert!(
        outcome.stderr.contains("to map the stub"),
        "{}",
        outcome.stderr
    );
    assert_eq!(mappings(target.pid()), before);
    target.finish();
}

#[test]
fn a_failure_to_seal_the_stub_unmaps_it() {
    let target = at_work("@elusive waits_then_leaks");
    let before = mappings(target.pid());
    let outcome = sh(&format!(
        "@restricted-glibc runs_without_seals {TOOL} -v -d 1ms -p {}",
        target.pid()
    ));
    assert!(
        outcome
            .fails(1, "not permitted")
            .stderr
            .contains("to map the stub")
    );
    assert_eq!(mappings(target.pid()), before);
    assert_traced(target);
}

#[test]
fn a_static_program_with_no_spare_bytes_gets_the_stub_from_the_vdso_or_is_refused() {
    let target = at_work("@busy-cramped checks 1");
    let outcome = sh(&format!("{TOOL} -v -d 1ms -p {}", target.pid()));
    if cfg!(target_arch = "aarch64") {
        outcome.fails(1, "no spare bytes");
        assert_eq!((stubs(target.pid()), patched_bytes(target.pid())), (0, 0));
    } else {
        assert!(outcome.ok().stderr.contains("to patch it"));
    }
    target.finish();
}

#[test]
fn syscall_user_dispatch_catches_none_of_our_calls() {
    let target = restricted("catches_foreign_calls");
    // Older kernels do not tell from where a call would be let through.
    if linux_is_older_than(6, 4) {
        assert_refused(target, "", "syscall user dispatch");
    } else {
        assert_traced(target);
    }

    let target = restricted("catches_every_call");
    let before = mappings(target.pid());
    sh(&format!("{TOOL} -d 1ms -p {}", target.pid())).fails(1, "syscall user dispatch");
    assert_eq!(mappings(target.pid()), before);
    target.0.signal(Signal::SIGUSR1);
    target.finish();
}
