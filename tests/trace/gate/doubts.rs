//! A gate does not vouch for a block that only a doubtful word keeps.

use super::GATE;
use crate::common::*;

#[test]
fn a_leak_behind_an_allocators_first_link_is_no_pass() {
    for allocator in ["tcmalloc", "mimalloc"] {
        let program = format!("@verdict-{allocator} first_link");
        sh(&format!("{GATE} -- {program}")).fails(
            1,
            "3400 bytes, chiefly from makes_the_leak, may have leaked",
        );
        sh(&format!("{GATE} -- {program} wiped")).fails(3, "3400 bytes are reported");
    }
    sh(&format!("{GATE} -- @verdict-glibc first_link")).fails(3, "3400 bytes are reported");
}

#[test]
fn a_doubt_is_saved_and_counts_only_as_far_as_a_leak_would() {
    let dir = scratch();
    let saved = path_in(&dir, "saved.json");
    let rules = path_in(&dir, "rules");
    let traced = sh("mem-leak --unreachable -f json -- @verdict-tcmalloc first_link");
    std::fs::write(&saved, &traced.stdout).unwrap();
    std::fs::write(&rules, "leak:makes_the_leak\n").unwrap();
    let report = traced.report();
    assert_eq!(
        (report.totals(), sum(list(&report["doubtful"]))),
        ((0, 0), (3400, 2))
    );
    let judge = |options: &str| sh(&format!("mem-leak --input {saved} {options}"));
    judge("--fail-over 3399").fails(1, "may have leaked");
    judge("--fail-over 3400").ok();
    judge(&format!("--fail-over 0 --suppress {rules}")).ok();
    judge(&format!("--fail-over 0 --baseline {saved}")).ok();
}

#[test]
fn a_block_that_only_a_vector_register_keeps_is_no_pass() {
    let mut target = Gated::start("@verdict-glibc in_a_vector");
    let tool = tracer(&format!("{GATE} -p {}", target.pid()));
    target.advance();
    tool.interrupt()
        .fails(1, "805 bytes, chiefly from hidden_block, may have leaked");
    target.finish();
}
