//! `mmfilepage --cached`, and tmpfs in a trace.

use crate::common::machine::hoarder;
use crate::common::*;
use serde_json::Value;
use std::os::unix::fs::FileExt;

const MIB: u64 = 1 << 20;

fn file<'a>(report: &'a Report, path: &str) -> &'a Value {
    let found = list(&report["files"]).iter().find(|it| it["path"] == path);
    found.unwrap_or_else(|| panic!("no {path}: {report:?}"))
}

/// The kernel may write these pages or drop them at any time, so there are several tries.
#[test]
fn a_directorys_files_have_their_cached_and_dirty_pages() {
    let page = vec![7; page_size() as usize];
    let is_right = |_| {
        let dir = scratch();
        let inner = path_in(&dir, "in");
        std::fs::create_dir(&inner).unwrap();
        let sparse = std::fs::File::create(format!("{inner}/sparse\n")).unwrap();
        let write = |index: u64| sparse.write_all_at(&page, index * page_size()).unwrap();
        [0, 64, 4096, 300_000].into_iter().for_each(write);
        sparse.sync_all().unwrap();
        [128, 8192, 299_000].into_iter().for_each(write);
        std::fs::write(format!("{inner}/linked"), "x").unwrap();
        std::fs::hard_link(format!("{inner}/linked"), path_in(&dir, "link")).unwrap();
        std::fs::write(path_in(&dir, "inside"), "x").unwrap();
        cold_file(&dir, "in/cold", 4);

        let found = sh(&format!("mmfilepage --cached {inner} -f csv"))
            .ok()
            .stdout;
        let size = 300_001 * page_size();
        println!("{found}");
        found
            == format!(
                "path,cached,dirty,size_bytes\n{inner}/sparse\\x0a,7,3,{size}\n{inner}/linked,1,1,1\n"
            )
    };
    assert!((0..3).any(is_right));
}

#[test]
fn a_processs_files_are_those_that_it_has_open_or_mapped() {
    let target = hoarder("memfd 3");
    let _other = hoarder("memfd 2");
    let report = sh(&format!("mmfilepage --cached -p {} -f json", target.pid())).report();
    let sum = list(&report["files"])
        .iter()
        .filter(|it| it["path"] == "/memfd:hoard");
    let sum: u64 = sum.map(|it| number(&it["cached"])).sum();
    assert_eq!(sum * page_size(), 3 * MIB);
    assert_eq!(file(&report, "/memfd:hoard")["shared"], true);
    assert!(number(&file(&report, &workload("hoards"))["cached"]) > 0);
}

#[test]
fn what_cannot_be_listed_is_refused() {
    sh("mmfilepage --cached /nowhere").fails(1, "cannot list /nowhere");
    sh("mmfilepage --cached -d 1").fails(2, "cannot be used with");
    sh("mmfilepage -t 3").fails(2, "-t is for --cached");
}

/// The last few pages of the first are still on their way to the kernel's lists at the report.
#[test]
fn a_trace_by_file_has_tmpfs() {
    let mut kept = Gated::start("@hoards memfd 5");
    let freed = Gated::start("@hoards memfd 2");
    let tool = tracer(&format!(
        "mmfilepage --by-file -f json -p {},{}",
        kept.pid(),
        freed.pid()
    ));
    freed.finish();
    kept.advance();
    let report = tool.interrupt().report();
    let row = file(&report, "/memfd:hoard");
    let slack = 512 * number(&report["lost"]["events"]);
    for (column, bytes) in [("cache_add", 7 * MIB), ("cache_del", 2 * MIB)] {
        assert!(
            number(&row[column]).abs_diff(bytes / page_size()) <= slack,
            "{report:?}"
        );
    }
    assert_eq!(row["commands"][0]["comm"], "hoards");
}
