mod cached;
mod renames;
mod sizes;

use crate::common::*;
use std::collections::HashMap;

type Row = HashMap<String, String>;
const REGION: u64 = 1 << 44;

fn rows(csv: &str) -> Vec<Row> {
    csv::Reader::from_reader(csv.as_bytes())
        .deserialize()
        .map(Result::unwrap)
        .collect()
}

fn address(row: &Row) -> u64 {
    u64::from_str_radix(&row["address"][2..], 16).unwrap()
}

#[test]
fn every_fault_is_a_row_or_a_counted_loss() {
    let outcome = sh("pfaults --only -- @pages-glibc touches 4 25000").ok();
    let rows = rows(&outcome.stdout);
    let lost = warned_losses(&outcome.stderr);
    let mut seen = 0;
    let mut expected = 0;
    for line in outcome
        .stderr
        .lines()
        .filter_map(|line| line.strip_prefix("thread "))
    {
        let [index, tid, faults] = line
            .split(' ')
            .map(|word| word.parse::<u64>().unwrap())
            .collect::<Vec<_>>()[..]
        else {
            panic!()
        };
        let own: Vec<&Row> = rows
            .iter()
            .filter(|row| address(row) >> 30 == (REGION >> 30) + index)
            .collect();
        assert!(own.iter().all(|row| row["tid"] == tid.to_string()
            && row["access"] == "w"
            && row["type"] == "minor"));
        assert!(
            own.iter()
                .all(|row| row["elapsed_us"].parse::<f64>().unwrap() > 0.0)
        );
        seen += own.len() as u64;
        expected += faults;
    }
    assert!(
        expected == 100_000 && seen <= expected && seen + lost >= expected && lost < 1000,
        "{seen} rows, {lost} lost"
    );
}

#[test]
fn kinds_of_fault_and_their_mappings() {
    let rows = rows(
        &sh("pfaults --mapping --only -- @pages-glibc fault_kinds")
            .ok()
            .stdout,
    );
    let own = rows.iter().filter(|row| address(row) >> 30 == REGION >> 30);
    let own: Vec<_> = own
        .map(|row| {
            (
                address(row) - REGION,
                &*row["access"],
                &*row["mapping"],
                &*row["comm"],
            )
        })
        .collect();
    let comm = "'=a,\"b\"\\x0a\\xff";
    assert_eq!(
        own,
        [(0, "r", "[anon]", comm), (page_size(), "w", "[anon]", comm)]
    );
    for mapping in ["[heap]", "[stack]", &workload("pages-glibc")] {
        assert!(
            rows.iter().any(|row| row["mapping"] == mapping),
            "{mapping}"
        );
    }
}

#[test]
fn major_faults_by_file_and_offset() {
    let dir = scratch();
    let trace = |options: &str| {
        let file = cold_file(&dir, "cold", 16);
        (
            attached(
                &format!("pfaults {options}"),
                &format!("@pages-glibc maps_cold {file}"),
            )
            .ok()
            .stdout,
            file,
        )
    };
    let (json, file) = trace("--major --mapping -f json");
    let faults: Vec<Report> = json
        .lines()
        .map(Report::parse)
        .filter(|fault| fault["mapping"] == file)
        .collect();
    assert_eq!(
        faults
            .iter()
            .map(|fault| fault["offset"].as_str().unwrap())
            .collect::<Vec<_>>(),
        [0, 2, 4].map(|page| format!("{:#x}", page * page_size()))
    );
    assert!(json.lines().all(|line| line.contains("\"type\":\"major\"")));

    let summary = Report::parse(&trace("--summary -f json").0);
    let row = list(&summary["mappings"])
        .iter()
        .find(|row| row["mapping"] == file)
        .unwrap();
    assert_eq!(
        (
            &row["major"],
            list(&row["histogram"])
                .iter()
                .map(|it| number(&it["count"]))
                .sum::<u64>()
        ),
        (&3.into(), 3)
    );
    assert!(
        trace("--summary")
            .0
            .contains(&format!("  {file}: 0 minor and 3 major faults in "))
    );
    assert_eq!(trace("--slower 1h").0.lines().count(), 1);

    let classic = regex::Regex::new(r"^\d+:\d+:0x[0-9a-f]+:[rw]:(minor|major):\d+$").unwrap();
    let stap = trace("-f stap").0;
    assert!(
        stap.lines().count() >= 3 && stap.lines().all(|line| classic.is_match(line)),
        "{stap}"
    );
}

#[test]
fn rows_stream_and_a_closed_pipe_ends_the_trace() {
    let dir = scratch();
    let mut target = Gated::start("@pages-glibc touches 1 10");
    let log = path_in(&dir, "log.csv");
    let _tool = tracer(&format!("pfaults -o {log} -p {}", target.pid()));
    target.advance();
    let last_row = format!(",{:#x},w,", REGION + 9 * page_size());
    until("the rows are in the file", || {
        std::fs::read_to_string(&log).unwrap().contains(&last_row)
    });

    let script = format!(
        "(pfaults -c \"while true; do {} touches 1 100; done\"; echo status $? >&2) | head -n 3",
        workload("pages-glibc")
    );
    let outcome = sh(&format!("sh -c '{script}'")).ok();
    assert!(
        outcome.stdout.lines().count() == 3 && outcome.stderr.contains("status 0"),
        "{outcome:?}"
    );
}

#[test]
fn a_cold_file_is_added_and_deleted_in_base_pages() {
    let dir = scratch();
    let file = cold_file(&dir, "cold, \"big\"", 16_384);
    let [mut target, idle] =
        [0, 1].map(|_| Gated::start(&format!("@pages-glibc reads_then_evicts '{file}'")));
    let tools = ["--by-file", "--events"].map(|option| {
        tracer(&format!(
            "mmfilepage {option} -f json -p {},{}",
            target.pid(),
            idle.pid()
        ))
    });
    let everyone = tracer("mmfilepage -f json");
    let text = tracer(&format!("mmfilepage -p {}", target.pid()));
    let pid = target.pid();
    let own = everyone.pid();
    target.advance();
    let [pages, events] = tools.map(|tool| tool.interrupt().report());

    let of_file = list(&pages["files"])
        .iter()
        .find(|row| row["path"] == file)
        .unwrap();
    let slack = number(&pages["lost"]["events"]) * 512;
    assert!(
        ["cache_add", "cache_del"]
            .iter()
            .all(|column| 16_384 - number(&of_file[column]) <= slack),
        "{pages:?}"
    );
    assert_eq!(list(&pages["processes"]).len(), 1);
    let row = pages.process(pid);
    assert!(
        ["alloc", "free", "cache_add", "cache_del"]
            .iter()
            .all(|column| (16_300..16_900).contains(&number(&row[column]))),
        "{row}"
    );
    assert!((32..=number(&row["cache_add"])).contains(&number(&events.process(pid)["cache_add"])));

    let everyone = everyone.interrupt().report();
    assert!(
        number(&everyone.process(pid)["cache_add"]) > 16_300
            && list(&everyone["processes"])
                .iter()
                .all(|row| row["pid"] != own)
    );
    let expected = format!(
        "Starting data collection\nmode Specific Pid, traced pid: {pid}\n\nTerminating data \
         collection\nCommand             Pid     Alloc      Free CacheAdd \
         CacheDel\n-------             ---     -----      ---- -------- \
         --------\npages-glibc      {pid:>6}     16"
    );
    let text = text.interrupt().ok().stdout;
    assert!(text.starts_with(&expected), "{text}");
}

#[test]
fn pages_freed_at_exit_belong_to_the_process() {
    let report = sh("mmfilepage -f json -- @pages-glibc touches 1 5000").report();
    let row = &report["processes"][0];
    assert!(
        ["alloc", "free"]
            .iter()
            .all(|column| (4900..5600).contains(&number(&row[column]))),
        "{row}"
    );
}

#[test]
fn the_wide_columns() {
    let dir = scratch();
    let file = cold_file(&dir, "mapped", 64);
    let mut target = Gated::start(&format!("@pages-glibc file_pages {file}"));
    target.advance();
    let tool = tracer(&format!("mmfilepage --wide -f json -p {}", target.pid()));
    target.advance();
    std::fs::File::options()
        .write(true)
        .open(&file)
        .unwrap()
        .set_len(0)
        .unwrap();
    let report = tool.interrupt().report();
    let row = report.process(target.pid());
    let cannot_see_copies = cfg!(target_arch = "aarch64") && linux_is_older_than(6, 2);
    assert_eq!(
        (number(&row["f_fault"]), row["f_cow"].as_u64()),
        (32, (!cannot_see_copies).then_some(32)),
        "{row}"
    );
    // Copying 16 of the pages also unmaps them.
    let has_fentry =
        guest_has_fentry() || sh("mmfilepage --wide --check").stdout.contains("fentry");
    let expected = if has_fentry {
        (Some(64 + 16), Some(64))
    } else {
        (None, None)
    };
    assert_eq!(
        (row["f_uunmap"].as_u64(), row["f_kunmap"].as_u64()),
        expected
    );
}

#[test]
fn the_code_that_waits_for_the_disk_is_weighed_by_its_time() {
    let dir = scratch();
    let trace = |options: &str| {
        let workload = format!("@pages-glibc maps_cold {}", cold_file(&dir, "cold", 16));
        attached(
            &format!("malloc-stacks --source faults -f json {options}"),
            &workload,
        )
        .report()
    };
    let report = trace("--major --weight time");
    let times: Vec<u64> = report
        .stacks()
        .iter()
        .map(|stack| number(&stack["time_ns"]))
        .collect();
    assert_eq!(
        (report.under("maps_cold"), &report["weight"]),
        ((3 * page_size(), 3), &"time".into())
    );
    assert!(
        times.is_sorted_by(|a, b| a >= b) && times[0] > 10_000,
        "{times:?}"
    );
    assert_eq!(
        times.iter().sum::<u64>(),
        number(&report["totals"]["time_ns"])
    );
    assert_eq!(trace("--slower 1h").totals(), (0, 0));
    sh("malloc-stacks --major -p 1").fails(2, "add --source faults");
}

#[test]
fn processes_of_one_name_merge_and_a_file_names_who_read_it() {
    let dir = scratch();
    let [one, two, three] = ["one", "two", "three"].map(|name| cold_file(&dir, name, 300));
    let script = format!("cksum {one}; cksum {two}; md5sum {three}; true");
    let report = sh(&format!(
        "mmfilepage --by-command --by-file -f json -c '{script}'"
    ))
    .report();
    let row = list(&report["processes"])
        .iter()
        .find(|row| row["comm"] == "cksum")
        .unwrap();
    assert!(
        row["process_count"] == 2 && (600..900).contains(&number(&row["cache_add"])),
        "{row}"
    );
    for (path, comm) in [(one, "cksum"), (three, "md5sum")] {
        let file = list(&report["files"])
            .iter()
            .find(|row| row["path"] == path)
            .unwrap();
        assert_eq!(
            file["commands"],
            serde_json::json!([{"comm": comm, "cache_add": 300, "cache_del": 0}])
        );
    }
}
