//! No Pyroscope server is packaged, so a mock applies the limits that its source has by default.

use crate::common::*;
use nix::sys::signal::Signal;
use prost::Message;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

#[derive(Clone, Message)]
struct Profile {
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(uint64, tag = "9")]
    time_ns: u64,
}

#[derive(Clone, Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
}

#[derive(Clone)]
struct Upload {
    name: String,
    authorization: String,
    profile: Profile,
}

impl Upload {
    fn bytes(&self) -> i64 {
        self.profile
            .samples
            .iter()
            .map(|sample| sample.values[1])
            .sum()
    }
}

fn receive(client: &TcpStream) -> Result<Upload, &'static str> {
    let mut reader = BufReader::new(client);
    let head: Vec<String> = (&mut reader)
        .lines()
        .map(Result::unwrap)
        .take_while(|line| !line.is_empty())
        .collect();
    let header = |name: &str| {
        head.iter()
            .find_map(|line| line.strip_prefix(name))
            .unwrap_or_default()
    };
    let mut body = Vec::new();
    let length = header("content-length: ").parse().unwrap();
    flate2::read::GzDecoder::new(reader.take(length))
        .read_to_end(&mut body)
        .unwrap();

    let url = reqwest::Url::parse(&format!(
        "http://mock{}",
        header("POST ").trim_end_matches(" HTTP/1.1")
    ))
    .unwrap();
    let query: HashMap<_, _> = url.query_pairs().collect();
    let name = query["name"].to_string();
    let profile = Profile::decode(&*body).unwrap();
    let age_s = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs()
        .abs_diff(profile.time_ns / 1_000_000_000);
    let grammar = regex::Regex::new(r"^[\w.-]+\{(\w+=[^,}]*,?)*\}$").unwrap();
    let rules = [
        (
            url.path() == "/ingest" && query["format"] == "pprof" && grammar.is_match(&name),
            "bad request",
        ),
        (body.len() + name.len() <= 2 << 20, "exceeds the burst size"),
        (
            profile
                .samples
                .iter()
                .all(|sample| (1..=1000).contains(&sample.locations.len())),
            "a stack would be cut",
        ),
        (
            profile.samples.len() <= 16_000,
            "exceeds the samples count limit",
        ),
        (
            profile
                .samples
                .iter()
                .flat_map(|sample| &sample.values)
                .all(|&value| value >= 0),
            "negative values",
        ),
        (age_s < 3600, "outside of the ingestion window"),
    ];
    match rules.iter().find(|(holds, _)| !holds) {
        Some((_, reason)) => Err(reason),
        None => Ok(Upload {
            name,
            authorization: header("authorization: ").into(),
            profile,
        }),
    }
}

struct Mock {
    url: String,
    /// Those that it refused too.
    uploads: Arc<Mutex<Vec<Upload>>>,
}

impl Mock {
    /// It gives these statuses first, and then accepts what keeps the rules.
    fn start(statuses: &'static [u16]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            uploads: Arc::default(),
        };
        let uploads = mock.uploads.clone();
        let mut statuses = statuses.iter();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let (status, reason) =
                    match receive(&client).map(|upload| uploads.lock().unwrap().push(upload)) {
                        Ok(()) => (*statuses.next().unwrap_or(&200), "as told"),
                        Err(reason) => (422, reason),
                    };
                let length = reason.len();
                write!(
                    client,
                    "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: \
                     {length}\r\n\r\n{reason}"
                )
                .unwrap();
            }
        });
        mock
    }

    fn uploads(&self) -> Vec<Upload> {
        self.uploads.lock().unwrap().clone()
    }
}

fn direct(line: &str) -> std::process::Command {
    let mut command = command(line);
    command
        .env("no_proxy", "127.0.0.1")
        .env("NO_PROXY", "127.0.0.1")
        .env("MEMTAP_PUSH_TOKEN", "from-environment");
    command
}

#[test]
fn calls_are_pushed_by_intervals_and_blocks_as_they_stand() {
    let server = Mock::start(&[]);
    // An interval that is shorter than a push would lose a report.
    let (interval, pause) = if emulated() {
        ("3s", 1000)
    } else {
        ("200ms", 80)
    };
    let line = format!(
        "malloc-stacks --source calls -i {interval} --push {} --label zone=eu -- @procession \
         swells 9 {pause}",
        server.url
    );
    let outcome = run(&mut direct(&line)).ok();
    let uploads = server.uploads();
    assert_eq!(
        uploads.iter().map(Upload::bytes).sum::<i64>(),
        59 << 20,
        "{outcome:?}"
    );
    assert!(uploads.len() > 1 && outcome.stdout.is_empty());
    assert!(
        uploads[0]
            .name
            .starts_with("procession{zone=eu,tool=malloc-stacks,host="),
        "{}",
        uploads[0].name
    );
    assert_eq!(uploads[0].authorization, "Bearer from-environment");

    let server = Mock::start(&[]);
    let mut target = Gated::start("@procession tides");
    let line = format!(
        "mem-leak -i 100ms --delta --push {}/ -p {}",
        server.url,
        target.pid()
    );
    let tool = Running::start(&mut direct(&line)).wait_for("Tracing");
    for outstanding in [3000, 2070] {
        target.advance();
        until("it is pushed twice", || {
            server
                .uploads()
                .iter()
                .filter(|it| it.bytes() == outstanding)
                .count()
                > 1
        });
    }
    assert!(!tool.interrupt().ok().stderr.contains("422"));
}

#[test]
fn the_filters_go_by_what_is_outstanding_and_a_report_says_whom_it_has_forgotten() {
    let server = Mock::start(&[]);
    run(&mut direct(&format!(
        "mem-leak -i 50ms --delta -t 1 --push {} -- @procession swells 3 200",
        server.url
    )))
    .ok();
    assert_eq!(server.uploads().last().unwrap().bytes(), 50 << 20);

    let script = format!("{}; sleep 2", workload("leaky"));
    let reports = run(&mut direct(&format!(
        "mem-leak -i 100ms -f json --push {} -c '{script}'",
        server.url
    )))
    .reports();
    let last = reports.last().unwrap();
    assert!(
        last.under("load") == (0, 0)
            && last["scope"]
                .to_string()
                .contains("processes that had ended")
    );
}

/// Pushes stacks of 1, 2, 3 and so on bytes, checks that all those arrive, and returns the
/// profile's strings.
fn push_stacks(
    stacks: i64,
    frames_of: impl Fn(i64) -> Vec<String>,
    warnings: &[String],
) -> Vec<String> {
    let dir = scratch();
    let server = Mock::start(&[]);
    let stack = |n: i64| {
        let frames: Vec<Value> = frames_of(n)
            .iter()
            .map(|name| json!({"function": name}))
            .collect();
        json!({"bytes": n, "count": 1, "complete": true, "frames": frames})
    };
    let saved = path_in(&dir, "saved.json");
    let total = stacks * (stacks + 1) / 2;
    let report = json!({"schema": 1, "tool": "mem-leak", "totals": {"bytes": total, "count": stacks},
                        "warnings": warnings, "stacks": (1..=stacks).map(stack).collect::<Vec<_>>()});
    std::fs::write(&saved, report.to_string()).unwrap();
    run(&mut direct(&format!(
        "mem-leak --input {saved} --push {}",
        server.url
    )))
    .ok();
    let upload = server.uploads().remove(0);
    let count: i64 = upload
        .profile
        .samples
        .iter()
        .map(|sample| sample.values[0])
        .sum();
    assert_eq!((upload.bytes(), count), (total, stacks));
    upload.profile.strings
}

#[test]
fn the_smallest_stacks_are_folded_to_fit_and_the_total_is_kept() {
    // Too many samples; over the burst size, though within the limit for one profile; and over
    // both.
    for (stacks, name_length) in [(20_000, 8), (15_000, 120), (6000, 1000)] {
        let name = |n: i64| format!("f{n:0name_length$}");
        let strings = push_stacks(stacks, |n| vec![name(n)], &[]);
        assert!(strings.contains(&"[smaller stacks]".into()) && strings.contains(&name(stacks)));
    }
}

#[test]
fn no_one_stack_or_warning_can_take_a_profile_over_the_limits() {
    let deep = push_stacks(
        1,
        |_| (0..3000).map(|depth| format!("f{depth}")).collect(),
        &[],
    );
    assert!(deep.contains(&"f0".into()) && deep.contains(&"[truncated]".into()));
    push_stacks(1, |_| vec!["f".repeat(3 << 20)], &[]);
    push_stacks(1, |_| Vec::new(), &[]);
    assert!(push_stacks(1, |_| vec!["f".into()], &["w".repeat(3 << 20)]).contains(&"f".into()));
}

#[test]
fn labels_that_the_server_would_refuse_are_refused_first() {
    let server = Mock::start(&[]);
    let many: String = (0..30).map(|n| format!("--label k{n}=v ")).collect();
    for (labels, cure) in [
        (many, "give fewer"),
        (format!("--label zone={}", "v".repeat(2049)), "shorten zone"),
    ] {
        run(&mut direct(&format!(
            "mem-leak --push {} {labels} -- true",
            server.url
        )))
        .fails(2, cure);
    }
    assert!(server.uploads().is_empty());
}

#[test]
fn tries_are_few_and_the_token_stays_secret() {
    let dir = scratch();
    let token = path_in(&dir, "token");
    std::fs::write(&token, "\u{feff}s3cret\r\n").unwrap();
    let push = |statuses, options: &str| {
        let server = Mock::start(statuses);
        let url = if options.is_empty() {
            server.url.clone()
        } else {
            server.url.replace("//", "//me@")
        };
        (
            run(&mut direct(&format!(
                "mem-leak --push {url} {options} -- env"
            ))),
            server.uploads(),
        )
    };
    let (outcome, uploads) = push(&[503, 429], &format!("--push-token-file {token}"));
    assert_eq!(
        (uploads.len(), &*uploads[2].authorization),
        (3, "Basic bWU6czNjcmV0")
    );
    assert!(
        outcome.stdout.contains("no_proxy") && !outcome.ok().stdout.contains("from-environment")
    );
    let (outcome, uploads) = push(&[500, 500, 500], "");
    assert_eq!(
        (
            outcome.fails(1, "500").stderr.contains("from-environment"),
            uploads.len()
        ),
        (false, 3)
    );
    let (outcome, uploads) = push(&[401], "");
    assert_eq!(
        (outcome.fails(1, "check the token").status, uploads.len()),
        (1, 1)
    );
}

#[test]
fn a_server_that_never_answers_keeps_no_report_waiting() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let target = Gated::start("@procession swells 20 0");
    let line = format!(
        "mem-leak -i 50ms -f json --push {url} --push-timeout 2s -p {}",
        target.pid()
    );
    let tool = Running::start(&mut direct(&line))
        .wait_for("is still busy")
        .wait_for("no answer in time");
    target.finish();
    let reports = tool.finish().ok().reports();
    let last = reports.last().unwrap();
    assert!(
        reports.len() > 3
            && last.warns("no answer in time")
            && last.under("leak_one") == (20 << 20, 20)
    );
}

#[test]
fn an_exit_just_as_a_report_is_due_leaves_the_last_one_whole() {
    for option in ["", "--delta"] {
        let server = Mock::start(&[]);
        let target = Gated::start("@procession swells 20 0");
        let line = format!(
            "mem-leak -i 200ms {option} --max-hold 200ms -f json --push {} -p {}",
            server.url,
            target.pid()
        );
        let tool = Running::start(&mut direct(&line)).wait_for("Tracing");
        until("an interval has passed", || !server.uploads().is_empty());
        tool.signal(Signal::SIGSTOP);
        target.finish();
        std::thread::sleep(Duration::from_millis(200));
        tool.signal(Signal::SIGCONT);
        let dir = scratch();
        std::fs::write(path_in(&dir, "all.json"), tool.finish().ok().stdout).unwrap();
        let all = sh(&format!(
            "mem-leak -f json --input {}",
            path_in(&dir, "all.json")
        ))
        .report();
        assert_eq!(
            (
                all.under("leak_one"),
                server.uploads().last().unwrap().bytes()
            ),
            ((20 << 20, 20), 70 << 20)
        );
    }
}
