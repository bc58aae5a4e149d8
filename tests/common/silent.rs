//! The workload whose FUSE server falls silent.

use super::*;

/// At the step before the server falls silent.
pub fn served(scenario: &str, dir: &tempfile::TempDir) -> Gated {
    served_with(scenario, dir, "")
}

pub fn served_with(scenario: &str, dir: &tempfile::TempDir, more: &str) -> Gated {
    // A stuck process keeps probes out of all that run the same file, so each test has its own.
    let program = path_in(dir, "silent");
    sh(&format!("cp @silent {program}")).ok();
    let folder = dir.path().display();
    let mut target = Gated::start(&format!(
        "{program} {scenario} {folder} @plugin-a.so {more}"
    ));
    target.advance();
    target
}

/// The server's end would fail every request, and so end any wait.
#[track_caller]
pub fn assert_still_silent(target: &Gated) {
    let pid = target.pid();
    let server = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    assert!(!proc_field(server.trim().parse().unwrap(), "State").starts_with('Z'));
}
