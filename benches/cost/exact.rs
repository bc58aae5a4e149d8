//! What an exact trace costs beside heaptrack and memray, and what the default costs a busy server.

use crate::common::*;
use crate::in_process::cpu_under;
use crate::overhead::nanoseconds;
use crate::race::{at_most, race};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

const ROUNDS: usize = 7;

pub fn pairs() {
    const PAIRS: u64 = 8_000_000;
    let dir = scratch();
    let profile = path_in(&dir, "profile");
    for (title, scenario, threads, workers) in [
        ("on one thread", "loop", 1, ""),
        ("on 16 threads", "loop", 16, ""),
        ("beside 400 idle workers", "beside_workers", 1, "400"),
    ] {
        let work = format!(
            "@load-glibc {scenario} {threads} {} {workers}",
            PAIRS / threads
        );
        let exactly = || {
            let outcome = sh(&format!("mem-leak -f json -- {work}"));
            let time = nanoseconds(&outcome);
            assert_eq!(outcome.report().lossless().under("pairs").1, PAIRS / 1000);
            time
        };
        let [_, ours, peer] = race(
            &format!("every malloc and free, 20 frames deep, {title}"),
            "ns a pair",
            ROUNDS,
            [
                ("untraced", &|| nanoseconds(&sh(&work).ok())),
                ("mem-leak -- CMD", &exactly),
                ("heaptrack", &|| {
                    nanoseconds(&sh(&format!("heaptrack -o {profile} {work}")).ok())
                }),
            ],
        );
        at_most("mem-leak against heaptrack", ours.over(&peer), 0.25);
    }
}

/// The CPU time of the command and of all that it waits for, in ms.
pub fn cpu_of(line: &str) -> f64 {
    let spent = || {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
        (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e3
    };
    let before = spent();
    let outcome = sh(line).ok();
    assert!(!outcome.stderr.contains(" lost"), "{}", outcome.stderr);
    spent() - before
}

/// It comes from PyPI, and goes into the build folder. Returns its command.
fn memray() -> String {
    let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/memray");
    if !std::path::Path::new(folder).exists() {
        sh(&format!(
            "/usr/bin/python3 -m pip install -q --target {folder} memray"
        ))
        .ok();
    }
    format!("env PYTHONPATH={folder} /usr/bin/python3 -m memray")
}

pub fn jobs() {
    let dir = scratch();
    let file = |name: &str, text: &str| {
        let path = path_in(&dir, name);
        std::fs::write(&path, text).unwrap();
        path
    };
    let output = path_in(&dir, "output");
    let ours = |job: &str| cpu_of(&format!("mem-leak -f json -t 10 -o {output} -- {job}"));

    let sql = include_str!("../../tests/workloads/job.sql").to_owned() + "drop table t;\n";
    let sqlite = format!(
        "sqlite3 :memory: '.read {}'",
        file("job.sql", &sql.repeat(10))
    );
    let perl = "perl -e 'for (1..10) { my %h = map { $_ => [$_, \"x$_\" x 5] } 1..100000 }'";
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads/paths.cpp");
    let expanded = sh(&format!("clang++ -std=c++17 -include regex -E {source}"))
        .ok()
        .stdout;
    let expanded = expanded
        + "bool matches(const char *text) { return std::regex_match(text, std::regex(\"a*\")); }\n";
    // heaptrack follows no child, and clang compiles in its driver's own process.
    let compile = format!(
        "clang++ -c -O2 -std=c++17 -o /dev/null {}",
        file("job.ii", &expanded)
    );
    for (title, job) in [
        ("a sqlite3 job", &*sqlite),
        ("a perl job", perl),
        ("a C++ compile", &compile),
    ] {
        let [_, ours, peer] = race(
            title,
            "ms of CPU, with the tool's own",
            ROUNDS,
            [
                ("untraced", &|| cpu_of(job)),
                ("mem-leak -- CMD", &|| ours(job)),
                ("heaptrack", &|| {
                    cpu_of(&format!("heaptrack -o {output} {job}"))
                }),
            ],
        );
        at_most("mem-leak against heaptrack", ours.over(&peer), 0.5);
    }

    let script = file(
        "job.py",
        "import json\ndef page(i): return {str(j): [j] * 9 + ['x' * 9 * j] for j in range(80)}\n\
         for i in range(8000): json.loads(json.dumps(page(i)))\n",
    );
    let python = format!("/usr/bin/python3 {script}");
    let memray = format!("{} run -q --native -f -o {output} {script}", memray());
    let [_, ours, peer] = race(
        "a Python job, with its frames",
        "ms of CPU, with the tool's own",
        ROUNDS,
        [
            ("untraced", &|| cpu_of(&python)),
            ("mem-leak -- CMD", &|| ours(&python)),
            ("memray run --native", &|| cpu_of(&memray)),
        ],
    );
    at_most("mem-leak against memray", ours.over(&peer), 1.0);
}

pub fn busy_server() {
    const LOAD: &str = "-t set,get -P 16 -r 100000 -d 200 -n";
    let under = |tool: &str| {
        let redis = Redis::start();
        let pid = redis.server.pid();
        let tool =
            (!tool.is_empty()).then(|| default_tracer(&format!("{tool} -f json -t 1 -p {pid}")));
        // This takes a second or more, in which the tool settles.
        redis.load(&format!("{LOAD} 500000"));
        let time = cpu_under("", pid, || {
            redis.load(&format!("{LOAD} 1000000"));
        });
        if let Some(tool) = tool {
            assert!(tool.interrupt().report().lossless()["stopped_early"].is_null());
        }
        time
    };
    let [whole, plain, exact] = race(
        "redis-server under redis-benchmark -P 16, after its first second",
        "ms of CPU",
        3 * ROUNDS,
        [
            ("untraced", &|| under("")),
            ("mem-leak -p", &|| under("mem-leak")),
            ("mem-leak --exact -p", &|| under("mem-leak --exact")),
        ],
    );
    let factor = |added: f64, whole: f64| 1.0 + added / whole;
    at_most("the default's factor", plain.with(&whole, factor), 1.03);
    at_most("the factor with --exact", exact.with(&whole, factor), 1.4);
}

pub fn slow_leak() {
    println!("\na leak of 10 kB/s in a busy server, after five minutes of mem-leak --growing");
    let target = Gated::start("@trends leaks_slowly_in_a_crowd 300");
    let tool = default_tracer(&format!("mem-leak --growing -f json -p {}", target.pid()));
    target.finish();
    let report = tool.finish().report();
    let rank = report
        .stacks()
        .iter()
        .position(|stack| functions(stack).contains(&"leak"));
    at_most("its rank", rank.unwrap() as f64 + 1.0, 1.0);
    // A rate that is unknown is null, and misses the target.
    let growth = report.only("leak").get("growth").unwrap();
    let rate = growth["bytes_per_s"].as_f64().unwrap_or(0.0);
    at_most(
        "the error of its rate in percent",
        (rate - 1e4).abs() / 100.0,
        30.0,
    );
}
