//! Under load, what is counted plus what is reported lost must equal the truth. `scripts/stress`
//! runs these. An emulated guest gets a smaller share of each.

mod common;
use common::*;
use nix::sys::signal::Signal;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

fn scaled(full: u64, if_emulated: u64) -> u64 {
    if emulated() { if_emulated } else { full }
}

fn lost(report: &Report) -> u64 {
    number(&report["lost"]["events"])
}

#[test]
fn sixty_four_threads_free_one_anothers_blocks() {
    for way in ["--exact", "--exact --probes"] {
        let line = format!("@heap-glibc swapping 64 {}", scaled(50_000, 1000));
        let report = attached(&format!("mem-leak {way} -f json"), &line).report();
        assert_eq!(report.lossless().under("swap_blocks"), (256 * 2000, 256));
    }
}

#[test]
fn ten_million_blocks_need_no_higher_limit() {
    let blocks = scaled(10_000_000, 300_000);
    assert_eq!(
        attached(
            "mem-leak --exact -f json",
            &format!("@heap-glibc blocks {blocks} 8")
        )
        .report()
        .lossless()
        .totals(),
        (8 * blocks, blocks)
    );
}

#[test]
fn ten_thousand_short_processes() {
    let children = scaled(10_000, 200);
    let report = sh(&format!(
        "mem-leak -f json -- @family-glibc forks {children}"
    ))
    .report()
    .lossless();
    assert_eq!(
        (
            report.under("worker"),
            report.through("worker").len() as u64
        ),
        ((300 * children, children), children)
    );
    let report = sh(&format!(
        "mmfilepage -f json -- @family-glibc forks {children}"
    ))
    .report();
    assert_eq!(list(&report["processes"]).len() as u64, children + 1);
}

#[test]
fn maps_and_buffers_that_are_too_small() {
    let each = scaled(20_000, 1000);
    let report = attached(
        "malloc-stacks --source calls --exact --probes -f json --max-threads 2",
        &format!("@heap-glibc threads 16 {each}"),
    )
    .report();
    // Starting a thread takes one calloc.
    assert!(lost(&report) > 0 && report.warns("--max-threads"));
    assert_eq!(report.totals().1 + lost(&report), 16 * (2 * each + 1));

    let paths = scaled(100_000, 5000);
    let report = attached(
        "malloc-stacks --source calls --exact --probes -f json --buffer-size 4k --max-stacks 50",
        &format!("@heap-glibc paths {paths}"),
    )
    .report();
    assert_eq!(
        (
            report.totals().1,
            report.under("paths").1 + number(&report["lost"]["stacks"])
        ),
        (paths, paths)
    );

    let blocks = scaled(2_000_000, 50_000);
    for limit in ["--buffer-size 4k", "--max-memory 4M"] {
        let report = attached(
            &format!("mem-leak --exact --probes -f json {limit}"),
            &format!("@heap-glibc blocks {blocks} 8"),
        )
        .report();
        assert_eq!(report.totals().1 + lost(&report), blocks, "{limit}");
    }
    let report = sh("mem-leak -f json --max-processes 1 -- @family-glibc forks 20").report();
    assert_eq!(
        (
            report.totals(),
            lost(&report),
            report.warns("--max-processes")
        ),
        ((1000, 1), 20, true)
    );
}

#[test]
fn a_reader_of_pfaults_that_stalls() {
    let faults = scaled(1_000_000, 150_000);
    let mut target = Gated::start(&format!("@load-glibc touch 1 {faults}"));
    let line = format!(
        "pfaults --max-memory 1M --buffer-size 1M -p {}",
        target.pid()
    );
    let mut tool = Running::with_stdout_unread(&mut command(&line)).wait_for("Tracing");
    let process = procfs::process::Process::new(target.pid() as i32).unwrap();
    let count = || {
        process
            .stat()
            .map(|stat| stat.minflt + stat.majflt)
            .unwrap()
    };
    let before = count();
    target.advance();
    let truth = count() - before;
    tool.read_stdout();
    let outcome = tool.interrupt().ok();
    let lost = warned_losses(&outcome.stderr);
    assert!(lost > 0 && outcome.stderr.contains("--buffer-size"));
    let accounted = outcome.stdout.lines().count() as u64 - 1 + lost;
    assert_eq!(accounted, truth, "{}", outcome.stderr);
}

#[test]
fn memory_and_descriptors_stay_flat_under_churn() {
    let target = Running::start(&mut command("@load-glibc churn"));
    until("it is at work", || {
        proc_field(target.pid(), "voluntary_ctxt_switches")
            .parse::<u64>()
            .unwrap()
            > 9
    });
    let tools = ["mem-leak --follow --growing", "pfaults"]
        .map(|tool| tracer(&format!("{tool} -i 1s -o /dev/null -p {}", target.pid())));
    let measure = |tool: &Running| {
        (
            kibibytes(tool.pid(), "VmRSS"),
            std::fs::read_dir(format!("/proc/{}/fd", tool.pid()))
                .unwrap()
                .count(),
        )
    };
    let seconds = scaled(600, 30);
    // Growth is measured over the last four fifths of the run.
    std::thread::sleep(Duration::from_secs(seconds / 5));
    let early = tools.each_ref().map(measure);
    std::thread::sleep(Duration::from_secs(seconds * 4 / 5));
    for (tool, early) in tools.into_iter().zip(early) {
        let late = measure(&tool);
        println!("KiB and descriptors: {early:?}, then {late:?}");
        // A few children's links are always closing.
        assert!(late.0 <= early.0 + 2048 && late.1 <= early.1 + 64);
        tool.interrupt().ok();
    }
}

/// `options` choose the way to trace, and for how long.
fn survives_attaches_and_kills(allocator: &str, options: &str) {
    println!("under {allocator}, with {options}");
    let _others = emulated().then(keep_hooks_on);
    let mut target = Gated::start(&format!("@busy-{allocator} checks 16 restless"));
    target.advance();
    let pid = target.pid();
    let open = descriptors(target.pid());
    let line = format!("mem-leak {options} -f folded --depth 1 -o /dev/null -p {pid}");
    let mut stubs_at_first = None;
    let mut changes = 0;
    let rounds = std::env::var("MEMTAP_ROUNDS").map_or(scaled(100, 3), |it| it.parse().unwrap());
    for round in 0..rounds {
        let start = Instant::now();
        changes += u64::from(sh(&line).ok().stderr.contains("now has the stub"));
        let whole_run = start.elapsed();
        assert_eq!((patched_bytes(pid), descriptors(pid)), (0, open));
        if stubs(pid) > 0 {
            assert_eq!(stubs(pid), *stubs_at_first.get_or_insert(stubs(pid)));
        }

        let tool = Running::start(&mut command(&line));
        // This only chooses the moment of the kill.
        std::thread::sleep(
            whole_run.mul_f64(RandomState::new().hash_one(round) as f64 / u64::MAX as f64),
        );
        tool.signal(Signal::SIGKILL);
        tool.finish();
        until("it has been let go", || proc_field(pid, "TracerPid") == "0");
        // Otherwise the next run would take the stub over, and never use probes.
        if options.starts_with("-d") || options.contains("--probes") {
            until("it is restored", || {
                sh(&format!("mem-leak --restore -p {pid}")).status == 0 && patched_bytes(pid) == 0
            });
        }
    }
    if options.starts_with("-d") {
        assert!(
            2 * changes > rounds,
            "only {changes} runs changed to the stub"
        );
    }
    target.finish();
}

#[test]
fn a_busy_program_survives_a_hundred_attaches_and_a_hundred_kills() {
    for allocator in ["mimalloc", "tcmalloc", "jemalloc", "musl", "glibc"] {
        survives_attaches_and_kills(allocator, "--in-process -d 20ms");
    }
}

#[test]
fn it_survives_them_in_each_other_mode_and_across_the_change_of_mode() {
    let until_changed = format!("-d {}ms", scaled(400, 5000));
    for options in [
        "--exact -d 20ms",
        "--exact --probes -d 20ms",
        &until_changed,
    ] {
        survives_attaches_and_kills("glibc", options);
    }
    survives_attaches_and_kills("jemalloc", &until_changed);
}

#[test]
fn a_hundred_thousand_processes_and_five_thousand_files_leave_nothing_behind() {
    let pairs = scaled(2500, 150);
    for (index, tool) in ["malloc-stacks --source faults", "mem-leak"]
        .into_iter()
        .enumerate()
    {
        let dir = scratch();
        let cgroup = Cgroup::new(&format!("procession-{index}"));
        let home = dir.path().display();
        let saved = path_in(&dir, "reports.json");
        let mut target = Gated::start(&format!(
            "@procession procession {home} @plugin-a.so {pairs} {}",
            scaled(40, 4)
        ));
        cgroup.add(target.pid());
        let running = tracer(&format!(
            "{tool} -i 1s --delta -o {saved} --cgroup {}",
            cgroup.0
        ));
        let pid = running.pid();
        let mut samples = Vec::new();
        let ticks = || {
            procfs::process::Process::new(pid as i32)
                .unwrap()
                .stat()
                .map(|it| it.utime + it.stime)
                .unwrap()
        };
        target.release();
        while !proc_field(target.pid(), "State").starts_with('Z') {
            let before = ticks();
            std::thread::sleep(Duration::from_millis(230));
            let [memory, maps, mappings, descriptors] = holdings(pid);
            samples.push([memory, maps, mappings, descriptors, ticks() - before]);
        }
        target.finish();
        running.interrupt().ok();

        // The first quarter is warm-up. Files are let go once a second, so it is means that are
        // compared.
        let mean = |quarter: usize| {
            let part = &samples[samples.len() * quarter / 4..samples.len() * (quarter + 1) / 4];
            [0, 1, 2, 3, 4].map(|column| {
                part.iter().map(|it| it[column]).sum::<u64>() as f64 / part.len() as f64
            })
        };
        let early = mean(1);
        let late = mean(3);
        println!(
            "{tool}: KiB, KiB of maps, mappings, descriptors and CPU ticks: {early:.1?}, then \
             {late:.1?}"
        );
        assert!((0..4).all(|column| late[column] <= 1.1 * early[column]));
        let lines =
            std::io::BufRead::lines(std::io::BufReader::new(std::fs::File::open(saved).unwrap()));
        // There are gigabytes of them, so only those that matter are parsed.
        let names = [0, pairs - 1].map(|pair| format!("\"member-{pair}\""));
        let lines = lines
            .map(Result::unwrap)
            .filter(|line| names.iter().any(|name| line.contains(name)));
        assert_first_and_last_are_named(lines.map(|line| Report::parse(&line)), pairs);
    }
}
