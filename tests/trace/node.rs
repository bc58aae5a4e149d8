//! node, started with no flags. scripts/test-nodes runs these on other versions.

use crate::common::*;
use serde_json::Value;
use std::os::unix::fs::FileExt;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads/tiers.js");
/// The buffers that warm a function up are smaller, and have the same stacks as the others.
const OF_BUFFERS: &str = "mem-leak --min-size 70000";

fn node() -> String {
    std::env::var("MEMTAP_NODE").unwrap_or("node".into())
}

/// One run of the workload, which writes what node itself says to a file.
struct Scenario {
    line: String,
    answers: String,
    _dir: tempfile::TempDir,
}

impl Scenario {
    fn of(node: &str, name: &str) -> Self {
        let dir = scratch();
        let answers = path_in(&dir, "answers");
        Self {
            line: format!("{node} {SCRIPT} {name} {answers}"),
            answers,
            _dir: dir,
        }
    }

    fn trace(&self, tool: &str) -> Report {
        let mut target = Gated::start(&self.line);
        let tool = tracer(&format!("{tool} -f json -p {}", target.pid()));
        target.advance();
        tool.interrupt().report().lossless()
    }

    fn answers(&self) -> serde_json::Map<String, Value> {
        serde_json::from_slice(&std::fs::read(&self.answers).unwrap()).unwrap()
    }

    /// Each buffer has the frames of node's own stack trace, within `Buffer`'s.
    #[track_caller]
    fn assert_agrees(&self, report: &Report, buffers: usize) {
        let answers = self.answers();
        assert_eq!(answers.len(), buffers);
        for (size, expected) in answers {
            let stack = report.of_size(size.parse().unwrap());
            let found: Vec<&Value> = javascript(stack)
                .skip_while(|frame| frame["function"] != "keep")
                .filter(|frame| frame["function"] != "(WebAssembly)")
                .collect();
            let expected = list(&expected);
            assert_eq!(
                found.iter().copied().map(place).collect::<Vec<_>>(),
                expected.iter().map(place).collect::<Vec<_>>(),
                "{size}"
            );
            for (found, expected) in found.iter().zip(expected) {
                // A name that is computed, such as a symbol's, is not a part of the function's code.
                let name = expected["function"]
                    .as_str()
                    .filter(|it| !it.starts_with('['));
                let name = name.unwrap_or("(anonymous)");
                assert_eq!(found["function"], name, "{size}");
            }
            assert_eq!(stack["complete"], true, "{stack}");
        }
    }
}

fn javascript(stack: &Value) -> impl Iterator<Item = &Value> {
    let frames = list(&stack["frames"]).iter();
    frames.filter(|frame| frame["kind"] == "node")
}

fn place(frame: &Value) -> String {
    format!(
        "{}:{}",
        frame["file"].as_str().unwrap_or("?"),
        frame["line"]
    )
}

#[test]
fn every_tier_has_the_frames_of_nodes_own_stack_trace() {
    let scenario = Scenario::of(&node(), "kinds");
    let report = scenario.trace(OF_BUFFERS);
    scenario.assert_agrees(&report, 39);
    assert_frames(report.of_size(79_001), &["keep", "(WebAssembly)", "kinds"]);
}

#[test]
fn names_hold_while_code_is_compiled_moved_and_collected() {
    let node = format!("{} --compact-on-every-full-gc", node());
    let scenario = Scenario::of(&node, "churn");
    scenario.assert_agrees(&scenario.trace(OF_BUFFERS), 160);
}

#[test]
fn workers_do_not_get_each_others_names() {
    let scenario = Scenario::of(&node(), "workers");
    scenario.assert_agrees(&scenario.trace(OF_BUFFERS), 2);
}

/// The collector calls malloc while it moves the very functions that are on the stack.
#[test]
fn nearly_every_call_has_a_whole_and_named_stack() {
    let node = format!("{} --compact-on-every-full-gc", node());
    let report = Scenario::of(&node, "churn").trace("malloc-stacks --source calls");
    let in_javascript: Vec<&Value> = report.through("churn");
    assert!(sum(in_javascript.iter().copied()).1 > 5000);
    let is_named = |stack: &&Value| {
        stack["complete"] == true && javascript(stack).all(|frame| frame["line"].is_u64())
    };
    let named = sum(report.stacks().iter().filter(is_named)).1;
    assert_near(named, report.totals().1, 1);
}

#[test]
fn a_terminal_ends_on_the_applications_line_after_the_command_has_exited() {
    let script = SCRIPT.replace("tiers.js", "uploads.js");
    let line = format!("mem-leak -q -- {} {script} 300", node());
    let screen = last_screen(&on_terminal(&line));
    let mut lines = screen.lines().skip_while(|it| !it.starts_with("Total: "));
    let top = lines.nth(1).unwrap();
    let source = include_str!("../workloads/uploads.js");
    let number = 1 + source
        .lines()
        .position(|it| it.contains("planted"))
        .unwrap();
    assert!(
        top.contains("keepUpload") && top.contains(&format!("uploads.js:{number}")),
        "{screen}"
    );
}

fn explain(target: &Gated) -> Report {
    sh(&format!("mem-leak --explain -f json -p {}", target.pid())).report()
}

#[test]
fn the_heap_is_a_part_of_the_size_that_v8_gives_and_the_next_step_is_a_snapshot() {
    let scenario = Scenario::of(&node(), "objects");
    let mut target = Gated::start(&scenario.line);
    target.advance();
    let report = explain(&target);
    let process = report.process(target.pid());
    let spaces = scenario.answers();
    let size_of = |is_code: bool| -> u64 {
        let chosen = spaces.iter().filter(|it| it.0.contains("code") == is_code);
        chosen.map(|it| number(it.1)).sum()
    };
    assert_near(bytes_of(process, "runtime_heap"), size_of(false), 10);
    let code = bytes_of(process, "compiled_code");
    assert!(code > 0 && code < size_of(true) + (1 << 20), "{process}");
    assert!(bytes_of(process, "heap_used") >= 24 << 20, "{process}");
    assert_eq!(process["runtimes"][0]["name"], "node");
    let next = process["next"].as_str().unwrap();
    assert!(
        next.contains(&format!("`node inspect -p {}`", target.pid())),
        "{next}"
    );
}

#[test]
fn buffers_lead_to_a_trace_and_not_to_a_variable_of_v8() {
    let script = SCRIPT.replace("tiers.js", "uploads.js");
    let mut target = Gated::start(&format!("{} {script} 4000 100", node()));
    target.advance();
    let report = explain(&target);
    let process = report.process(target.pid());
    let advice = format!("{} {}", process["cause"], process["next"]);
    let command = format!("`mem-leak -p {}`", target.pid());
    assert!(
        advice.contains("contents of buffers") && advice.contains(&command),
        "{advice}"
    );

    let tool = tracer(&format!("{} -f json", command.trim_matches('`')));
    target.advance();
    let report = tool.interrupt().report();
    assert!(report.under("keepUpload").0 >= 50 * 32768, "{report:?}");
}

/// Makes node's file say that it has V8 99. V8 would refuse to start from such a file.
fn change_version(path: &str) {
    use object::{Object, ObjectSegment, ObjectSymbol};
    let bytes = std::fs::read(path).unwrap();
    let elf = object::File::parse(&*bytes).unwrap();
    let mut symbols = elf.dynamic_symbols();
    let major = symbols.find(|it| it.name() == Ok("_ZN2v88internal7Version6major_E"));
    let address = major.unwrap().address();
    let segment = elf.segments().filter(|it| it.address() <= address).last();
    let offset = segment.map(|it| it.file_range().0 + address - it.address());
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(&[99], offset.unwrap()).unwrap();
}

#[test]
fn a_version_that_is_not_known_gets_a_warning_and_no_guess() {
    const REASON: &str = "it has V8 99.";
    let dir = scratch();
    let maps = sh(&format!(
        "{} -p 'fs.readFileSync(\"/proc/self/maps\", \"utf8\") + process.execPath'",
        node()
    ))
    .ok()
    .stdout;
    let mut paths = maps.split_whitespace();
    let library = paths.clone().find(|path| path.contains("/libnode.so"));
    let loader = paths.clone().find(|path| path.contains("/ld-")).unwrap();
    let original = library.or(paths.next_back()).unwrap();
    let copy = path_in(&dir, "future");
    sh(&format!("install {original} {copy}")).ok();
    let node = match library {
        // The copy finds the other libraries where the original does.
        Some(library) => {
            let folder = library.rsplit_once('/').unwrap().0;
            format!("env LD_LIBRARY_PATH={folder} LD_PRELOAD={copy} {}", node())
        }
        // A file that the kernel itself has started could not be written.
        None => format!("{loader} {copy}"),
    };
    let script = SCRIPT.replace("tiers.js", "uploads.js");
    let mut target = Gated::start(&format!("{node} {script} 100"));
    change_version(&copy);
    let tool = tracer(&format!("mem-leak -f json -p {}", target.pid()));
    target.advance();
    let report = tool.interrupt().report();
    assert!(report.warns(REASON), "{}", report["warnings"]);
    assert!(report.totals().0 >= 100 * 32_768);
    assert_eq!(report.stacks().iter().flat_map(javascript).count(), 0);
    assert_eq!(report.stacks()[0]["complete"], false);

    let report = explain(&target);
    assert!(report.warns(REASON), "{}", report["warnings"]);
    assert_eq!(bytes_of(report.process(target.pid()), "runtime_heap"), 0);
}
