//! The stub counts every block without a trap, whatever the target or the tool does meanwhile.

use crate::common::*;
use nix::sys::signal::Signal;
use procfs::process::MMPermissions;
use std::os::unix::fs::FileExt;

const EXACT: &str = "mem-leak --in-process --exact -f json";

/// Returns once the tool has read all that has happened, and so has taught the stub.
fn await_teaching(tool: Running, saved: &str) -> Running {
    tool.signal(Signal::SIGUSR1);
    until("it has reported", || {
        std::fs::metadata(saved).is_ok_and(|file| file.len() > 0)
    });
    tool
}

/// Traces the workload up to its own first step. `rest` runs it on, with the stub taught by then.
fn taught(
    options: &str,
    workload: &str,
    rest: impl FnOnce(&mut Gated, &Running),
) -> (Report, String) {
    let dir = scratch();
    let saved = path_in(&dir, "reports.json");
    let mut target = Gated::start(workload);
    let tool = tracer(&format!(
        "{EXACT} {options} -v -o {saved} -p {}",
        target.pid()
    ));
    target.advance();
    let tool = await_teaching(tool, &saved);
    rest(&mut target, &tool);
    let log = tool.interrupt().ok().stderr;
    target.finish();
    let reports = std::fs::read_to_string(saved).unwrap();
    (Report::parse(reports.lines().last().unwrap()), log)
}

fn while_stopped(target: &mut Gated, tool: &Running) {
    tool.signal(Signal::SIGSTOP);
    until("the tool has stopped", || {
        proc_field(tool.pid(), "State").starts_with('T')
    });
    target.advance();
    tool.signal(Signal::SIGCONT);
}

#[test]
fn only_a_new_stack_traps() {
    for program in ["glibc", "static"] {
        let line = format!("@journal-{program} keeps_twice 1 100000");
        let (report, log) = taught("", &line, |target, _| target.advance());
        let report = report.lossless();
        assert_eq!(figures(report.only("keep_many")), (800_008, 100_001));
        assert_frames(
            report.only("keep_many"),
            &["keep_many", "keeps_twice", "main"],
        );
        assert!(log.contains("the stub trapped for 1 stacks"), "{log}");
    }
}

#[test]
fn a_stopped_tool_keeps_the_target_waiting_only_briefly_and_counts_what_it_has_lost() {
    let line = "@journal-glibc keeps_twice 1 100000";
    let (report, _) = taught("--max-hold 50ms", line, while_stopped);
    let lost = number(&report["lost"]["events"]);
    assert!(lost > 0 && report.warns("--max-hold"), "{}", report.0);
    assert_eq!(report.under("keep_many").1 + lost, 100_001);
}

#[test]
fn a_library_at_the_address_of_another_is_not_taken_for_it_even_by_a_stopped_tool() {
    let line = "@journal-glibc swaps_plugins @plugin-a.so @plugin-b.so";
    let (report, _) = taught("", line, while_stopped);
    assert_eq!(report.under("from_a"), (100 * 111, 100));
    assert_eq!(report.under("from_b"), (100 * 222, 100));
}

#[test]
fn a_damaged_frame_does_not_lead_the_stub_astray() {
    let (report, _) = taught("", "@journal-glibc damages_its_frames", |target, _| {
        target.advance()
    });
    assert_eq!(report.under("allocate_under"), (70, 7));
}

#[test]
fn threads_that_free_one_anothers_blocks_are_in_order() {
    let swaps = if emulated() { 3_000 } else { 200_000 };
    for options in ["", "--peak"] {
        let line = format!("@heap-jemalloc swapping 8 {swaps}");
        let report = attached(&format!("{EXACT} {options}"), &line)
            .report()
            .lossless();
        let (_, blocks) = report.under("swap_blocks");
        // At the peak, each thread may have one more in its hands.
        let most = if options.is_empty() { 256 } else { 256 + 8 };
        assert!((256..=most).contains(&blocks), "{blocks}");
    }
}

#[test]
fn many_children_at_once_are_each_counted_from_their_start() {
    let line = "mem-leak -f json -- @load-glibc beside_workers 1 1000 400";
    let report = sh(line).report().lossless();
    assert_eq!(report["joined_late"], 0);
}

#[test]
fn the_ids_that_stacks_had_before_a_dlclose_are_released() {
    let mut target = Gated::start("@journal-glibc reloads @plugin-a.so 100");
    let tool = tracer(&format!("{EXACT} -v -p {}", target.pid()));
    target.advance();
    let report = tool.wait_for("idle stacks").interrupt().report().lossless();
    assert_eq!(figures(report.only("keep_many")), (800, 100));
    target.finish();
}

#[test]
fn nonsense_in_the_journal_is_a_loss_and_does_not_stop_the_tool() {
    let (report, _) = taught("", "@journal-glibc keeps_twice 10 0", |target, _| {
        let is_journal = |it: &procfs::process::MemoryMap| it.perms.contains(MMPermissions::SHARED);
        let (start, end) = mappings(target.pid())
            .into_iter()
            .find(is_journal)
            .unwrap()
            .address;
        let mut random = 1u64;
        let next = || {
            random = random.wrapping_mul(6364136223846793005).wrapping_add(1);
            (random >> (random >> 58)).to_ne_bytes()
        };
        let words = std::iter::repeat_with(next).take((end - start) as usize / 8);
        let path = format!("/proc/{}/mem", target.pid());
        let memory = std::fs::File::options().write(true).open(path).unwrap();
        let nonsense: Vec<u8> = words.flatten().collect();
        memory.write_all_at(&nonsense, start).unwrap();
    });
    assert_eq!(report.under("keep_many"), (80, 10));
    assert!(number(&report["lost"]["events"]) > 0);
}

#[test]
fn a_process_may_forbid_itself_the_processors_clock() {
    let report = sh("mem-leak -f json -- @journal-glibc forbids_the_clock").report();
    assert_eq!(report.lossless().under("keep_many"), (8000, 1000));
}

#[test]
fn the_journals_pages_are_given_back() {
    let mut target = Gated::start("@journal-glibc keeps_twice 100000 0");
    let tool = tracer(&format!("{EXACT} -p {}", target.pid()));
    target.advance();
    let during = kibibytes(target.pid(), "RssShmem");
    tool.interrupt().ok();
    let after = kibibytes(target.pid(), "RssShmem");
    assert!(
        after + 40 <= during && after <= 128,
        "{during} KiB, then {after}"
    );
    target.finish();
}
