//! The same service in Java, node and Python: what plain `mem-leak -p` costs it, and how many of
//! the stacks through generated code are whole and named.

use crate::common::*;
use crate::race::{at_least, at_most, race};
use serde_json::Value;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

const WORKLOADS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads");
const ROUNDS: usize = 11;

/// It reads a number of requests from each line of stdin, serves them, and prints "done".
struct Service {
    runtime: &'static str,
    /// The command that runs the file, which is among the workloads.
    program: &'static str,
    file: &'static str,
    /// The function that leaks.
    leak: &'static str,
    /// Enough for a few seconds.
    requests: u64,
}

const SERVICES: [Service; 3] = [
    Service {
        runtime: "java",
        // A heap that grew would have the page faults of that in some rounds and not in others.
        program: "java -Xms256m -Xmx256m -XX:MaxDirectMemorySize=4g -XX:+AlwaysPreTouch",
        file: "Service.java",
        leak: "Service.remember",
        requests: 15_000,
    },
    Service {
        runtime: "node",
        program: "node",
        file: "service.js",
        leak: "remember",
        requests: 15_000,
    },
    Service {
        runtime: "python",
        program: "/usr/bin/python3",
        file: "service.py",
        leak: "remember",
        requests: 5_000,
    },
];

struct Server {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Server {
    fn start(service: &Service) -> Self {
        let line = format!("{} {WORKLOADS}/{}", service.program, service.file);
        let mut command = command(&line);
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut server = Self { child, answers };
        server.serve(0);
        server
    }

    fn serve(&mut self, requests: u64) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{requests}").unwrap();
        assert_eq!(self.answers.next().unwrap().unwrap(), "done");
    }

    fn cpu_time(&self) -> Duration {
        let pid = nix::unistd::Pid::from_raw(self.child.id() as i32);
        let clock = nix::time::clock_getcpuclockid(pid).unwrap();
        clock.now().unwrap().into()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The CPU time of the requests, in ms, once the service is warm and the tool has chosen its way.
fn cpu_time(service: &Service, is_traced: bool) -> f64 {
    let mut server = Server::start(service);
    server.serve(service.requests);
    let line = format!("mem-leak -f json -p {}", server.child.id());
    let tool = is_traced.then(|| default_tracer(&line));
    server.serve(service.requests / 2);
    let start = server.cpu_time();
    server.serve(service.requests);
    let spent = server.cpu_time() - start;
    if let Some(tool) = tool {
        assert!(tool.interrupt().report().lossless().under(service.leak).0 > 0);
    }
    spent.as_secs_f64() * 1e3
}

/// A frame in a file counts as named, since whether that has symbols is not up to the runtime.
fn is_whole_and_named(stack: &Value) -> bool {
    let is_named = |frame: &Value| {
        frame["module"].is_string()
            || frame["function"]
                .as_str()
                .is_some_and(|it| it != "[unknown]")
    };
    stack["complete"] == true && list(&stack["frames"]).iter().all(is_named)
}

/// From the first request on, so the service is cold at first and then hot.
fn judge_stacks(service: &Service) {
    let mut server = Server::start(service);
    let pid = server.child.id();
    let tool = tracer(&format!("malloc-stacks --source calls -f json -p {pid}"));
    server.serve(service.requests);
    let report = tool.interrupt().report().lossless();
    assert!(report.under(service.leak).1 > 0);
    let whole = sum(report.stacks().iter().filter(|it| is_whole_and_named(it))).1;
    let calls = report.totals().1;
    at_least(
        &format!("the percentage of {calls} allocator calls with a whole, named stack"),
        100.0 * whole as f64 / calls as f64,
        99.0,
    );
}

pub fn busy_services() {
    for service in &SERVICES {
        let [whole, added] = race(
            &format!("a busy service in {}", service.runtime),
            "ms of CPU",
            ROUNDS,
            [
                ("untraced", &|| cpu_time(service, false)),
                ("mem-leak -p", &|| cpu_time(service, true)),
            ],
        );
        let percent = added.with(&whole, |added, whole| 100.0 * added / whole);
        at_most("the percentage added", percent, 3.0);
        if service.runtime != "python" {
            judge_stacks(service);
        }
    }
}
