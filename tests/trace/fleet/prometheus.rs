use super::EXAMPLES;
use crate::common::*;
use std::io::{Read, Write};

/// The value of the one series that has all these parts.
#[track_caller]
fn value(text: &str, parts: &[&str]) -> f64 {
    let is_it =
        |line: &&str| !line.starts_with('#') && parts.iter().all(|part| line.contains(part));
    let [line] = text.lines().filter(is_it).collect::<Vec<_>>()[..] else {
        panic!("not one {parts:?} in {text}")
    };
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

/// What the tool leaves in its file, which promtool has to accept.
fn metrics(tool: &str, command: &str) -> String {
    let dir = scratch();
    let file = path_in(&dir, "memtap.prom");
    sh(&format!("{tool} -o {file} -- {command}")).ok();
    sh(&format!("sh -c 'promtool check metrics <{file}'")).ok();
    std::fs::read_to_string(file).unwrap()
}

fn get(port: u16, path: &str) -> String {
    let mut server = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    let mut answer = String::new();
    write!(server, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    server.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn each_tools_series_are_valid_and_counters_go_on_across_intervals() {
    let leaks = metrics("mem-leak --label 'zone=a\"b\\c'", "@leaky");
    assert_eq!(
        value(&leaks, &["memtap_outstanding_bytes", r#"zone="a\"b\\c""#]),
        3000.0
    );
    assert_eq!(
        value(
            &leaks,
            &["memtap_function_outstanding_blocks", "function=\"load\""]
        ),
        3.0
    );
    assert!(
        value(&leaks, &["memtap_cpu_seconds_total"]) > 0.0
            && value(&leaks, &["memtap_lost_events_total"]) >= 0.0
    );

    let calls = metrics(
        "malloc-stacks --source calls -i 20ms -t 1",
        "@family-glibc forks 200",
    );
    assert_eq!(
        value(
            &calls,
            &["memtap_function_events_total", "function=\"worker\""]
        ),
        200.0
    );
    assert_eq!(
        value(&calls, &["memtap_function_allocated_bytes_total"]),
        60_000.0
    );
    let pages = metrics("mmfilepage -i 20ms", "@procession swells 20 10");
    assert!((5000.0..6000.0).contains(&value(
        &pages,
        &[
            "memtap_command_pages_total",
            "\"alloc\"",
            "comm=\"procession"
        ]
    )));
    assert!(
        value(
            &metrics("kmalloc-top --only", "@pages-glibc pipes 50"),
            &["memtap_events_total"]
        ) >= 95.0
    );
}

#[test]
fn what_is_outstanding_is_neither_a_change_nor_a_peak() {
    let steady = metrics("mem-leak -i 50ms --delta -m 2M", "@procession swells 3 200");
    assert_eq!(
        value(&steady, &["memtap_outstanding_bytes"]),
        f64::from(53 << 20)
    );
    let peak = metrics("mem-leak --peak", "@procession tides");
    assert!(
        value(&peak, &["memtap_peak_bytes"]) == 3000.0 && !peak.contains("outstanding_bytes"),
        "{peak}"
    );
}

#[test]
fn the_shipped_rule_fires_on_the_leak_and_not_on_the_cache() {
    let dir = scratch();
    let [exporter_port, port] = [free_port(), free_port()];
    let home = dir.path().display();
    sh(&format!("promtool check rules {EXAMPLES}/alerts.yml")).ok();
    // An hour passes in two seconds.
    let rules = std::fs::read_to_string(format!("{EXAMPLES}/alerts.yml")).unwrap();
    std::fs::write(
        path_in(&dir, "alerts.yml"),
        rules
            .replace("3h", "6s")
            .replace("2h", "4s")
            .replace("1h", "2s"),
    )
    .unwrap();
    let config = format!(
        "global: {{scrape_interval: 500ms, evaluation_interval: 500ms}}\nrule_files: \
         [alerts.yml]\nscrape_configs: [{{job_name: node, static_configs: [{{targets: \
         ['127.0.0.1:{exporter_port}']}}]}}]\n"
    );
    std::fs::write(path_in(&dir, "prometheus.yml"), config).unwrap();
    let _servers = [
        format!(
            "prometheus-node-exporter --web.listen-address 127.0.0.1:{exporter_port} \
             --collector.disable-defaults --collector.textfile --collector.textfile.directory \
             {home}"
        ),
        format!(
            "prometheus --web.listen-address 127.0.0.1:{port} --config.file {home}/prometheus.yml \
             --storage.tsdb.path {home}/data"
        ),
    ]
    .map(|line| Running::start(&mut command(&line)));
    await_port(exporter_port);
    await_port(port);

    let mut target = Gated::start("@procession swells 1500 250");
    let _tools = ["mem-leak", "malloc-stacks", "mmfilepage"].map(|tool| {
        tracer(&format!(
            "{tool} -i 200ms -o {home}/{tool}.prom -p {}",
            target.pid()
        ))
    });
    target.release();
    let mut alerts = String::new();
    until("the alert fires", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        assert_eq!(
            value(
                &get(exporter_port, "/metrics"),
                &["node_textfile_scrape_error"]
            ),
            0.0
        );
        alerts = get(port, "/api/v1/alerts");
        alerts.contains("MemtapSteadyGrowth")
    });
    assert!(
        alerts.contains("leak_one in pid") && !alerts.contains("fill_cache"),
        "{alerts}"
    );
    let series = get(exporter_port, "/metrics");
    assert_eq!(
        value(
            &series,
            &["memtap_function_outstanding_bytes", "fill_cache"]
        ),
        f64::from(50 << 20)
    );
    assert_eq!(
        series
            .lines()
            .filter(|line| line.starts_with("memtap_running"))
            .count(),
        3
    );
}
