//! Kernels that have only some of what BPF has got since Linux 5.10, as enterprise kernels do. Each
//! is this kernel with one feature hidden. A guest tests 5.10 itself.

use crate::common::*;

#[test]
fn with_any_one_helper_missing_system_calls_have_the_same_totals_and_whole_stacks() {
    let trace = |line: &str| attached(line, "@pages-glibc gains").report().lossless();
    let essence = |report: &Report| {
        let describe = |stack: &serde_json::Value| {
            let frames = list(&stack["frames"])
                .iter()
                .filter(|it| it["kernel"] == false);
            let places: Vec<_> = frames.map(|it| (&it["function"], &it["line"])).collect();
            format!("{:?} {places:?}", figures(stack))
        };
        report.stacks().iter().map(describe).collect::<Vec<_>>()
    };
    let line = "malloc-stacks -f json";
    let expected = trace(line);
    for helper in [
        "get_current_task_btf",
        "get_attach_cookie",
        "task_pt_regs",
        "loop",
        "get_func_arg",
    ] {
        let report = trace(&Lacking::name(&format!("BPF_FUNC_{helper}")).line(line));
        assert_eq!(essence(&report), essence(&expected), "{helper}");
        assert_eq!(report.percent_complete(), 100.0);
    }
}

#[test]
fn every_tool_gives_its_usual_answer() {
    let old = Lacking::name("BPF_FUNC_loop");
    let faults = old.sh("malloc-stacks --source faults -f json -- @pages-glibc touches 2 3000");
    let faults = faults.report();
    assert!(!faults.warns("cannot hold"), "{faults:?}");
    let count = faults.under("touch").1;
    assert!(count <= 6000 && count + number(&faults["lost"]["events"]) >= 6000);
    assert_frames(&faults.stacks()[0], &["touch", "touch_region"]);

    let kmallocs = old.sh("kmalloc-top --only -f json -- @pages-glibc pipes 400");
    let kmallocs = kmallocs.report();
    let count = sum(super::kernel::of_pipes(&kmallocs)).1;
    assert!(count <= 800 && count + number(&kmallocs["lost"]["events"]) >= 800);

    let rows = old
        .sh("pfaults --mapping --only -- @pages-glibc fault_kinds")
        .ok()
        .stdout;
    for mapping in ["[anon]", "[heap]", "[stack]", &workload("pages-glibc")] {
        assert!(rows.contains(mapping), "{mapping}: {rows}");
    }

    let pages = attached(
        &old.line("mmfilepage -f json"),
        "@pages-glibc touches 1 500",
    );
    assert!(number(&pages.report()["processes"][0]["alloc"]) >= 490);

    let leaks = old.sh("mem-leak -f json -- @family-glibc forks 3");
    assert!(leaks.stderr.contains("without BPF"), "{leaks:?}");
    assert_eq!(leaks.report().lossless().totals(), (1900, 4));
}

#[test]
fn what_cannot_work_is_refused_with_what_the_kernel_lacks() {
    let old = Lacking::name("BPF_FUNC_loop");
    for (line, what) in [
        ("mem-leak --kernel -d 1", "--kernel"),
        ("mem-leak --probes -- true", "--probes"),
        ("kmalloc-top --user-stacks -d 1", "--user-stacks"),
        ("mmfilepage --cached", "Linux 6.1"),
    ] {
        let refusal = old.sh(line).fails(1, what);
        refusal.fails(1, "this kernel lacks the helper bpf_loop;");
    }
    // With neither tree of mappings, no program can be loaded.
    for (name, what) in [
        ("mm_mt", "the field mm_struct.mm_mt;"),
        ("maple_arange_64", "the field maple_arange_64.pivot[9];"),
    ] {
        Lacking::name(name).sh("pfaults --check").fails(1, what);
    }
    // A field matters only to the tools that read it.
    let odd = Lacking::name("vm_pgoff");
    odd.sh("mem-leak --check")
        .fails(1, "this kernel lacks struct vm_area_struct.vm_pgoff;");
    // Older kernels verify each global function, even one that nothing calls.
    if !linux_is_older_than(6, 8) {
        odd.sh("kmalloc-top --check").ok();
    }
}

#[test]
fn root_does_not_take_a_library_for_the_one_that_has_replaced_it() {
    let old = Lacking::name("BPF_FUNC_loop");
    let line = "mem-leak -f json -- @frames-glibc plugins @plugin-a.so @plugin-b.so @plugin-a.so";
    // The mistake needs the tool to be a moment behind the target.
    for _ in 0..10 {
        let report = old.sh(line).report();
        assert_eq!((report.under("from_a").1, report.under("from_b").1), (2, 1));
    }
}

#[test]
fn frames_in_a_copy_of_the_programs_code_have_their_names() {
    let old = Lacking::name("BPF_FUNC_loop");
    for place in ["", "memfd"] {
        let program = format!("@delicate-static moves_its_text {place}");
        let outcome = attached_midway(&old.line("mem-leak -f json"), &program);
        assert_frames(
            outcome.report().of_size(60_060),
            &["after_the_move", "moves_its_text", "main"],
        );
    }
}

#[test]
fn a_programs_own_mappings_are_those_that_bpf_finds() {
    let old = Lacking::name("BPF_FUNC_loop");
    let report = old
        .sh("mem-leak --mmap -f json -- @big-glibc shared")
        .report();
    assert_eq!(report.under("shared()"), (24 << 20, 2));
}
