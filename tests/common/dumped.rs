//! For the tests of the workload `dumped`.

use super::{list, number};
use serde_json::Value;

/// The bytes of a process's holders of that kind whose names have the text.
pub fn held(process: &Value, kind: &str, name: &str) -> u64 {
    let is_wanted = |it: &&Value| it["kind"] == kind && it["name"].as_str().unwrap().contains(name);
    let holders = list(&process["holders"]).iter().filter(is_wanted);
    holders.map(|it| number(&it["bytes"])).sum()
}

/// What a core says of the scenario `holders` is within 1% of what the running process said.
#[track_caller]
pub fn assert_same_holders(core: &Value, live: &Value) {
    for (kind, name, mebibytes) in [
        ("variable", "orders", 8),
        ("lost", "", 4),
        ("thread_local", "scratch", 3),
        ("stack", "worker", 2),
    ] {
        let [from_core, from_live] = [core, live].map(|it| held(it, kind, name));
        assert!(
            from_live.abs_diff(mebibytes << 20) < 100 << 10,
            "{name}: {live}"
        );
        assert!(
            from_core.abs_diff(from_live) <= from_live / 100,
            "{name}: {core}"
        );
    }
    assert_eq!(
        [&core["pid"], &core["threads"]],
        [&live["pid"], &live["threads"]]
    );
}
