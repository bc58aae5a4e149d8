//! What the walks of the kernel's lists cost on a crowded machine. `MEMTAP_BENCH_FILES` sets a
//! smaller size than the targets are for.

use crate::common::machine::*;
use crate::common::*;
use crate::race::{at_least, at_most, median};
use std::time::Instant;

const FILES_IN_A_DIRECTORY: u64 = 1000;

fn file_count() -> u64 {
    std::env::var("MEMTAP_BENCH_FILES").map_or(1_000_000, |it| it.parse().unwrap())
}

/// Files of one page each. They are in tmpfs, so that none is evicted between two readings.
fn many_files() -> tempfile::TempDir {
    let top = tempfile::tempdir_in("/dev/shm").unwrap();
    for number in 0..file_count() {
        let dir = top.path().join((number / FILES_IN_A_DIRECTORY).to_string());
        if number % FILES_IN_A_DIRECTORY == 0 {
            std::fs::create_dir(&dir).unwrap();
        }
        std::fs::write(dir.join(format!("file-{number}")), "x").unwrap();
    }
    top
}

/// The median of three runs.
fn seconds(line: &str) -> f64 {
    let one = |_| {
        let start = Instant::now();
        sh(line).ok();
        start.elapsed().as_secs_f64()
    };
    median((0..3).map(one).collect())
}

pub fn account() {
    let count = file_count();
    println!("\n--explain with 2,000 processes and {count} files");
    let _files = many_files();
    let _processes = hoarder("processes 2000 0");
    let missing = scratch();
    let path = missing.path().display().to_string();
    let [usual, tenfold] = [count, 10 * count].map(|dentries| {
        hoarder(&format!("dentries {path} {dentries}")).finish();
        let report = crate::common::machine::account("");
        let found = held_in(&report["machine"]["parts"], "slab", "name", &*path) / 192;
        let seconds = seconds("mem-leak --explain");
        println!("  {found} negative dentries found, of {dentries} made: {seconds:.2} s");
        seconds
    });
    at_most("seconds", usual, 2.0);
    at_most(
        "ten times the dentries, in times the time",
        tenfold / usual,
        10.0,
    );
}

pub fn cached() {
    println!("\n--cached over {} files, against vmtouch", file_count());
    let files = many_files();
    let path = files.path().display();
    let theirs = format!("vmtouch {path}");
    let stated = sh(&theirs).ok().stdout;
    let (_, pages) = stated.split_once("Resident Pages: ").unwrap();
    let pages: u64 = pages.split('/').next().unwrap().parse().unwrap();
    let report = sh(&format!("mmfilepage --cached {path} -t 1 -f json")).report();
    assert_eq!(number(&report["cached"]), pages);

    // vmtouch prints only its sums, and ours has a line for every file.
    let ours = seconds(&format!("mmfilepage --cached {path} -o /dev/null"));
    let theirs = seconds(&theirs);
    println!("  both find {pages} pages: {ours:.2} s, and {theirs:.2} s for vmtouch");
    at_least("times faster than vmtouch", theirs / ours, 10.0);
}
