//! A process that is frozen, or stuck in the kernel, keeps neither the tool nor another process
//! waiting.

use crate::common::*;

/// A cgroup of the test's own, which is thawed if the test fails.
struct Freezer {
    cgroup: Cgroup,
    is_v1: bool,
}

impl Freezer {
    /// One of each version that the machine has mounted.
    fn all(name: &str) -> Vec<Self> {
        let mut freezers = vec![Self {
            cgroup: Cgroup::new(name),
            is_v1: false,
        }];
        let mounts = procfs::mounts().unwrap();
        if let Some(mount) = mounts
            .iter()
            .find(|it| it.fs_vfstype == "cgroup" && it.fs_mntops.contains_key("freezer"))
        {
            let dir = format!("{}/memtap-{}-{name}", mount.fs_file, std::process::id());
            std::fs::create_dir(&dir).unwrap();
            freezers.push(Self {
                cgroup: Cgroup(dir),
                is_v1: true,
            });
        }
        freezers
    }

    fn freeze(&self, pid: u32) -> Frozen<'_> {
        self.cgroup.add(pid);
        self.set("FROZEN", "1");
        let (file, text) = if self.is_v1 {
            ("freezer.state", "FROZEN")
        } else {
            ("cgroup.events", "frozen 1")
        };
        until("it is frozen", || {
            std::fs::read_to_string(format!("{}/{file}", self.cgroup.0))
                .unwrap()
                .contains(text)
        });
        Frozen(self)
    }

    fn set(&self, v1: &str, v2: &str) {
        let (file, text) = if self.is_v1 {
            ("freezer.state", v1)
        } else {
            ("cgroup.freeze", v2)
        };
        std::fs::write(format!("{}/{file}", self.cgroup.0), text).unwrap();
    }
}

/// To drop it thaws the process.
struct Frozen<'a>(&'a Freezer);

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        self.0.set("THAWED", "0");
    }
}

fn at_step(scenario: &str) -> Gated {
    let mut target = Gated::start(&format!("@elusive {scenario}"));
    target.advance();
    target
}

/// The fault is a wait without end, so the limit can be one that a loaded machine keeps.
fn healthy_process() -> Gated {
    at_step(if emulated() {
        "has_a_heartbeat 60"
    } else {
        "has_a_heartbeat 3"
    })
}

/// Each way to pause a process ends while `blocked` is still blocked. `is_scanned` is whether its
/// threads can stop.
#[track_caller]
fn assert_nobody_waits_for(blocked: u32, is_scanned: bool) {
    let healthy = healthy_process();
    let pids = format!("-p {},{blocked}", healthy.pid());
    let before = mappings(blocked);
    for options in ["--in-process", "--in-process --follow"] {
        let report = sh(&format!("mem-leak {options} -f json -d 50ms {pids}")).report();
        assert!(
            report.warns(&format!("process {blocked} is skipped")),
            "{}",
            report.0
        );
        assert!(
            !report.warns(&format!("process {} is skipped", healthy.pid())),
            "{}",
            report.0
        );
    }
    assert_eq!((stubs(healthy.pid()), mappings(blocked)), (1, before));
    let report = sh(&format!(
        "mem-leak --unreachable --follow -f json -d 50ms {pids}"
    ))
    .report();
    assert_eq!(
        !report.warns(&format!("process {blocked} is not scanned")),
        is_scanned,
        "{}",
        report.0
    );
    assert_eq!(
        list(&sh(&format!("mem-leak --explain -f json {pids}")).report()["processes"]).len(),
        2
    );
    assert_eq!(proc_field(blocked, "TracerPid"), "0");
    healthy.finish();
}

#[test]
fn nobody_waits_for_a_frozen_process() {
    for freezer in Freezer::all("attach") {
        let target = at_step("waits_then_leaks");
        let frozen = freezer.freeze(target.pid());
        assert_nobody_waits_for(target.pid(), !freezer.is_v1);
        drop(frozen);
        target.finish();
    }
}

#[test]
fn nobody_waits_for_the_parent_of_a_vfork() {
    let target = at_step("is_stuck_in_vfork");
    assert_nobody_waits_for(target.pid(), false);
    target.finish();
}

#[test]
fn a_freezer_that_the_tool_cannot_see_is_found_out() {
    for freezer in Freezer::all("unseen") {
        let target = at_step("waits_then_leaks");
        let pid = target.pid();
        let before = (mappings(pid), proc_field(pid, "SigBlk"));
        let frozen = freezer.freeze(pid);
        let script = format!(
            "mount -t tmpfs none /sys/fs/cgroup && exec mem-leak --in-process -f json -d 1ms -p \
             {pid}"
        );
        assert!(
            run(command("unshare -m sh -c").arg(script))
                .report()
                .warns("is skipped")
        );
        assert_eq!((mappings(pid), proc_field(pid, "SigBlk")), before);
        drop(frozen);
        target.finish();
    }
}

#[test]
fn a_process_gets_the_stub_once_it_can_and_is_restored_while_frozen() {
    for freezer in Freezer::all("detach") {
        let mut target = at_step("is_stuck_in_vfork");
        let pid = target.pid();
        let tool = tracer(&format!(
            "mem-leak --in-process --follow -v -f json -p {pid}"
        ));
        target.advance();
        let tool = tool.wait_for("is probed");
        target.advance();
        let frozen = freezer.freeze(pid);
        let report = tool.interrupt().report();
        assert!(
            report.under("leaks") == (3000, 3) && report["joined_late"] == 1,
            "{}",
            report.0
        );
        assert_eq!(
            (patched_bytes(pid), proc_field(pid, "TracerPid")),
            (0, "0".into())
        );
        drop(frozen);
        target.finish();
    }
}
