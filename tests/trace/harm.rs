use crate::common::*;
use nix::sys::signal::Signal;

fn cpu_ticks(pid: u32) -> u64 {
    let stat = procfs::process::Process::new(pid as i32)
        .unwrap()
        .stat()
        .unwrap();
    stat.utime + stat.stime
}

#[test]
fn bad_alloc_is_caught_under_each_allocator() {
    for program in ["glibc", "static", "jemalloc", "tcmalloc", "over-mimalloc"] {
        let report = attached("mem-leak -f json", &format!("@objects-{program} throwing"))
            .report()
            .lossless();
        assert_eq!(figures(report.of_size(33)), (33, 3), "{program}");
    }
}

#[test]
fn fibers_move_between_threads() {
    assert_eq!(
        attached("mem-leak -f json", "@family-glibc fibers")
            .report()
            .under("on_fiber"),
        (100, 4)
    );
}

#[test]
fn go_with_cgo() {
    assert_eq!(
        sh("mem-leak -f json -- @cgo").report().under("leak_in_c"),
        (200 * 88, 200)
    );
}

#[test]
fn a_seccomp_allow_list() {
    assert_eq!(
        attached_midway("mem-leak -f json", "@family-glibc confined")
            .report()
            .totals(),
        (42, 1)
    );
}

#[test]
fn a_handler_that_allocates_on_a_high_signal_stack() {
    let report = attached("mem-leak -f json", "@custom interrupted")
        .report()
        .lossless();
    assert_eq!(
        (report.under("in_handler"), figures(report.of_size(48))),
        ((5, 1), (48, 1))
    );
}

#[test]
fn only_the_target_gets_breakpoints_and_they_go_with_the_tool() {
    for options in ["", "--follow", "--unreachable -i 10ms"] {
        let [mut target, bystander] = [0, 1].map(|_| Gated::start("@heap-glibc forever"));
        let tool = tracer(&format!(
            "mem-leak --probes {options} -o /dev/null -p {}",
            target.pid()
        ));
        assert!(patched_bytes(target.pid()) > 0 && patched_bytes(bystander.pid()) == 0);
        let before = cpu_ticks(target.pid());
        target.release();
        until("it is busy in the allocator", || {
            cpu_ticks(target.pid()) >= before + 10
        });
        tool.signal(Signal::SIGKILL);
        tool.finish();
        until("the breakpoints are gone", || {
            patched_bytes(target.pid()) == 0
        });
        until("it runs on", || {
            proc_field(target.pid(), "State").starts_with('R')
        });
        until("it has been let go", || {
            proc_field(target.pid(), "TracerPid") == "0"
        });
    }
}

#[test]
fn a_started_command_runs_on_whenever_the_tool_is_killed() {
    let dir = scratch();
    for delay in [0, 2, 7, 20, 60] {
        let done = path_in(&dir, &delay.to_string());
        let script = format!(
            "for i in 1 2 3 4 5 6; do {} forks 3 || exit; done; touch {done}",
            workload("family-glibc")
        );
        let tool = tracer(&format!("mem-leak -- sh -c '{script}'"));
        // Each delay puts the kill at another point of the command's forks and execs.
        std::thread::sleep(std::time::Duration::from_millis(delay));
        tool.signal(Signal::SIGKILL);
        until("the command has finished", || {
            std::path::Path::new(&done).exists()
        });
    }
}

#[test]
fn pauses_cause_no_eintr_and_lose_no_signal() {
    let mut target = Gated::start("@family-glibc waits 300");
    let tool = tracer(&format!(
        "mem-leak --unreachable -i 20ms -f json -p {}",
        target.pid()
    ));
    target.advance();
    for _ in 0..300 {
        // SAFETY: no pointers.
        let sent = unsafe { libc::kill(target.pid() as i32, libc::SIGRTMIN()) };
        assert_eq!(sent, 0);
        // Spreads the signals over many pauses.
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    // Ignored signals reach a traced process too, and would break its wait. The wait cannot be
    // mended if another thread takes the signal, or if the tool lets go before it is taken.
    // SAFETY: no pointers.
    let sent =
        unsafe { libc::syscall(libc::SYS_tgkill, target.pid(), target.pid(), libc::SIGWINCH) };
    assert_eq!(sent, 0);
    until("the signal is taken and the wait goes on", || {
        proc_field(target.pid(), "SigPnd") == "0000000000000000"
            && proc_field(target.pid(), "State").starts_with('S')
    });
    let outcome = tool.wait_for("paused process").interrupt().ok();
    target.finish();
    assert!(
        outcome
            .reports()
            .iter()
            .all(|report| report.totals() == (0, 0)),
        "epoll holds the only pointer"
    );
}

#[test]
fn a_wait_still_times_out_under_a_stream_of_ignored_signals() {
    let mut target = Gated::start("@family-glibc times_out");
    let pid = target.pid();
    let _tool = tracer(&format!("mem-leak --follow -p {}", target.pid()));
    target.release();
    target.release();
    until("the wait has ended", || {
        target.0.signal(Signal::SIGWINCH);
        proc_field(pid, "State").starts_with('Z')
    });
    target.finish();
}

#[test]
fn job_control_works_on_a_held_process() {
    let mut target = Gated::start("@heap-glibc stages");
    let tool = tracer(&format!("mem-leak --follow -f json -p {}", target.pid()));
    target.0.signal(Signal::SIGSTOP);
    until("it has stopped", || {
        proc_field(target.pid(), "State").starts_with(['t', 'T'])
    });
    target.0.signal(Signal::SIGCONT);
    target.advance();
    assert_eq!(tool.interrupt().report().totals(), (1000, 1));
    target.finish();
}
