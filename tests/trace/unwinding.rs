use crate::common::*;

fn leaks(workload: &str) -> Report {
    sh(&format!("mem-leak -f json -- {workload}"))
        .report()
        .lossless()
}

#[test]
fn through_libc_with_no_frame_pointers() {
    for program in ["heap-glibc", "heap-static", "heap-musl", "heap-musl-static"] {
        assert_frames(
            leaks(&format!("@{program} chain")).of_size(12),
            &["malloc", "strdup", "inner", "outer", "chain", "main"],
        );
    }
}

#[test]
fn a_call_whose_stack_cannot_be_read_is_kept_and_warned_of() {
    for tool in ["mem-leak", "malloc-stacks --source calls"] {
        let report = attached(&format!("{tool} -f json"), "@frames-glibc paged_out").report();
        assert_eq!(
            (report.totals(), &report.of_size(66)["complete"]),
            ((66, 1), &false.into())
        );
        assert!(
            report.warns("1 allocator calls came while the kernel was moving their stack"),
            "{report:?}"
        );
    }
}

#[test]
fn alloca_realignment_and_a_huge_frame() {
    for program in ["frames-glibc", "frames-debug-frame"] {
        let expected = [
            "malloc",
            "leaf",
            "with_alloca",
            "realigned",
            "huge_frame",
            "awkward",
            "main",
        ];
        assert_frames(leaks(&format!("@{program} awkward")).of_size(77), &expected);
    }
}

#[test]
fn rules_are_derived_for_code_that_has_none() {
    assert_frames(
        leaks("@frames-no-rules deep 2").of_size(77),
        &["leaf", "recurse", "recurse", "recurse", "deep", "main"],
    );
}

#[test]
fn a_signal_handler_goes_on_to_main() {
    for program in ["frames-glibc", "frames-musl"] {
        let report = leaks(&format!("@{program} signalled"));
        assert_frames(report.of_size(77), &["leaf", "handler"]);
        assert_frames(report.of_size(77), &["raise", "signalled", "main"]);
    }
}

#[test]
fn a_handler_that_interrupts_an_allocator_goes_on_through_it() {
    let report = leaks("@frames-glibc interrupted");
    assert_frames(
        report.of_size(77),
        &["posix_memalign", "interrupted", "main"],
    );
    assert_eq!(report.totals(), (1077, 2));
}

#[test]
fn a_constructor_of_a_command_that_exits_at_once() {
    assert_frames(
        leaks("env EARLY=1 @frames-glibc").of_size(55),
        &["malloc", "before_main"],
    );
}

#[test]
fn libraries_that_take_turns_at_one_address() {
    let scenario = "@frames-glibc plugins @plugin-a.so @plugin-b.so @plugin-a.so";
    // Under -p the process is not held, so the stacks are copied and unwound afterwards.
    for report in [
        leaks(scenario),
        attached("mem-leak -f json", scenario).report(),
    ] {
        assert_eq!(
            (report.under("from_a"), report.under("from_b")),
            ((222, 2), (222, 1))
        );
        for name in ["a", "b"] {
            let function = format!("from_{name}");
            let stack = report.through(&function)[0];
            assert_frames(stack, &["open_plugin", "plugins", "main"]);
            assert_eq!(
                frame(stack, &function)["module"],
                workload(&format!("plugin-{name}.so"))
            );
        }
    }
}

#[test]
fn a_cut_stack_says_so_and_an_option_lifts_the_limit() {
    assert_frames(
        leaks("@frames-glibc deep 200").of_size(77),
        &["recurse", "deep", "main"],
    );
    let outcome = sh("mem-leak -v -f folded -- @frames-glibc deep 1000").ok();
    assert!(
        outcome
            .stdout
            .starts_with("frames-glibc;[truncated];recurse;")
            && outcome.stderr.contains("deeper than --max-depth")
    );
    let report = sh("mem-leak -f json --max-depth 2000 -- @frames-glibc deep 1000").report();
    assert_eq!(
        functions(report.of_size(77))
            .iter()
            .filter(|name| **name == "recurse")
            .count(),
        1001
    );
}

#[test]
fn a_jit_is_walked_by_frame_pointer_and_named_by_its_map() {
    let report = leaks("@frames-glibc jit");
    std::fs::remove_file(format!("/tmp/perf-{}.map", report.of_size(77)["pid"])).unwrap();
    assert_frames(report.of_size(77), &["leaf", "JS:compiled", "jit", "main"]);
}

/// A fault can come at any instruction: in the loader, a PLT stub, a prologue or the vDSO.
#[test]
fn every_fault_of_a_program_has_a_whole_stack() {
    let report = sh("malloc-stacks --source faults -f json -- @frames-glibc in_vdso")
        .report()
        .lossless();
    assert!(
        report.totals().1 * procfs::page_size() > 120 << 10,
        "{:?}",
        report.totals()
    );
    for stack in report.stacks() {
        assert_eq!(stack["complete"], true, "{:?}", functions(stack));
    }
    let in_vdso = report
        .through("in_vdso")
        .into_iter()
        .find(|stack| stack["frames"][0]["module"] == "[vdso]");
    assert_frames(in_vdso.unwrap(), &["in_vdso", "main"]);
}

#[test]
fn distinct_stacks_stay_distinct() {
    let paths = if emulated() { 2000 } else { 100_000 };
    let folded = attached(
        "malloc-stacks --source calls -f folded",
        &format!("@heap-glibc paths {paths}"),
    )
    .ok()
    .stdout;
    assert_eq!(
        folded
            .lines()
            .filter(|line| line.ends_with(";malloc 1") && line.contains(";main;paths;"))
            .count(),
        paths
    );
}

/// Debian's own builds, which on arm64 sign their return addresses. tests/programs.rs has more, but
/// not in guests.
#[test]
fn sqlite_and_python_have_whole_stacks() {
    for (name, line) in real_programs()
        .into_iter()
        .filter(|(name, _)| ["sqlite3", "python3"].contains(name))
    {
        let report = sh(&format!("malloc-stacks --source calls -f json -- {line}"))
            .report()
            .lossless();
        println!(
            "{name}: {}% of {} calls",
            report.percent_complete(),
            report.totals().1
        );
        assert!(
            report.totals().1 > 1000 && report.percent_complete() >= 99.9,
            "{name}: {}",
            report.percent_complete()
        );
    }
}
