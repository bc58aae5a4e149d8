//! scripts/test-pythons runs these on other versions.

#[cfg(target_arch = "x86_64")]
mod pools;

use crate::common::*;
use serde_json::Value;

const SOURCE: &str = include_str!("../workloads/script.py");
const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads/script.py");

fn python() -> String {
    std::env::var("MEMTAP_PYTHON").unwrap_or("/usr/bin/python3".into())
}

fn scenario(name: &str) -> String {
    format!("{} {SCRIPT} {name}", python())
}

fn line_of(mark: &str) -> u64 {
    1 + SOURCE
        .lines()
        .position(|line| line.ends_with(&format!("# LINE {mark}")))
        .unwrap() as u64
}

/// The function and the line of each Python frame.
fn places(stack: &Value) -> Vec<(&str, u64)> {
    let frames = list(&stack["frames"])
        .iter()
        .filter(|frame| frame["kind"] == "python");
    frames
        .map(|frame| {
            (
                frame["function"].as_str().unwrap(),
                frame["line"].as_u64().unwrap_or(0),
            )
        })
        .collect()
}

/// Each is a function and the mark of its line, innermost first.
#[track_caller]
fn assert_begins(stack: &Value, expected: &[(&str, &str)]) {
    let expected: Vec<_> = expected
        .iter()
        .map(|(function, mark)| (*function, line_of(mark)))
        .collect();
    assert!(
        places(stack).starts_with(&expected),
        "wanted {expected:?} in {:?}",
        places(stack)
    );
    assert_eq!(stack["complete"], true, "{stack}");
}

fn at_line(report: &Report, mark: &str) -> (u64, u64) {
    let is_there = |frame: &Value| frame["file"] == SCRIPT && frame["line"] == line_of(mark);
    sum(report
        .stacks()
        .iter()
        .filter(|stack| list(&stack["frames"]).iter().any(is_there)))
}

#[track_caller]
fn assert_kinds(report: &Report) {
    let keep = ("keep", "keep");
    assert_begins(
        report.of_size(7003),
        &[
            keep,
            ("producer", "producer"),
            ("kinds", "consumer"),
            ("<module>", "top"),
        ],
    );
    assert_begins(
        report.of_size(7004),
        &[keep, ("handler", "handler"), ("serve", "serve")],
    );
    assert_begins(report.of_size(7005), &[keep, ("worker", "worker")]);
    assert_begins(report.of_size(7007), &[keep, ("größe_大", "größe_大")]);

    let called_back = report.of_size(7006);
    assert_begins(
        called_back,
        &[
            keep,
            ("compare", "compare"),
            ("kinds", "sorter"),
            ("<module>", "top"),
        ],
    );
    let names = functions(called_back);
    // Some builds of libffi leave no frame with a name.
    let foreign = if names.contains(&"ffi_call") {
        "ffi_call"
    } else {
        "malloc"
    };
    let order = [
        "malloc",
        foreign,
        "keep",
        "compare",
        "qsort",
        "kinds",
        "<module>",
        "Py_BytesMain",
    ];
    let depths = order.map(|name| {
        names
            .iter()
            .position(|it| it.contains(name))
            .unwrap_or_else(|| panic!("{names:?}"))
    });
    assert!(depths.is_sorted(), "{names:?}");
    assert_eq!(frame(called_back, "compare")["file"], SCRIPT);
}

#[test]
fn threads_generators_coroutines_and_callbacks_have_their_frames_in_place() {
    assert_kinds(&attached("mem-leak -f json", &scenario("kinds")).report());
    assert_kinds(&sh(&format!("mem-leak -f json -- {}", scenario("kinds"))).report());
    // Before 3.12 the option does nothing.
    assert_kinds(
        &attached(
            "mem-leak -f json",
            &format!("{} -X perf {SCRIPT} kinds", python()),
        )
        .report(),
    );
}

#[test]
fn the_frames_are_the_same_without_bpf() {
    let old = Lacking::name("BPF_FUNC_loop");
    let started = old.sh(&format!("mem-leak -f json -- {}", scenario("kinds")));
    assert!(started.stderr.contains("without BPF"), "{}", started.stderr);
    assert_kinds(&started.report());
    let tool = old.line("mem-leak --sample 1 --min-size 7000 --max-size 7009 -f json");
    assert_kinds(&attached(&tool, &scenario("kinds")).report());
    let report = attached(&tool, &scenario("repeats")).report();
    assert_eq!(at_line(&report, "second_call"), (7001 * 3000, 3000));
    let mapped = attached(
        &old.line("mem-leak --mmap --peak -f json"),
        &scenario("large"),
    );
    assert_eq!(at_line(&mapped.report(), "maps").0, 32 << 20);
}

#[test]
fn python_stacks_over_one_native_stack_stay_apart() {
    for tool in [
        "mem-leak",
        "malloc-stacks --source calls",
        "mem-leak --in-process --sample 1",
    ] {
        let report = attached(
            &format!("{tool} --min-size 7000 --max-size 7009 -f json"),
            &scenario("repeats"),
        )
        .report();
        let found = ["first_call", "second_call", "other_way"].map(|mark| at_line(&report, mark));
        assert_eq!(
            found,
            [
                (7001 * 3000, 3000),
                (7001 * 3000, 3000),
                (7002 * 3000, 3000)
            ],
            "{tool}"
        );
    }
}

#[test]
fn a_function_at_the_address_of_an_old_one_has_its_own_name() {
    let report = attached("mem-leak -f json", &scenario("made_and_dropped")).report();
    for number in 100..400 {
        assert_eq!(
            places(report.of_size(100_000 + number))[1],
            (&*format!("made_{number}"), 2)
        );
    }
}

#[test]
fn a_function_at_the_address_of_an_old_one_has_its_own_lines() {
    let report = attached("mem-leak -f json", &scenario("moved")).report();
    for number in 1..9 {
        assert_eq!(
            places(report.of_size(200_000 + number))[1],
            ("moves", 1 + number)
        );
    }
}

#[test]
fn the_names_of_functions_that_are_gone_are_released() {
    let mut target = Gated::start(&scenario("compiles"));
    let options = "-v --min-size 7010 --max-size 7019 --buffer-size 128M -f json";
    let mut tool = tracer(&format!("mem-leak {options} -p {}", target.pid()));
    let mut sizes = Vec::new();
    let released = |tool: &Running| -> u64 {
        let counts = tool.stderr.split("released the names of ").skip(1);
        let count = |rest: &str| rest.split(' ').next().unwrap().parse::<u64>().unwrap();
        counts.map(count).sum()
    };
    for step in 1..=4 {
        target.advance();
        // A slow step has several releases, and the last few names are not worth one.
        while released(&tool) < 2000 * step - 1000 {
            tool = tool.wait_for("released the names of");
        }
        sizes.push(kibibytes(tool.pid(), "RssAnon") >> 10);
    }
    target.finish();
    // The names of each step take over 20 MiB.
    assert!(sizes[3] < sizes[0] + 40, "{sizes:?} MiB");
    assert_begins(
        tool.finish().report().of_size(7012),
        &[("keep", "keep"), ("compiles", "after_compiling")],
    );
}

#[test]
fn a_subinterpreters_frames_come_inside_those_of_its_caller() {
    let report = attached(
        "mem-leak --min-size 700000 --max-size 700100 -f json",
        &scenario("in_subinterpreters"),
    );
    let report = report.report();
    let callers = [
        ("in_subinterpreters", line_of("enters")),
        ("<module>", line_of("top")),
    ];
    assert_eq!(
        places(report.only("inner")),
        [[("inner", 2), ("<module>", 4)], callers].concat()
    );
    assert_begins(
        report.of_size(700_100),
        &[("keep", "keep"), ("in_subinterpreters", "outside")],
    );
}

#[test]
fn a_constructor_is_called_by_the_programs_own_line() {
    let report = attached("mem-leak -f json", &scenario("constructs")).report();
    let stacks = report
        .through("keep")
        .into_iter()
        .filter(|stack| number(&stack["bytes"]).is_multiple_of(7009));
    assert_eq!(at_line(&report, "constructor").0 / 7009, 100);
    for stack in stacks {
        assert_begins(
            stack,
            &[
                ("keep", "keep"),
                ("__init__", "constructor"),
                ("constructs", "constructs"),
            ],
        );
    }
}

#[test]
fn a_forked_child_has_its_frames() {
    let report = attached("mem-leak --follow -f json", &scenario("forks")).report();
    assert_begins(
        report.of_size(7002),
        &[("keep", "keep"), ("other_way", "other_way")],
    );
}

#[test]
fn every_source_names_the_line() {
    let trace = |tool: &str| attached(&format!("{tool} -f json"), &scenario("large")).report();
    assert_eq!(at_line(&trace("malloc-stacks"), "maps").0, 32 << 20);
    let pages = (32 << 20) / page_size();
    assert!(
        (pages..pages + 8).contains(&at_line(&trace("malloc-stacks --source faults"), "touches").1)
    );
    assert_eq!(
        at_line(
            &trace("malloc-stacks --source calls --in-process --min-size 1M"),
            "asks"
        ),
        (24 << 20, 1)
    );
    assert_eq!(
        at_line(&trace("mem-leak --mmap --min-size 30M"), "maps"),
        (32 << 20, 1)
    );
}

#[test]
fn the_command_named_for_small_objects_leads_to_their_line() {
    let report = attached("mem-leak -f json", &scenario("small_objects")).report();
    assert!(
        report.warns("pools of its own") && report.warns("malloc-stacks --source faults"),
        "{}",
        report["warnings"]
    );
    assert!(at_line(&report, "small_objects").1 < 100);

    let faults = attached(
        "malloc-stacks --source faults -f json",
        &scenario("small_objects"),
    )
    .report();
    assert!(
        at_line(&faults, "small_objects").1 > faults.totals().1 * 9 / 10,
        "{:?}",
        faults.totals()
    );
    let report = attached(
        "mem-leak -f json",
        &format!("env PYTHONMALLOC=malloc {}", scenario("small_objects")),
    )
    .report();
    assert!(at_line(&report, "small_objects").1 > 297_000 && !report.warns("pools"));
    let isolated = format!(
        "env PYTHONMALLOC=malloc {} -I {SCRIPT} small_objects",
        python()
    );
    assert!(
        attached("mem-leak -f json", &isolated)
            .report()
            .warns("pools")
    );
    assert!(
        attached("mem-leak --peak -f json", &scenario("small_objects"))
            .report()
            .warns("pools")
    );
}

#[test]
fn a_stack_that_is_too_deep_is_not_complete() {
    let report = attached("mem-leak -f json", &scenario("deep")).report();
    assert_eq!(report.of_size(7008)["complete"], false);
    let report = attached("mem-leak --max-depth 4000 -f json", &scenario("deep")).report();
    assert_eq!(
        (
            places(report.of_size(7008)).len(),
            &report.of_size(7008)["complete"]
        ),
        (403, &true.into())
    );
}

#[test]
fn text_and_svg_hide_the_interpreter_unless_asked() {
    let dir = scratch();
    let saved = path_in(&dir, "saved.json");
    attached(
        &format!("mem-leak --min-size 7000 --max-size 7009 -o {saved}"),
        &scenario("kinds"),
    )
    .ok();
    let render = |options: &str| {
        sh(&format!("mem-leak --input {saved} {options}"))
            .ok()
            .stdout
    };
    let line = line_of("compare");
    assert!(
        render("").contains(&format!("\n compare at {SCRIPT}:{line}\n")),
        "{}",
        render("")
    );
    for (options, is_shown) in [
        ("", false),
        ("-f svg", false),
        ("--all-frames", true),
        ("-f svg --all-frames", true),
        ("-f folded", true),
    ] {
        assert_eq!(
            render(options).contains("_PyEval_EvalFrameDefault"),
            is_shown,
            "{options}"
        );
    }
    assert!(render("-f svg").contains(&format!("compare (workloads/script.py:{line})")));
}

#[test]
fn a_version_that_is_not_known_gets_native_frames_and_a_warning() {
    let dir = scratch();
    let program = unknown_python(&dir);
    let report = attached("mem-leak -f json", &format!("{program} {SCRIPT} kinds")).report();
    assert!(
        report.warns("only native frames, because 3.99 is newer"),
        "{}",
        report["warnings"]
    );
    assert!(report.stacks().iter().all(|stack| places(stack).is_empty()));
    assert!(functions(report.of_size(7003)).contains(&"_PyEval_EvalFrameDefault"));
}
