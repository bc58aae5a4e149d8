//! Memory over time, in mem-leak's JSON.

use crate::common::*;

#[test]
fn it_follows_a_leak_beside_rss_and_ends_with_the_process() {
    let report = sh("mem-leak -f json -- @trends leaks_beside_a_cache 2").report();
    let timeline = &report["timeline"];
    let numbers = |values| list(values).iter().map(number).collect::<Vec<u64>>();
    let tracked = numbers(&timeline["tracked_bytes"]);
    let rss = numbers(&timeline["rss_bytes"]);
    assert!(
        tracked.len() > 3 && tracked.len() == rss.len(),
        "{timeline}"
    );
    assert_eq!(tracked.len(), list(&timeline["seconds"]).len());
    // The last reading can be a little before the end.
    let last = tracked[tracked.len() - 1];
    assert!(
        (2_000_000..=report.totals().0).contains(&last),
        "{timeline}"
    );
    assert!(rss.iter().max().unwrap() - rss[0] > 2_000_000, "{timeline}");

    let curve = |name: &str| {
        let mut stacks = list(&timeline["stacks"]).iter();
        let found = stacks.find(|it| it["frame"]["function"] == name).unwrap();
        list(&found["bytes"])
            .iter()
            .filter_map(|it| it.as_u64())
            .collect::<Vec<u64>>()
    };
    let leak = curve("leak");
    assert!(
        leak.is_sorted() && leak[leak.len() - 1] > 1_000_000,
        "{timeline}"
    );
    assert_near(
        curve("refresh_cache").into_iter().max().unwrap(),
        1_000_000,
        1,
    );
}

#[test]
fn a_delta_has_its_rss_and_no_timeline() {
    let mut target = Gated::start("@heap-glibc family");
    let tool = tracer(&format!("mem-leak --delta -f json -p {}", target.pid()));
    target.advance();
    let report = tool.interrupt().report();
    let status = procfs::process::Process::new(target.pid() as i32)
        .unwrap()
        .status()
        .unwrap();
    let rss = number(&report.process(target.pid())["rss_bytes"]);
    assert_near(rss, 1024 * status.vmrss.unwrap(), 25);
    assert!(report["timeline"].is_null());
}
