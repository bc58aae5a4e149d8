//! A stack that recurs is recognised, not walked. That must never change the answer.

#[path = "tool_maps.rs"]
mod tool_maps;

use crate::common::*;
use std::collections::BTreeMap;
use tool_maps::Globals;

const REPEATS: u64 = 300;

/// The kernel allocates along several paths to open these.
const FILES: &str = "/proc/uptime /proc/cmdline /proc/cmdline /proc/self/stat /proc/stat";

type Profile = BTreeMap<String, (u64, u64)>;

/// The figures of the complete stacks that pass through `function`, each multiplied.
fn profile(report: &Report, function: &str, factor: u64) -> Profile {
    let mut profile = Profile::new();
    for stack in report
        .through(function)
        .into_iter()
        .filter(|stack| stack["complete"] == true)
    {
        let (bytes, count) = figures(stack);
        let total = profile.entry(functions(stack).join(";")).or_default();
        *total = (total.0 + bytes * factor, total.1 + count * factor);
    }
    profile
}

/// What a tool says of its work with `-v`.
#[derive(Debug)]
struct Work {
    events: u64,
    user_walks: u64,
    kernel_walks: u64,
}

impl Work {
    #[track_caller]
    fn of(outcome: &Outcome) -> Self {
        let line = regex::Regex::new(
            r"(\d+) events, for which (\d+) user and (\d+) kernel stacks had to be walked",
        );
        let found = line
            .unwrap()
            .captures(&outcome.stderr)
            .unwrap_or_else(|| panic!("{}", outcome.stderr));
        let [events, user_walks, kernel_walks] =
            found.extract().1.map(|number| number.parse().unwrap());
        Self {
            events,
            user_walks,
            kernel_walks,
        }
    }
}

#[derive(Clone, Copy)]
enum Expect {
    /// A stack is walked until it is learnt, which takes 16 events on average.
    MostlyRecognised,
    /// The allocator calls itself. Under mem-leak such a call has a return probe pending, and is
    /// always walked.
    MostlyRecognisedByMallocStacks,
    /// Some stack of the scenario is of a kind that must not be learnt.
    WalkedEveryTime,
}

/// Many runs of the scenario must give the stacks of one run, of which there are at least `stacks`.
#[track_caller]
fn check(workload: &str, stacks: usize, expect: Expect) {
    let scenario = workload.split(' ').nth(1).unwrap();
    for tool in [
        "mem-leak -v -f json",
        "malloc-stacks -v --source calls -f json",
    ] {
        let run = |repeats| attached(tool, &format!("env REPEAT={repeats} {workload}"));
        let once = run(1);
        let often = run(REPEATS);
        let work = Work::of(&often);
        let expected = profile(&once.report().lossless(), scenario, REPEATS);
        assert!(expected.len() >= stacks, "{expected:#?}");
        assert_eq!(
            profile(&often.report().lossless(), scenario, 1),
            expected,
            "{tool}"
        );

        // With no recognition, there is a walk for every event.
        let as_expected = match expect {
            Expect::MostlyRecognisedByMallocStacks if tool.starts_with("mem-leak") => true,
            Expect::MostlyRecognised | Expect::MostlyRecognisedByMallocStacks => {
                work.user_walks < work.events * 2 / 3
            }
            Expect::WalkedEveryTime => work.user_walks >= REPEATS,
        };
        assert!(as_expected, "{tool} on {workload}: {work:?}");
    }
}

#[test]
fn twins_near_and_far() {
    check("@frames-glibc twins 0", 2, Expect::MostlyRecognised);
    check("@frames-glibc twins 70", 2, Expect::MostlyRecognised);
    // These have more words than a shape can hold.
    check("@frames-glibc twins 200", 2, Expect::WalkedEveryTime);
}

#[test]
fn stacks_that_only_a_frame_pointer_tells_apart() {
    check("@frames-glibc stretched", 6, Expect::MostlyRecognised);
}

#[test]
fn awkward_frames_and_signals() {
    check("@frames-glibc awkward", 1, Expect::MostlyRecognised);
    check("@frames-glibc signalled", 1, Expect::WalkedEveryTime);
    check("@frames-glibc interrupted", 1, Expect::WalkedEveryTime);
}

#[test]
fn calls_within_an_allocator_still_count_once() {
    for workload in [
        "heap-musl family",
        "heap-mimalloc family",
        "objects-glibc objects",
        "objects-tcmalloc objects",
    ] {
        check(
            &format!("@{workload}"),
            3,
            Expect::MostlyRecognisedByMallocStacks,
        );
    }
}

#[test]
fn a_library_that_takes_anothers_place() {
    let scenario = "@frames-glibc plugins @plugin-a.so @plugin-b.so";
    let report = sh(&format!("mem-leak -f json -- env REPEAT=40 {scenario}"))
        .report()
        .lossless();
    assert_eq!(
        (report.under("from_a"), report.under("from_b")),
        ((40 * 111, 40), (40 * 222, 40))
    );
}

#[test]
fn kernel_paths_that_share_a_system_call_and_a_caller() {
    const OPENS: u64 = 3000;
    let run = |repeats| {
        attached(
            "kmalloc-top -v -f json",
            &format!("env REPEAT={repeats} @pages-glibc opens {FILES}"),
        )
    };
    let once = run(1);
    let often = run(OPENS);
    let work = Work::of(&often);
    assert!(
        cfg!(target_arch = "aarch64") || work.kernel_walks < work.events / 2,
        "{work:?}"
    );
    let once = once.report();
    let often = often.report().lossless();
    let expected = profile(&once, "do_dentry_open", OPENS);
    let found = profile(&often, "do_dentry_open", 1);
    let lost = number(&often["lost"]["events"]);
    // The slab's own upkeep has paths too, which come and go.
    let steady: Vec<_> = found
        .iter()
        .filter(|(_, (_, count))| *count > OPENS / 2)
        .collect();
    assert!(steady.len() >= 3, "{found:#?}");
    for (path, &(_, count)) in steady {
        assert!(
            (count..=count + lost).contains(&expected[path].1),
            "{path}: {count}, not {:?}",
            expected[path]
        );
    }
}

/// Makes every outcome that kmalloc-top remembers name the same stack. That stack is a real one,
/// and the check words are mended to match, so nothing but the spot check can tell.
fn falsify_outcomes(tool: u32) {
    let settings = Globals::read(tool, ".rodata.settings");
    let multiplier =
        settings.word(settings.variable("settings").start + settings.offset_of("settings", "odd"));
    let mut globals = Globals::read(tool, ".bss");
    let check = globals.offset_of("remembered", "check");
    let key = globals.offset_of("remembered", "outcome") + globals.offset_of("outcome", "key");
    let entries = globals
        .variable("outcomes")
        .step_by(globals.size_of("remembered"));
    let used: Vec<usize> = entries
        .filter(|entry| globals.word(entry + check) != 0)
        .collect();
    assert!(used.len() >= 3, "only {} stacks were learnt", used.len());

    // As `outcome_check` in bpf/memo.h does it. A kernel stack's outcome has nothing but the key.
    let share_of_check =
        |[first, second]: [u64; 2]| first.wrapping_add(second.wrapping_mul(multiplier));
    let false_key = [globals.word(used[0] + key), globals.word(used[0] + key + 8)];
    for entry in used {
        let true_key = [globals.word(entry + key), globals.word(entry + key + 8)];
        let fingerprint = globals.word(entry + check) ^ share_of_check(true_key);
        globals.set_word(entry + key, false_key[0]);
        globals.set_word(entry + key + 8, false_key[1]);
        globals.set_word(entry + check, fingerprint ^ share_of_check(false_key));
    }
    globals.write();
}

#[test]
fn a_wrong_kernel_stack_fails_the_spot_check_and_ends_recognition() {
    let run = |after_first_round: fn(u32)| {
        let mut target = Gated::start(&format!("@frames-glibc opens_in_steps 3000 {FILES}"));
        let tool = tracer(&format!("kmalloc-top -v -f json -p {}", target.pid()));
        target.advance();
        after_first_round(tool.pid());
        target.finish();
        let outcome = tool.finish();
        (Work::of(&outcome), outcome.report())
    };
    let (work, sound) = run(|_| {});
    assert!(
        !sound.warns("spot check") && work.kernel_walks < work.events / 2,
        "{work:?} {}",
        sound["warnings"]
    );

    let (work, falsified) = run(falsify_outcomes);
    assert!(
        falsified.warns("1 kernel stacks failed a spot check"),
        "{}",
        falsified["warnings"]
    );
    // One event in 256 is checked, so it is all but certain that fewer than this go by unnoticed.
    const UNNOTICED: u64 = 6000;
    let in_later_rounds = work.events * 2 / 3;
    assert!(
        in_later_rounds > 3 * UNNOTICED && work.kernel_walks > in_later_rounds - UNNOTICED,
        "{work:?}"
    );
    let expected = profile(&sound, "do_dentry_open", 1);
    for (path, (_, count)) in profile(&falsified, "do_dentry_open", 1) {
        let true_count = expected.get(&path).map_or(0, |figures| figures.1);
        assert!(
            count.abs_diff(true_count) < UNNOTICED,
            "{path}: {count}, not {true_count}"
        );
    }
}
