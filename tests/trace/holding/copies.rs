//! A probed process is held, whatever it seems able to do.

use crate::common::*;
use nix::sys::signal::Signal;

#[test]
fn a_program_that_shows_no_sign_of_copying_its_code_survives_the_copy() {
    for scenario in ["copies", "loads_a_copier @copying.so", "execs_a_copier"] {
        attached(
            "mem-leak --probes --fail-over 1M",
            &format!("@copying {scenario}"),
        )
        .fails(1, "has moved its code");
    }
}

#[test]
fn a_copy_in_a_file_is_repaired_there() {
    let dir = scratch();
    let gate = "mem-leak --probes --fail-over 1M";
    for sharing in ["shared", "private"] {
        let program = format!("@copying copies_to_a_file {sharing}");
        attached(gate, &program).fails(1, "has moved its code");
        let program = format!("{program} {}", path_in(&dir, sharing));
        attached(gate, &program).fails(1, "has moved its code");
        // This run uses the file that the traced one has left.
        sh(&program).ok();
    }
}

#[test]
fn a_program_that_has_moved_to_a_file_is_known_as_such() {
    let dir = scratch();
    let program = format!("@delicate-static moves_its_text {}", path_in(&dir, "copy"));
    let gate = "mem-leak --probes --fail-over 1M";
    for outcome in [attached(gate, &program), attached_midway(gate, &program)] {
        outcome.fails(1, "has moved its code");
    }
}

#[test]
fn a_copy_in_another_users_file_is_repaired_only_in_memory() {
    let dir = scratch();
    let path = path_in(&dir, "copy");
    let clean = path_in(&dir, "clean");
    sh(&format!("@copying copies_to_a_file private {clean}")).ok();
    std::fs::write(&path, "").unwrap();
    std::os::unix::fs::chown(&path, Some(65534), None).unwrap();
    let program = format!("@copying copies_to_a_file private {path}");
    attached("mem-leak --probes", &program).ok();
    assert!(std::fs::read(path).unwrap() != std::fs::read(clean).unwrap());
}

#[test]
fn a_copy_after_an_exec_is_repaired_even_if_the_tool_is_stopped() {
    let target = Gated::start("@copying execs_a_copier");
    let tool = tracer(&format!("mem-leak --max-hold 50ms -p {}", target.pid()));
    tool.signal(Signal::SIGSTOP);
    target.finish();
}

#[test]
fn a_copier_that_cannot_be_held_gets_no_breakpoints() {
    let sanitized = Gated::start("env ASAN_OPTIONS=exitcode=0 @delicate-asan moves_its_library");
    sh(&format!("mem-leak --probes -p {}", sanitized.pid())).fails(1, "uses ptrace itself");
    assert_eq!(patched_bytes(sanitized.pid()), 0);
    sanitized.finish();

    let target = Gated::start("@copying copies");
    let _first = tracer(&format!("mem-leak -p {}", target.pid()));
    sh(&format!("mem-leak -p {}", target.pid()))
        .fails(1, "already holds it")
        .fails(1, "copying can move code");
    target.finish();
}

#[test]
fn a_second_tool_takes_hold_when_the_first_has_gone() {
    let target = Gated::start("@heap-glibc family");
    let line = format!("mem-leak -f json -p {}", target.pid());
    let first = tracer(&line);
    let first_ptracer = proc_field(target.pid(), "TracerPid");
    let second = tracer(&line);
    first.interrupt().ok();
    until("the second holds it", || {
        !["0", &first_ptracer].contains(&&*proc_field(target.pid(), "TracerPid"))
    });
    target.finish();
    assert_eq!(second.finish().report().totals(), (5624, 7));
}

#[test]
fn the_trace_ends_if_its_ptracer_dies() {
    let target = Gated::start("@copying copies");
    let tool = tracer(&format!("mem-leak -p {}", target.pid()));
    let ptracer = proc_field(target.pid(), "TracerPid").parse().unwrap();
    assert!(ptracer > 0);
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(ptracer), Signal::SIGKILL).unwrap();
    tool.finish().fails(1, "has died");
    assert_eq!(patched_bytes(target.pid()), 0);
    target.finish();
}

#[test]
fn a_process_that_leaves_the_selection_is_let_go_without_its_breakpoints() {
    let cgroup = Cgroup::new("left");
    let elsewhere = Cgroup::new("entered");
    let target = Gated::start("@copying copies");
    cgroup.add(target.pid());
    let _tool = tracer(&format!("mem-leak --cgroup {}", cgroup.0));
    assert_ne!(proc_field(target.pid(), "TracerPid"), "0");
    elsewhere.add(target.pid());
    until("it is let go", || {
        proc_field(target.pid(), "TracerPid") == "0"
    });
    target.finish();
}

#[test]
fn options_about_holding_are_refused_by_a_trace_that_holds_nothing() {
    for option in ["--no-hold", "--max-hold 1s"] {
        for source in ["syscalls", "faults"] {
            sh(&format!(
                "malloc-stacks --source {source} {option} -d 1ms --name nobody-has-it"
            ))
            .fails(2, "holds no process");
        }
    }
}

#[test]
fn a_loader_is_known_under_any_name() {
    let mappings = procfs::process::Process::myself().unwrap().maps().unwrap();
    let loader = mappings.into_iter().find_map(|it| match it.pathname {
        procfs::process::MMapPath::Path(path) if path.to_str()?.contains("/ld-") => Some(path),
        _ => None,
    });
    let dir = scratch();
    let renamed = path_in(&dir, "starter");
    sh(&format!("cp {} {renamed}", loader.unwrap().display())).ok();
    let report = sh(&format!("mem-leak -f json -- {renamed} @heap-glibc family")).report();
    assert_eq!(report.lossless().under("family"), (5624, 7));
}

const POOL: &str = "--allocator 'alloc:pool_get(size)' --allocator 'free:pool_put(ptr)'";

#[test]
fn a_program_that_hooks_its_allocator_during_the_trace_survives() {
    let report = attached(&format!("mem-leak -f json {POOL}"), "@hooking hooks").report();
    assert!(
        report.warns("runs a copy of its allocator's"),
        "{}",
        report.0
    );
}

#[test]
fn the_stub_makes_way_for_a_hook() {
    let started = sh(&format!(
        "mem-leak --fail-over 1M {POOL} -- @hooking hooks early"
    ));
    let running = attached(
        &format!("mem-leak --fail-over 1M {POOL}"),
        "@hooking hooks early",
    );
    for outcome in [started, running] {
        outcome.fails(1, "has made its allocator's code writable");
    }
}

#[test]
fn a_hook_that_copies_before_it_unprotects_works_under_the_stub() {
    for way in ["--exact", "--in-process"] {
        attached(&format!("mem-leak {way} {POOL}"), "@hooking hooks").ok();
    }
}

#[test]
fn a_hook_that_has_copied_the_jump_to_the_stub_works() {
    let tool = "mem-leak --exact -f json --allocator 'alloc:pool_take(size)'";
    for how in ["", "as_it_is", "as_it_is into_data"] {
        let target = Gated::start(&format!("@hooking hooks_by_a_long_jump {how}"));
        let tool = default_tracer(&format!("{tool} -p {}", target.pid()));
        target.finish();
        let report = tool.finish().report();
        assert!(report.warns("has made its allocator's code writable"));
    }
}

#[test]
fn copies_that_are_first_run_after_the_trace_have_no_breakpoints() {
    for (options, program) in [
        (POOL, "@hooking hooks"),
        ("", "@copying copies_in_two_steps"),
    ] {
        let mut target = Gated::start(program);
        let tool = tracer(&format!("mem-leak {options} -p {}", target.pid()));
        target.advance();
        tool.interrupt().ok();
        target.finish();
    }
}

const HOOKING: [&str; 3] = [
    "@hooking hooks",
    "@hooking unhooks",
    "@hooking prepares_a_hook",
];

fn kill_and_await_release(tool: Running, target: &Gated) {
    tool.signal(Signal::SIGKILL);
    tool.finish();
    until("it is let go", || {
        proc_field(target.pid(), "TracerPid") == "0"
    });
}

#[test]
fn copies_are_repaired_even_if_the_tool_is_killed() {
    let hooking = HOOKING.map(|program| (POOL, program));
    for &(options, program) in hooking
        .iter()
        .chain([&("", "@copying copies_in_two_steps")])
    {
        let mut target = Gated::start(program);
        let tool = tracer(&format!("mem-leak {options} -p {}", target.pid()));
        target.advance();
        kill_and_await_release(tool, &target);
        target.finish();
    }
}

#[test]
fn a_hook_that_a_killed_tool_has_left_prepared_works_without_the_stub() {
    for cure in ["--restore".into(), format!("--exact -d 1ms {POOL}")] {
        let mut target = Gated::start("@hooking prepares_a_hook");
        let tool = tracer(&format!("mem-leak --exact {POOL} -p {}", target.pid()));
        target.advance();
        kill_and_await_release(tool, &target);
        sh(&format!("mem-leak {cure} -p {}", target.pid())).ok();
        target.finish();
    }
}

#[test]
fn a_child_that_is_not_traced_inherits_no_broken_hook() {
    // With a short hold, the child runs while it is searched.
    for options in ["", "--max-hold 1ms", "--exact"] {
        for program in HOOKING {
            let mut target = Gated::start(&format!("env FORKS=1 {program}"));
            let tool = tracer(&format!("mem-leak {options} {POOL} -p {}", target.pid()));
            target.advance();
            tool.interrupt().ok();
            target.finish();
        }
    }
}

#[test]
fn a_hook_can_be_removed_at_any_time() {
    for way in ["", "--exact"] {
        // By then it has hooked, has unhooked, and has called the functions again.
        for steps_while_traced in 1..=3 {
            let mut target = Gated::start("@hooking unhooks");
            let tool = tracer(&format!("mem-leak {way} {POOL} -p {}", target.pid()));
            for _ in 0..steps_while_traced.min(2) {
                target.advance();
            }
            if steps_while_traced < 3 {
                tool.interrupt().ok();
            }
            target.finish();
        }
    }
}

#[test]
fn a_hook_that_was_prepared_during_the_trace_can_be_used_after_it() {
    for (way, how) in [("", ""), ("--exact", ""), ("--in-process", "by_pointer")] {
        let mut target = Gated::start(&format!("@hooking prepares_a_hook {how}"));
        let tool = tracer(&format!("mem-leak {way} {POOL} -p {}", target.pid()));
        target.advance();
        tool.interrupt().ok();
        target.finish();
    }
}

#[test]
fn a_hook_in_the_loader_leaves_the_stub_in_use() {
    let outcome = sh("mem-leak -f json -- @hooking unprotects_the_loader").ok();
    assert!(!outcome.stderr.contains("gets probes"), "{outcome:?}");
    let report = outcome.report().lossless();
    assert_eq!(figures(report.of_size(77)), (77, 1));
}

#[test]
fn a_function_that_is_hooked_already_is_not_probed() {
    let mut target = Gated::start("@hooking hooks");
    target.advance();
    let tool = Running::start(&mut command(&format!(
        "mem-leak {POOL} -p {}",
        target.pid()
    )));
    let tool = tool.wait_for("");
    target.finish();
    tool.finish()
        .fails(1, "has changed the first instructions of pool_");
}

fn under_dmtcp() -> String {
    let library = workload("libdmtcp.so");
    format!("env LD_PRELOAD={library} @heap-glibc family")
}

fn assert_left_alone_when_started(options: &str) {
    let program = under_dmtcp();
    let started = sh(&format!("mem-leak {options} -- {program}")).ok();
    for warning in ["under DMTCP", "some may have been missed"] {
        assert!(started.stderr.contains(warning), "{started:?}");
    }
    sh(&format!("mem-leak {options} --fail-over 1G -- {program}")).fails(1, "is not probed");
}

#[test]
fn a_process_that_saves_checkpoints_of_itself_is_left_alone() {
    let target = Gated::start(&under_dmtcp());
    for options in ["", "--in-process"] {
        sh(&format!("mem-leak {options} -d 1ms -p {}", target.pid())).fails(1, "under DMTCP");
    }
    assert_eq!(stubs(target.pid()), 0);
    target.finish();
    assert_left_alone_when_started("");
}

#[test]
fn a_process_that_saves_checkpoints_loses_its_launchers_probes() {
    assert_left_alone_when_started("--probes");
}

#[test]
fn a_programs_own_breakpoint_reaches_it() {
    let mut target = Gated::start("@hooking traps");
    let _tool = tracer(&format!("mem-leak {POOL} -p {}", target.pid()));
    target.release();
    assert_eq!(target.0.finish().status, 7);
}

#[test]
fn a_process_that_another_tracer_holds_is_probed_only_on_request() {
    let target = Gated::start("@heap-glibc family");
    let pid = nix::unistd::Pid::from_raw(target.pid() as i32);
    // The end of the thread lets it go.
    let with_rival = move || {
        nix::sys::ptrace::seize(pid, nix::sys::ptrace::Options::empty()).unwrap();
        sh(&format!("mem-leak -d 1ms -p {pid}")).fails(1, "add --no-hold");
        sh(&format!("mem-leak --no-hold -d 1ms -p {pid}")).ok();
    };
    std::thread::spawn(with_rival).join().unwrap();
    target.finish();
}
