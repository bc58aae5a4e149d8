//! The recipes of docs/runtimes.md, other than Python's.

use crate::common::*;
use serde_json::Value;

const WORKLOADS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads");

fn bytes_under(report: &Report, part_of_name: &str) -> u64 {
    let is_under = |stack: &&Value| {
        functions(stack)
            .iter()
            .any(|name| name.contains(part_of_name))
    };
    sum(report.stacks().iter().filter(is_under)).0
}

/// `before_report` gets the target's PID.
fn trace(line: &str, before_report: impl FnOnce(u32)) -> Report {
    let dir = scratch();
    let mut target = Gated::of(command(line).current_dir(&dir));
    let tool = tracer(&format!("mem-leak -f json -p {}", target.pid()));
    target.advance();
    before_report(target.pid());
    tool.interrupt().report()
}

fn libpython() -> String {
    let script = "import sysconfig; print(sysconfig.get_config_var(\"INSTSONAME\"))";
    let name = sh(&format!("/usr/bin/python3 -c '{script}'")).stdout;
    name.trim().into()
}

#[test]
fn a_libpython_that_is_loaded_beside_the_programs_own_changes_nothing() {
    let line = format!(
        "env LD_PRELOAD={} /usr/bin/python3 {WORKLOADS}/script.py large",
        libpython()
    );
    let is_loaded = |pid| {
        assert!(
            std::fs::read_to_string(format!("/proc/{pid}/maps"))
                .unwrap()
                .contains("libpython")
        )
    };
    assert!(bytes_under(&trace(&line, is_loaded), "keep") >= 24 << 20);
}

#[test]
fn pythons_frames_survive_a_jvm_in_the_same_process() {
    let java = sh("sh -c 'realpath $(command -v java)'").ok().stdout;
    let library = java.trim().replace("/bin/java", "/lib/server/libjvm.so");
    let line = format!("env LD_PRELOAD={library} /usr/bin/python3 {WORKLOADS}/script.py large");
    let is_loaded = |pid| {
        assert!(
            std::fs::read_to_string(format!("/proc/{pid}/maps"))
                .unwrap()
                .contains("libjvm")
        )
    };
    let report = trace(&line, is_loaded);
    assert!(
        report.under("keep").0 >= 24 << 20 && report.warns("pools of its own"),
        "{}",
        report["warnings"]
    );
}

#[test]
fn pythons_frames_survive_v8_in_the_same_process() {
    let libraries = format!("{}:{}", libpython(), workload("embedded_python.so"));
    let line =
        format!("env LD_PRELOAD={libraries} PYTHONHOME=/usr node {WORKLOADS}/script.py large");
    let report = trace(&line, |_| {});
    assert!(report.under("keep").0 >= 24 << 20, "{}", report["warnings"]);
}

#[test]
fn a_terminal_ends_on_the_leaking_line_of_a_python_program() {
    let line = format!("mem-leak -q -- /usr/bin/python3 {WORKLOADS}/script.py large");
    let screen = last_screen(&on_terminal(&line));
    let top = screen
        .lines()
        .skip_while(|line| !line.starts_with("Total: "))
        .nth(1)
        .unwrap();
    assert!(
        top.contains("24.0 MiB  keep") && top.contains("script.py:"),
        "{screen}"
    );
}

#[test]
fn the_function_that_a_postgresql_backend_grows_under_is_found() {
    let postgres = Postgres::start();
    let wait = "do $$ begin while to_regclass('go') is null loop perform pg_sleep(0.05); commit; end \
         loop; end $$";
    let work = "do $$ begin for i in 1..3000 loop execute format('prepare s%s as select %s', i, i); end \
         loop; end $$";
    let client = postgres
        .session(&["say", wait, work, "say"])
        .wait_for("said");
    let tool = tracer(&format!(
        "mem-leak --by-function -f json -p {}",
        postgres.backend()
    ));
    postgres.query("create table go()");
    let _client = client.wait_for("said");
    let report = tool.interrupt().report();
    postgres.server.interrupt().ok();
    let row = list(&report["functions"])
        .iter()
        .find(|row| row["function"] == "PrepareQuery")
        .unwrap();
    assert!(
        number(&row["count"]) >= 3000 && number(&row["bytes"]) > report.totals().0 * 9 / 10,
        "{row}"
    );
}
