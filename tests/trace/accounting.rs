use crate::common::*;

const LEAKS: &str = "mem-leak -f json";
const CALLS: &str = "malloc-stacks --source calls -f json";

#[test]
fn each_function_gives_one_block_of_the_size_asked_for() {
    let report = attached(LEAKS, "@heap-glibc family").report().lossless();
    assert_eq!(report.totals(), (5624, 7));
    assert_eq!(
        report.of_size(3000)["histogram"],
        serde_json::json!([{"size": 2048, "count": 1}])
    );
    assert_frames(report.of_size(400), &["realloc", "family", "main"]);

    let report = attached(LEAKS, "@heap-glibc extensions").report();
    assert_eq!(report.totals(), (1_052_186, 4));
    assert_frames(report.of_size(3500), &["reallocarray", "extensions"]);
}

#[test]
fn one_call_by_the_program_counts_once() {
    assert_eq!(
        attached(CALLS, "@heap-glibc family").report().totals(),
        (1_054_288, 11)
    );
    assert_eq!(
        attached(CALLS, "@heap-glibc extensions").report().totals(),
        (1_052_221, 5)
    );
}

#[test]
fn failures_leave_nothing_and_keep_the_old_block() {
    let report = attached(LEAKS, "@heap-glibc failing").report();
    assert_eq!(report.totals(), (50, 1));
    assert_frames(&report.stacks()[0], &["malloc", "failing"]);
    assert_eq!(
        attached(CALLS, "@heap-glibc failing").report().totals(),
        (60, 8)
    );
}

#[test]
fn realloc_to_zero_is_as_the_allocator_did() {
    for (program, blocks) in [("heap-glibc", 0), ("heap-musl", 1)] {
        let outcome = sh(&format!("{LEAKS} -- @{program} to_zero"));
        assert_eq!(
            (outcome.status, outcome.reports()[0].under("to_zero")),
            (blocks, (0, blocks as u64))
        );
    }
}

/// A program that is preempted must not lose its scratch space or its stack to another thread.
#[test]
fn sixteen_threads_keep_their_own_sizes_and_stacks() {
    let report = attached(LEAKS, "@heap-glibc threads 16 1500")
        .report()
        .lossless();
    assert_eq!(report.through("leak_own_size").len(), 16);
    for size in 1..=16 {
        let stack = report.of_size(size * 1500);
        let depth = functions(stack)
            .iter()
            .filter(|name| **name == "descend")
            .count() as u64;
        assert_eq!(
            (figures(stack).1, depth, &stack["complete"]),
            (1500, 20 + size, &true.into())
        );
    }
    let report = attached(CALLS, "@heap-glibc threads 16 1500")
        .report()
        .lossless();
    assert_eq!(
        (
            report.under("leak_own_size").1,
            report.through("leak_own_size").len()
        ),
        (48_000, 17)
    );
}

#[test]
fn blocks_change_threads_and_addresses() {
    let report = attached(LEAKS, "@heap-glibc swapping 8 3000")
        .report()
        .lossless();
    let (bytes, count) = report.under("swap_blocks");
    assert_eq!((bytes, count), (256 * 2000, 256));
}

#[test]
fn threads_outlive_main() {
    assert_eq!(
        sh(&format!("{LEAKS} -- @heap-glibc main_exits"))
            .report()
            .lossless()
            .under("outlive"),
        (3300, 100)
    );

    assert_eq!(
        attached_midway(LEAKS, "@heap-glibc main_exits")
            .report()
            .under("outlive"),
        (3300, 100),
        "attached after main had gone"
    );

    let report = attached(LEAKS, "@heap-glibc main_exits").report();
    assert!(
        report.under("outlive") == (3300, 100) || report["joined_late"] == 1,
        "{report:?}"
    );
    assert_eq!(
        attached(&format!("{LEAKS} --follow"), "@heap-glibc main_exits")
            .report()
            .under("outlive"),
        (3300, 100)
    );
}

#[test]
fn blocks_from_before_tracing_are_ignored() {
    assert_eq!(
        attached_midway(LEAKS, "@heap-glibc frees_older")
            .report()
            .totals(),
        (70, 1)
    );
}

#[test]
fn stacks_that_do_not_fit_share_one_row() {
    for tool in [LEAKS, CALLS] {
        let outcome = attached(&format!("{tool} --max-stacks 10"), "@heap-glibc paths 500");
        assert!(outcome.stderr.contains("--max-stacks"));
        let report = outcome.report();
        assert_eq!((report.totals(), report.stacks().len()), ((4000, 500), 11));
        assert_eq!(
            (
                report.under("[stack table full]").1,
                number(&report["lost"]["stacks"])
            ),
            (490, 490)
        );
    }
}

#[test]
fn blocks_that_do_not_fit_are_counted() {
    for (limit, cure) in [
        ("--max-memory 1M", "--max-memory"),
        ("--buffer-size 4k", "--buffer-size"),
    ] {
        let mut target = Gated::start("@heap-glibc blocks 10000 8");
        let tool = tracer(&format!(
            "{LEAKS} {limit} --fail-over 1G -p {}",
            target.pid()
        ));
        // With the reader stopped, the small buffer is sure to fill.
        tool.signal(nix::sys::signal::Signal::SIGSTOP);
        target.advance();
        tool.signal(nix::sys::signal::Signal::SIGCONT);
        let report = tool
            .interrupt()
            .fails(1, "cannot vouch")
            .reports()
            .remove(0);
        assert!(report.warns(cure) && report.totals().1 < 10_000);
        assert_eq!(
            report.totals().1 + number(&report["lost"]["events"]),
            10_000
        );
    }
}

#[test]
fn sizes_filter_and_samples_estimate() {
    let report = attached(
        &format!("{LEAKS} --min-size 400 --max-size 1k"),
        "@heap-glibc family",
    )
    .report();
    assert_eq!(report.totals(), (600 + 400 + 500 + 1024, 4));
    for tool in [LEAKS, CALLS] {
        let report = attached(
            &format!("{tool} --sample 1k"),
            "@heap-glibc blocks 30000 100",
        )
        .report();
        // Six standard deviations.
        let (bytes, count) = report.totals();
        assert!(
            bytes.abs_diff(3_000_000) < 320_000 && count.abs_diff(30_000) < 3200,
            "{bytes} {count}"
        );
        assert_eq!(
            (&report["estimated"], &report["sample"]),
            (&true.into(), &1024.into())
        );
    }
}

#[test]
fn what_a_size_limit_or_sampling_hides_is_blamed_on_it() {
    let run = |options: &str| attached(options, "@heap-glibc family");
    let report = run(&format!("{CALLS} --min-size 1G")).report();
    assert!(report.warns("--min-size left everything out"), "{report:?}");
    assert!(
        run(&format!("{LEAKS} --growing --sample 1k"))
            .report()
            .warns("less than about 16.0 KiB may be missing")
    );

    let dir = scratch();
    let [near, round, sampled] = [
        "--min-size 1000",
        "--min-size 1k",
        "--min-size 1k --sample 2",
    ]
    .map(|options| {
        let path = path_in(&dir, &options.replace(' ', ""));
        run(&format!("{LEAKS} {options} -o {path}")).ok();
        path
    });
    let differ = |baseline| {
        sh(&format!("{LEAKS} --input {round} --baseline {baseline}"))
            .report()
            .warns("the same things")
    };
    assert_eq!([near, sampled].map(differ), [true, false]);
}

#[test]
fn system_calls_count_only_anonymous_memory_that_becomes_writable() {
    let report = attached("malloc-stacks -f json", "@pages-glibc gains")
        .report()
        .lossless();
    let gains = [
        "by_brk",
        "by_mmap",
        "by_shared_mmap",
        "by_mremap",
        "by_mprotect",
        "by_overlay",
        "for_nothing",
    ];
    assert_eq!(
        gains.map(|function| report.under(function).0 / page_size()),
        [5, 10, 3, 7, 6, 11, 0]
    );
    assert_eq!(report.totals().0, 42 * page_size());
    let stack = report.only("by_brk");
    assert_frames(stack, &["by_brk", "gains", "main"]);
    assert_eq!(
        frame(
            stack,
            if cfg!(target_arch = "aarch64") {
                "el0_svc"
            } else {
                "entry_SYSCALL_64_after_hwframe"
            }
        )["kernel"],
        true
    );
    assert!(
        !functions(stack)
            .iter()
            .any(|name| name.contains("bpf") || name.contains("trace")),
        "{stack}"
    );
}

#[test]
fn a_threads_heap_grows_under_its_own_stack() {
    let bytes = attached("malloc-stacks -f json", "@pages-glibc thread_heap")
        .report()
        .lossless()
        .under("grow_heap")
        .0;
    assert!((40_000_000..40_500_000).contains(&bytes), "{bytes}");
}

#[test]
fn own_mappings_are_tracked_through_munmap_and_mremap() {
    let report = attached(&format!("{LEAKS} --mmap"), "@pages-glibc mappings")
        .report()
        .lossless();
    assert_eq!(
        (report.under("holed").0, report.under("by_mremap").0),
        (8 * page_size(), 17 * page_size())
    );
    assert_eq!(report.totals().0, 25 * page_size() + (1 << 20));
    assert_eq!(
        sh(&format!("{LEAKS} --mmap -- @pages-glibc mappings"))
            .report()
            .totals()
            .0,
        25 * page_size() + (1 << 20)
    );
    for allocator in ["jemalloc", "tcmalloc", "mimalloc"] {
        let report = sh(&format!("{LEAKS} --mmap -- @heap-{allocator} family")).report();
        assert!(
            report.totals().0 < 100_000,
            "{allocator}'s mappings are counted: {:?}",
            functions(&report.stacks()[0])
        );
    }
}
