//! What `--in-process` costs, and how good its estimates are.

use crate::common::*;
use crate::overhead::{heaptrack, memtap, nanoseconds, untraced};
use crate::race::{Rounds, at_least, at_most, median, race};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

const TOOL: &str = "mem-leak --in-process";
const ROUNDS: usize = 21;

pub fn pairs() {
    const PAIRS: u64 = 16_000_000;
    let sampled = format!("{TOOL} --sample 512k");
    for threads in [1, 16] {
        let work = format!("@load-glibc loop {threads} {}", PAIRS / threads);
        let [_, ours, _, peer] = race(
            &format!("malloc and free with the stub, on {threads} of the process's threads"),
            "ns a pair",
            11,
            [
                ("untraced", &|| untraced(&work)),
                (&sampled, &|| {
                    memtap(&sampled, &work, |report| {
                        assert!(report["estimated"] == true)
                    })
                }),
                (TOOL, &|| {
                    memtap(TOOL, &work, |report| assert!(report["estimated"] == true))
                }),
                ("heaptrack", &|| heaptrack(threads)),
            ],
        );
        at_least("heaptrack against the stub", peer.over(&ours), 30.0);
        at_most("the stub's cost in ns", ours, 10.0);
    }
    let run = |tool: &str| {
        nanoseconds(&sh(&format!("{tool} @load-glibc beside_workers 1 {PAIRS} 400")).ok())
    };
    let [_, ours] = race(
        "the same beside 400 idle workers",
        "ns a pair",
        7,
        [
            ("untraced", &|| run("")),
            (&sampled, &|| run(&format!("{sampled} --"))),
        ],
    );
    at_most("the stub's cost in ns", ours, 10.0);
}

/// The CPU time that the process takes for `work`, in ms, with the tool attached just before.
pub fn cpu_under(tool: &str, pid: u32, work: impl FnOnce()) -> f64 {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid as i32)).unwrap();
    let now = || std::time::Duration::from(clock.now().unwrap());
    let tool = (!tool.is_empty()).then(|| tracer(&format!("{tool} -f json -p {pid}")));
    let start = now();
    work();
    let spent = now() - start;
    if let Some(tool) = tool {
        tool.interrupt().report().lossless();
    }
    spent.as_secs_f64() * 1e3
}

/// For a program that reads its job from stdin, and then prints "done".
fn interpreter(tool: &str, program: &str, greeting: &str, job: &str) -> f64 {
    let mut child = command(program)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut input = child.stdin.take().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut ask = |text: &str| {
        input.write_all(text.as_bytes()).unwrap();
        assert!(lines.any(|line| line.unwrap() == "done"));
    };
    ask(greeting);
    let time = cpu_under(tool, child.id(), || ask(job));
    drop(input);
    child.wait().unwrap();
    time
}

fn sqlite(tool: &str) -> f64 {
    interpreter(
        tool,
        "sqlite3",
        "select 'done';\n",
        include_str!("../../tests/workloads/job.sql"),
    )
}

fn python(tool: &str) -> f64 {
    let program = "/usr/bin/python3 -uc 'import json, sys\nfor line in sys.stdin: exec(line); \
         print(\"done\")'";
    let job = "for i in range(4000): json.loads(json.dumps({str(j): [j] * 9 + ['x' * 9 * j] for j in \
         range(80)}))\n";
    interpreter(tool, program, "pass\n", job)
}

fn nginx(tool: &str) -> f64 {
    let nginx = Nginx::start("master_process off;");
    let mut stream = std::net::TcpStream::connect(("127.0.0.1", nginx.port)).unwrap();
    cpu_under(tool, nginx.server.pid(), || {
        for _ in 0..40_000 {
            let mut reply = [0; 512];
            stream
                .write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
                .unwrap();
            let length = stream.read(&mut reply).unwrap();
            assert!(reply[..length].ends_with(b"fine"));
        }
    })
}

fn redis(tool: &str, malloc_conf: &str) -> f64 {
    let redis = Redis::with_malloc_conf(malloc_conf);
    cpu_under(tool, redis.server.pid(), || {
        redis.load("-t set,get -P 16 -r 100000 -d 200 -n 300000");
    })
}

fn percent(added: &Rounds, whole: &Rounds) -> Rounds {
    added.with(whole, |added, whole| 100.0 * added / whole)
}

pub fn programs() {
    for (title, run) in [
        ("a sqlite3 job", sqlite as fn(&str) -> f64),
        ("a Python job", python),
        ("nginx", nginx),
    ] {
        let [whole, ours] = race(
            title,
            "ms of CPU",
            2 * ROUNDS - 1,
            [("untraced", &|| run("")), (TOOL, &|| run(TOOL))],
        );
        at_most("the percentage added", percent(&ours, &whole), 3.0);
    }
    let [whole, ours, peer] = race(
        "redis-server under redis-benchmark -P 16",
        "ms of CPU",
        ROUNDS,
        [
            ("untraced", &|| redis("", "")),
            (TOOL, &|| redis(TOOL, "")),
            ("jemalloc's prof:true", &|| redis("", "prof:true")),
        ],
    );
    at_most("the percentage added", percent(&ours, &whole), 5.0);
    println!(
        "  jemalloc's profiler adds {:.1}%",
        percent(&peer, &whole).median()
    );
}

pub fn pauses() {
    println!("\nthe pauses of a process with 16 busy threads (ms; median of {ROUNDS})");
    let logs = [(); ROUNDS].map(|()| {
        let mut target = Gated::start("@busy-glibc checks 16");
        target.advance();
        let log = sh(&format!("{TOOL} -v -d 50ms -p {}", target.pid()))
            .ok()
            .stderr;
        target.finish();
        log
    });
    for purpose in ["to map the stub", "to patch it", "to restore it"] {
        let pause = |log: &String| {
            let line = log.lines().find(|line| line.ends_with(purpose)).unwrap();
            line.split_once(" for ")
                .unwrap()
                .1
                .split(' ')
                .next()
                .unwrap()
                .parse::<f64>()
                .unwrap()
        };
        let pauses: Vec<f64> = logs.iter().map(pause).collect();
        println!(
            "  the longest {purpose} is {:.2}",
            pauses.iter().copied().fold(0.0, f64::max)
        );
        at_most(&format!("the pause {purpose}"), median(pauses), 10.0);
    }
}

pub fn estimates() {
    for options in ["--sample 512k", ""] {
        println!("\na leak of 48 MB among 10 GB of churn, in 100 runs of {TOOL} {options}");
        let mut found = 0.0;
        let mut total = 0;
        for _ in 0..100 {
            let report = attached(
                &format!("{TOOL} {options} -f json"),
                "@busy-glibc leak_in_churn 100000 208",
            )
            .report();
            let Some(first) = report
                .stacks()
                .first()
                .filter(|stack| functions(stack).contains(&"leak"))
            else {
                continue;
            };
            if (number(&first["bytes_low"])..=number(&first["bytes_high"])).contains(&48_000_000) {
                found += 1.0;
            }
            total += number(&first["bytes"]);
        }
        println!("  the mean estimate is {:.1} MB", total as f64 / 1e8);
        at_least(
            "the number of runs with it first, and inside its interval,",
            found,
            90.0,
        );
    }
}
