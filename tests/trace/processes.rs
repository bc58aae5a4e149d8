use crate::common::*;

const LEAKS: &str = "mem-leak -f json";

#[test]
fn each_child_is_counted_separately() {
    for report in [
        sh(&format!("{LEAKS} -- @family-glibc forks 3")),
        attached(&format!("{LEAKS} --follow"), "@family-glibc forks 3"),
    ] {
        let report = report.report().lossless();
        assert_eq!(
            (
                report.totals(),
                report.stacks().len(),
                &report["joined_late"]
            ),
            ((1900, 4), 4, &0.into())
        );
        assert_frames(report.of_size(300), &["worker", "forks", "main"]);
    }
    let merged = sh(&format!("{LEAKS} --merge -- @family-glibc forks 3")).report();
    assert_eq!(
        (
            figures(merged.only("worker")),
            merged.only("worker")["pid"].is_null()
        ),
        ((900, 3), true)
    );
    assert_eq!(
        attached(LEAKS, "@family-glibc forks 3").report().totals(),
        (1000, 1)
    );
}

#[test]
fn exec_discards_the_old_blocks() {
    assert_eq!(
        sh(&format!("{LEAKS} -- @family-glibc execs"))
            .report()
            .totals(),
        (42, 1)
    );
    assert_eq!(
        sh(&format!("{LEAKS} -- @family-glibc thread_execs"))
            .report()
            .totals(),
        (42, 1)
    );
    let report = attached(LEAKS, "@family-glibc execs").report();
    assert_eq!(report.totals(), (42, 1));
    assert_frames(report.of_size(42), &["reborn", "main"]);
}

#[test]
fn a_vfork_child_borrows_its_parents_heap() {
    let report = sh(&format!("{LEAKS} -- @family-glibc vforks")).report();
    assert_eq!(report.totals(), (107, 3));
    assert!(
        report.of_size(5)["pid"] == report.of_size(60)["pid"]
            && report.of_size(5)["pid"] != report.of_size(42)["pid"]
    );
    assert_eq!(
        sh("malloc-stacks --source calls -f json -- @family-glibc vforks")
            .report()
            .totals(),
        (107, 3)
    );
}

#[test]
fn inside_a_pid_namespace_with_a_pid_used_twice() {
    let inside = "unshare -p -f --mount-proc";
    let report = sh(&format!("{inside} {LEAKS} -- @family-glibc reuses_pid")).report();
    assert_eq!(
        (
            report.totals(),
            &report.of_size(10)["pid"],
            &report.of_size(20)["pid"]
        ),
        ((30, 2), &5000.into(), &5000.into())
    );
    assert!(
        sh(&format!(
            "{inside} pfaults --only -- @family-glibc reuses_pid"
        ))
        .ok()
        .stdout
        .contains(",5000,0x")
    );
    sh("unshare -p -f pfaults -d 1").fails(1, "--mount-proc");
}

#[test]
fn a_target_with_its_own_root_and_namespaces() {
    let root = scratch();
    sh(&format!(
        "mkdir -p {0}/lib {0}/opt {0}/usr/lib",
        root.path().display()
    ))
    .ok();
    sh(&format!(
        "cp /lib/ld-musl-{}.so.1 {}",
        std::env::consts::ARCH,
        path_in(&root, "lib")
    ))
    .ok();
    sh(&format!("cp @heap-musl {}", path_in(&root, "opt/app"))).ok();
    let wrapper = Gated::start(&format!(
        "unshare -p -f -m chroot {} /opt/app chain",
        root.path().display()
    ));
    let pid = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .find_map(|entry| {
            let status = std::fs::read_to_string(entry.path().join("status")).ok()?;
            status
                .contains(&format!("PPid:\t{}\n", wrapper.pid()))
                .then(|| entry.file_name().into_string().unwrap())
        });
    let pid = pid.unwrap();
    let tool = tracer(&format!("{LEAKS} -p {pid}"));
    wrapper.finish();
    let report = tool.finish().report();
    assert_frames(
        report.of_size(12),
        &["strdup", "inner", "outer", "chain", "main"],
    );
    assert_eq!(
        (
            frame(report.of_size(12), "inner")["module"].as_str(),
            report.of_size(12)["pid"].to_string()
        ),
        (Some("/opt/app"), pid)
    );
}

#[test]
fn several_pids_until_the_last_exits() {
    let [one, two, bystander] = [0, 1, 2].map(|_| Gated::start("@family-glibc reborn"));
    let pids = [one.pid(), two.pid()];
    let tool = tracer(&format!("{LEAKS} -p {},{}", one.pid(), two.pid()));
    for target in [bystander, one, two] {
        target.finish();
    }
    let report = tool.finish().report();
    assert_eq!(report.totals(), (84, 2));
    assert!(
        pids.iter()
            .all(|pid| report.stacks().iter().any(|stack| stack["pid"] == *pid))
    );
}

/// Until the tool, which must have been given `-v`, has put its probes in a new process.
#[track_caller]
fn await_probes(tool: Running, pid: u32) -> Running {
    tool.wait_for(&format!(": process {pid} is probed"))
}

#[test]
fn by_name_now_and_later_beyond_fifteen_bytes() {
    let dir = scratch();
    let name = format!("a-very-long-name-{}", std::process::id());
    let [wanted, other] = [name.clone(), format!("{name}-not")].map(|name| path_in(&dir, &name));
    for path in [&wanted, &other] {
        sh(&format!("cp @family-glibc {path}")).ok();
    }
    let [early, early_other] =
        [&wanted, &other].map(|path| Gated::start(&format!("{path} reborn")));
    let tool = tracer(&format!("{LEAKS} -v --name {name}"));
    let [late, late_other] = [&wanted, &other].map(|path| Gated::start(&format!("{path} reborn")));
    let tool = await_probes(tool, late.pid());
    for target in [early, early_other, late, late_other] {
        target.finish();
    }
    let report = tool.interrupt().report();
    assert_eq!(
        (
            report.totals(),
            &report["joined_late"],
            report.warns("1 process joined late")
        ),
        ((84, 2), &1.into(), true)
    );
}

#[test]
fn by_a_name_that_a_process_gives_itself() {
    let name = format!("worker{}", std::process::id());
    let mut target = Gated::start(&format!("@family-glibc renames {name}"));
    let tool = tracer(&format!("{LEAKS} -v --name {name}"));
    target.advance();
    let tool = await_probes(tool, target.pid());
    target.finish();
    assert_eq!(tool.interrupt().report().of_size(42)["comm"], name);
}

/// A new cgroup, with one called `inner` inside it.
fn cgroup(name: &str) -> String {
    let mount = procfs::mounts()
        .unwrap()
        .into_iter()
        .find(|mount| mount.fs_vfstype == "cgroup2")
        .unwrap()
        .fs_file;
    let group = format!("{mount}/memtap-{name}-{}", std::process::id());
    std::fs::create_dir_all(format!("{group}/inner")).unwrap();
    group
}

fn remove_cgroup(group: &str) {
    std::fs::remove_dir(format!("{group}/inner")).unwrap();
    std::fs::remove_dir(group).unwrap();
}

#[test]
fn a_process_that_comes_back_may_have_other_code() {
    let group = cgroup("return");
    let mut target =
        Gated::start("@frames-glibc plugins_in_steps @plugin-a.so from_a @plugin-b.so from_b");
    let pid = target.pid();
    let enter =
        |path| std::fs::write(format!("{group}/{path}/cgroup.procs"), pid.to_string()).unwrap();
    target.advance();
    enter("inner");
    let tool = tracer(&format!("{LEAKS} -v --cgroup {group}/inner"));
    target.advance();
    enter(".");
    until("the probes are gone", || patched_bytes(pid) == 0);
    target.advance();
    enter("inner");
    let tool = await_probes(tool, pid);
    target.finish();
    let outcome = tool.interrupt();
    remove_cgroup(&group);
    let report = outcome.report();
    assert_eq!(
        (report.under("from_a"), report.under("from_b")),
        ((111, 1), (222, 1))
    );
}

#[test]
fn by_cgroup_subtree() {
    let group = cgroup("subtree");
    let [before, after, outside] = [0, 1, 2].map(|_| Gated::start("@family-glibc reborn"));
    let enter = |target: &Gated| {
        std::fs::write(
            format!("{group}/inner/cgroup.procs"),
            target.pid().to_string(),
        )
        .unwrap()
    };
    enter(&before);
    let [leaks, faults] =
        [&format!("{LEAKS} -v"), "pfaults"].map(|tool| tracer(&format!("{tool} --cgroup {group}")));
    enter(&after);
    let leaks = await_probes(leaks, after.pid());
    let pids = [&before, &after, &outside].map(|target| format!(",{},0x", target.pid()));
    for target in [before, after, outside] {
        target.finish();
    }
    let leaks = leaks.interrupt();
    let faults = faults.interrupt();
    remove_cgroup(&group);
    assert_eq!(leaks.report().totals(), (84, 2));
    assert_eq!(
        pids.map(|pid| faults.stdout.contains(&pid)),
        [true, true, false]
    );
}

#[test]
fn a_command_runs_as_another_user() {
    let outcome = sh("mem-leak -f json --user nobody -- sh -c 'echo $(id -u) $USER'").ok();
    assert!(
        outcome.stderr.contains("\n65534 nobody\n"),
        "{}",
        outcome.stderr
    );
}

#[test]
fn a_process_that_has_exited_takes_no_room() {
    let job = format!(
        "for i in $(seq 30); do {} threads 1 1; done",
        workload("heap-glibc")
    );
    for tool in [
        "malloc-stacks",
        "malloc-stacks --source faults",
        "mem-leak --mmap",
    ] {
        let report = sh(&format!("{tool} --max-threads 8 -f json -c '{job}'"))
            .report()
            .lossless();
        assert!(
            report
                .stacks()
                .iter()
                .filter(|stack| stack["comm"] == "heap-glibc")
                .count()
                >= 30,
            "{tool}"
        );
    }
}

#[test]
fn a_tool_inside_the_cgroup_does_not_trace_its_own_helpers() {
    let cgroup = Cgroup::new("with-the-tool");
    let target = Gated::start("@heap-glibc family");
    cgroup.add(target.pid());
    let script = format!(
        "read line; exec mem-leak --max-overhead none -f json --cgroup {}",
        cgroup.0
    );
    let (gate, opener) = std::io::pipe().unwrap();
    let tool = Running::start(command("sh -c").arg(script).stdin(gate));
    cgroup.add(tool.pid());
    drop(opener);
    let tool = tool.wait_for("Tracing ");
    target.finish();
    let report = tool.interrupt().report().lossless();
    assert_eq!(list(&report["processes"]).len(), 1, "{}", report.0);
    assert_eq!(report.totals(), (5624, 7));
}
