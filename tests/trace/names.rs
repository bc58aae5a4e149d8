use crate::common::*;

fn line_of(mark: &str) -> usize {
    1 + include_str!("../workloads/frames.c")
        .lines()
        .position(|line| line.contains(&format!("LINE {mark} ")))
        .unwrap()
}

#[track_caller]
pub fn assert_lines(report: &Report) {
    let stack = report.of_size(77);
    assert_frames(stack, &["malloc", "leaf", "folded_in", "inlining", "main"]);
    for (function, inlined) in [("leaf", false), ("folded_in", true), ("inlining", false)] {
        let frame = frame(stack, function);
        assert_eq!(
            (&frame["line"], &frame["inlined"]),
            (&line_of(function).into(), &inlined.into()),
            "{frame}"
        );
        assert!(frame["file"].as_str().unwrap().ends_with("frames.c"));
    }
}

#[test]
fn lines_are_the_calls_and_inlined_calls_are_frames() {
    for program in [
        "frames-glibc",
        "frames-debug-frame",
        "frames-linked",
        "frames-by-id",
        "frames-dwz",
    ] {
        assert_lines(
            &sh(&format!(
                "mem-leak -f json --debug-dir @debug -- @{program} inlining"
            ))
            .report(),
        );
    }
}

#[test]
fn mini_debug_info_names_a_stripped_program() {
    assert_frames(
        sh("mem-leak -f json -- @frames-mini inlining")
            .report()
            .of_size(77),
        &["leaf", "inlining", "main"],
    );
}

#[test]
fn a_stripped_function_never_takes_its_neighbours_name() {
    let report = sh("mem-leak -f json -- @frames-stripped inlining").report();
    assert_frames(report.of_size(77), &["malloc", "?", "inlining", "main"]);
    let offset = report.of_size(77)["frames"][1]["offset"].as_str().unwrap();
    let folded = sh("mem-leak -f folded -- @frames-stripped inlining")
        .ok()
        .stdout;
    assert!(
        folded.contains(&format!(";inlining;frames-stripped+{offset};malloc 77")),
        "{folded}"
    );
}

#[test]
fn a_program_that_was_deleted_or_upgraded() {
    let dir = scratch();
    let program = path_in(&dir, "app");
    let next = path_in(&dir, "next");
    sh(&format!("cp @frames-glibc {program}")).ok();
    let target = Gated::start(&format!("{program} inlining"));
    sh(&format!("cp @heap-glibc {next}")).ok();
    std::fs::rename(next, &program).unwrap();
    let tool = tracer(&format!("mem-leak -f json -p {}", target.pid()));
    target.finish();
    let report = tool.finish().report();
    assert_lines(&report);
    assert_eq!(frame(report.of_size(77), "leaf")["module"], program);

    let script = format!(
        "cp {} {program}; {program} inlining; rm {program}",
        workload("frames-glibc")
    );
    assert_lines(&sh(&format!("mem-leak -f json -- sh -c '{script}'")).report());
}

#[test]
fn a_process_that_is_gone_before_the_tool_looks() {
    let dir = scratch();
    let program = path_in(&dir, &format!("brief-{}", std::process::id()));
    sh(&format!("cp @pages-glibc {program}")).ok();
    let tool = tracer(&format!(
        "malloc-stacks -f json brief-{}",
        std::process::id()
    ));
    tool.signal(nix::sys::signal::Signal::SIGSTOP);
    sh(&format!("{program} gains")).ok();
    tool.signal(nix::sys::signal::Signal::SIGCONT);
    assert_frames(
        tool.interrupt().report().only("by_brk"),
        &["by_brk", "gains", "main"],
    );
}

#[test]
fn a_damaged_library_costs_one_warning() {
    let dir = scratch();
    let mut bytes = std::fs::read(workload("plugin-a.so")).unwrap();
    // The section headers are last, and the loader does not need them.
    bytes.truncate(bytes.len() - 500);
    std::fs::write(path_in(&dir, "cut.so"), bytes).unwrap();
    let outcome = sh(&format!(
        "mem-leak -f json -- @frames-glibc plugins {0} {0} @plugin-b.so",
        path_in(&dir, "cut.so")
    ));
    assert_eq!(
        outcome
            .stderr
            .lines()
            .filter(|line| line.contains("warning") && line.contains("cut.so"))
            .count(),
        1,
        "{}",
        outcome.stderr
    );
    let report = outcome.report();
    assert_frames(report.only("from_b"), &["open_plugin", "plugins", "main"]);
    let mut unnamed = report.through("open_plugin");
    unnamed.retain(|stack| {
        functions(stack)[..3] == ["malloc", "from_a", "?"]
            && stack["frames"][1]["module"] == path_in(&dir, "cut.so")
    });
    assert_eq!(sum(unnamed), (222, 2));
}

#[test]
fn a_fifo_or_a_link_out_of_the_root_is_not_followed() {
    let dir = scratch();
    let program = path_in(&dir, "frames-linked");
    sh(&format!("cp @frames-linked {program}")).ok();
    sh(&format!("mkfifo {program}.debug")).ok();
    std::fs::create_dir(path_in(&dir, ".debug")).unwrap();
    std::os::unix::fs::symlink("/dev/zero", path_in(&dir, ".debug/frames-linked.debug")).unwrap();
    assert_frames(
        sh(&format!("mem-leak -f json -- {program} inlining"))
            .report()
            .of_size(77),
        &["malloc", "?", "?", "?"],
    );
}
