//! The verdict of `--fail-over`.

mod blind_spots;
mod doubts;

use crate::common::*;
use nix::sys::signal::Signal;

const GATE: &str = "mem-leak --unreachable --fail-over 0";
const ALLOCATORS: [&str; 4] = ["glibc", "jemalloc", "tcmalloc", "mimalloc"];

fn lost(program: &str) -> (u64, u64) {
    sh(&format!("mem-leak --unreachable -f json -- {program}"))
        .report()
        .totals()
}

/// Attaches before the scenario, and judges at its next step.
fn lost_midway(program: &str) -> (u64, u64) {
    let mut target = Gated::start(program);
    let tool = tracer(&format!(
        "mem-leak --unreachable -f json -p {}",
        target.pid()
    ));
    target.advance();
    let totals = tool.interrupt().report().totals();
    target.finish();
    totals
}

#[test]
fn a_descendant_that_outlives_the_command_is_no_pass() {
    sh(&format!("{GATE} -- @verdict-glibc outlived 2000"))
        .fails(1, "still running when tracing ended");
    sh(&format!("{GATE} --wait-all -- @verdict-glibc outlived 300")).fails(3, "700 bytes");
    sh("mem-leak --wait-all -p 1").fails(2, "is for a command");
}

#[test]
fn a_name_that_no_process_had_is_no_pass() {
    sh("mem-leak --fail-over 0 --name nobody-has-it -d 100ms").fails(1, "no process was found");
}

#[test]
fn an_earlier_scan_is_no_pass_for_an_exit_that_was_missed() {
    let target = Gated::start("@arrays-glibc forgetful");
    let tool = tracer(&format!("{GATE} --max-hold 200ms -p {}", target.pid()));
    tool.signal(Signal::SIGUSR1);
    let tool = tool.wait_for("the report is empty");
    tool.signal(Signal::SIGSTOP);
    target.finish();
    tool.signal(Signal::SIGCONT);
    tool.finish()
        .fails(1, "could not be held and scanned at the end");
}

#[test]
fn a_trace_that_its_reader_cuts_short_is_no_pass() {
    let line = format!(
        "mem-leak --fail-over 1G -i 50ms -- {} swells 300 1000",
        workload("procession")
    );
    sh(&format!(
        "sh -c '{{ {line}; echo status $? >&2; }} | head -1'"
    ))
    .fails(0, "reader went")
    .fails(0, "status 1");
}

#[test]
fn a_stack_that_might_have_been_included_is_no_pass() {
    sh("mem-leak --fail-over 0 --include ^main$ --max-depth 2 -- @leaky")
        .fails(1, "stacks that are not whole");
    sh("mem-leak --fail-over 1M --include ^main$ --max-depth 2 -- @leaky").ok();
    sh("mem-leak --fail-over 0 --include nowhere -- @leaky").ok();
    sh("mem-leak --fail-over 0 --include nowhere --max-stacks 10 -- @heap-glibc paths 100")
        .fails(1, "not whole");
}

#[test]
fn an_old_link_in_a_block_that_is_in_use_holds_nothing() {
    assert_eq!(lost("@verdict-glibc old_link"), (1512, 1));
}

#[test]
fn records_that_look_like_free_chunks_are_not_taken_for_them() {
    for allocator in ALLOCATORS {
        assert_eq!(
            lost(&format!("@verdict-{allocator} records 50")),
            (0, 0),
            "{allocator}"
        );
    }
}

#[test]
fn shared_memory_is_read_without_bringing_it_in() {
    let mut target = Gated::start("@verdict-glibc in_unmapped_pages");
    let tool = tracer(&format!("{GATE} -f json -p {}", target.pid()));
    target.advance();
    assert_eq!(tool.interrupt().report().lossless().totals(), (0, 0));
    let smaps = std::fs::read_to_string(format!("/proc/{}/smaps", target.pid())).unwrap();
    let resident = smaps
        .split("memfd:table")
        .nth(1)
        .unwrap()
        .lines()
        .find(|line| line.starts_with("Rss:"));
    assert!(resident.unwrap().ends_with(" 0 kB"), "{resident:?}");
    target.finish();
}

#[test]
fn suspended_frames_are_roots_wherever_they_lie() {
    for scenario in [
        "carved",
        "fiber_in_main",
        "fiber_in_thread",
        "own_thread_stack",
    ] {
        assert_eq!(
            lost_midway(&format!("@verdict-glibc {scenario}")),
            (0, 0),
            "{scenario}"
        );
    }
}

#[test]
fn an_empty_array_is_held_by_its_end_and_an_allocators_own_block_is_no_leak() {
    for allocator in ALLOCATORS {
        assert_eq!(
            lost(&format!("@arrays-{allocator} empty")),
            (0, 0),
            "{allocator}"
        );
    }
}

#[test]
fn few_leaks_are_missed_in_an_old_heap_of_half_written_blocks() {
    for allocator in ALLOCATORS {
        let mut target = Gated::start(&format!("@verdict-{allocator} in_old_heap 50"));
        target.advance();
        let tool = tracer(&format!(
            "mem-leak --unreachable -f json -p {}",
            target.pid()
        ));
        target.advance();
        let report = tool.interrupt().report();
        let found = report.under("forget").1;
        assert!(
            found > 1900 && found == report.totals().1,
            "{allocator}: {found} of {:?}",
            report.totals()
        );
        target.finish();
    }
}

#[test]
fn the_allocators_own_frames_match_no_rule() {
    let dir = scratch();
    let rules = path_in(&dir, "rules");
    std::fs::write(
        &rules,
        "leak:libstdc++\nleak:^malloc$\nleak:operator new\nleak:libjemalloc\nleak:libmi\n",
    )
    .unwrap();
    for program in ["arrays-glibc", "arrays-jemalloc"] {
        sh(&format!(
            "{GATE} --suppress {rules} -- @{program} forgetful"
        ))
        .fails(3, "400 bytes");
    }
    sh(&format!(
        "mem-leak --fail-over 0 --suppress {rules} --include aligned -- @arrays-mimalloc \
         forgetful_aligned"
    ))
    .fails(3, "640 bytes");
}

#[test]
fn a_hidden_block_hides_what_it_leads_to_also_in_a_saved_report() {
    let dir = scratch();
    let rules = path_in(&dir, "rules");
    let saved = path_in(&dir, "saved.json");
    std::fs::write(&rules, "leak:known_owner\n").unwrap();
    sh(&format!(
        "mem-leak --unreachable -o {saved} -- @verdict-glibc owners"
    ))
    .ok();
    for source in [
        "--unreachable -- @verdict-glibc owners",
        &format!("--input {saved}"),
    ] {
        let report = sh(&format!("mem-leak -f json --suppress {rules} {source}")).report();
        assert_eq!(
            (sum(report.stacks()), figures(&report["suppressed"][0])),
            ((260, 3), (160, 3)),
            "{source}"
        );
        assert_eq!(report.only("part")["histogram"][0]["count"], 2);
    }
    std::fs::write(&rules, "leak:_owner\n").unwrap();
    sh(&format!(
        "mem-leak --fail-over 0 --suppress {rules} --input {saved} {saved}"
    ))
    .ok();
}
