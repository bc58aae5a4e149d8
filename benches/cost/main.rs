//! The benchmark: `cargo bench -- [SECTION...]`, as root. docs/performance.md has its results.

#[path = "../../tests/common/mod.rs"]
mod common;
mod exact;
mod floor;
mod go;
mod growth;
mod holders;
mod in_process;
mod kernel_pages;
mod machine;
mod overhead;
mod page;
mod python_heap;
mod race;
mod restricted;
mod scale;
mod services;
mod stacks;
mod verdicts;

const SECTIONS: [(&str, fn()); 35] = [
    ("leak", overhead::leak),
    ("allocators", overhead::allocators),
    ("calls", overhead::calls),
    ("faults", overhead::faults),
    ("kernel", overhead::kernel),
    ("kernel-pages", kernel_pages::with_both_stacks),
    ("sqlite", overhead::sqlite),
    ("redis", overhead::redis),
    ("python", overhead::python),
    ("services", services::busy_services),
    ("go", go::busy_service),
    ("stacks", stacks::completeness),
    ("start", stacks::start_and_naming),
    ("memory", scale::memory),
    ("pause", scale::pause),
    ("missed", verdicts::missed_leaks),
    ("suppressions", verdicts::suppressions),
    ("explain", holders::large_heaps),
    ("explain-python", python_heap::many_objects),
    ("moving", holders::moving_pointers),
    ("machine", machine::account),
    ("cached", machine::cached),
    ("page", page::many_stacks),
    ("size", growth::size_of_target),
    ("processes", growth::processes),
    ("exact", exact::pairs),
    ("exact-jobs", exact::jobs),
    ("default", exact::busy_server),
    ("slow-leak", exact::slow_leak),
    ("without-bpf", restricted::without_bpf),
    ("basic", restricted::basic_tier),
    ("stub", in_process::pairs),
    ("stub-programs", in_process::programs),
    ("stub-pauses", in_process::pauses),
    ("stub-estimates", in_process::estimates),
];

fn main() {
    let chosen: Vec<String> = std::env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-'))
        .collect();
    let names = SECTIONS.map(|(name, _)| name);
    assert!(
        chosen.iter().all(|word| names.contains(&word.as_str())),
        "the sections are {names:?}"
    );
    for (_, run) in SECTIONS
        .iter()
        .filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|word| word == name))
    {
        run();
    }
}
