//! Pages that the kernel will not let just anyone read.

use super::*;

const GATE: &str = "mem-leak --unreachable --fail-over 0";

/// From Linux 7, Debian lets only a thread's tracer ignore the protection of a page.
#[test]
fn pointers_in_a_protected_page_count() {
    sh(&format!("{GATE} -- @known guarded")).ok();
    let target = big("@known guarded");
    for options in ["", "--no-hold"] {
        let process = explain(target.pid(), options);
        assert_eq!(process["blocks"][0]["count"], 100, "{process}");
    }
}

#[test]
fn a_page_that_nobody_may_read_blames_no_block() {
    let outcome =
        sh(&format!("{GATE} -f json -- @known secret")).fails(1, "lets nobody read its page");
    assert_eq!(outcome.reports()[0].totals(), (0, 0));
}
