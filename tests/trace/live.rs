//! `--live`, through a pseudo-terminal.

use crate::common::terminal::OnTerminal;
use crate::common::*;
use nix::sys::signal::Signal;

const ESCAPE: &str = "\x1b";
const DOWN: &str = "\x1b[B";

fn live(tool: &str, dir: &tempfile::TempDir) -> OnTerminal {
    let line = tool.replacen(' ', " --live ", 1);
    let mut terminal = OnTerminal::start(command(&line).current_dir(dir));
    terminal.await_line(&["q quit"]);
    terminal
}

/// The names in the table, from the top.
fn rows(screen: &str) -> Vec<&str> {
    let lines = screen.lines().filter(|line| line.contains("heap.c:"));
    lines
        .filter_map(|line| line.split_whitespace().rev().nth(1))
        .collect()
}

fn saved_in(dir: &tempfile::TempDir, extension: &str) -> String {
    let mut paths = std::fs::read_dir(dir).unwrap().map(|it| it.unwrap().path());
    let path = paths.find(|it| it.extension().is_some_and(|it| it == extension));
    std::fs::read_to_string(path.unwrap()).unwrap()
}

#[test]
fn a_user_sorts_filters_opens_saves_and_ends_on_the_summary() {
    let dir = scratch();
    let mut target = Gated::start("env REPEAT=100 @heap-glibc family");
    let mut screen = live(
        &format!("mem-leak --exact -i 100ms -p {}", target.pid()),
        &dir,
    );
    screen.await_line(&["0 lost", "costing about"]);
    screen.await_line(&["Stacks: 0 B"]);
    screen.press("p");
    screen.await_line(&["PAUSED"]);
    target.advance();
    std::thread::sleep(std::time::Duration::from_millis(600));
    assert!(screen.screen().contains("Stacks: 0 B"));

    screen.press("p");
    screen.await_line(&["Stacks: 549.2 KiB"]);
    let lines = |screen: &str| -> Vec<String> {
        let places = screen
            .split_whitespace()
            .filter(|it| it.starts_with("heap.c:"));
        places.map(String::from).collect()
    };
    screen.await_line(&["293.0 KiB", "53.3%", "100", "family", "heap.c:11"]);
    screen.await_screen(|it| {
        rows(it) == ["family"; 7] && lines(it)[..2] == ["heap.c:11", "heap.c:14"]
    });
    screen.press("sss");
    screen.await_screen(|it| {
        it.contains("▼LINE") && lines(it).first().is_some_and(|it| it == "heap.c:9")
    });
    screen.press(&format!("{DOWN}\r"));
    screen.await_line(&["58.6 KiB in 100 blocks"]);
    screen.await_line(&["calloc"]);
    screen.await_line(&["main", "heap.c:"]);
    screen.press(ESCAPE);
    screen.await_line(&["s sort"]);
    screen.press("/c:14\r");
    screen.await_screen(|it| lines(it) == ["heap.c:14"]);

    screen.await_line(&[" s, ", " events (0/s), 0 lost"]);
    screen.press("w");
    screen.await_line(&["Saved mem-leak-", ".json"]);
    assert_eq!(
        Report::parse(&saved_in(&dir, "json")).totals(),
        (562_400, 700)
    );
    screen.press("W");
    screen.await_line(&["Saved mem-leak-", ".html"]);
    assert!(saved_in(&dir, "html").contains("Total: 549.2 KiB in 700 blocks"));

    screen.press("q");
    assert_eq!(screen.finish(), 0);
    screen.await_line(&["Total: 549.2 KiB in 700 blocks"]);
    target.finish();
}

#[test]
fn a_leak_has_its_rate_and_the_screen_survives_any_size() {
    let dir = scratch();
    let mut target = Gated::start("@trends leaks_beside_a_cache 300");
    let mut screen = live(
        &format!("mem-leak --exact -i 200ms -p {}", target.pid()),
        &dir,
    );
    target.release();
    let has_its_rate = |screen: &str| {
        let line = screen
            .lines()
            .find(|it| it.contains(" leak "))
            .unwrap_or_default();
        let rate = line
            .split_once('+')
            .and_then(|it| it.1.split_once(" KiB/s"));
        rate.is_some_and(|it| (930.0..1024.0).contains(&it.0.parse::<f64>().unwrap_or(0.0)))
    };
    screen.await_screen(has_its_rate);
    for (columns, rows) in [(20, 5), (3, 2), (200, 60)] {
        screen.resize(columns, rows);
        std::thread::sleep(std::time::Duration::from_millis(250));
    }
    screen.await_screen(|it| {
        has_its_rate(it) && it.lines().nth(59).is_some_and(|it| it.contains("q quit"))
    });
    screen.press("\x03");
    assert_eq!(screen.finish(), 0);
}

#[test]
fn the_terminal_is_restored_however_it_ends() {
    let dir = scratch();
    let target = Gated::start("@heap-glibc family");
    let line = format!("mem-leak -p {}", target.pid());
    for (signal, status) in [
        (Signal::SIGTERM, 0),
        (Signal::SIGKILL, -9),
        (Signal::SIGABRT, -6),
    ] {
        let mut screen = live(&line, &dir);
        screen.signal(signal);
        assert_eq!(screen.finish(), status);
    }
    let mut screen = live(&line, &dir);
    target.finish();
    assert_eq!(screen.finish(), 0);
    screen.await_line(&["Total: 5.5 KiB in 7 blocks"]);
}

#[test]
fn a_blocked_terminal_loses_no_event_and_keeps_no_process_waiting() {
    let dir = scratch();
    let mut target = Gated::start("env REPEAT=100000 @heap-glibc family");
    let line = format!("mem-leak --exact -i 50ms -o last.json -p {}", target.pid());
    let mut screen = live(&line, &dir);
    screen.set_blocked(true);
    // It then has something to write at once.
    screen.press("\x0c");
    target.advance();
    target.finish();
    until("the report is written", || {
        dir.path().join("last.json").exists()
    });
    screen.set_blocked(false);
    assert_eq!(screen.finish(), 0);
    let report = Report::parse(&saved_in(&dir, "json")).lossless();
    assert_eq!(report.under("family"), (562_400_000, 700_000));
}

#[test]
fn a_command_and_its_name_stay_off_the_screen() {
    let dir = scratch();
    let program = path_in(&dir, "\x1b[?1049lx");
    sh(&format!("install /bin/sh '{program}'")).ok();
    sh(&format!("mkfifo {}", path_in(&dir, "stop"))).ok();
    let script = "read line; echo said $?; read line <stop";
    let mut command = command("pfaults --live --only --");
    command
        .args([&program, "-c", script])
        .current_dir(&dir)
        .env("TMPDIR", dir.path());
    let mut screen = OnTerminal::start(&mut command);
    screen.await_line(&["[heap]", "1049lx"]);
    until("it has spoken", || saved_in(&dir, "txt") == "said 1\n");
    assert!(!screen.screen().contains("said 1"));
    std::fs::write(path_in(&dir, "stop"), "\n").unwrap();
    assert_eq!(screen.finish(), 0);
    screen.await_line(&["total: ", "minor and"]);
}

#[test]
fn every_tool_has_its_rows() {
    let dir = scratch();
    let file = cold_file(&dir, "read-me", 300);
    let run = |tool: &str, workload: &str, row: &[&str], end: &str| {
        let mut target = Gated::start(workload);
        let mut screen = live(&tool.replace("PID", &target.pid().to_string()), &dir);
        target.advance();
        screen.await_line(row);
        screen.press("q");
        assert_eq!(screen.finish(), 0, "{tool}");
        screen.await_line(&[end]);
    };
    let reader = format!("sh -c 'echo; read a; cat {file} >/dev/null; echo; read a'");
    let chain = "env REPEAT=70 @heap-glibc chain";
    run(
        "malloc-stacks --source calls -p PID",
        chain,
        &["70 ", "inner"],
        "in 70 calls",
    );
    run(
        "mmfilepage --by-file --follow -p PID",
        &reader,
        &["300 ", "read-me"],
        "read-me",
    );
    run(
        &format!("mmfilepage --cached {file}"),
        chain,
        &["100.0%", "read-me"],
        "# 300 pages",
    );
    run(
        "kmalloc-top --follow -p PID",
        &reader,
        &["%", "/s"],
        "Total: ",
    );
    run(
        "mem-leak --explain -p PID",
        chain,
        &["%", "libc.so"],
        "Likely cause",
    );
    run("mem-leak --explain", chain, &["%", "page cache"], "Next: ");
}

#[test]
fn without_a_terminal_it_is_a_usage_error() {
    for tool in [
        "mem-leak -- true",
        "mem-leak --explain",
        "malloc-stacks -- true",
        "kmalloc-top",
        "pfaults",
        "mmfilepage",
        "mmfilepage --cached",
    ] {
        sh(&format!("{tool} ").replacen(' ', " --live ", 1)).fails(2, "--live needs a terminal");
    }
    sh("mem-leak --live --unreachable -- true").fails(2, "cannot be used with");
}
