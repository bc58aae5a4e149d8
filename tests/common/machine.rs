//! The account of the machine, and the workloads that hoard its memory.

use super::*;
use serde_json::Value;

/// `hoards`, once it has done its scenario.
pub fn hoarder(scenario: &str) -> Gated {
    let mut target = Gated::start(&format!("@hoards {scenario}"));
    target.advance();
    target
}

/// The report of `--explain` with no target. Its parts must add up, with nothing counted twice.
pub fn account(options: &str) -> Report {
    let report = sh(&format!("mem-leak --explain -f json {options}")).report();
    let bytes = |items: &Value| {
        list(items)
            .iter()
            .map(|it| number(&it["bytes"]))
            .sum::<u64>()
    };
    let machine = &report["machine"];
    let total = <procfs::Meminfo as procfs::Current>::current()
        .unwrap()
        .mem_total;
    assert_eq!(number(&machine["total_bytes"]), total);
    assert_eq!(bytes(&machine["parts"]), total);
    for part in list(&machine["parts"]) {
        assert!(bytes(&part["holders"]) <= number(&part["bytes"]), "{part}");
    }
    report
}

/// Null if there is none of that kind.
pub fn part_of<'a>(parts: &'a Value, kind: &str) -> &'a Value {
    let part = list(parts).iter().find(|part| part["kind"] == kind);
    part.unwrap_or(&Value::Null)
}

/// What those holders of one part have, whose `field` is `value`.
pub fn held_in(parts: &Value, kind: &str, field: &str, value: impl Into<Value>) -> u64 {
    let value = value.into();
    let holders = part_of(parts, kind)["holders"]
        .as_array()
        .into_iter()
        .flatten();
    let chosen = holders.filter(|holder| holder[field] == value);
    chosen.map(|holder| number(&holder["bytes"])).sum()
}
