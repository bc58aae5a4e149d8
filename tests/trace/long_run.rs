//! Intervals, files of reports, and what is released on the way.

use crate::common::*;
use nix::sys::signal::Signal;
use serde_json::Value;

fn files_in(dir: &tempfile::TempDir) -> Vec<String> {
    let paths = std::fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path().display().to_string());
    let mut paths: Vec<String> = paths.filter(|path| !path.contains("/.memtap-")).collect();
    paths.sort();
    paths
}

fn unzipped(path: &str) -> Report {
    sh(&format!("zcat {path}")).report()
}

/// Asks for a report, and returns it once it is in the directory.
fn ask(tool: &Running, dir: &tempfile::TempDir) -> Report {
    let before = files_in(dir).pop();
    tool.signal(Signal::SIGUSR1);
    until("there is a report", || files_in(dir).pop() != before);
    unzipped(&files_in(dir).pop().unwrap())
}

fn change(value: &Value, before: &Value) -> i64 {
    number(&value["bytes"]) as i64 - number(&before["bytes"]) as i64
}

#[test]
fn deltas_of_blocks_rise_and_fall_and_add_up() {
    let dir = scratch();
    let mut target = Gated::start("@procession tides");
    let tool = tracer(&format!(
        "mem-leak --delta --output-dir {} -p {}",
        dir.path().display(),
        target.pid()
    ));
    let reports = [0, 1, 2].map(|_| {
        target.advance();
        ask(&tool, &dir)
    });
    let changes = |report: &Report| -> Vec<i64> {
        report
            .stacks()
            .iter()
            .map(|it| change(it, &it["baseline"]))
            .collect()
    };
    assert_eq!(
        reports.each_ref().map(changes),
        [vec![3000], vec![-1000, 70], vec![]]
    );
    assert_eq!(
        reports
            .each_ref()
            .map(|it| change(&it["totals"], &it["baseline"])),
        [3000, -930, 0]
    );
    let time =
        |report: &Report| humantime::parse_rfc3339(report["end_time"].as_str().unwrap()).unwrap();
    assert!(
        time(&reports[0]) < time(&reports[2])
            && time(&reports[2]).elapsed().unwrap().as_secs() < 400
    );
    target.finish();
    tool.finish().ok();

    let files = files_in(&dir);
    let all = sh(&format!("mem-leak -f json --input {}", files.join(" "))).report();
    assert_eq!(
        (all.totals(), all.under("rises"), all.under("comes_late")),
        ((2070, 3), (2000, 2), (70, 1))
    );
    let text = sh(&format!("mem-leak --input {}", files[1])).ok();
    assert!(
        text.stdout.starts_with("shrank: -1000 bytes") && text.stderr.is_empty(),
        "{text:?}"
    );
    assert!(text.stdout.contains("# only the interval up to 20"));
    let sum = sh(&format!("mem-leak --input {}", files.join(" "))).ok();
    assert!(
        sum.stdout
            .contains("# the sum of several intervals, until 20"),
        "{sum:?}"
    );

    let [first, second, third, ..] = &files[..] else {
        panic!("{files:?}")
    };
    sh(&format!("mem-leak --input {first} {third}")).fails(0, "the sum lacks 1 interval");
    let twice = sh(&format!(
        "mem-leak -f json --input {first} {second} {first}"
    ))
    .report();
    assert!(twice.totals() == (2070, 3) && twice.warns("left out 1 report"));
    sh(&format!("mem-leak --fail-over 1k --input {third}")).fails(1, "the input is of intervals");
    for options in ["-f prometheus".into(), format!("--baseline {first}")] {
        sh(&format!("mem-leak --input {third} {options}")).fails(1, "has only what changed");
    }

    let other_host = path_in(&dir, "other.json");
    let copy = |file: &String| {
        let mut report: Value = serde_json::from_str(&sh(&format!("zcat {file}")).stdout).unwrap();
        report["host"] = "other".into();
        report["trace"] = "0x1".into();
        report.to_string()
    };
    std::fs::write(&other_host, files.iter().map(copy).collect::<String>()).unwrap();
    let both = sh(&format!(
        "mem-leak -f json --input {} {other_host}",
        files.join(" ")
    ))
    .report();
    assert_eq!(
        (both.totals(), both.under("rises"), &both["duration_s"]),
        ((4140, 6), (4000, 4), &all["duration_s"])
    );
}

#[test]
fn of_one_traces_cumulative_reports_only_the_latest_counts() {
    let dir = scratch();
    for _ in 0..2 {
        let mut target = Gated::start("@procession tides");
        let tool = tracer(&format!(
            "mem-leak --output-dir {} -p {}",
            dir.path().display(),
            target.pid()
        ));
        target.advance();
        ask(&tool, &dir);
        target.finish();
        tool.finish().ok();
    }
    let mut files = files_in(&dir);
    files.swap(0, 1);
    assert_eq!(
        sh(&format!("mem-leak -f json --input {}", files.join(" ")))
            .report()
            .totals(),
        (2 * 2070, 6)
    );
}

#[test]
fn traces_of_one_process_add_up_only_if_one_follows_the_other() {
    let dir = scratch();
    let mut target = Gated::start("@procession tides");
    let pid = target.pid();
    let start = |name: &str| tracer(&format!("mem-leak -o {} -p {pid}", path_in(&dir, name)));
    let tools = ["one.json", "same.json"].map(start);
    target.advance();
    for tool in tools {
        tool.interrupt().ok();
    }
    let tool = start("next.json");
    target.finish();
    tool.finish().ok();

    let add = |name: &str| {
        sh(&format!(
            "mem-leak -f json --input {} {}",
            path_in(&dir, "one.json"),
            path_in(&dir, name)
        ))
    };
    assert_eq!(add("one.json").report().totals(), (3000, 3));
    assert_eq!(add("next.json").report().totals(), (3070, 4));
    add("same.json")
        .fails(1, "same.json: this report")
        .fails(1, &format!("one.json both cover process {pid}"));
}

#[test]
fn deltas_add_up_to_the_cumulative_report_across_processes_that_come_and_go() {
    let dir = scratch();
    for tool in ["mem-leak", "malloc-stacks --source calls"] {
        let saved = path_in(&dir, "deltas.json.gz");
        let traced = sh(&format!(
            "{tool} -i 20ms --delta -o {saved} -- @family-glibc forks 300"
        ))
        .ok();
        assert!(sh(&format!("zcat {saved}")).reports().len() > 3);
        let all = sh(&format!(
            "{} -f json --input {saved}",
            tool.split(' ').next().unwrap()
        ))
        .report();
        assert_eq!(
            (all.under("worker"), all.through("worker").len()),
            ((300 * 300, 300), 300),
            "{tool}: {}",
            traced.stderr
        );
    }
}

#[test]
fn deltas_of_pages_and_faults_add_up() {
    let dir = scratch();
    let file = cold_file(&dir, "cold", 700);
    let script =
        format!("dd if={file} bs=4k count=1 status=none >&2; sleep 0.3; cksum {file}; sleep 0.3");
    let reports = sh(&format!(
        "mmfilepage --by-file -i 50ms --delta -f json -c '{script}'"
    ))
    .ok()
    .reports();
    let rows = reports
        .iter()
        .flat_map(|report| list(&report["files"]))
        .filter(|row| row["path"] == file);
    let added: Vec<u64> = rows.map(|row| number(&row["cache_add"])).collect();
    // An old kernel also adds a page for the read that finds the end of the file.
    let pages = 700 + u64::from(linux_is_older_than(5, 16));
    assert!(
        added.len() > 1 && added.iter().sum::<u64>() == pages,
        "{added:?}"
    );

    let work = "-i 30ms --delta -f json -- @procession swells 20 10";
    let total = |line: &str, rows: &str, field: &str| -> u64 {
        let reports = sh(line).ok().reports();
        assert!(
            reports.len() > 3
                && reports
                    .iter()
                    .all(|it| it["delta"] == true && it["end_time"].is_string())
        );
        reports
            .iter()
            .flat_map(|report| list(&report[rows]))
            .map(|row| number(&row[field]))
            .sum()
    };
    let touched = (20 << 20) / page_size();
    let pages = touched..touched + 900;
    assert!(pages.contains(&total(&format!("mmfilepage {work}"), "processes", "alloc")));
    assert!(pages.contains(&total(
        &format!("pfaults --only --summary {work}"),
        "mappings",
        "minor"
    )));
}

#[test]
fn keep_removes_only_the_oldest_of_this_runs_files() {
    let dir = scratch();
    let target = Gated::start("@procession tides");
    let line = format!(
        "mem-leak --output-dir {} -p {}",
        dir.path().display(),
        target.pid()
    );
    tracer(&line).interrupt().ok();
    let earlier = files_in(&dir);
    let host = nix::unistd::gethostname().unwrap().into_string().unwrap();
    assert!(
        earlier[0].contains(&format!("/mem-leak-{host}-20")) && earlier[0].ends_with("Z.json.gz"),
        "{earlier:?}"
    );

    let tool = tracer(&format!("{line} --keep 2"));
    let asked = [0, 1, 2].map(|_| ask(&tool, &dir));
    tool.interrupt().ok();
    let files = files_in(&dir);
    assert_eq!(
        (files.len(), &files[0], &unzipped(&files[1])["end_time"]),
        (3, &earlier[0], &asked[2]["end_time"])
    );
}

#[test]
fn a_full_disk_costs_a_report_and_not_the_trace() {
    let dir = scratch();
    let mut target = Gated::start("@procession tides");
    let disk = dir.path().display();
    let pid = target.pid();
    let script = format!(
        "mount -t tmpfs -o size=64k none {disk} && head -c 64k /dev/zero >{disk}/filler && \
         exec mem-leak -i 50ms -f json --output-dir {disk} --keep 1 -p {pid}"
    );
    let tool = tracer(&format!("unshare -m sh -c '{script}'"))
        .wait_for("a report was lost: cannot write in");
    target.advance();
    let inside = format!("/proc/{}/root{disk}", tool.pid());
    std::fs::remove_file(format!("{inside}/filler")).unwrap();
    let mut saved = String::new();
    until("a report is written", || {
        saved = run(command("sh -c").arg(format!("cat {inside}/*.json"))).stdout;
        saved.contains("\"bytes\":3000")
    });
    assert!(
        Report::parse(saved.lines().next().unwrap()).warns("no storage space"),
        "{saved}"
    );
    tool.interrupt().ok();
}

#[test]
fn a_size_that_is_passed_brings_a_report_and_so_does_each_tenth() {
    // The last mark comes just before the end, and an emulated tool can afford few looks a second.
    let stay = if emulated() { 3 } else { 0 };
    let outcome = sh(&format!(
        "mem-leak --when-rss 40M -f json -- @procession swells 56 60 {stay}"
    ))
    .ok();
    let reports = outcome.reports();
    let (last, early) = reports.split_last().unwrap();
    // The marks are at 40, 44, 48, 52 and 56 MiB. A tool that is kept waiting takes several at
    // once.
    assert!(
        (2..=5).contains(&early.len()) && last["occasion"].is_null(),
        "{}",
        early.len()
    );
    let mark_of = |report: &Report| {
        let mebibytes: f64 = report["occasion"]
            .as_str()
            .unwrap()
            .rsplit(' ')
            .nth(1)
            .unwrap()
            .parse()
            .unwrap();
        (mebibytes / 4.0) as u64
    };
    let marks: Vec<u64> = early.iter().map(mark_of).collect();
    assert!(
        marks[0] >= 10 && marks.is_sorted_by(|before, after| before < after),
        "{marks:?}"
    );
    assert!(
        early[0].under("leak_one").0 >= 36 << 20
            && early[early.len() - 1].under("leak_one").0 >= 52 << 20
    );
    assert!(
        early
            .iter()
            .all(|report| report["occasion"].as_str().unwrap().contains("had reached"))
    );
}

#[test]
fn a_child_that_is_born_large_brings_no_report() {
    let mut target = Gated::start("@procession large_parent");
    target.advance();
    let tool = tracer(&format!(
        "mem-leak --when-rss 40M -f json --follow -p {}",
        target.pid()
    ));
    let tool = tool.wait_for("the report is empty");
    target.finish();
    assert_eq!(tool.finish().ok().reports().len(), 2);
}

#[test]
fn a_file_whose_folder_has_gone_is_not_written_unseen() {
    let dir = scratch();
    let target = Gated::start("@procession tides");
    let file = path_in(&dir, "leaks.prom");
    let tool = tracer(&format!("mem-leak -o {file} -p {}", target.pid()));
    tool.signal(Signal::SIGUSR1);
    until("there is a report", || std::fs::exists(&file).unwrap());
    std::fs::remove_dir_all(&dir).unwrap();
    tool.signal(Signal::SIGUSR1);
    let tool = tool.wait_for("a report was lost");
    std::fs::create_dir(&dir).unwrap();
    tool.interrupt().ok();
    assert!(
        std::fs::read_to_string(&file)
            .unwrap()
            .contains("memtap_outstanding_bytes")
    );
}

#[test]
fn a_file_that_keeps_only_the_last_interval_is_warned_of() {
    let line = |options| format!("malloc-stacks -i 1s --delta {options} -o /dev/null -- true");
    sh(&line("-f folded")).fails(0, "will have only the last");
    assert!(!sh(&line("-f json")).ok().stderr.contains("only the last"));
}

#[test]
fn pfaults_makes_room_for_new_files() {
    let dir = scratch();
    let files = scratch();
    let mut target = Gated::start(&format!(
        "@procession maps_files {}",
        files.path().display()
    ));
    let options = format!(
        "--summary --delta --max-files 25 --output-dir {}",
        dir.path().display()
    );
    let tool = tracer(&format!("pfaults {options} -p {}", target.pid()));
    for round in 0..5 {
        target.advance();
        let mappings = ask(&tool, &dir)["mappings"].to_string();
        assert!(
            mappings.contains(&format!("/file-{}\"", 10 * round + 9)),
            "{mappings}"
        );
    }
    tool.interrupt().ok();
}

#[test]
fn files_that_nothing_uses_are_let_go() {
    let dir = scratch();
    let cgroup = Cgroup::new("files");
    let mut target = Gated::start(&format!(
        "@procession procession {} @plugin-a.so 150 2",
        dir.path().display()
    ));
    cgroup.add(target.pid());
    // With no budget the probes would stay, and before Linux 6.12 each child would wait a second.
    let tools = ["malloc-stacks --source faults", "mem-leak"].map(|tool| {
        default_tracer(&format!(
            "{tool} -i 200ms --delta -f json --cgroup {}",
            cgroup.0
        ))
    });
    let before = tools.each_ref().map(|tool| holdings(tool.pid())[3]);
    target.release();
    target.finish();
    for (tool, before) in tools.into_iter().zip(before) {
        until("the files are closed", || {
            holdings(tool.pid())[3] < before + 10
        });
        assert_first_and_last_are_named(tool.interrupt().ok().reports().into_iter(), 150);
    }
}

fn released_stacks(log: &str) -> u64 {
    log.lines()
        .filter_map(|line| {
            line.strip_suffix(" idle stacks")?
                .rsplit(' ')
                .next()?
                .parse::<u64>()
                .ok()
        })
        .sum()
}

#[test]
fn idle_stacks_make_room_for_new_ones() {
    for tool in ["mem-leak", "malloc-stacks --source calls"] {
        let mut target = Gated::start("@procession wanders");
        let mut tool = tracer(&format!(
            "{tool} -v --delta -i 200ms --max-stacks 1000 -f json -p {}",
            target.pid()
        ));
        for round in 1..=3 {
            target.advance();
            // On a slow machine a round spans two intervals, and so is released in two parts.
            while released_stacks(&tool.stderr) < round * 510 {
                tool = tool.wait_for("idle stacks");
            }
            assert!(
                released_stacks(&tool.stderr) < round * 520,
                "{}",
                tool.stderr
            );
        }
        let reports = tool.interrupt().ok().reports();
        assert!(reports.iter().all(|report| report["lost"]["stacks"] == 0));
        if reports[0]["tool"] == "malloc-stacks" {
            assert_eq!(
                reports
                    .iter()
                    .map(|report| report.under("wanders").1)
                    .sum::<u64>(),
                3 * 512
            );
        }
    }
}

#[test]
fn a_stripped_hosts_report_is_named_elsewhere() {
    let dir = scratch();
    let saved = path_in(&dir, "stripped.json");
    sh(&format!("mem-leak -o {saved} -- @frames-by-id inlining")).ok();
    let places = |report: &Report| -> Vec<_> {
        let frames = list(&report.of_size(77)["frames"]).iter();
        frames
            .map(|it| {
                ["function", "line", "inlined", "offset", "symbol_offset"]
                    .map(|key| it[key].clone())
            })
            .collect()
    };
    let on_the_host =
        places(&sh("mem-leak -f json --debug-dir @debug -- @frames-by-id inlining").report());
    assert_ne!(
        places(&sh(&format!("mem-leak -f json --input {saved}")).report()),
        on_the_host
    );
    assert_eq!(
        places(
            &sh(&format!(
                "mem-leak -f json --input {saved} --debug-dir @debug"
            ))
            .report()
        ),
        on_the_host
    );

    let line = format!(
        "mem-leak -f json --input {saved} --debug-dir {}",
        dir.path().display()
    );
    std::fs::copy(
        workload("frames-glibc"),
        path_in(&dir, "frames-by-id.debug"),
    )
    .unwrap();
    assert!(
        sh(&line)
            .ok()
            .stderr
            .contains("put the one with build id abcdef0123456789")
    );
    std::fs::copy(
        workload("debug/.build-id/ab/cdef0123456789.debug"),
        path_in(&dir, "frames-by-id.debug"),
    )
    .unwrap();
    assert_eq!(places(&sh(&line).report()), on_the_host);
}
