//! The heaps of jemalloc, tcmalloc, mimalloc and musl, against what slabs.c has allocated.

use super::*;

/// slabs.c frees three quarters of its small blocks, which is more than this.
const FREED: u64 = 30 * MIB;

/// The program on a suite's C library, with one of the allocators that have been fetched.
fn fetched(suite: &str, library: &str) -> String {
    let folder = workload(&format!("fetched/glibc-{suite}"));
    let library = workload(&format!("fetched/{library}.so"));
    format!("{folder}/ld-linux.so --library-path {folder} --preload {library} @slabs-glibc")
}

/// The number of its blocks and their bytes, as a scenario has stated them.
fn stated(target: Gated) -> (u64, u64) {
    let line = target.finish().stderr;
    let (count, bytes) = line.trim().split_once(' ').unwrap();
    (count.parse().unwrap(), bytes.parse().unwrap())
}

fn heap_part(process: &Value, kind: &str, allocator: &str) -> u64 {
    number(&named(process, kind, allocator)["bytes"])
}

fn blocks_held(process: &Value, is_wanted: impl Fn(&Value) -> bool) -> u64 {
    let holders = list(&process["holders"]).iter();
    let wanted = holders.filter(|holder| is_wanted(&holder["kind"]));
    wanted.map(|holder| number(&holder["count"])).sum()
}

#[track_caller]
fn check_scattered(program: &str, allocator: &str) {
    let target = big(&format!("{program} scattered"));
    let process = explain(target.pid(), "");
    let (count, bytes) = stated(target);
    // The C and C++ libraries have a few blocks too.
    let listed = blocks_held(&process, |_| true);
    assert!(
        (count..count + 20).contains(&listed),
        "{program}: {count} in {process}"
    );
    assert_eq!(
        blocks_held(&process, |kind| kind == "lost"),
        0,
        "{program}: {process}"
    );
    // The padding of an aligned block counts as in use, where it is resident.
    let used = heap_part(&process, "heap_used", allocator);
    assert!(
        (bytes..bytes + 6 * MIB).contains(&used),
        "{program}: {bytes} in {process}"
    );
    let free = heap_part(&process, "heap_free", allocator);
    assert!(free >= FREED, "{program}: {process}");
    assert!(
        bytes_of(&process, "anonymous") < 16 * MIB,
        "{program}: {process}"
    );
}

#[test]
fn every_tcmalloc_is_split() {
    for program in [
        "@slabs-tcmalloc",
        "@slabs-tcmalloc-static",
        "env TCMALLOC_SKIP_SBRK=1 @slabs-tcmalloc",
        &fetched("trixie", "trixie-tcmalloc"),
        &fetched("sid", "sid-tcmalloc"),
    ] {
        check_scattered(program, "tcmalloc");
    }
}

#[test]
fn every_mimalloc_is_split() {
    for program in [
        "@slabs-mimalloc",
        &fetched("trixie", "trixie-mimalloc"),
        &fetched("sid", "sid-mimalloc"),
        &fetched("sid", "crates-mimalloc"),
    ] {
        check_scattered(program, "mimalloc");
    }
}

#[test]
fn musl_is_split_as_a_library_and_in_a_static_program() {
    for program in ["@slabs-musl", "@slabs-musl-static"] {
        check_scattered(program, "musl");
    }
}

#[test]
fn jemalloc_is_split_after_threads_have_ended() {
    check_scattered("@slabs-jemalloc-static", "jemalloc");
}

#[test]
fn blocks_in_jemallocs_explicit_caches_are_free() {
    let target = big("@slabs-jemalloc explicit_caches");
    let process = explain(target.pid(), "");
    assert!(heap_part(&process, "heap_free", "jemalloc") >= 4 * MIB);
    assert!(bytes_of(&process, "heap_used") < MIB / 4, "{process}");
    assert_eq!(blocks_held(&process, |kind| kind == "lost"), 0, "{process}");
}

/// However much of what is changing comes out as unknown, the blocks that are kept are not free.
#[test]
fn a_busy_heap_is_split_without_a_pause() {
    for (program, allocator) in [
        ("@slabs-jemalloc", "jemalloc"),
        ("@slabs-tcmalloc", "tcmalloc"),
        ("@slabs-mimalloc", "mimalloc"),
        (&fetched("sid", "crates-mimalloc"), "mimalloc"),
        ("@slabs-musl", "musl"),
    ] {
        let target = big(&format!("{program} busy"));
        let pid = target.pid();
        let report = sh(&format!("mem-leak --explain --no-hold -f json -p {pid}")).report();
        let process = report.process(pid);
        let (_, bytes) = stated(target);
        let used = heap_part(process, "heap_used", allocator);
        assert!(used >= bytes * 9 / 10, "{program}: {process}");
        let free = heap_part(process, "heap_free", allocator);
        assert!(free >= FREED / 4, "{program}: {process}");
    }
}

#[test]
fn jemalloc_in_a_rust_program_is_split() {
    let target = big("@rust-holding");
    let process = explain(target.pid(), "");
    assert_near(heap_part(&process, "heap_used", "jemalloc"), 8 * MIB, 3);
    assert_near(heap_part(&process, "heap_free", "jemalloc"), 8 * MIB, 5);
}
