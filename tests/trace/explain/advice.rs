//! The next step, taken as a reader would.

use super::*;

/// The last command in the advice, with JSON for its output.
fn next_command(process: &Value) -> String {
    let command = process["next"]
        .as_str()
        .unwrap()
        .rsplit('`')
        .nth(1)
        .unwrap();
    command.replacen(' ', " -f json ", 1)
}

#[test]
fn for_an_idle_process_it_names_the_code_that_made_it_big() {
    let cases = [
        ("objects", "objects()"),
        ("fragments", "pin()"),
        ("remapped", "remapped()"),
        ("shared", "shared()"),
        ("stacks", "dig(void*)"),
        ("sparse", "sparse()"),
    ];
    for (scenario, function) in cases {
        let line = format!("@big-glibc {scenario}");
        let target = big(&line);
        let command = next_command(&explain(target.pid(), ""));
        assert!(command.ends_with("-- COMMAND"), "{scenario}: {command}");
        let report = sh(&command.replace("COMMAND", &line)).report();
        assert!(
            report.under(function).1 * 4 > report.totals().1,
            "{command}: {report:?}"
        );
    }
}

#[test]
fn for_a_growing_process_it_attaches() {
    let mut target = big("@big-glibc growing");
    target.release();
    // On a busy machine, the workload can be kept waiting for all the time that it is watched.
    let mut command = String::new();
    until("it is seen to grow", || {
        let report = sh(&format!("mem-leak --explain -f json -p {}", target.pid())).report();
        command = next_command(report.process(target.pid()));
        command.contains(&format!("-p {}", target.pid()))
    });
    let report = sh(&command.replace("30s", "1s")).report();
    assert!(report.under("growing()").1 > 0, "{report:?}");
}
