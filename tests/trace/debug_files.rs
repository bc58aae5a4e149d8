//! Debug information that is kept outside the code.

mod cache;
mod debuginfod;
mod mock;

use crate::common::*;
use crate::names::assert_lines;

#[test]
fn dwz_supplements_are_found_by_every_kind_of_link() {
    for program in ["relative/bin/app", "absolute/app", "five/app", "linked/app"] {
        assert_lines(&sh(&format!("mem-leak -f json -- @dwz/{program} inlining")).report());
    }
    assert_lines(
        &sh("mem-leak -f json --debug-dir @dwz/fedora/debug -- @dwz/fedora/app inlining").report(),
    );
}

/// Most of Debian's programs are like this.
#[test]
fn a_stripped_program_does_not_need_the_supplement_that_it_still_names() {
    let dir = scratch();
    let program = path_in(&dir, "app");
    sh(&format!(
        "strip --keep-section=.gnu_debugaltlink -o {program} @dwz/relative/bin/app"
    ))
    .ok();
    let report = sh(&format!("mem-leak -f json -- {program} inlining")).report();
    assert_frames(report.of_size(77), &["malloc", "?", "?", "?"]);
    assert!(!report.warns("not found"), "{}", report["warnings"]);
}

#[test]
fn a_dwz_supplement_that_was_moved_is_asked_for_and_found_under_debug_dir() {
    for place in ["shared", "lib/shared", ".dwz/shared"] {
        let dir = scratch();
        let debug = scratch();
        let program = path_in(&dir, "bin/app");
        sh(&format!("install -D @dwz/relative/bin/app {program}")).ok();
        // This one is where the link leads, but belongs to another build.
        sh(&format!(
            "install -D @dwz/five/shared {}",
            path_in(&dir, "lib/shared")
        ))
        .ok();
        let trace = || {
            sh(&format!(
                "mem-leak -f json --debug-dir {} -- {program} inlining",
                debug.path().display()
            ))
        };

        let report = trace().report();
        assert!(
            report.warns("../lib/shared, which was not found"),
            "{}",
            report["warnings"]
        );
        assert_frames(report.of_size(77), &["malloc", "leaf"]);

        sh(&format!(
            "install -D @dwz/relative/lib/shared {}",
            path_in(&debug, place)
        ))
        .ok();
        assert_lines(&trace().report());
    }
}
