//! The allocators of Debian's other suites, and those that are not split.

use super::*;

/// They have glibc 2.31, 2.41, 2.43 and 2.44, or by now later ones.
const GLIBCS: [&str; 4] = ["bullseye", "trixie", "sid", "experimental"];
/// They have jemalloc 5.2.1, 5.3.0 for 57-bit addresses, and 5.3.1.
const JEMALLOCS: [&str; 3] = ["bullseye", "trixie", "sid"];

/// A scenario of known.c, on a suite's C library.
fn on_glibc(suite: &str, scenario: &str) -> String {
    let folder = workload(&format!("fetched/glibc-{suite}"));
    format!("{folder}/ld-linux.so --library-path {folder} @known {scenario}")
}

fn under(suite: &str, allocator: &str, scenario: &str) -> String {
    preloading(&format!("{suite}-{allocator}.so"), suite, scenario)
}

fn preloading(file: &str, suite: &str, scenario: &str) -> String {
    let library = workload(&format!("fetched/{file}"));
    on_glibc(suite, scenario).replace(" @known", &format!(" --preload {library} @known"))
}

const MIXED_IN_USE: u64 = 20_000 * 1024 + 16 * MIB;

#[test]
fn every_glibc_is_split() {
    for suite in GLIBCS {
        let target = big(&on_glibc(suite, "mixed"));
        let process = explain(target.pid(), "");
        assert!(
            process["heaps"][0]["not_split"].is_null(),
            "{suite}: {process}"
        );
        assert_near(bytes_of(&process, "heap_used"), MIXED_IN_USE, 1);
        assert!(
            bytes_of(&process, "heap_free") >= 20_000 * 1024,
            "{suite}: {process}"
        );
        let large = list(&process["blocks"])
            .iter()
            .filter(|group| number(&group["size"]) >= MIB);
        assert_eq!(
            large.map(|group| number(&group["count"])).sum::<u64>(),
            11,
            "{suite}"
        );
        // Each of five caches has at least 7 blocks of each of 64 sizes.
        let small = list(&process["blocks"])
            .iter()
            .filter(|group| number(&group["size"]) < 1016);
        assert!(
            small.map(|group| number(&group["count"])).sum::<u64>() < 50,
            "{suite}: {process}"
        );
    }
}

#[test]
fn blocks_in_a_cache_of_any_shape_are_free() {
    let many = "GLIBC_TUNABLES=glibc.malloc.tcache_count=1000";
    let small = GLIBCS.map(|suite| (suite, "", 1000));
    let large =
        ["sid", "experimental"].map(|suite| (suite, ":glibc.malloc.tcache_max=1000000", 5000));
    let mapped = (
        "sid",
        ":glibc.malloc.tcache_max=1000000:glibc.malloc.mmap_threshold=8192",
        9000,
    );
    for (suite, more, size) in small.into_iter().chain(large).chain([mapped]) {
        let target = big(&format!(
            "env {many}{more} {}",
            on_glibc(suite, &format!("cached {size}"))
        ));
        let process = explain(target.pid(), "");
        let used = bytes_of(&process, "heap_used");
        assert!(
            used < 10_000 && bytes_of(&process, "heap_free") >= 1000 * size,
            "{suite} {size}: {process}"
        );
    }
}

#[test]
fn data_that_looks_like_a_mapped_chunk_is_not_taken_for_one() {
    for suite in ["bullseye", "sid"] {
        let target = big(&on_glibc(suite, "decoys"));
        let process = explain(target.pid(), "");
        assert_eq!(process["blocks"][0]["count"], 3, "{suite}: {process}");
        assert_near(bytes_of(&process, "heap_used"), 3 * MIB, 2);
    }
}

#[test]
fn the_heap_of_an_idle_jvm_is_split() {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads/Idle.java");
    // Where its mapped blocks come to lie differs from one start to the next.
    for _ in 0..5 {
        let jvm = Running::start(&mut command(&format!("java -Xmx512m {source}"))).wait_for("idle");
        let process = explain(jvm.pid(), "");
        assert!(process["heaps"][0]["not_split"].is_null(), "{process}");
        assert!(bytes_of(&process, "heap_used") > 32 * MIB, "{process}");
    }
}

#[test]
fn every_jemalloc_is_split() {
    for suite in JEMALLOCS {
        let target = big(&under(suite, "jemalloc", "mixed"));
        let process = explain(target.pid(), "");
        // A large block is rounded up, and can be given pages that are resident already.
        let used = number(&named(&process, "heap_used", "jemalloc")["bytes"]);
        assert!(
            (MIXED_IN_USE..MIXED_IN_USE + 2 * MIB).contains(&used),
            "{suite}: {process}"
        );
        assert!(
            bytes_of(&process, "heap_free") >= 20_000 * 1024,
            "{suite}: {process}"
        );
        let small = big(&under(suite, "jemalloc", "cached 8"));
        let process = explain(small.pid(), "");
        assert!(
            bytes_of(&process, "heap_used") < 200_000,
            "{suite}: {process}"
        );
    }
}

#[test]
fn each_allocator_is_named_whether_or_not_it_is_split() {
    let snmalloc = format!(
        "env LD_PRELOAD={} @known idle_threads",
        workload("fetched/crates-snmalloc.so")
    );
    let programs = [
        (under("trixie", "mimalloc", "idle_threads"), "mimalloc"),
        (under("sid", "mimalloc", "idle_threads"), "mimalloc"),
        (under("sid", "tcmalloc", "idle_threads"), "tcmalloc"),
        (snmalloc, "snmalloc"),
        // It is static and stripped.
        ("@known-musl idle_threads".into(), "musl"),
    ];
    for (line, allocator) in programs {
        let target = big(&line);
        let process = explain(target.pid(), "");
        let mut heaps = list(&process["heaps"]).iter();
        assert!(heaps.any(|it| it["allocator"] == allocator), "{process}");
        // The last of these never calls malloc.
        let mut not_split = list(&process["heaps"])
            .iter()
            .filter(|it| !it["not_split"].is_null());
        let expected = ["snmalloc", "musl"].contains(&allocator);
        assert_eq!(
            not_split.clone().count(),
            usize::from(expected),
            "{process}"
        );
        assert!(
            not_split.all(|it| it["allocator"] == allocator),
            "{process}"
        );
        assert!(
            number(&named(&process, "stacks", "threads")["bytes"]) >= 40 * page_size(),
            "{process}"
        );
    }
}

#[test]
fn the_stacks_of_ended_threads_are_told_apart() {
    for (suite, options) in GLIBCS.into_iter().zip(["", "--no-hold", "--no-hold", ""]) {
        let target = big(&on_glibc(suite, "unjoined 1500"));
        until("the others have ended", || {
            proc_field(target.pid(), "Threads") == "5"
        });
        let process = explain(target.pid(), options);
        assert_eq!(process["ended_threads"], 1500, "{suite}: {process}");
        assert!(
            number(&named(&process, "stacks", "ended threads")["bytes"]) >= 1500 * page_size(),
            "{process}"
        );
        assert!(
            number(&named(&process, "stacks", "threads")["bytes"]) >= 5 * MIB,
            "{process}"
        );
    }
}

#[test]
fn a_stack_that_is_merged_with_other_memory_is_found_with_no_pause() {
    for suite in GLIBCS {
        let target = big(&on_glibc(suite, "merged"));
        until("its threads sleep", || all_asleep(target.pid()));
        let process = explain(target.pid(), "--no-hold");
        assert_eq!(
            [
                bytes_of(&process, "stacks") / MIB,
                bytes_of(&process, "anonymous") / MIB
            ],
            [1, 8],
            "{process}"
        );
    }
}

fn all_asleep(pid: u32) -> bool {
    let mut threads = procfs::process::Process::new(pid as i32)
        .unwrap()
        .tasks()
        .unwrap();
    threads.all(|thread| thread.unwrap().stat().unwrap().state == 'S')
}

/// What nothing points to once the scenario has run.
fn lost_by(line: &str) -> Report {
    let mut target = Gated::start(line);
    let tool = tracer(&format!(
        "mem-leak --unreachable -f json -p {}",
        target.pid()
    ));
    target.advance();
    until("its threads sleep", || all_asleep(target.pid()));
    tool.interrupt().report()
}

/// jemalloc 5.3.1 moves its lists of blocks through vector registers, which a sleeping thread then
/// keeps. Lazy binding leaves a copy of those below its frames too.
#[test]
fn every_lost_block_is_found_under_each_release() {
    for suite in JEMALLOCS {
        let report = lost_by(&under(suite, "jemalloc", "lost_and_kept"));
        assert_eq!(
            [report.under("lose").1, report.totals().1],
            [420, 420],
            "{suite}"
        );
    }
}

#[test]
fn a_lost_block_is_not_kept_by_jemallocs_cache_of_its_map() {
    for suite in JEMALLOCS {
        let report = lost_by(&under(suite, "jemalloc", "lost_huge 1025"));
        assert_eq!(report.under("lost_huge"), (1025 * MIB, 1), "{suite}");
    }
}

#[test]
fn a_lost_block_across_a_multiple_of_4_gib_is_not_missed() {
    for suite in JEMALLOCS {
        let report = lost_by(&under(suite, "jemalloc", "lost_huge 5120"));
        // On arm64, glibc has pairs of `int`s that lead into any block of this size.
        let found = match report["doubtful"].as_array().map(Vec::as_slice) {
            Some([stack]) if cfg!(target_arch = "aarch64") => figures(stack),
            _ => report.under("lost_huge"),
        };
        assert_eq!(found, (5 << 30, 1), "{suite}");
    }
}

#[test]
fn a_lost_block_is_not_kept_by_the_record_of_its_slab() {
    let debians = ["trixie", "sid"].map(|suite| (suite, format!("{suite}-mimalloc.so")));
    let others = ["crates-mimalloc.so", "crates-snmalloc.so"].map(|file| ("sid", file.into()));
    for (suite, file) in debians.into_iter().chain(others) {
        let report = lost_by(&preloading(&file, suite, "lost_firsts"));
        assert_eq!(report.under("lose"), (32 * MIB - 2048, 14), "{file}");
    }
}
