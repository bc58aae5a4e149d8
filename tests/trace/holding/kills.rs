//! A tool that is killed just while the kernel places or removes its probes leaves none behind.

use crate::common::*;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;

#[test]
fn a_kill_amid_the_kernels_work_on_probes_leaves_no_breakpoint() {
    let _others = keep_hooks_on();
    // What the kernel leaks stays with the file, so this test has its own.
    let dir = scratch();
    let program = path_in(&dir, "heap");
    sh(&format!("cp @heap-jemalloc-static {program}")).ok();
    let target = Gated::start(&format!("{program} family"));
    let pid = target.pid();
    let line = format!("mem-leak --probes -p {pid}");
    let first = tracer(&line);
    let places = patched_places(pid);
    first.interrupt().ok();
    assert!(places.len() > 10);

    let memory = std::fs::File::open(format!("/proc/{pid}/mem")).unwrap();
    let code = || {
        let byte_at = |&place: &u64| {
            let mut byte = [0];
            memory.read_exact_at(&mut byte, place).unwrap();
            byte
        };
        places.iter().map(byte_at).collect::<Vec<_>>()
    };
    let original = code();
    for round in 0..if emulated() { 4 } else { 10 } {
        let mut tool = Running::start(command(&line).process_group(0));
        let mut before = original.clone();
        if round % 2 == 1 {
            tool = tool.wait_for("Tracing ");
            before = code();
            tool.signal(Signal::SIGINT);
        }
        // The work can take less than a millisecond, so there is no time to sleep.
        let start = std::time::Instant::now();
        while code() == before {
            assert!(start.elapsed() < PATIENCE);
        }
        killpg(Pid::from_raw(tool.pid() as i32), Signal::SIGKILL).unwrap();
        tool.finish();
        until("it is as it was", || {
            code() == original && proc_field(pid, "TracerPid") == "0"
        });
    }
    target.finish();
}
