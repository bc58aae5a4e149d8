//! `--in-process` does no harm, and leaves the target as it found it.

mod limits;

use crate::common::*;
use nix::sys::signal::Signal;
use std::os::unix::fs::FileExt;

const TOOL: &str = "mem-leak --in-process -f json";

fn at_work(line: &str) -> Gated {
    let mut target = Gated::start(line);
    target.advance();
    target
}

fn only_child(pid: u32) -> u32 {
    std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

fn kill_while_attached(pid: u32) {
    let tool = tracer(&format!("{TOOL} -p {pid}"));
    tool.signal(Signal::SIGKILL);
    tool.finish();
    until("it has been let go", || proc_field(pid, "TracerPid") == "0");
    assert!(patched_bytes(pid) > 0);
}

#[test]
fn attaching_again_leaves_no_more_behind() {
    let target = Gated::start("@heap-glibc family");
    let pid = target.pid();
    let open = descriptors(target.pid());
    let mut left = Vec::new();
    for tool in [TOOL, "malloc-stacks --source calls --in-process", TOOL] {
        let tool = tracer(&format!("{tool} -p {pid}"));
        assert!(patched_bytes(pid) > 0);
        tool.interrupt().ok();
        assert_eq!(
            (patched_bytes(pid), stubs(pid), descriptors(pid)),
            (0, 1, open)
        );
        // Each trace maps a new journal in the place of the last.
        let places = mappings(pid).into_iter().map(|it| (it.address, it.perms));
        left.push(places.collect::<Vec<_>>());
    }
    assert!(left.iter().all(|mappings| *mappings == left[0]));
    assert!(
        !left[0]
            .iter()
            .any(|(_, perms)| perms.as_str().contains("wx"))
    );
    target.finish();
}

#[test]
fn children_that_inherited_the_stub_are_restored_too() {
    for options in ["", "--follow"] {
        let mut target = Gated::start("@busy-glibc has_a_child");
        let pid = target.pid();
        let tool = tracer(&format!("{TOOL} {options} -p {pid}"));
        target.advance();
        let child = only_child(pid);
        assert!(patched_bytes(child) > 0);
        tool.interrupt().ok();
        assert_eq!((patched_bytes(pid), patched_bytes(child)), (0, 0));
        target.finish();
    }
}

#[test]
fn what_a_killed_tool_left_is_taken_over_or_removed() {
    let target = Gated::start("@heap-glibc family");
    let pid = target.pid();
    kill_while_attached(pid);
    sh(&format!("mem-leak --probes -p {pid}")).fails(1, "--restore");
    sh(&format!("mem-leak --restore -p {pid}")).ok();
    assert_eq!(patched_bytes(pid), 0);

    kill_while_attached(pid);
    let tool = default_tracer(&format!("mem-leak -f json -p {pid}"));
    assert_eq!(stubs(pid), 1);
    target.finish();
    assert_eq!(tool.finish().report().lossless().totals(), (5624, 7));
}

#[test]
fn a_killed_tools_children_are_restored_with_their_parent() {
    for next in ["--restore", "--in-process -d 1ms"] {
        let mut target = Gated::start("@busy-glibc has_a_child");
        kill_while_attached(target.pid());
        target.advance();
        sh(&format!("mem-leak {next} -p {}", target.pid())).ok();
        assert_eq!(patched_bytes(only_child(target.pid())), 0, "{next}");
        target.finish();
    }
}

#[test]
fn tools_on_a_parent_and_its_child_leave_each_other_alone() {
    let mut target = Gated::start("@busy-glibc has_a_child");
    sh(&format!("{TOOL} -d 1ms -p {}", target.pid())).ok();
    target.advance();
    let child = only_child(target.pid());
    let [on_parent, on_child] =
        [target.pid(), child].map(|pid| tracer(&format!("{TOOL} -p {pid}")));
    assert_eq!(stubs(child), 2, "the inherited one is the other tool's");
    on_parent.interrupt().ok();
    assert!(patched_bytes(child) > 0);
    on_child.interrupt().ok();
    target.finish();
}

#[test]
fn a_thread_that_is_busy_during_the_attach_is_sampled() {
    let mut target = Gated::start("@heap-glibc forever");
    target.release();
    for _ in 0..20 {
        let line = format!(
            "malloc-stacks --source calls --in-process -f json -d 50ms -p {}",
            target.pid()
        );
        assert!(sh(&line).report().totals().1 > 0);
    }
}

#[test]
fn one_stub_does_where_only_its_code_fits_near_the_allocator() {
    // With no randomisation, the heap begins right behind the program.
    let target = Gated::start("setarch -R @heap-musl-static blocks 100 64");
    let pid = target.pid();
    sh(&format!("{TOOL} -d 1ms -p {pid}")).ok();
    let tool = tracer(&format!("{TOOL} --unreachable -p {pid}"));
    assert_eq!(stubs(pid), 1);
    target.finish();
    // The stub's data has the address of each block, and must not be taken for the program's.
    assert_eq!(tool.finish().report().totals(), (6400, 100));
}

#[test]
fn a_jump_that_is_lost_just_before_the_exit_fails_the_gate() {
    let target = Gated::start("@heap-glibc family");
    let pid = target.pid();
    let path = format!("/proc/{pid}/mem");
    let memory = std::fs::File::options()
        .read(true)
        .write(true)
        .open(path)
        .unwrap();
    let line = format!("mem-leak --fail-over 1G -p {pid}");
    let first = tracer(&line);
    let places = patched_places(pid);
    first.interrupt().ok();
    let byte_at = |&place: &u64| {
        let mut byte = [0];
        memory.read_exact_at(&mut byte, place).unwrap();
        byte
    };
    let originals: Vec<_> = places.iter().map(byte_at).collect();

    let tool = tracer(&line);
    for (place, byte) in std::iter::zip(places, originals) {
        memory.write_all_at(&byte, place).unwrap();
    }
    target.finish();
    tool.finish().fails(1, "lost a jump");
}

#[test]
fn a_stub_is_used_again_though_a_breakpoint_was_left_in_it() {
    let target = Gated::start("@heap-glibc chain");
    let pid = target.pid();
    let stub = || {
        let (start, end) = mappings(pid).into_iter().find(is_stub).unwrap().address;
        let mut bytes = vec![0; (end - start) as usize];
        let memory = std::fs::File::options()
            .read(true)
            .write(true)
            .open(format!("/proc/{pid}/mem"))
            .unwrap();
        memory.read_exact_at(&mut bytes, start).unwrap();
        (memory, start, bytes)
    };
    let tool = tracer(&format!("{TOOL} -p {pid}"));
    let (memory, start, with_breakpoint) = stub();
    tool.interrupt().ok();
    assert!(stub().2 != with_breakpoint);
    memory.write_all_at(&with_breakpoint, start).unwrap();

    let tool = tracer(&format!("{TOOL} -p {pid}"));
    assert_eq!(stubs(pid), 1);
    target.finish();
    assert_eq!(tool.finish().report().totals(), (12, 1));
}

#[test]
fn the_tool_can_be_killed_after_each_step() {
    let _others = keep_hooks_on();
    let mut steps = 0;
    loop {
        let target = at_work("@busy-musl-static checks 1");
        let pid = target.pid();
        let open = descriptors(target.pid());
        let blocked = proc_field(pid, "SigBlk");
        steps += 1;
        let killer = sh(&format!(
            "@killer {steps} {TOOL} --sample 1M -d 1ms -p {pid}"
        ));
        assert!(matches!(killer.status, 0 | 3), "{killer:?}");
        assert!(!killer.stderr.contains("is skipped"), "{killer:?}");
        until("it is its own again", || {
            proc_field(pid, "TracerPid") == "0" && proc_field(pid, "SigBlk") == blocked
        });
        // The next run takes over, or --restore mends it.
        // Under emulation each start of a trace takes seconds, so fewer do.
        let takes_over = steps % if emulated() { 9 } else { 3 } == 0;
        let next = if takes_over {
            "--in-process -d 1ms"
        } else {
            "--restore"
        };
        until("the tool's probe has gone", || {
            !sh(&format!("mem-leak {next} -p {pid}"))
                .stderr
                .contains("tracing")
        });
        assert_eq!(
            (patched_bytes(pid), descriptors(pid)),
            (0, open),
            "after step {steps}"
        );
        assert!(stubs(pid) <= 1, "after step {steps}: {:#x?}", mappings(pid));
        target.finish();
        if killer.status == 3 {
            break;
        }
    }
    assert!(steps > 30, "only {steps} steps were seen");
}

#[test]
fn a_restless_program_survives_being_patched() {
    let target = at_work("@busy-glibc checks 4 restless");
    for options in ["", "--follow", "--sample 4k"] {
        let report = sh(&format!("{TOOL} {options} -d 300ms -p {}", target.pid())).report();
        assert!(
            report
                .stacks()
                .iter()
                .all(|stack| stack["complete"] == true),
            "{}",
            report.0
        );
        assert_eq!(patched_bytes(target.pid()), 0);
    }
    target.finish();
}

#[test]
fn a_stopped_process_is_patched_and_stays_stopped() {
    let target = Gated::start("@heap-glibc family");
    let pid = target.pid();
    target.0.signal(Signal::SIGSTOP);
    until("it has stopped", || {
        proc_field(pid, "State").starts_with('T')
    });
    let tool = tracer(&format!("{TOOL} -p {pid}"));
    until("it is stopped still", || {
        proc_field(pid, "State").starts_with(['t', 'T'])
    });
    target.0.signal(Signal::SIGCONT);
    target.finish();
    assert_eq!(tool.finish().report().totals(), (5624, 7));
}

#[track_caller]
fn assert_refused(target: Gated, options: &str, cause: &str) {
    let pid = target.pid();
    let before = (patched_bytes(target.pid()), mappings(target.pid()));
    sh(&format!("{TOOL} {options} -d 1ms -p {pid}")).fails(1, cause);
    assert!(before == (patched_bytes(pid), mappings(pid)));
    target.finish();
}

#[test]
fn what_is_not_safe_is_refused_before_anything_is_written() {
    assert_refused(at_work("@family-glibc confined"), "", "seccomp");
    assert_refused(
        Gated::start("@custom pooled"),
        "--allocator 'free:loops_at_once(ptr)'",
        "loops_at_once",
    );
    for (other, cause) in [("mem-leak -f json", "breakpoint"), (TOOL, "another tool")] {
        let target = Gated::start("@heap-glibc family");
        let other = tracer(&format!("{other} -p {}", target.pid()));
        assert_refused(target, "", cause);
        assert_eq!(other.finish().report().totals(), (5624, 7));
    }
}
