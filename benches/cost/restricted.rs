//! What a trace costs without BPF, and on a kernel of the basic tier.

use crate::common::*;
use crate::exact::cpu_of;
use crate::in_process::cpu_under;
use crate::overhead::nanoseconds;
use crate::race::race;

const ROUNDS: usize = 7;
const WITHOUT_BPF: &str = "setpriv --bounding-set -bpf,-perfmon,-sys_admin";

pub fn without_bpf() {
    const PAIRS: u64 = 8_000_000;
    let work = format!("@load-glibc loop 1 {PAIRS}");
    let exactly = |prefix: &str| {
        let outcome = sh(&format!("{prefix} mem-leak -f json -- {work}"));
        let time = nanoseconds(&outcome);
        assert_eq!(outcome.report().lossless().under("pairs").1, PAIRS / 1000);
        time
    };
    race(
        "every malloc and free, 20 frames deep",
        "ns a pair",
        ROUNDS,
        [
            ("untraced", &|| nanoseconds(&sh(&work).ok())),
            ("mem-leak -- CMD", &|| exactly("")),
            ("the same without BPF", &|| exactly(WITHOUT_BPF)),
        ],
    );

    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads/job.sql");
    let job = format!("sqlite3 :memory: '.read {script}'");
    let traced = |prefix: &str| cpu_of(&format!("{prefix} mem-leak -f json -t 10 -- {job}"));
    race(
        "a short sqlite3 job",
        "ms of CPU, with the tool's own",
        ROUNDS,
        [
            ("untraced", &|| cpu_of(&job)),
            ("mem-leak -- CMD", &|| traced("")),
            ("the same without BPF", &|| traced(WITHOUT_BPF)),
        ],
    );

    const LOAD: &str = "-t set,get -P 16 -r 100000 -d 200 -n";
    let under = |prefix: Option<&str>| {
        let redis = Redis::start();
        let pid = redis.server.pid();
        let start = |prefix| default_tracer(&format!("{prefix} mem-leak -f json -t 1 -p {pid}"));
        let tool = prefix.map(start);
        redis.load(&format!("{LOAD} 500000"));
        let time = cpu_under("", pid, || {
            redis.load(&format!("{LOAD} 1000000"));
        });
        if let Some(tool) = tool {
            tool.interrupt().report().lossless();
        }
        time
    };
    race(
        "redis-server under redis-benchmark -P 16, after its first second",
        "ms of CPU",
        ROUNDS,
        [
            ("untraced", &|| under(None)),
            ("mem-leak -p", &|| under(Some(""))),
            ("the same without BPF", &|| under(Some(WITHOUT_BPF))),
        ],
    );
}

pub fn basic_tier() {
    const FAULTS: u64 = 400_000;
    let old = Lacking::name("BPF_FUNC_loop");
    let work = format!("@load-glibc touch 1 {FAULTS}");
    let stacks = format!("malloc-stacks --source faults -f json -- {work}");
    let rows = format!("pfaults --only -o /dev/null -- {work}");
    let time_stacks = |line: &str| {
        let outcome = sh(line);
        let time = nanoseconds(&outcome);
        let report = outcome.report();
        let without_stack = number(&report["lost"]["stacks"]);
        assert!(without_stack < FAULTS / 20, "{without_stack} have no stack");
        let seen = report.under("touch_pages").1 + without_stack;
        assert_eq!(seen / 1000, FAULTS / 1000);
        time
    };
    race(
        "page faults, 20 frames deep",
        "ns a fault",
        ROUNDS,
        [
            ("untraced", &|| nanoseconds(&sh(&work).ok())),
            ("malloc-stacks --source faults", &|| time_stacks(&stacks)),
            ("the same in the basic tier", &|| {
                time_stacks(&old.line(&stacks))
            }),
            ("pfaults", &|| nanoseconds(&sh(&rows).ok())),
            ("the same in the basic tier", &|| {
                nanoseconds(&old.sh(&rows).ok())
            }),
        ],
    );
}
