use crate::common::*;
use nix::sys::signal::Signal;
use std::os::unix::process::CommandExt;
use std::process::Command;

const BPF: &[u32] = &[38, 39];
const SYS_PTRACE: u32 = 19;
const SYS_ADMIN: u32 = 21;
const SYS_RESOURCE: u32 = 24;
const SYSLOG: u32 = 34;

/// Runs as root, but with only these capabilities.
fn with_only(capabilities: &[u32], line: &str) -> Command {
    let mut command = command(line);
    let kept = capabilities.to_vec();
    // SAFETY: the hook makes only system calls.
    unsafe {
        command.pre_exec(move || {
            for capability in (0..64).filter(|capability| !kept.contains(capability)) {
                libc::prctl(libc::PR_CAPBSET_DROP, capability as libc::c_ulong);
            }
            Ok(())
        });
    }
    command
}

#[test]
fn targets_that_cannot_be_traced() {
    sh("mem-leak -p 4194303").fails(1, "there is no process 4194303");
    let server = Running::start(&mut command("@server 600"));
    until("it has threads", || {
        proc_field(server.pid(), "Threads") == "5"
    });
    let thread = std::fs::read_dir(format!("/proc/{}/task", server.pid()))
        .unwrap()
        .last()
        .unwrap()
        .unwrap()
        .file_name();
    sh(&format!("pfaults -p {}", thread.display())).fails(1, &format!("use -p {}", server.pid()));

    let old = Running::start(&mut command("@heap-32"));
    sh(&format!("malloc-stacks -p {}", old.pid())).fails(1, "32-bit");
    old.signal(Signal::SIGKILL);
    until("it is a zombie", || {
        proc_field(old.pid(), "State").starts_with('Z')
    });
    sh(&format!("mmfilepage -p {}", old.pid())).fails(1, "has already exited");
    sh("pfaults --cgroup /etc").fails(1, "not a cgroup v2 directory");
}

#[test]
fn a_target_that_exits_during_the_attach() {
    for delay in [0, 10, 30, 60, 100, 200] {
        let target = Gated::start("@heap-glibc family");
        let tool = Running::start(&mut command(&format!("mem-leak -p {}", target.pid())));
        // Each delay puts the exit at another point of the attach.
        std::thread::sleep(std::time::Duration::from_millis(delay));
        target.finish();
        let outcome = tool.finish();
        let explained = ["exited", "no process"]
            .iter()
            .any(|cause| outcome.stderr.contains(cause));
        assert!(
            (outcome.status == 1 && explained)
                || (outcome.status == 0 && outcome.stdout.contains("total_unfreed")),
            "{outcome:?}"
        );
    }
}

#[test]
fn missing_privileges_are_named() {
    run(&mut with_only(&[], "pfaults -d 1")).fails(1, "needs CAP_BPF and CAP_PERFMON");
    run(&mut with_only(&[39], "kmalloc-top -d 1")).fails(1, "needs CAP_PERFMON");
    sh("unshare -m sh -c 'mount -t tmpfs none /sys/kernel/btf && mmfilepage -d 1'")
        .fails(1, "CONFIG_DEBUG_INFO_BTF");
}

#[test]
fn the_least_capabilities_are_enough() {
    let trace = |capabilities: &[u32], tool: &str, workload: &str| {
        let target = Gated::start(workload);
        let tool = Running::start(&mut with_only(
            capabilities,
            &format!("{tool} -f json -p {}", target.pid()),
        ))
        .wait_for("Tracing");
        target.finish();
        tool.finish().ok()
    };
    let to_lock_memory = Vec::from_iter(linux_is_older_than(5, 11).then_some(SYS_RESOURCE));
    let with = |more: &[u32]| [BPF, &to_lock_memory, more].concat();
    assert!(
        trace(&with(&[]), "mmfilepage", "@pages-glibc touches 1 500").report()["processes"][0]["alloc"]
            .as_u64()
            >= Some(490)
    );
    assert!(
        trace(&with(&[SYSLOG]), "kmalloc-top", "@pages-glibc pipes 50")
            .report()
            .under("alloc_pipe_info")
            .1
            >= 95
    );
    assert_eq!(
        trace(
            &with(&[SYSLOG, SYS_PTRACE]),
            "malloc-stacks",
            "@pages-glibc gains"
        )
        .report()
        .under("by_brk")
        .0,
        5 * page_size()
    );

    // Debian's kernels keep perf events for CAP_SYS_ADMIN, and before 6.12 a user probe is one.
    let paranoid = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid")
        .unwrap()
        .trim()
        .parse::<i32>()
        .unwrap()
        > 2;
    assert!(
        trace(
            &with(if paranoid { &[SYS_ADMIN] } else { &[] }),
            "pfaults",
            "@pages-glibc touches 1 500"
        )
        .stdout
        .lines()
        .count()
            >= 500
    );
    let multi = sh("mem-leak --check").stdout.contains("uprobe.multi");
    let for_probes = with(if multi {
        &[SYS_PTRACE]
    } else {
        &[SYS_PTRACE, SYS_ADMIN]
    });
    assert_eq!(
        trace(&for_probes, "mem-leak", "@heap-glibc family")
            .report()
            .totals(),
        (5624, 7)
    );
}

#[test]
fn an_output_that_cannot_be_written() {
    let dir = scratch();
    let old = path_in(&dir, "old.json");
    let ran = path_in(&dir, "ran");
    let outcome = sh(&format!("mem-leak -o /nowhere/out.json -- touch {ran}"))
        .fails(1, "cannot write /nowhere/out.json");
    assert!(!outcome.stderr.contains("Tracing") && !std::path::Path::new(&ran).exists());

    std::fs::write(&old, "precious").unwrap();
    for tool in ["mem-leak", "mem-leak -i 1", "pfaults"] {
        for path in [&old, &ran] {
            sh(&format!("{tool} -o {path} -p 4194303")).fails(1, "no process");
        }
    }
    assert_eq!(
        (
            &*std::fs::read_to_string(&old).unwrap(),
            std::fs::read_dir(&dir).unwrap().count()
        ),
        ("precious", 1)
    );
}

#[test]
fn a_full_disk_does_not_cost_the_report() {
    let dir = scratch();
    let outcome = run(command("mem-leak -f json -o /dev/full -- @leaky").env("TMPDIR", dir.path()))
        .fails(1, "No space left");
    let saved = std::fs::read_dir(&dir)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    assert!(outcome.stderr.contains(saved.to_str().unwrap()));
    assert_eq!(
        Report::parse(&std::fs::read_to_string(saved).unwrap()).totals(),
        (3000, 3)
    );
    sh("pfaults -o /dev/full -d 1").fails(1, "No space left");
}

#[test]
fn a_second_ctrl_c_hurries_the_report() {
    // A server that never answers keeps the tool busy with the names.
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut target = Gated::start("@frames-by-id inlining");
    let cache = scratch();
    let mut tool = command(&format!("mem-leak -f json -p {}", target.pid()));
    tool.env(
        "DEBUGINFOD_URLS",
        format!("http://{}", server.local_addr().unwrap()),
    )
    .env("DEBUGINFOD_CACHE_PATH", cache.path())
    .env("NO_PROXY", "127.0.0.1")
    .env("no_proxy", "127.0.0.1");
    let tool = Running::start(&mut tool).wait_for("Tracing");
    target.advance();
    tool.signal(Signal::SIGINT);
    let connection = server.accept().unwrap();
    // The gap is part of the input: a signal that closely follows another is taken for a copy of
    // it.
    std::thread::sleep(std::time::Duration::from_millis(100));
    tool.signal(Signal::SIGINT);
    let tool = tool.wait_for("Finishing the report");
    drop(connection);
    assert_eq!(tool.finish().report().totals(), (77, 1));
}
