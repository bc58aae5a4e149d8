//! An ordinary user traces their own processes, where BPF is forbidden.

use crate::common::*;
use nix::sys::signal::Signal;
use std::path::Path;

const LEAKS: &str = "mem-leak -f json";
const GATE: &str = "mem-leak --unreachable --fail-over 0 -f json";

/// Makes command lines that run as nobody, who may be unable to reach the build's folder.
struct User {
    copies: tempfile::TempDir,
    /// What goes before each line.
    prefix: String,
}

impl User {
    /// The profiles are those of `tests/workloads/confine.c`.
    fn with(profile: &str) -> Self {
        Self {
            copies: scratch(),
            prefix: format!("@confine {profile}"),
        }
    }

    fn line(&self, line: &str) -> String {
        let tools = Path::new(env!("CARGO_BIN_EXE_mem-leak")).parent().unwrap();
        let copy_of = |word: &str| {
            let name = word.trim_start_matches('@');
            let original = match word {
                _ if word.starts_with('@') => workload(name).into(),
                "mem-leak" | "malloc-stacks" | "pfaults" => tools.join(word),
                _ => return word.to_string(),
            };
            let copy = path_in(&self.copies, name);
            // A descriptor that another test's child inherited would make the copy busy.
            if !Path::new(&copy).exists() {
                sh(&format!("cp {} {copy}", original.display())).ok();
            }
            copy
        };
        let words: Vec<String> = line.split(' ').map(copy_of).collect();
        format!("{} {}", self.prefix, words.join(" "))
    }

    fn sh(&self, line: &str) -> Outcome {
        sh(&self.line(line))
    }

    fn attach(&self, tool: &str, pid: u32) -> Running {
        default_tracer(&self.line(&format!("{tool} -p {pid}")))
    }
}

/// Namespaces into which each command comes with its own filter, as by `docker exec`.
struct Container {
    user: User,
    _first_process: Running,
}

fn only_child(pid: u32) -> u32 {
    let find = || {
        let mut all = procfs::process::all_processes().unwrap().flatten();
        all.find(|it| it.stat().is_ok_and(|stat| stat.ppid as u32 == pid))
    };
    until("it has a child", || find().is_some());
    find().unwrap().pid as u32
}

impl Container {
    fn with(profile: &str) -> Self {
        let start = "unshare --pid --mount-proc --kill-child sh -c 'echo up >&2; exec sleep 600'";
        let first = Running::start(&mut command(start)).wait_for("up");
        let mut user = User::with(profile);
        let entry = format!("nsenter --pid --mount --target {}", only_child(first.pid()));
        user.prefix = format!("{entry} {}", user.prefix);
        Self {
            user,
            _first_process: first,
        }
    }

    /// Also returns its PID outside, and inside.
    fn start(&self, line: &str) -> (Gated, u32, u32) {
        let target = Gated::start(&self.user.line(line));
        let outside = only_child(target.pid());
        let pids = proc_field(outside, "NSpid");
        let inside = pids.split_whitespace().last().unwrap().parse().unwrap();
        (target, outside, inside)
    }
}

/// The figures, the lines and the completeness of each stack.
fn essence(report: &Report) -> Vec<String> {
    let describe = |stack: &serde_json::Value| {
        let frames = list(&stack["frames"]).iter();
        let places: Vec<_> = frames.map(|it| (&it["function"], &it["line"])).collect();
        format!("{:?} {} {places:?}", figures(stack), stack["complete"])
    };
    let mut stacks: Vec<String> = report.stacks().iter().map(describe).collect();
    stacks.sort();
    stacks
}

#[test]
fn a_leak_is_found_in_a_container_and_the_code_is_put_back() {
    let container = Container::with("docker");
    let (mut target, outside, inside) = container.start("@journal-glibc keeps_twice 100 200");
    let descriptors_before = descriptors(outside);
    // The second trace takes over what the first has left.
    for count in [100, 200] {
        let tool = container.user.attach(LEAKS, inside);
        assert!(patched_bytes(outside) > 0);
        target.advance();
        let tools_pid = nix::unistd::Pid::from_raw(only_child(tool.pid()) as i32);
        nix::sys::signal::kill(tools_pid, Signal::SIGINT).unwrap();
        let outcome = tool.finish();
        assert!(outcome.stderr.contains("without BPF"), "{outcome:?}");
        let report = outcome.report().lossless();
        let leak = report.only("keep_many");
        assert_eq!(figures(leak), (8 * count, count));
        assert_frames(leak, &["keep_many", "keeps_twice", "main"]);
        assert_eq!(leak["complete"], true);
        assert_eq!((patched_bytes(outside), stubs(outside)), (0, 1));
        assert_eq!(descriptors(outside), descriptors_before);
    }
    target.finish();
}

#[test]
fn a_filter_that_would_kill_or_that_the_tool_does_not_share_is_refused() {
    let container = Container::with("strict");
    let (target, outside, inside) = container.start("@heap-glibc chain");
    let refusal = container.user.sh(&format!("mem-leak -p {inside}"));
    refusal.fails(1, "its seccomp filter may forbid the mmap");
    assert_eq!(stubs(outside), 0);
    target.finish();

    let target = Gated::start(&User::with("strict").line("@heap-glibc chain"));
    let refusal = User::with("docker").sh(&format!("mem-leak -p {}", target.pid()));
    refusal.fails(1, "a seccomp filter that the tool does not share");
    target.finish();
}

#[test]
fn a_gate_gives_the_verdicts_that_it_gives_for_root() {
    let user = User::with("docker");
    let allocators = ["glibc", "jemalloc", "tcmalloc", "mimalloc"];
    let verdicts = allocators.map(|it| (format!("@reach-{it} verdicts"), 3));
    let records = allocators.map(|it| (format!("@verdict-{it} records 50"), 0));
    let others = [("@verdict-glibc old_link", 3), ("@reach-glibc stale", 3)];
    let others = others.map(|(program, status)| (program.to_string(), status));
    for (program, status) in [&verdicts[..], &records, &others].concat() {
        let line = format!("{GATE} -- {program}");
        let [roots, users] = [sh(&line), user.sh(&line)];
        assert_eq!((roots.status, users.status), (status, status), "{users:?}");
        assert_eq!(essence(&users.reports()[0]), essence(&roots.reports()[0]));
    }
}

#[test]
fn a_family_is_followed_through_fork_vfork_and_exec() {
    let user = User::with("docker");
    for (scenario, totals) in [
        ("forks 3", (1900, 4)),
        ("vforks", (107, 3)),
        ("thread_execs", (42, 1)),
    ] {
        let line = format!("{LEAKS} -- @family-glibc {scenario}");
        let report = user.sh(&line).report().lossless();
        assert_eq!(report.totals(), totals, "{scenario}");
        assert_eq!(report.percent_complete(), 100.0);
    }
    let user = User::with("none");
    let target = Gated::start(&user.line("@family-glibc forks 3"));
    let tool = user.attach("mem-leak --fail-over 1G", target.pid());
    target.finish();
    tool.finish().fails(1, "--follow");
}

#[test]
fn calls_are_counted_as_with_bpf() {
    let user = User::with("docker");
    for program in ["@heap-glibc threads 4 200", "@heap-musl-static family"] {
        let line = format!("malloc-stacks --source calls -f json -- {program}");
        let report = user.sh(&line).report().lossless();
        assert!(report.totals().1 > 5);
        assert_eq!(essence(&report), essence(&sh(&line).report()));
    }
}

#[test]
fn a_library_at_the_address_of_another_is_not_taken_for_it() {
    let user = User::with("none");
    for options in ["", " --exact"] {
        let line = "@journal-glibc swaps_plugins @plugin-a.so @plugin-b.so";
        let mut target = Gated::start(&user.line(line));
        let tool = user.attach(&format!("{LEAKS}{options}"), target.pid());
        target.advance();
        target.finish();
        let report = tool.finish().report().lossless();
        assert_eq!(report.under("from_a"), (100 * 111, 100));
        assert_eq!(report.under("from_b"), (100 * 222, 100));
    }
}

#[test]
fn the_target_runs_on_when_the_tool_is_stopped_or_killed() {
    let user = User::with("none");
    let tool = format!("{LEAKS} --exact --max-hold 100ms");
    let start = || Gated::start(&user.line("@journal-glibc keeps_twice 50000 50000"));

    let mut target = start();
    let stopped = user.attach(&tool, target.pid());
    stopped.signal(Signal::SIGSTOP);
    until("the tool has stopped", || {
        proc_field(stopped.pid(), "State").starts_with('T')
    });
    target.advance();
    stopped.signal(Signal::SIGCONT);
    let report = stopped.interrupt().report();
    assert_eq!(number(&report["lost"]["events"]), 50_000);
    target.finish();

    let mut target = start();
    let killed = user.attach(&tool, target.pid());
    killed.signal(Signal::SIGKILL);
    killed.finish();
    target.advance();
    user.sh(&format!("mem-leak --restore -p {}", target.pid()))
        .ok();
    assert_eq!(patched_bytes(target.pid()), 0);
    target.finish();
}

#[test]
fn what_needs_bpf_is_named_with_the_way_to_grant_it() {
    let user = User::with("docker");
    for (line, what) in [
        ("pfaults -d 1", "this tool"),
        ("malloc-stacks -- true", "this source"),
        ("mem-leak --kernel -d 1", "--kernel"),
        ("mem-leak --probes -- true", "--probes"),
    ] {
        (user.sh(line).fails(1, what))
            .fails(1, "needs CAP_BPF and CAP_PERFMON")
            .fails(1, "docker run --cap-add BPF")
            .fails(1, "Kubernetes");
    }
    let roots = Gated::start("@heap-glibc chain");
    let refusal = user.sh(&format!("mem-leak -p {}", roots.pid()));
    refusal.fails(1, "SYS_PTRACE");
    roots.finish();
}

#[test]
fn a_write_to_a_pipe_is_not_cut_short_by_the_pauses() {
    let user = User::with("docker");
    let writer = "perl -e 'print STDERR syswrite(STDOUT, 1 x 1e6)'";
    let tool = user.line("mem-leak -q -d 100ms -o /dev/null -p $!");
    let tool = tool.strip_prefix(&user.prefix).unwrap();
    let script = format!(
        "{{ {writer} & sleep 1; {tool} >&2 && touch done; }} | {{ until [ -e done ]; do sleep 0.1; done; wc -c; }}"
    );
    let mut command = command(&format!("{} timeout 60 sh -c", user.prefix));
    let outcome = run(command.arg(script).current_dir(&user.copies)).ok();
    assert_eq!(outcome.stdout.trim(), "1000000", "{outcome:?}");
}

#[test]
fn ignored_signals_break_no_call_on_a_socket_that_the_tool_cannot_copy() {
    let user = User::with("docker");
    for scenario in ["transfers_are_whole", "waits_time_out"] {
        for tool in ["mem-leak", "mem-leak --in-process --sample 1M"] {
            user.sh(&format!("{tool} -- @delicate-glibc {scenario}"))
                .ok();
        }
    }
}

#[test]
fn a_write_to_a_terminal_that_the_tool_cannot_copy_is_whole() {
    User::with("docker")
        .sh("mem-leak -- @delicate-glibc a_write_to_a_terminal_is_whole as_its_master")
        .ok();
}

#[test]
fn a_write_to_a_socket_is_not_cut_short_by_the_pauses() {
    for (options, seconds) in [("-d 100ms", 7), ("--unreachable -i 50ms -d 200ms", 0)] {
        let container = Container::with("docker");
        let (mut target, outside, inside) = container.start("@delicate-glibc writes_until_told");
        target.advance();
        let open = descriptors(outside);
        let line = format!("mem-leak {options} -p {inside}");
        container.user.sh(&line).ok();
        // The write can outlast the trace by any time.
        std::thread::sleep(std::time::Duration::from_secs(seconds));
        assert_eq!(descriptors(outside), open);
        target.finish();
    }
}

#[test]
fn pauses_break_no_wait_of_a_thread_that_stops_at_each_system_call() {
    let user = User::with("none");
    let mut target = Gated::start(&user.line("@family-glibc waits 0"));
    let tool = user.attach("mem-leak --unreachable -i 20ms", target.pid());
    target.advance();
    let tool = (0..3).fold(tool, |tool, _| tool.wait_for("paused process"));
    tool.interrupt().ok();
    target.finish();
}

#[test]
fn a_process_that_closes_itself_to_its_user_is_no_pass() {
    let user = User::with("docker");
    let close = format!("syscall({},{},0)", libc::SYS_prctl, libc::PR_SET_DUMPABLE);
    let gate = |first: &str| {
        user.sh(&format!(
            "mem-leak --fail-over 1G -- perl -e '{first};require POSIX'"
        ))
    };
    gate("1").ok();
    gate(&close).fails(1, "cannot be looked into");
}

#[test]
fn a_name_takes_in_its_processes_whenever_they_come() {
    let user = User::with("none");
    let name = format!("named-{}", std::process::id());
    let program = path_in(&user.copies, &name);
    sh(&format!("cp @journal-glibc {program}")).ok();
    let start = |count| Gated::start(&user.line(&format!("{program} keeps_twice {count} 0")));
    let mut early = start(100);
    let line = format!("{LEAKS} --exact --fail-over 1G --name {name}");
    let tool = default_tracer(&user.line(&line));
    let mut late = start(20);
    until("the second has the stub", || patched_bytes(late.pid()) > 0);
    // Root's is not the user's to trace.
    let _roots = Gated::start(&format!("{program} keeps_twice 1 0"));
    let tool = tool.wait_for("cannot hold process");
    early.advance();
    late.advance();
    let outcome = tool.interrupt().fails(1, "cannot vouch");
    let report = outcome.reports().remove(0);
    assert_eq!(report.under("keep_many"), (8 * 120, 120));
    assert_eq!(report["joined_late"], 1);
    assert_eq!(
        (patched_bytes(early.pid()), patched_bytes(late.pid())),
        (0, 0)
    );
}

#[test]
fn a_process_is_traced_while_it_is_in_the_cgroup() {
    let user = User::with("none");
    let cgroup = Cgroup::new("without-bpf");
    let elsewhere = Cgroup::new("without-bpf-left");
    user.sh("mem-leak --cgroup /no/such")
        .fails(1, "is not a cgroup");
    let mut target = Gated::start(&user.line("@journal-glibc keeps_twice 100 200"));
    let pid = target.pid();
    let tool = default_tracer(&user.line(&format!("{LEAKS} -v --exact --cgroup {}", cgroup.0)));
    cgroup.add(pid);
    let tool = tool.wait_for(&format!("process {pid} is probed"));
    target.advance();
    elsewhere.add(pid);
    until("it is let go", || proc_field(pid, "TracerPid") == "0");
    assert_eq!(patched_bytes(pid), 0);
    target.finish();
    assert_eq!(tool.interrupt().report().under("keep_many"), (8 * 100, 100));
}

#[test]
fn the_end_of_a_trace_breaks_no_wait_that_is_just_beginning() {
    let user = User::with("none");
    let (threads, runs) = if emulated() { (4, 10) } else { (64, 150) };
    let mut target = Gated::start(&user.line(&format!("@elusive polls {threads}")));
    target.advance();
    for _ in 0..runs {
        user.sh(&format!("mem-leak --exact -d 1ms -p {}", target.pid()))
            .ok();
    }
    target.finish();
}

#[test]
fn a_wait_ends_under_one_short_trace_after_another() {
    let user = User::with("none");
    super::holding::waits::assert_waits_end_under_short_traces(|line| user.line(line));
}
