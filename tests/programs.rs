//! The tools on the distribution's programs, and against valgrind, gdb and LeakSanitizer. These
//! need root.

mod common;
use common::*;
use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

const VALGRIND: &str = "env -i PERL_HASH_SEED=0 PATH=/usr/bin valgrind";

/// Bytes and blocks, from one of valgrind's summary lines.
fn valgrind(line: &str, label: &str) -> (u64, u64) {
    let log = sh(&format!(
        "{VALGRIND} --run-libc-freeres=no --run-cxx-freeres=no --leak-check=summary {line}"
    ))
    .stderr;
    let pattern =
        regex::Regex::new(&format!(r"{label}: ([\d,]+) bytes in ([\d,]+) blocks")).unwrap();
    let found = pattern.captures(&log).unwrap_or_else(|| panic!("{log}"));
    (
        found[1].replace(',', "").parse().unwrap(),
        found[2].replace(',', "").parse().unwrap(),
    )
}

/// Writes a file that is large enough for `sort` to use threads, and returns its path.
fn unsorted_numbers(dir: &tempfile::TempDir) -> String {
    let path = path_in(dir, "data");
    let lines = (0..300_000).map(|n| format!("{}\n", n * 7919u64 % 300_007));
    std::fs::write(&path, lines.collect::<String>()).unwrap();
    path
}

#[test]
fn totals_equal_valgrinds() {
    let dir = scratch();
    let data = unsorted_numbers(&dir);
    let sorted = path_in(&dir, "sorted");
    let threaded = format!("/usr/bin/sort --parallel=2 -S 64M -o {sorted} {data}");
    // Perl copies its environment, to which valgrind adds, so both runs get the same.
    let environment = sh(&format!("{VALGRIND} -q /usr/bin/env")).ok().stdout;
    let environment = shlex::try_join(environment.lines()).unwrap();
    for line in [
        real_programs()[0].1.clone(),
        "/usr/bin/perl -e 'print 1'".into(),
        threaded,
    ] {
        let report = sh(&format!("mem-leak -f json -- env -i {environment} {line}"))
            .report()
            .lossless();
        assert_eq!(report.totals(), valgrind(&line, "in use at exit"), "{line}");
    }
}

#[test]
fn the_stubs_stacks_equal_those_of_probes() {
    let dir = scratch();
    let data = unsorted_numbers(&dir);
    let threaded = format!("/usr/bin/sort --parallel=2 -S 64M -o /dev/null {data}");
    let [(_, sqlite), (_, perl), ..] = real_programs();
    for line in [sqlite, perl, threaded] {
        for tool in ["mem-leak", "malloc-stacks --source calls"] {
            let [by_stub, by_probes] = ["--in-process --exact", "--probes"].map(|way| {
                let saved = path_in(&dir, "stacks");
                let line =
                    format!("{tool} {way} -f folded -o {saved} -- env -i PERL_HASH_SEED=0 {line}");
                sh(&line).ok();
                // The stub sees this function's calls in the one that it jumps to.
                let text = std::fs::read_to_string(saved)
                    .unwrap()
                    .replace(";reallocarray ", ";realloc ");
                // Whichever of sort's threads writes first allocates the buffer of its output.
                let by_any_thread = |stack: &str| match stack.split_once(";fwrite_unlocked;") {
                    Some((_, rest)) if stack.starts_with("sort;") => rest.to_string(),
                    _ => stack.to_string(),
                };
                text.lines()
                    .map(by_any_thread)
                    .collect::<std::collections::BTreeSet<_>>()
            });
            assert!(!by_probes.is_empty());
            let differing: Vec<_> = by_stub.symmetric_difference(&by_probes).collect();
            assert!(differing.is_empty(), "{tool}, {line}: {differing:#?}");
        }
    }
}

#[test]
fn the_stubs_journal_is_no_growth_of_the_programs() {
    let report = sh("mem-leak -f json -- cc -c -x c /dev/null -o /dev/null").report();
    assert!(
        report.totals().1 > 1000 && !report.warns("shared memory"),
        "{}",
        report["warnings"]
    );
}

#[test]
fn peaks_equal_massifs() {
    let dir = scratch();
    let data = unsorted_numbers(&dir);
    let profile = path_in(&dir, "profile");
    let threaded = format!("/usr/bin/sort --parallel=2 -S 64M -o /dev/null {data}");
    for line in [
        real_programs()[0].1.clone(),
        real_programs()[1].1.clone(),
        threaded,
    ] {
        sh(&format!(
            "{VALGRIND} --tool=massif --peak-inaccuracy=0 --massif-out-file={profile} {line}"
        ))
        .ok();
        let snapshots = std::fs::read_to_string(&profile).unwrap();
        let theirs = snapshots
            .lines()
            .filter_map(|line| line.strip_prefix("mem_heap_B=")?.parse::<u64>().ok())
            .max();
        let report = sh(&format!(
            "mem-leak --peak -f json -- env -i PERL_HASH_SEED=0 {line}"
        ))
        .report()
        .lossless();
        let ours = report.totals().0;
        let theirs = theirs.unwrap();
        println!("{ours} against {theirs}");
        assert!(
            ours.abs_diff(theirs) < theirs / 100,
            "{line}: {ours} against {theirs}"
        );
        assert_eq!(report["processes"][0]["peak_bytes"], ours);
    }
}

#[test]
fn postgresqls_buffers_are_shown_as_shared() {
    let postgres = Postgres::start();
    let work = "create table t as select i, repeat('x', 1000) from generate_series(1, 60000) i; update t \
         set i = 0";
    let _client = postgres.session(&[work, "say"]).wait_for("said");
    let outcome = sh(&format!(
        "mem-leak --explain -f json -p {}",
        postgres.backend()
    ));
    postgres.server.interrupt().ok();
    let process = &outcome.report()["processes"][0];
    assert!(
        process["parts"][0]["kind"] == "shared" && number(&process["parts"][0]["bytes"]) > 60 << 20,
        "{process}"
    );
    assert!(
        process["heaps"][0]["not_split"].is_null()
            && process["cause"].as_str().unwrap().contains("shared memory")
    );
}

#[test]
fn verdicts_equal_valgrinds_and_leak_sanitizers() {
    let report = sh("mem-leak --unreachable -f json -- @reach-glibc verdicts").report();
    let of_kind = |kind: &str| sum(report.stacks().iter().filter(|stack| stack["leak"] == kind));
    // valgrind calls one member of a cycle directly lost, so only its sum compares.
    let [direct, indirect] = ["definitely lost", "indirectly lost"]
        .map(|label| valgrind("@reach-glibc verdicts", label));
    assert_eq!(
        report.totals(),
        (direct.0 + indirect.0, direct.1 + indirect.1)
    );

    // LeakSanitizer does not search a program's own mappings, and so also blames the block of 205
    // bytes.
    let log = sh("env LD_PRELOAD=liblsan.so.0 @reach-glibc verdicts").stderr;
    for (label, kind) in [("Direct", "direct"), ("Indirect", "indirect")] {
        let pattern = regex::Regex::new(&format!(r"{label} leak of (\d+) byte")).unwrap();
        let sizes: Vec<u64> = pattern
            .captures_iter(&log)
            .map(|found| found[1].parse().unwrap())
            .filter(|&size| size != 205)
            .collect();
        assert_eq!(
            of_kind(kind),
            (sizes.iter().sum(), sizes.len() as u64),
            "{log}"
        );
    }
}

#[test]
fn every_frame_agrees_with_gdb() {
    let dir = scratch();
    let script = path_in(&dir, "frames.py");
    for (line, size) in [
        ("@frames-glibc awkward", 77),
        ("@frames-glibc inlining", 77),
        ("@objects-glibc objects", 40),
        ("@rust-system", 256),
    ] {
        let [first, third] = if cfg!(target_arch = "aarch64") {
            ["$x0", "$x2"]
        } else {
            ["$rdi", "$rdx"]
        };
        let function = if size == 256 {
            format!("posix_memalign if {third}")
        } else {
            format!("malloc if {first}")
        };
        // gdb also infers the frames that tail calls have left, which are not on the stack.
        let commands = format!(
            "for c in ['set backtrace past-main', 'set backtrace past-entry', 'tbreak main', \
             'run', 'set language c', 'break *{function} == {size}', 'continue']: \
             gdb.execute(c)\nif {size} == 256: gdb.execute('continue')\nf = \
             gdb.newest_frame().older()\nwhile f:\n  if f.type() != gdb.TAILCALL_FRAME: \
             print('FRAME', f.pc() & 0xfff, f.find_sal().line)\n  f = f.older()\n"
        );
        std::fs::write(&script, commands).unwrap();
        let log = sh(&format!("gdb -nx -batch -x {script} --args {line}")).stdout;
        let theirs: Vec<&str> = log
            .lines()
            .filter_map(|line| line.strip_prefix("FRAME "))
            .collect();

        let report = sh(&format!("mem-leak -f json -- {line}")).report();
        let describe = |frame: &serde_json::Value| {
            let address =
                u64::from_str_radix(&frame["address"].as_str().unwrap()[2..], 16).unwrap();
            format!(
                "{} {}",
                address & 0xfff,
                frame["line"].as_u64().unwrap_or(0)
            )
        };
        let ours: Vec<String> = list(&report.of_size(size)["frames"])[1..]
            .iter()
            .map(describe)
            .collect();
        assert_eq!(
            ours,
            theirs,
            "{line}: {:?}",
            functions(report.of_size(size))
        );
    }
}

#[test]
fn stacks_are_whole_from_the_first_instruction() {
    for (name, line) in real_programs() {
        let report = sh(&format!("malloc-stacks --source calls -f json -- {line}"))
            .report()
            .lossless();
        assert!(
            report.totals().1 > 1000 && report.percent_complete() >= 99.9,
            "{name}: {}",
            report.percent_complete()
        );
    }
}

#[test]
fn a_busy_redis_shows_its_keys_and_no_false_leak() {
    // The first run holds the process, and the scans need that. Only probes can share it.
    let both = ["--probes --unreachable -i 300ms", "--probes"];
    let [unreachable, all] = trace_busy_redis(both);
    assert!(all.stderr.contains("jemalloc"));
    assert!(all.report().lossless().under("appendCommand").1 >= 495);
    assert_no_leak(&unreachable);
    let [by_stub] = trace_busy_redis(["--in-process --unreachable -i 300ms"]);
    assert_no_leak(&by_stub);
}

fn trace_busy_redis<const N: usize>(options: [&str; N]) -> [Outcome; N] {
    let redis = Redis::start();
    let pid = redis.server.pid();
    let background = redis.benchmark("-t set,get,lpush,lpop,sadd,hset,zadd -r 500 -n 30000");
    let tools = options.map(|option| tracer(&format!("mem-leak {option} -f json -p {pid}")));
    redis.load("-n 500 -r 100000000 append big:__rand_int__ value");
    background.finish().ok();
    let outcomes = tools.map(|tool| tool.interrupt().ok());
    assert!(redis.load("-t get -n 1000") > 0.0);
    outcomes
}

#[track_caller]
fn assert_no_leak(unreachable: &Outcome) {
    for report in unreachable.reports() {
        assert_eq!(
            report.totals(),
            (0, 0),
            "{:?}",
            report.stacks().iter().map(functions).collect::<Vec<_>>()
        );
    }
}

#[test]
fn a_redis_that_gets_busy_and_quiet_again_fails_no_request_and_shows_what_it_keeps() {
    let redis = Redis::start();
    let pid = redis.server.pid();
    let tool = default_tracer(&format!("mem-leak -f json -p {pid}"));
    // Each of these keeps a string of 100,001 bytes, with a header of a few more.
    let keep = |name: &str| {
        redis.load(&format!(
            "-c 1 -n 50 -r 1000000000 setrange {name}:__rand_int__ 100000 x"
        ))
    };
    keep("before");
    assert_eq!(stubs(pid), 0);
    let background = redis.benchmark("-l -t set,get -P 16 -r 500");
    let tool = tool.wait_for("now has the stub");
    keep("during");
    drop(background);
    keep("after");
    let report = tool.interrupt().report().lossless();
    let truth = 150 * 100_010;
    let (low, high) = report
        .through("setrangeCommand")
        .into_iter()
        .fold((0, 0), |sum, stack| {
            let end = |name: &str| stack[name].as_u64().unwrap_or(number(&stack["bytes"]));
            (sum.0 + end("bytes_low"), sum.1 + end("bytes_high"))
        });
    // Twice the interval's reach leaves a right estimate out once in 10,000 runs.
    let reach = (high - low) / 2 + truth / 100;
    assert!(
        (low.saturating_sub(reach)..=high + reach).contains(&truth),
        "{low} to {high}"
    );
    assert_eq!(patched_bytes(pid), 0);
}

#[test]
fn a_pipelined_redis_shows_its_keys_to_the_stub() {
    let redis = Redis::start();
    let background = redis.benchmark("-t set,get,lpush,lpop -P 16 -r 500 -n 500000");
    let tool = tracer(&format!(
        "mem-leak --in-process -f json -p {}",
        redis.server.pid()
    ));
    redis.load(&format!(
        "-n 20000 -P 16 -r 2000000000 append big:__rand_int__ {}",
        "x".repeat(10_000)
    ));
    let report = tool.interrupt().report().lossless();
    background.finish().ok();
    // The value is the block that the request was read into.
    assert!(
        (150_000_000..270_000_000).contains(&number(&report.stacks()[0]["bytes"])),
        "{}",
        report.stacks()[0]
    );
    assert_frames(
        &report.stacks()[0],
        &["processInputBuffer", "readQueryFromClient"],
    );
    assert_eq!(patched_bytes(redis.server.pid()), 0);
}

#[test]
fn nginx_is_followed_through_a_reload_with_no_failed_request() {
    follow_nginx("");
    follow_nginx("--in-process");
}

fn follow_nginx(options: &str) {
    let Nginx {
        server: nginx,
        port,
        _dir,
    } = Nginx::start("worker_processes 2;");
    let done = AtomicBool::new(false);
    let replies = AtomicU32::new(0);
    let request = || {
        let mut stream = std::net::TcpStream::connect(("127.0.0.1", port))?;
        let mut reply = String::new();
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        stream
            .read_to_string(&mut reply)
            .map(|_| reply.ends_with("fine"))
    };
    let (outcome, failures) = std::thread::scope(|scope| {
        let client = scope.spawn(|| {
            let mut failures = 0;
            while !done.load(Ordering::Relaxed) && replies.load(Ordering::Relaxed) < 20_000 {
                if !request().unwrap_or(false) {
                    failures += 1;
                }
                replies.fetch_add(1, Ordering::Relaxed);
                // Sets the rate of requests.
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            failures
        });
        let tool = tracer(&format!(
            "mem-leak {options} --follow -d 2 -f json -p {}",
            nginx.pid()
        ));
        nginx.signal(nix::sys::signal::Signal::SIGHUP);
        let outcome = tool.finish();
        let while_traced = replies.load(Ordering::Relaxed);
        until("nginx has served more, untraced", || {
            replies.load(Ordering::Relaxed) >= while_traced + 100 || client.is_finished()
        });
        done.store(true, Ordering::Relaxed);
        (outcome, client.join().unwrap())
    });
    nginx.interrupt().ok();
    assert_eq!(failures, 0);
    assert!(replies.into_inner() > 200);
    let report = outcome.report().lossless();
    assert_eq!(
        (
            list(&report["processes"]).len(),
            &report["joined_late"],
            report.percent_complete()
        ),
        (3, &0.into(), 100.0)
    );
}
