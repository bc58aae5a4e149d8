//! A call behaves under the stub, and under probes, as it does untraced.

use crate::common::*;
use object::{Object, ObjectSegment, ObjectSymbol};
use perf_event_open_sys::bindings::perf_event_attr;
use procfs::process::MMapPath;
use std::os::fd::{FromRawFd, OwnedFd};

const STUB: &str = "mem-leak --in-process -f json";
const SAMPLING_ALL: &str = "mem-leak --in-process --sample 1 -f json";

#[test]
fn a_request_for_no_return_probes_is_always_met() {
    let report = attached("mem-leak -f json --no-return-probes", "@heap-glibc family").report();
    assert_eq!(report.totals(), (5624, 7));
}

#[test]
fn a_programs_own_operator_new_is_the_one_that_is_called() {
    for build in ["budget", "budget-unoptimised", "budget-frame-pointers"] {
        let line = format!("@throwing-{build} spends_its_budget");
        for report in [
            attached(SAMPLING_ALL, &line).report(),
            sh(&format!("{STUB} -- {line}")).report(),
        ] {
            assert_eq!(
                report.lossless().under("spends_its_budget"),
                (64 << 10, 64),
                "{build}"
            );
        }
    }
}

#[test]
fn a_new_handler_may_throw_anything_jump_out_or_be_cancelled() {
    for allocator in ["glibc", "jemalloc", "tcmalloc", "static"] {
        let line = format!("@throwing-{allocator} handlers_never_return");
        for tool in [SAMPLING_ALL, "mem-leak -f json"] {
            let report = attached(tool, &line).report();
            assert_frames(report.of_size(11), &["handlers_never_return", "main"]);
        }
    }
}

#[test]
fn fibers_that_were_preempted_in_a_function_go_on_after_the_attach_and_after_the_detach() {
    let mut target = Gated::start("@resuming-glibc preempts_fibers");
    target.advance();
    let tool = tracer(&format!("{STUB} -p {}", target.pid()));
    target.advance();
    tool.interrupt().ok();
    target.finish();
}

/// Probes as another tracer would, in that process alone, on the functions that its library of this
/// name defines.
fn probe_entries(pid: u32, library: &str, with_returns: bool) -> Vec<OwnedFd> {
    let mut paths = mappings(pid)
        .into_iter()
        .filter_map(|mapping| match mapping.pathname {
            MMapPath::Path(path) => Some(path.display().to_string()),
            _ => None,
        });
    let path = paths.find(|path| path.contains(library)).unwrap();
    let bytes = std::fs::read(&path).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let path = std::ffi::CString::new(path).unwrap();
    let type_ = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type")
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    let probe = |name: &str| {
        let address = file
            .dynamic_symbols()
            .find(|symbol| symbol.name() == Ok(name))
            .unwrap()
            .address();
        let segment = file
            .segments()
            .find(|it| address.wrapping_sub(it.address()) < it.size())
            .unwrap();
        let mut attr = perf_event_attr {
            type_,
            config: with_returns.into(),
            ..Default::default()
        };
        attr.size = size_of_val(&attr) as u32;
        attr.uprobe_path = path.as_ptr() as u64;
        attr.probe_offset = address - segment.address() + segment.file_range().0;
        // SAFETY: the path outlives the call, and the descriptor is new.
        unsafe {
            let fd = perf_event_open_sys::perf_event_open(&mut attr, pid as i32, -1, -1, 8);
            assert!(fd >= 0, "{}", std::io::Error::last_os_error());
            OwnedFd::from_raw_fd(fd)
        }
    };
    [
        "malloc",
        "free",
        "calloc",
        "realloc",
        "aligned_alloc",
        "posix_memalign",
    ]
    .map(probe)
    .into()
}

#[test]
fn another_tracers_probes_come_and_go_on_patched_functions() {
    for (allocator, library) in [
        ("glibc", "libc.so"),
        ("jemalloc", "libjemalloc"),
        ("tcmalloc", "libtcmalloc"),
        ("mimalloc", "libmimalloc"),
    ] {
        let mut target = Gated::start(&format!("@resuming-{allocator} works_in_rounds"));
        let tool = tracer(&format!("{SAMPLING_ALL} -p {}", target.pid()));
        target.advance();
        let probes = probe_entries(target.pid(), library, false);
        target.advance();
        drop(probes);
        target.advance();
        let report = tool.interrupt().report();
        target.finish();
        // Where the jump has to be a function's first instruction, as on arm64, the probe takes it
        // away.
        if !report.warns("lost a jump") {
            assert_eq!(report.totals(), (300, 3), "{allocator}");
        }
        assert!(
            cfg!(target_arch = "aarch64") || !report.warns("lost a jump"),
            "{allocator}"
        );
    }
}

#[test]
fn another_tracers_pending_return_probe_hides_nothing() {
    let target = Gated::start("@frames-glibc interrupted");
    let tool = tracer(&format!("mem-leak -f json -p {}", target.pid()));
    let _probes = probe_entries(target.pid(), "libc.so", true);
    target.finish();
    let report = tool.finish().report();
    assert_frames(
        report.of_size(77),
        &["posix_memalign", "interrupted", "main"],
    );
    assert_frames(
        report.of_size(1000),
        &["posix_memalign", "interrupted", "main"],
    );
    assert_eq!(report.totals(), (1077, 2));
}

#[test]
fn probes_make_no_system_call_in_the_target() {
    let report = attached("mem-leak -f json", "@resuming-glibc dispatches_its_calls")
        .report()
        .lossless();
    assert_eq!(report.totals(), (100, 1));
}

#[test]
fn a_high_signal_stack_is_safe_beside_other_traced_processes() {
    let targets = [(); 6].map(|()| Gated::start("@custom interrupted"));
    let pids = targets
        .each_ref()
        .map(|target| target.pid().to_string())
        .join(",");
    let tool = tracer(&format!("mem-leak -f json -p {pids}"));
    for target in targets {
        target.finish();
    }
    assert_eq!(
        tool.finish().report().lossless().under("in_handler"),
        (6 * 5, 6)
    );
}

#[test]
fn a_wrapper_that_jumps_through_a_pointer_is_followed() {
    let line = format!(
        "env LD_PRELOAD={} @heap-glibc family",
        workload("wrapper.so")
    );
    for tool in ["mem-leak -f json", STUB] {
        assert_eq!(
            attached(tool, &line).report().lossless().totals(),
            (5624, 7),
            "{tool}"
        );
    }
}

#[test]
fn a_result_is_read_after_a_handler_a_table_and_a_last_store() {
    let own = [
        "alloc:get_or_catch(size)",
        "alloc:get_by_table(size)",
        "alloc-into:get_into(ptr,size)",
    ];
    let options = own
        .map(|function| format!("--allocator '{function}'"))
        .join(" ");
    let report = attached(
        &format!("mem-leak -f json {options}"),
        "@exits leaves_oddly",
    )
    .report()
    .lossless();
    assert_eq!(report.under("leaves_oddly"), (1251, 6));
}
