//! Allocators as they are really built.

mod exports;

use crate::common::*;

const LEAKS: &str = "mem-leak -f json";
const CALLS: &str = "malloc-stacks --source calls -f json";
/// It passes unless something was not watched.
const GATE: &str = "mem-leak --fail-over 1g";
const METHODS: [&str; 2] = ["--probes", "--in-process"];

fn fetched(name: &str) -> String {
    workload(&format!("fetched/{name}.so"))
}

fn preloading(library: &str, scenario: &str) -> String {
    format!("env LD_PRELOAD={library} @interfaces {scenario}")
}

/// The workload knows from the library's header what each call should leak.
#[track_caller]
fn check_every_function(library: &str, family: &str, fewest: u64) {
    for method in METHODS {
        let target = Gated::start(&preloading(library, "everything"));
        let tool = tracer(&format!("{LEAKS} {method} -p {}", target.pid()));
        let said = target.finish().stderr;
        let leaked: Vec<u64> = said
            .split_whitespace()
            .filter_map(|word| word.parse().ok())
            .collect();
        let outcome = tool.finish();
        assert!(
            outcome.stderr.contains(&format!("blocks of {family} in /")),
            "{}",
            outcome.stderr
        );
        assert!(leaked[1] >= fewest, "{said}");
        assert_eq!(
            outcome.report().lossless().under("call"),
            (leaked[0], leaked[1]),
            "{library} {method}"
        );
    }
}

#[test]
fn every_function_of_mimalloc_2() {
    check_every_function("libmimalloc.so.2", "mimalloc", 70);
}

#[test]
fn every_function_of_mimalloc_3() {
    for source in ["trixie", "sid", "crates"] {
        check_every_function(&fetched(&format!("{source}-mimalloc")), "mimalloc", 70);
    }
}

#[test]
fn every_function_of_snmalloc() {
    check_every_function(&fetched("crates-snmalloc"), "snmalloc", 14);
}

#[test]
fn a_string_is_measured_in_its_copy() {
    let program = preloading(&fetched("trixie-mimalloc"), "untouched_string");
    let report = attached(LEAKS, &program).report().lossless();
    assert_eq!(report.totals(), (8, 1));
    assert!(functions(report.only("untouched_string"))[0].ends_with("strdup"));
    assert_eq!(
        attached(&format!("{LEAKS} --min-size 9"), &program)
            .report()
            .totals(),
        (0, 0)
    );
    // Where only entries are probed, there is only the original to go by.
    let calls = attached(CALLS, &program).report();
    assert!(calls.warns("1 allocations may be missing"), "{}", calls.0);
}

#[test]
fn calls_are_counted_once_whichever_function_takes_them() {
    let program = preloading(&fetched("sid-mimalloc"), "everything");
    let [probed, patched] =
        ["", "--in-process"].map(|it| attached(&format!("{CALLS} {it}"), &program).report());
    assert_eq!(probed.under("call"), patched.under("call"));
    let copies = probed
        .stacks()
        .iter()
        .filter(|stack| functions(stack)[0].ends_with("dup"));
    assert_eq!(sum(copies).1, 7);
}

#[test]
fn what_cannot_be_told_from_the_arguments_is_said() {
    for method in METHODS {
        for library in [
            "libmimalloc.so.2".into(),
            fetched("sid-mimalloc"),
            fetched("crates-mimalloc"),
        ] {
            let report = attached(
                &format!("{LEAKS} {method}"),
                &preloading(&library, "wide_string"),
            )
            .report();
            assert_eq!(
                report.under("wide_string").1 + number(&report["lost"]["events"]),
                1,
                "{}",
                report.0
            );
        }
        let report = attached(
            &format!("{LEAKS} {method}"),
            &preloading("libmimalloc.so.2", "destroyed_heap"),
        )
        .report();
        assert!(report.warns("1 call freed a whole heap"), "{}", report.0);
    }
}

#[test]
fn glibs_slices_and_their_chains() {
    for method in METHODS {
        let report = attached(&format!("{LEAKS} {method}"), "@slices lists")
            .report()
            .lossless();
        assert_eq!(
            (report.under("careless"), report.under("tidy")),
            ((40 * 24, 40), (0, 0)),
            "{method}"
        );
    }
    assert_eq!(
        attached(CALLS, "@slices lists").report().under("tidy"),
        (320 * 24, 320)
    );
}

/// Returns what the tool said, and the report.
#[track_caller]
fn check_plugin(name: &str, options: &str) -> (String, Report) {
    let outcome = attached_midway(
        &format!("{LEAKS} --fail-over 1g {options}"),
        &format!("@interfaces loads @{name}"),
    );
    let said = outcome.stderr.clone();
    let report = outcome.report().lossless();
    assert_eq!(report.under("plugin"), (300, 2), "{name} {options}");
    assert_frames(report.of_size(200), &["plugin", "loads", "main"]);
    (said, report)
}

#[test]
fn an_ifunc_is_followed_to_its_function() {
    for method in METHODS {
        assert_eq!(
            functions(check_plugin("arena-ifunc.so", method).1.of_size(200))[0],
            "carve_quickly"
        );
    }
}

#[test]
fn an_ifunc_that_cannot_be_followed_fails_the_gate() {
    let outcome = sh(&format!(
        "{GATE} -- @interfaces loads @arena-ifunc-unknown.so"
    ))
    .fails(1, "cannot vouch");
    assert!(
        outcome.stderr.contains("warning: je_malloc in /") && outcome.stderr.contains("IFUNC"),
        "{outcome:?}"
    );
    check_plugin(
        "arena-ifunc-unknown.so",
        "--allocator 'alloc:carve_quickly(size)'",
    );
}

#[test]
fn googles_tcmalloc_is_not_taken_for_jemalloc() {
    for method in METHODS {
        assert!(
            check_plugin("arena-google.so", method)
                .0
                .contains("Google tcmalloc in /")
        );
    }
}

#[test]
fn an_allocator_of_which_the_linker_has_kept_little() {
    assert!(
        check_plugin("arena-pruned.so", "")
            .0
            .contains("mimalloc in /")
    );
}

#[test]
fn a_file_with_no_section_headers() {
    for method in METHODS {
        check_plugin("arena-no-sections.so", method);
    }
}

#[test]
fn an_allocator_that_only_a_debug_file_names() {
    check_plugin("arena-hidden.so", "");
    assert_eq!(
        sh(&format!("{LEAKS} -- @interfaces loads @arena-hidden.so"))
            .report()
            .under("plugin"),
        (300, 2)
    );
    sh("mem-leak -- @heap-debug-apart family").fails(1, "no allocator was found");
    for method in METHODS {
        let outcome = sh(&format!(
            "{LEAKS} {method} --debug-dir @debug -- @heap-debug-apart family"
        ));
        assert!(
            outcome.stderr.contains("blocks of glibc in /"),
            "{}",
            outcome.stderr
        );
        assert_eq!(outcome.report().lossless().under("family"), (5624, 7));
    }
}

#[test]
fn a_global_allocator_that_is_written_in_rust() {
    for program in ["global-methods", "global-debug"] {
        for method in METHODS {
            let report = sh(&format!("{LEAKS} --fail-over 1g {method} -- @{program}"))
                .report()
                .lossless();
            assert_eq!(
                report.under("workload::forgetful"),
                (105_000, 101),
                "{program} {method}"
            );
            assert!(
                functions(report.of_size(5000))[0].ends_with("alloc"),
                "{}",
                report.0
            );
        }
    }
}

#[test]
fn a_global_allocator_that_was_inlined_fails_the_gate() {
    for program in ["global-inlined", "global-lto"] {
        let outcome = sh(&format!("{GATE} -- @{program}")).fails(1, "cannot vouch");
        assert!(
            outcome.stderr.contains("seems to be inlined"),
            "{outcome:?}"
        );
    }
}

#[test]
fn a_global_allocator_that_hands_requests_on_gets_no_probe() {
    let own = [
        "global-counting",
        "global-counting-debug",
        "global-counting-lto",
        "global-prefixed",
    ];
    for program in ["rust-system", "rust-jemalloc"].into_iter().chain(own) {
        let outcome = sh(&format!("{LEAKS} -v --fail-over 1g -- @{program}"));
        assert!(
            !outcome.stderr.contains("__rust_") && !outcome.stderr.contains("GlobalAlloc"),
            "{}",
            outcome.stderr
        );
        let leaked = if program.starts_with("rust") {
            (6256, 3)
        } else {
            (105_000, 101)
        };
        assert_eq!(
            outcome.report().lossless().under("workload::forgetful"),
            leaked,
            "{program}"
        );
    }
}

#[test]
fn the_users_functions_by_their_demangled_names() {
    let with = |take| {
        format!(
            "{LEAKS} --allocator 'alloc:{take}' --allocator 'free:store::Pool::give(_,ptr)' -- \
             @pools"
        )
    };
    for take in [
        "store::Pool::take(unsigned long)(_,size)",
        "_ZN5store4Pool4takeEm(_,size)",
    ] {
        assert_eq!(sh(&with(take)).report().under("main"), (48, 1));
    }
    sh(&with("store::Pool::take(_,size)"))
        .fails(1, "can mean store::Pool::take(int, unsigned long) or");
    let rust =
        "--allocator 'alloc:<workload::Own as core::alloc::global::GlobalAlloc>::alloc(_,_,size)'";
    let report = sh(&format!("{LEAKS} {rust} -- @global-debug")).report();
    assert_eq!(
        report.under("workload::forgetful"),
        (105_000 + 50 * 300 + 10, 152)
    );
}

#[test]
fn a_process_with_no_allocator_fails_the_gate() {
    let script = format!("{} family; true", workload("heap-stripped"));
    for options in ["", "--unreachable", "--in-process"] {
        let outcome = sh(&format!("{GATE} {options} -c '{script}'")).fails(1, "cannot vouch");
        assert!(
            outcome
                .stderr
                .contains("warning: no allocator was found in heap-stripped"),
            "{outcome:?}"
        );
    }
    sh(&format!(
        "{GATE} -c '{} family; true'",
        workload("heap-static")
    ))
    .ok();
}

#[test]
fn an_allocator_in_moved_code_fails_the_gate() {
    for program in [
        "@delicate-static moves_its_text",
        "@interfaces moves @arena-pruned.so",
    ] {
        let outcome = attached_midway(&format!("{GATE} --probes"), program)
            .fails(1, "cannot be probed, so --fail-over cannot vouch");
        assert!(outcome.stderr.contains("has moved its code"), "{outcome:?}");
    }
}
