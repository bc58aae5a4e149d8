//! Java's frames and its heap. `MEMTAP_JDK` names another JDK's folder than the system's.

use crate::common::*;
use object::{Object, ObjectSymbol};
use serde_json::Value;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

const MIB: u64 = 1 << 20;
/// Of each direct buffer. The JVM rounds any size up to a multiple of 8.
const BUFFER: u64 = 1008;

fn jdk_tool(name: &str) -> String {
    std::env::var("MEMTAP_JDK").map_or(name.into(), |jdk| format!("{jdk}/bin/{name}"))
}

/// The command line that runs a scenario of Keeper.java.
fn keeper(options: &str, scenario: &str) -> String {
    static CLASSES: LazyLock<String> = LazyLock::new(|| {
        let out = concat!(env!("CARGO_TARGET_TMPDIR"), "/classes");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads/Keeper.java");
        let javac = jdk_tool("javac");
        sh(&format!(
            "{javac} -J-XX:TieredStopAtLevel=1 -d {out} {source}"
        ))
        .ok();
        out.into()
    });
    let java = jdk_tool("java");
    format!("{java} {options} -cp {} Keeper {scenario}", *CLASSES)
}

/// The report, and what the JVM wrote to stderr.
fn trace(tool: &str, line: &str) -> (Report, String) {
    let mut target = Gated::start(line);
    let tool = tracer(&format!("{tool} -f json -p {}", target.pid()));
    target.advance();
    let report = tool.interrupt().report().lossless();
    (report, target.finish().stderr)
}

/// The Java frames from `method` outwards, as Keeper writes them.
fn callers(stack: &Value, method: &str) -> Vec<String> {
    let frames = list(&stack["frames"]).iter();
    let spelt = |frame: &Value| {
        let text = |field: &str| frame[field].as_str().unwrap_or("?");
        format!("{}@{}:{}", text("function"), text("file"), frame["line"])
    };
    frames
        .skip_while(|frame| frame["function"] != method)
        .filter(|frame| frame["kind"] == "java")
        .map(spelt)
        .collect()
}

fn own_trace(stderr: &str, method: &str) -> Vec<String> {
    let start = format!("trace {method}@");
    let line = stderr.lines().find(|line| line.starts_with(&start));
    let line = line.unwrap_or_else(|| panic!("no trace of {method} in {stderr}"));
    line.split(' ').skip(1).map(String::from).collect()
}

/// The stacks at which `method` has got direct buffers, largest first.
fn buffers<'a>(report: &'a Report, method: &str) -> Vec<&'a Value> {
    let allocates = |stack: &&Value| {
        // Further from it are the calls by which the JVM links the method.
        let mut innermost = functions(stack).into_iter().take(4);
        innermost.any(|name| name == "jdk.internal.misc.Unsafe.allocateMemory0")
    };
    report
        .through(method)
        .into_iter()
        .filter(allocates)
        .collect()
}

/// Each line that calls `frame` has one stack, in whichever ways its methods have been run.
#[track_caller]
fn assert_served(report: &Report, stderr: &str, requests: u64) {
    let stacks = buffers(report, "Keeper.frame");
    let found: Vec<_> = stacks.iter().map(|stack| figures(stack)).collect();
    let expected = [3 * requests / 4, requests / 4].map(|count| (count * BUFFER, count));
    assert_eq!(found, expected, "{stacks:?}");
    assert_eq!(
        callers(stacks[0], "Keeper.frame"),
        own_trace(stderr, "Keeper.frame")
    );
    let lines = [0, 1].map(|index| number(&frame(stacks[index], "Keeper.serve")["line"]));
    assert_eq!(lines[1], lines[0] + 2);
    assert!(stacks.iter().all(|stack| stack["complete"] == true));

    let is_own = |stack: &&Value| functions(stack).contains(&"Java_java_util_zip_Inflater_init");
    let inflaters: Vec<_> = report
        .through("Keeper.unzip")
        .into_iter()
        .filter(is_own)
        .collect();
    assert_eq!(
        inflaters.first().map(|it| figures(it).1),
        Some(requests / 100)
    );
    assert_eq!(
        callers(inflaters[0], "Keeper.unzip"),
        own_trace(stderr, "Keeper.unzip")
    );
}

#[test]
fn frames_are_those_of_javas_own_trace_while_methods_are_compiled_and_inlined() {
    // With -Xbatch a hot method waits for its compiler, so every tier has its turn.
    let line = keeper("-Xbatch", "serve 24000");
    let (report, stderr) = trace("mem-leak --probes", &line);
    assert_served(&report, &stderr, 24_000);
}

#[test]
fn the_stub_tells_interpreted_methods_and_their_lines_apart() {
    let line = keeper("-Xint", "serve 4000");
    let (report, stderr) = trace("mem-leak --in-process --exact", &line);
    assert_served(&report, &stderr, 4000);
}

#[test]
fn a_short_command_has_its_names_from_its_first_method_on() {
    let line = keeper("", "serve 400");
    let outcome = sh(&format!("malloc-stacks --source calls -f json -- {line}"));
    let stderr = outcome.stderr.clone();
    let report = outcome.report().lossless();
    let stacks = buffers(&report, "Keeper.frame");
    assert_eq!(sum(stacks.iter().copied()), (400 * BUFFER, 400));
    assert_eq!(
        callers(stacks[0], "Keeper.frame"),
        own_trace(&stderr, "Keeper.frame")
    );
    assert!(report.under("java.lang.System.initPhase1").1 > 0);
    assert_eq!(report.under("[unknown]"), (0, 0));
    assert!(report.percent_complete() > 99.0);
}

#[test]
fn a_frame_that_awaits_deoptimisation_keeps_its_line() {
    let options = "-Xbatch -XX:CompileCommand=quiet -XX:CompileCommand=dontinline,Keeper::surprise \
                   -XX:CompileCommand=exclude,Keeper::run";
    let (report, stderr) = trace("mem-leak --probes", &keeper(options, "deoptimise 30000"));
    let stacks = buffers(&report, "Keeper.surprise");
    assert_eq!(
        callers(stacks[0], "Keeper.surprise"),
        own_trace(&stderr, "Keeper.surprise")
    );
    assert_eq!(stacks[0]["complete"], true);
}

#[test]
fn a_class_that_takes_the_place_of_an_unloaded_one_has_its_own_name() {
    let line = keeper("-XX:+UseSerialGC -Xmx32m", "unload 30");
    let (report, _) = trace("mem-leak --probes", &line);
    for index in 1..=30 {
        let stacks = buffers(&report, &format!("Keeper$Made{index:03}.accept"));
        assert_eq!(sum(stacks), (5000 + 8 * index, 1), "class {index}");
    }
}

#[test]
fn a_terminal_ends_on_the_applications_method() {
    let line = keeper("", "serve 20000");
    let mut target = Gated::start(&line);
    let dir = scratch();
    let saved = path_in(&dir, "report.json");
    let tool = tracer(&format!("mem-leak --probes -o {saved} -p {}", target.pid()));
    target.advance();
    tool.interrupt().ok();
    let screen = last_screen(&on_terminal(&format!("mem-leak --input {saved}")));
    let mut summary = screen.lines().skip_while(|it| !it.starts_with("Total: "));
    let top = summary.nth(1).unwrap();
    assert!(
        top.contains(" Keeper.frame ") && top.contains("Keeper.java:"),
        "{screen}"
    );
}

fn explain(pid: u32) -> Value {
    let report = sh(&format!("mem-leak --explain -f json -p {pid}")).report();
    report.process(pid).clone()
}

fn bytes_of(process: &Value, kind: &str, ending: &str) -> u64 {
    let parts = list(&process["parts"]).iter();
    parts
        .filter(|part| part["kind"] == kind && part["name"].as_str().unwrap().ends_with(ending))
        .map(|part| number(&part["bytes"]))
        .sum()
}

/// The code cache is the only memory that a JVM can both write and run.
fn resident_code(pid: u32) -> u64 {
    use procfs::process::{MMPermissions, Process};
    let mappings = Process::new(pid as i32).unwrap().smaps().unwrap();
    let of_code = mappings.iter().filter(|it| {
        it.perms
            .contains(MMPermissions::WRITE | MMPermissions::EXECUTE)
    });
    of_code.map(|it| it.extension.map["Rss"]).sum()
}

#[test]
fn the_heap_is_a_part_of_its_own_under_each_collector() {
    for collector in ["Serial", "Parallel", "G1", "Z", "Shenandoah", "Epsilon"] {
        let options = format!(
            "-XX:+UnlockExperimentalVMOptions -XX:+Use{collector}GC -Xms256m -Xmx256m -Xlog:disable"
        );
        let mut target = Gated::start(&keeper(&options, "fill 65536"));
        target.advance();
        let code_before = resident_code(target.pid());
        let process = explain(target.pid());
        let mut parts = list(&process["parts"]).iter();
        let repeated = parts.find(|part| part["name"] == "java, mapped up to three times");
        let used = match repeated {
            Some(part) => number(&part["pss_bytes"]),
            None => bytes_of(&process, "runtime_heap", "java, in use"),
        };
        assert!(
            (56 * MIB..96 * MIB).contains(&used),
            "{collector}: {process}"
        );
        let code = bytes_of(&process, "compiled_code", "code cache");
        assert!(
            code > 0 && (code_before..=resident_code(target.pid())).contains(&code),
            "{collector}: {process}"
        );
        assert!(
            bytes_of(&process, "anonymous", "") < 32 * MIB,
            "{collector}: {process}"
        );
        let command = format!("`jcmd {} GC.class_histogram`", target.pid());
        assert!(
            process["next"].to_string().contains(&command),
            "{collector}: {process}"
        );
    }
}

#[test]
fn the_next_step_for_a_full_heap_names_what_fills_it() {
    let mut target = Gated::start(&keeper("-Xms256m -XX:+UseSerialGC", "fill 65536"));
    target.advance();
    let process = explain(target.pid());
    let command = process["next"].as_str().unwrap().split('`').nth(1).unwrap();
    let histogram = sh(&jdk_tool(command)).ok().stdout;
    let first = histogram.lines().find(|line| line.contains(" 1: "));
    assert!(first.is_some_and(|it| it.contains(" [B")), "{histogram}");
}

#[test]
fn direct_buffers_lead_to_a_trace_and_not_to_a_restart() {
    let mut target = Gated::start(&keeper("-Xms16m -XX:+UseSerialGC", "serve 80000 400"));
    target.advance();
    let process = explain(target.pid());
    let advice = format!("{} {}", process["cause"], process["next"]);
    let command = format!("`mem-leak -p {}`", target.pid());
    assert!(
        advice.contains("direct buffers") && advice.contains(&command),
        "{advice}"
    );

    let tool = tracer(&format!("{} -f json", command.trim_matches('`')));
    target.advance();
    let report = tool.interrupt().report();
    assert!(!buffers(&report, "Keeper.frame").is_empty(), "{report:?}");
}

/// Makes a running JVM say that it is of release 99.
fn change_release(pid: u32) {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let first = maps.lines().find(|it| it.ends_with("/libjvm.so")).unwrap();
    let start = u64::from_str_radix(first.split('-').next().unwrap(), 16).unwrap();
    let bytes = std::fs::read(first.split_whitespace().last().unwrap()).unwrap();
    let elf = object::File::parse(&*bytes).unwrap();
    let symbol = elf.symbol_by_name("_ZN19Abstract_VM_Version17_vm_major_versionE");
    let memory = std::fs::File::options()
        .write(true)
        .open(format!("/proc/{pid}/mem"));
    let address = start + symbol.unwrap().address();
    memory.unwrap().write_all_at(&[99], address).unwrap();
}

#[test]
fn an_unknown_release_gets_a_warning_and_no_guess() {
    // Without names, a method's stack would change when it is compiled.
    let mut target = Gated::start(&keeper("-Xint", "serve 400"));
    change_release(target.pid());
    let tool = tracer(&format!("mem-leak --probes -f json -p {}", target.pid()));
    target.advance();
    let report = tool.interrupt().report();
    assert!(
        report.warns("no Java frames, because it is version 99."),
        "{}",
        report["warnings"]
    );
    assert!(!report.to_string().contains(r#""kind":"java""#));
    assert_eq!(report.of_size(400 * BUFFER)["complete"], false);

    let outcome = sh(&format!("mem-leak --explain -f json -p {}", target.pid()));
    assert!(
        outcome.stderr.contains("it is version 99."),
        "{}",
        outcome.stderr
    );
    assert_eq!(
        bytes_of(outcome.report().process(target.pid()), "runtime_heap", ""),
        0
    );
}
