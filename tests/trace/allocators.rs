use crate::common::*;

const LEAKS: &str = "mem-leak -f json";
const CALLS: &str = "malloc-stacks --source calls -f json";

#[track_caller]
fn check_c(program: &str, allocator: &str) {
    let outcome = attached(LEAKS, &format!("@{program} family"));
    assert!(
        outcome
            .stderr
            .contains(&format!("blocks of {allocator} in /")),
        "{}",
        outcome.stderr
    );
    assert_eq!(outcome.report().lossless().totals(), (5624, 7));
    assert_eq!(
        sh(&format!("{LEAKS} -- @{program} family"))
            .report()
            .lossless()
            .under("family"),
        (5624, 7)
    );
    assert_eq!(
        attached(CALLS, &format!("@{program} family"))
            .report()
            .totals(),
        (1_054_288, 11)
    );
}

#[track_caller]
fn check_cpp(program: &str) {
    let report = attached(LEAKS, &format!("@{program} objects"))
        .report()
        .lossless();
    assert_eq!(report.totals(), (1186, 7));
    assert_frames(
        report.of_size(40),
        &["shop::Cart::open(int)", "objects", "main"],
    );
    assert_eq!(
        attached(CALLS, &format!("@{program} objects"))
            .report()
            .totals(),
        (101_523, 12)
    );
}

macro_rules! each {
    ($($name:ident: $check:expr;)*) => {$(
        #[test]
        fn $name() {
            $check
        }
    )*};
}

each! {
    glibc: check_c("heap-glibc", "glibc");
    static_glibc: check_c("heap-static", "glibc");
    musl: check_c("heap-musl", "musl");
    static_musl: check_c("heap-musl-static", "musl");
    jemalloc: check_c("heap-jemalloc", "jemalloc");
    static_jemalloc: check_c("heap-jemalloc-static", "jemalloc");
    tcmalloc: check_c("heap-tcmalloc", "tcmalloc");
    mimalloc: check_c("heap-mimalloc", "mimalloc");
    cpp_with_glibc: check_cpp("objects-glibc");
    cpp_static: check_cpp("objects-static");
    cpp_with_jemalloc: check_cpp("objects-jemalloc");
    cpp_with_tcmalloc: check_cpp("objects-tcmalloc");
    cpp_with_mimalloc: check_cpp("objects-mimalloc");
}

#[test]
fn rust_with_the_systems_allocator_and_with_jemalloc() {
    for program in ["rust-system", "rust-jemalloc"] {
        let report = sh(&format!("{LEAKS} -- @{program}")).report().lossless();
        assert_eq!(report.under("workload::forgetful"), (6256, 3));
        assert_frames(
            report.of_size(1000),
            &["workload::forgetful", "workload::main"],
        );
    }
}

#[test]
fn preloaded_and_loaded_later() {
    let report = sh(&format!(
        "{LEAKS} -- env LD_PRELOAD=libjemalloc.so.2 @heap-glibc family"
    ))
    .report();
    assert_eq!(report.under("family"), (5624, 7));
    assert!(
        report.of_size(3000)["frames"][0]["module"]
            .as_str()
            .unwrap()
            .contains("jemalloc")
    );
    let report = sh(&format!("{LEAKS} -- @frames-glibc late_allocator")).report();
    assert_frames(report.of_size(4321), &["late_allocator", "main"]);
}

#[test]
fn jemallocs_own_interface() {
    assert_eq!(
        attached(LEAKS, "@extended extended").report().totals(),
        (5110, 2)
    );
}

#[test]
fn only_malloc_and_free_under_several_names() {
    assert_eq!(
        attached(LEAKS, "@custom minimal").report().totals(),
        (30, 2)
    );
    assert_eq!(
        attached(CALLS, "@custom-endbr minimal").report().totals(),
        (70, 3)
    );
}

#[test]
fn a_pool_of_the_users_own() {
    let pool = "--allocator 'alloc:pool_get(_,size)' --allocator 'free:pool_put(_,ptr)'";
    for program in ["custom", "custom-endbr"] {
        let report = attached(&format!("{LEAKS} {pool}"), &format!("@{program} pooled"))
            .report()
            .lossless();
        assert_eq!(
            (report.under("pool_get"), report.totals()),
            ((112, 2), (119, 3))
        );
    }
    sh("mem-leak --allocator 'alloc:pool_take(size)' -- @custom pooled")
        .fails(1, "no function pool_take");
    sh("mem-leak --probes --allocator 'alloc:through_hook(size)' -- @custom pooled")
        .fails(1, "jump that cannot be followed");
}

#[test]
fn the_hot_functions_are_probed_where_the_kernel_emulates() {
    for allocator in ["glibc", "jemalloc", "tcmalloc", "mimalloc"] {
        let target = Gated::start(&format!("@objects-{allocator} objects"));
        let log = sh(&format!("mem-leak -v --check -p {}", target.pid()))
            .ok()
            .stderr;
        let library = if allocator == "glibc" {
            "libc.so".into()
        } else {
            format!("lib{allocator}")
        };
        for function in ["free", "malloc"] {
            let line = log.lines().find(|line| {
                line.contains(&library) && line.contains(&format!(": {function} entry"))
            });
            assert!(
                line.is_some_and(|line| line.ends_with("emulated")),
                "{allocator} {function}: {log}"
            );
        }
    }
}

#[test]
fn with_no_allocator_the_error_names_malloc_stacks() {
    // Go's own heap can only be sampled.
    for command in ["-- @heap-stripped family", "--exact -- @pure"] {
        let outcome = sh(&format!("mem-leak {command}")).fails(1, "no allocator was found");
        assert!(outcome.stderr.contains("malloc-stacks") && !outcome.stderr.contains("Tracing"));
    }
    let target = Gated::start("@heap-stripped family");
    sh(&format!("mem-leak -p {}", target.pid())).fails(1, "no allocator was found");
    let report = sh("malloc-stacks --source faults -f json -- @pure").report();
    assert!(report.under("main.hoard").1 >= 8);
}

#[cfg(target_arch = "aarch64")]
#[test]
fn a_block_is_the_same_under_any_tag() {
    let own = "--allocator 'alloc:tagged_get(size)' --allocator 'free:tagged_put(ptr)'";
    for method in ["", "--in-process"] {
        assert_eq!(
            attached(&format!("{LEAKS} {own} {method}"), "@custom tagged")
                .report()
                .totals(),
            (22 + 33, 2)
        );
    }
    assert_eq!(
        attached(&format!("{LEAKS} {own} --unreachable"), "@custom tagged")
            .report()
            .totals(),
        (22, 1)
    );
}
