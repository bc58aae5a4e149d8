//! What each tool, and each peer, adds to a workload. Every run's answer is checked.

use crate::common::*;
use crate::floor::{self, NOTHING, ONE_READ};
use crate::race::{at_least, at_most, race};
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::Instant;

/// Every call traps, whatever that costs.
pub const PROBES: &str = "--probes --max-overhead none";

const ROUNDS: usize = 21;
const PAIRS: u64 = 100_000;
/// For the peers that are ten times slower.
const FEW: u64 = 30_000;

fn number_after(label: &str, text: &str) -> f64 {
    let rest = text
        .split_once(label)
        .unwrap_or_else(|| panic!("no {label:?} in {text}"))
        .1;
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

pub fn nanoseconds(outcome: &Outcome) -> f64 {
    number_after("ns ", &outcome.stderr)
}

/// Runs the workload between `attach` and `check`.
fn timed<T>(workload: &str, attach: impl FnOnce(u32) -> T, check: impl FnOnce(T)) -> f64 {
    let mut target = Gated::start(workload);
    let tracer = attach(target.pid());
    target.advance();
    check(tracer);
    nanoseconds(&target.finish())
}

pub fn untraced(workload: &str) -> f64 {
    timed(workload, drop, drop)
}

pub fn memtap(tool: &str, workload: &str, check: impl FnOnce(Report)) -> f64 {
    timed(
        workload,
        |pid| tracer(&format!("{tool} -f json -p {pid}")),
        |tool| check(tool.interrupt().report().lossless()),
    )
}

/// The peers need tracefs, which is mounted for them alone.
pub fn with_tracefs(line: &str) -> Running {
    let mut peer = command("unshare -m sh -c");
    Running::start(peer.arg(format!(
        "mount -t tracefs none /sys/kernel/tracing && exec {line}"
    )))
}

/// The script prints `@seen`, which must be at least `expected`.
fn bpftrace(script: &str, workload: &str, expected: u64) -> f64 {
    let ready = "interval:ms:50 /!@ready/ { @ready = 1; cat(\"/nonexistent\"); }";
    let attach = |pid: u32| {
        let line = format!(
            "env BPFTRACE_MAP_KEYS_MAX=100000 bpftrace -e '{} {ready}'",
            script.replace("TARGET", &pid.to_string())
        );
        with_tracefs(&line).wait_for("/nonexistent")
    };
    timed(workload, attach, |peer| {
        assert!(number_after("@seen: ", &peer.interrupt().stdout) >= expected as f64)
    })
}

/// bpftrace probes a library in every process that maps it, so the workload gets a copy of its own.
fn private_libc() -> (tempfile::TempDir, String) {
    let dir = scratch();
    let copy = path_in(&dir, "libc.so.6");
    std::fs::copy(
        format!("/lib/{}-linux-gnu/libc.so.6", std::env::consts::ARCH),
        &copy,
    )
    .unwrap();
    (dir, copy)
}

fn leak_run(options: &str, allocator: &str, threads: u64, pairs: u64) -> f64 {
    memtap(
        &format!("mem-leak {PROBES} {options}"),
        &format!("@load-{allocator} loop {threads} {pairs}"),
        |report| {
            if options.is_empty() {
                assert_eq!(report.under("pairs").1, threads * pairs / 1000);
                assert_frames(report.through("pairs")[0], &["malloc", "pairs", "nest"]);
            }
        },
    )
}

pub fn heaptrack(threads: u64) -> f64 {
    // Long enough that the start of its own helpers is lost in it.
    let dir = scratch();
    let pairs = 20 * PAIRS;
    let outcome = sh(&format!(
        "heaptrack -o {} @load-glibc loop {threads} {}",
        path_in(&dir, "out"),
        pairs / threads
    ));
    assert!(
        number_after("allocations:", &(outcome.stderr.clone() + &outcome.stdout)) >= pairs as f64
    );
    nanoseconds(&outcome.ok())
}

pub fn leak() {
    let (_dir, libc) = private_libc();
    let script = format!(
        "uprobe:{libc}:malloc /pid == TARGET/ {{ @asked[tid] = arg0; }} uretprobe:{libc}:malloc \
         /@asked[tid]/ {{ @size[retval] = @asked[tid]; @stack[retval] = ustack; \
         delete(@asked[tid]); @seen = count(); }} uprobe:{libc}:free /pid == TARGET/ {{ \
         delete(@size[arg0]); delete(@stack[arg0]); }}"
    );
    for threads in [1, 16] {
        let work = |pairs: u64| {
            format!(
                "@load-glibc loop {threads} {}",
                (pairs / threads).next_multiple_of(1000)
            )
        };
        let pairs = (PAIRS / threads).next_multiple_of(1000);
        let [_, floor, ours, _, _, peer, _] = race(
            &format!("malloc and free, 20 frames deep, on {threads} of the process's threads"),
            "ns a pair",
            ROUNDS,
            [
                ("untraced", &|| untraced(&work(PAIRS))),
                ("floor", &|| {
                    timed(
                        &work(PAIRS),
                        |pid| floor::attach(NOTHING, "mem-leak", pid),
                        drop,
                    )
                }),
                ("mem-leak", &|| leak_run("", "glibc", threads, pairs)),
                ("mem-leak --sample 512k", &|| {
                    leak_run("--sample 512k", "glibc", threads, pairs)
                }),
                ("mem-leak --min-size 1k", &|| {
                    leak_run("--min-size 1k", "glibc", threads, pairs)
                }),
                ("bpftrace", &|| {
                    bpftrace(
                        &script,
                        &format!("env LD_PRELOAD={libc} {}", work(FEW)),
                        FEW,
                    )
                }),
                ("heaptrack", &|| heaptrack(threads)),
            ],
        );
        at_most("mem-leak against the floor", ours.over(&floor), 1.35);
        at_least("bpftrace against mem-leak", peer.over(&ours), 5.0);
        println!(
            "  bpftrace against the floor is {:.2}",
            peer.over(&floor).median()
        );
    }
}

pub fn allocators() {
    let under = |allocator| move || leak_run("", allocator, 1, PAIRS);
    let [_, glibc, others @ ..] = race(
        "mem-leak, by allocator",
        "ns a pair",
        ROUNDS,
        [
            ("untraced, glibc", &|| {
                untraced(&format!("@load-glibc loop 1 {PAIRS}"))
            }),
            ("glibc", &under("glibc")),
            ("jemalloc", &under("jemalloc")),
            ("tcmalloc", &under("tcmalloc")),
            ("mimalloc", &under("mimalloc")),
        ],
    );
    let dearest = others
        .iter()
        .max_by(|a, b| a.median().total_cmp(&b.median()))
        .unwrap();
    at_most("the dearest against glibc", dearest.over(&glibc), 1.5);
}

pub fn calls() {
    let tool = &format!("malloc-stacks --source calls {PROBES}");
    let work = format!("@load-glibc loop 1 {}", 2 * PAIRS);
    let [_, floor, reading, ours] = race(
        "counting calls, 20 frames deep",
        "ns a pair",
        2 * ROUNDS - 1,
        [
            ("untraced", &|| untraced(&work)),
            ("floor", &|| {
                timed(&work, |pid| floor::attach(NOTHING, tool, pid), drop)
            }),
            ("floor, and one read of the stack", &|| {
                timed(&work, |pid| floor::attach(ONE_READ, tool, pid), drop)
            }),
            (tool, &|| {
                memtap(tool, &work, |report| {
                    let found = (
                        report.under("pairs").1,
                        functions(&report.stacks()[0]).len(),
                    );
                    assert_eq!(found, (2 * PAIRS, 20), "{:#?}", report.stacks());
                })
            }),
        ],
    );
    at_most("malloc-stacks against the floor", ours.over(&floor), 1.4);
    println!(
        "  the read alone makes it {:.2}",
        reading.over(&floor).median()
    );
}

pub fn faults() {
    let dir = scratch();
    let log = path_in(&dir, "log");
    let lines = || {
        std::fs::read(&log)
            .unwrap()
            .iter()
            .filter(|&&byte| byte == b'\n')
            .count() as u64
    };
    let cores = std::thread::available_parallelism().unwrap().get() as u64;
    for threads in [1, cores] {
        let work = |faults: u64| format!("@load-glibc touch {threads} {faults}");
        let pfaults = || {
            let check = |tool: Running| {
                let stderr = tool.interrupt().ok().stderr;
                assert!(
                    !stderr.contains("warning") && lines() > threads * 2 * PAIRS,
                    "{} rows: {stderr}",
                    lines()
                )
            };
            timed(
                &work(2 * PAIRS),
                |pid| tracer(&format!("pfaults -o {log} -p {pid}")),
                check,
            )
        };
        let perf = || {
            let _ = std::fs::remove_file(&log);
            let work = work(FEW).replace("@load-glibc", &workload("load-glibc"));
            let outcome = with_tracefs(&format!(
                "perf trace -F all --no-syscalls -m 8192 -o {log} -- {work}"
            ))
            .finish();
            assert!(lines() >= threads * FEW, "perf logged {}", lines());
            nanoseconds(&outcome)
        };
        let stacks = || {
            memtap("malloc-stacks --source faults", &work(PAIRS), |report| {
                assert_eq!(report.under("touch_pages").1 / 100, threads * PAIRS / 100)
            })
        };
        let [_, ours, peer, _] = race(
            &format!("page faults on {threads} of {cores} cores, with no row lost"),
            "ns a fault",
            ROUNDS,
            [
                ("untraced", &|| untraced(&work(2 * PAIRS))),
                ("pfaults", &pfaults),
                ("perf trace -F all", &perf),
                ("malloc-stacks --source faults", &stacks),
            ],
        );
        at_least("perf trace against pfaults", peer.over(&ours), 10.0);
    }
}

pub fn kernel() {
    let work = format!("@load-glibc pipes 1 {FEW}");
    let script =
        "tracepoint:kmem:kmalloc /pid == TARGET/ { @[kstack] = count(); @seen = count(); }";
    let ours = || {
        let check = |tool: Running| {
            assert!(tool.interrupt().report().under("alloc_pipe_info").1 >= 2 * FEW)
        };
        timed(
            &work,
            |pid| tracer(&format!("kmalloc-top -f json -p {pid}")),
            check,
        )
    };
    let contenders = [
        ("untraced", &(|| untraced(&work)) as &dyn Fn() -> f64),
        ("kmalloc-top", &ours),
        ("bpftrace", &|| bpftrace(script, &work, 2 * FEW)),
    ];
    let [_, ours, peer] = race(
        "opening a pipe, which takes two kmallocs",
        "ns a pipe",
        ROUNDS,
        contenders,
    );
    at_most("kmalloc-top against bpftrace", ours.over(&peer), 1.0);

    let work = format!("@load-glibc touch 1 {}", 2 * PAIRS);
    let script = "tracepoint:kmem:mm_page_alloc /pid == TARGET/ { @seen = sum(1 << args->order); } \
         tracepoint:kmem:mm_page_free /pid == TARGET/ { @free[pid, comm] = sum(1 << args->order); \
         } tracepoint:filemap:mm_filemap_add_to_page_cache /pid == TARGET/ { @add[pid, comm] = \
         count(); } tracepoint:filemap:mm_filemap_delete_from_page_cache /pid == TARGET/ { \
         @del[pid, comm] = count(); }";
    let ours = || {
        let check = |tool: Running| {
            assert!(number(&tool.interrupt().report()["processes"][0]["alloc"]) >= 2 * PAIRS)
        };
        timed(
            &work,
            |pid| tracer(&format!("mmfilepage -f json -p {pid}")),
            check,
        )
    };
    let contenders = [
        ("untraced", &(|| untraced(&work)) as &dyn Fn() -> f64),
        ("mmfilepage", &ours),
        ("bpftrace", &|| bpftrace(script, &work, 2 * PAIRS)),
    ];
    let [_, ours, peer] = race(
        "allocating and freeing a page",
        "ns a page",
        ROUNDS,
        contenders,
    );
    at_most("mmfilepage against bpftrace", ours.over(&peer), 1.0);
}

/// Times `work` with the tool attached to a real program.
fn under(tool: &str, pid: u32, work: impl FnOnce() -> f64) -> f64 {
    let tool = (!tool.is_empty()).then(|| tracer(&format!("{tool} -f json -p {pid}")));
    let time = work();
    tool.into_iter()
        .for_each(|tool| assert!(tool.interrupt().report().lossless().totals().0 > 0));
    time
}

fn real_program(title: &str, unit: &str, run: &dyn Fn(&str) -> f64) {
    // So small a difference takes many rounds to show.
    let [untraced, ours] = race(
        title,
        unit,
        4 * ROUNDS + 1,
        [
            ("untraced", &|| run("")),
            ("malloc-stacks", &|| run("malloc-stacks")),
        ],
    );
    at_most(
        "malloc-stacks's percentage",
        ours.with(&untraced, |added, whole| 100.0 * added / whole),
        3.0,
    );
    race(
        title,
        unit,
        9,
        [
            ("untraced", &|| run("")),
            ("malloc-stacks --source faults", &|| {
                run("malloc-stacks --source faults")
            }),
            ("malloc-stacks --source calls --exact", &|| {
                run("malloc-stacks --source calls --exact")
            }),
            ("mem-leak --exact", &|| run("mem-leak --exact")),
        ],
    );
}

pub fn sqlite() {
    real_program("a sqlite3 job", "ms", &|tool| {
        let mut sqlite = command("sqlite3")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut input = sqlite.stdin.take().unwrap();
        let mut lines = BufReader::new(sqlite.stdout.take().unwrap()).lines();
        let mut ask = |sql: &str| {
            let start = Instant::now();
            input.write_all(sql.as_bytes()).unwrap();
            assert!(lines.any(|line| line.unwrap() == "done"));
            start.elapsed().as_secs_f64() * 1e3
        };
        ask("select 'done';\n");
        let time = under(tool, sqlite.id(), || {
            ask(include_str!("../../tests/workloads/job.sql"))
        });
        drop(input);
        sqlite.wait().unwrap();
        time
    });
}

pub fn redis() {
    real_program(
        "redis-server under redis-benchmark",
        "ns a request",
        &|tool| {
            let redis = Redis::start();
            under(tool, redis.server.pid(), || {
                1e9 / redis.load("-t set -r 1000000 -d 200 -n 60000")
            })
        },
    );
}

pub fn python() {
    let dir = scratch();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads/script.py");
    let known = format!("/usr/bin/python3 {script} timed 20");
    let unknown = format!("{} {script} timed 20", unknown_python(&dir));
    let [_, native, with_frames] = race(
        "malloc and free, under 20 Python frames",
        "ns a pair",
        ROUNDS,
        [
            ("untraced", &|| untraced(&known)),
            ("mem-leak, with native frames only", &|| {
                memtap("mem-leak --probes --exact", &unknown, |it| {
                    assert!(it.warns("only native"))
                })
            }),
            ("mem-leak", &|| {
                memtap("mem-leak --probes --exact", &known, |it| {
                    assert!(!it.warns("only native"))
                })
            }),
        ],
    );
    at_most(
        "the cost with Python's frames against that without",
        with_frames.over(&native),
        1.5,
    );
}
