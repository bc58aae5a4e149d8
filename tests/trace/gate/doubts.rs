//! A gate does not vouch for a block that only a doubtful word keeps.

use super::GATE;
use crate::common::*;

#[test]
fn a_block_that_only_a_vector_register_keeps_is_no_pass() {
    let mut target = Gated::start("@verdict-glibc in_a_vector");
    let tool = tracer(&format!("{GATE} -f json -p {}", target.pid()));
    target.advance();
    let traced = tool
        .interrupt()
        .fails(1, "805 bytes, chiefly from hidden_block, may have leaked");
    target.finish();
    let report = &traced.reports()[0];
    assert_eq!(
        (report.totals(), sum(list(&report["doubtful"]))),
        ((0, 0), (805, 1))
    );

    // The doubt is saved, and counts only as far as a leak would.
    let dir = scratch();
    let saved = path_in(&dir, "saved.json");
    let rules = path_in(&dir, "rules");
    std::fs::write(&saved, &traced.stdout).unwrap();
    std::fs::write(&rules, "leak:hidden_block\n").unwrap();
    let judge = |options: &str| sh(&format!("mem-leak --input {saved} {options}"));
    judge("--fail-over 804").fails(1, "may have leaked");
    judge("--fail-over 805").ok();
    judge(&format!("--fail-over 0 --suppress {rules}")).ok();
    judge(&format!("--fail-over 0 --baseline {saved}")).ok();
}

#[test]
fn no_constant_or_instruction_keeps_what_is_lost() {
    let line = "mem-leak --unreachable --mmap -f json -- @verdict-glibc looks_like_constants";
    let report = sh(line).report();
    assert_eq!(report.under("map_chosen_place"), (page_size(), 1));
}

#[test]
fn a_clean_program_raises_no_doubt() {
    for library in ["", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"] {
        let line = format!("mem-leak --unreachable -f json -- env LD_PRELOAD={library} ls /");
        let outcome = sh(&format!("{line} -d")).ok();
        let report = Report::parse(outcome.stdout.lines().last().unwrap());
        assert!(report["doubtful"].is_null(), "{library}: {}", report.0);
    }
}

#[test]
fn no_old_pointer_in_a_new_block_hides_a_leak_of_a_started_command() {
    for library in ["", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"] {
        for scenario in ["leaks", "leaks_behind_its_own_pointer"] {
            let program = format!("env LD_PRELOAD={library} @linked {scenario}");
            let report = sh(&format!("mem-leak --unreachable -f json -- {program}")).report();
            assert_eq!(report.under("hidden_by_link"), (208, 1), "{program}");
        }
    }
}

#[test]
fn a_leak_behind_a_link_in_a_first_word_is_no_pass() {
    let old = workload("fetched/glibc-bullseye");
    for start in [
        "env LD_PRELOAD=libtcmalloc_minimal.so.4",
        "env LD_PRELOAD=libmimalloc.so.2",
        &format!("{old}/ld-linux.so --library-path {old}"),
    ] {
        let judge = |scenario| attached_midway(GATE, &format!("{start} @linked {scenario}"));
        judge("leaks").fails(1, "208 bytes, chiefly from hidden_by_link, may have leaked");
        judge("is_clean").ok();
    }
}
