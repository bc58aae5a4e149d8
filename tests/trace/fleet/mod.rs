//! Prometheus, Pyroscope and systemd.

mod prometheus;
mod pyroscope;

use crate::common::*;

pub const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");

#[test]
fn the_unit_is_valid_and_its_capabilities_are_enough_for_another_users_process() {
    let dir = scratch();
    let unit = std::fs::read_to_string(format!("{EXAMPLES}/memtap@.service")).unwrap();
    std::fs::write(path_in(&dir, "memtap@app.service"), &unit).unwrap();
    std::fs::write(
        path_in(&dir, "app.service"),
        "[Service]\nExecStart=/bin/true\n",
    )
    .unwrap();
    let verified = sh(&format!(
        "systemd-analyze verify --man=no {}",
        path_in(&dir, "memtap@app.service")
    ))
    .ok();
    assert!(!verified.stderr.contains("memtap"), "{}", verified.stderr);

    let setting = |name: &str| {
        unit.lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap()
            .trim_end_matches('"')
    };
    let capabilities = setting("CapabilityBoundingSet=")
        .to_lowercase()
        .replace("cap_", "+")
        .replace(' ', ",");
    let program = path_in(&dir, "app");
    let cgroup = Cgroup::new("unit");
    std::fs::copy(workload("restricted-glibc"), &program).unwrap();
    let mut target = Gated::start(&format!(
        "setpriv --reuid 65534 --regid 65534 --clear-groups {program} is_a_service"
    ));
    target.advance();
    cgroup.add(target.pid());
    let options = setting("Environment=\"MEMTAP_OPTIONS=");
    let reports = path_in(&dir, "reports");
    let tool = default_tracer(&format!(
        "setpriv --no-new-privs --bounding-set -all,{capabilities} mem-leak --cgroup {} \
         --output-dir {reports} {options}",
        cgroup.0
    ));
    target.advance();
    tool.interrupt().ok();
    assert_eq!(
        run(command("sh -c").arg(format!("zcat {reports}/*")))
            .report()
            .under("leaks"),
        (3000, 3)
    );
    assert_eq!(patched_bytes(target.pid()), 0);
    target.finish();
}
