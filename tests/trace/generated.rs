//! Reachability on a seeded family of programs, against what the generator kept and what
//! LeakSanitizer finds. `MEMTAP_SEEDS=200` tries more of them.

use crate::common::*;
use std::collections::BTreeMap;
use std::fmt::Write;

const SHAPES: [&str; 6] = [
    "list",
    "ring",
    "tree",
    "intrusive",
    "scattered",
    "by_last_word",
];
const KEEPERS: [&str; 7] = [
    "keep_in_global",
    "keep_in_local",
    "keep_tagged",
    "keep_in_shared_memory",
    "keep_in_thread",
    "keep_as_result",
    "keep_in_coroutine",
];
const LOSERS: [&str; 5] = [
    "lose_at_once",
    "lose_in_local",
    "lose_as_argument",
    "lose_as_result",
    "lose_by_detaching",
];
const ALLOCATORS: [&str; 4] = [
    "",
    "libjemalloc.so.2",
    "libtcmalloc_minimal.so.4",
    "libmimalloc.so.2",
];

/// The number of blocks of each size. Each piece of a program has a size of its own.
type Counts = BTreeMap<u64, u64>;

/// The source, and the blocks that it loses.
fn generate(seed: u64) -> (String, Counts) {
    let mut state = seed;
    let mut below = |limit: usize| {
        state = state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (state >> 33) % limit as u64
    };
    let mut makers = String::new();
    let mut calls = String::new();
    let mut lost = Counts::new();
    for piece in 0..=24 {
        let size = 40 + 8 * piece + 200 * [0, 0, 1, 6, 20][below(5) as usize];
        let written = [size, size / 2, 32][below(3) as usize].max(32);
        let shape = SHAPES[below(SHAPES.len()) as usize];
        let count = [1, 2, 7, 60][below(4) as usize];
        writeln!(
            makers,
            "FRAME void *make_{piece}(void) {{ return KEEP({shape}({size}, {written}, {count})); }}"
        )
        .unwrap();
        if piece == 24 {
            break;
        }
        let is_lost = below(2) == 0;
        let fates = if is_lost { &LOSERS[..] } else { &KEEPERS };
        let fate = fates[below(fates.len()) as usize];
        writeln!(
            calls,
            "churn({}); {fate}(make_{piece}); scrub();",
            below(600)
        )
        .unwrap();
        lost.extend(is_lost.then_some((size, count)));
    }
    if below(2) == 0 {
        calls += "char stack[65536] = {}; keep_below_coroutine(make_24, stack, sizeof(stack));";
    }
    (
        format!(
            "#define SEED {seed}\n#include \"shapes.h\"\n{makers}int main(void) {{\n{calls}}}\n"
        ),
        lost,
    )
}

fn sanitizers_counts(program: &str) -> Counts {
    let mut counts = Counts::new();
    for line in sh(&format!(
        "env LSAN_OPTIONS=fast_unwind_on_malloc=0 {program}"
    ))
    .stderr
    .lines()
    .filter(|line| line.contains("irect leak of "))
    {
        let numbers: Vec<u64> = line
            .split(' ')
            .filter_map(|word| word.parse().ok())
            .collect();
        *counts.entry(numbers[0] / numbers[1]).or_default() += numbers[1];
    }
    counts
}

fn our_counts(program: &str, allocator: &str) -> Counts {
    let report = sh(&format!(
        "mem-leak --unreachable -f json -- env LD_PRELOAD={allocator} {program}"
    ))
    .report();
    let mut counts = Counts::new();
    for (bytes, count) in report.stacks().iter().map(figures) {
        *counts.entry(bytes / count).or_default() += count;
    }
    counts
}

#[test]
fn nothing_that_is_kept_is_blamed_and_what_the_sanitizer_finds_is_found() {
    let dir = scratch();
    let source = path_in(&dir, "p.c");
    let program = path_in(&dir, "p");
    let sanitized = path_in(&dir, "sanitized");
    let mut blamed = Vec::new();
    let mut compared = 0;
    let mut missed = Vec::new();
    for seed in 1..=std::env::var("MEMTAP_SEEDS").map_or(6, |seeds| seeds.parse().unwrap()) {
        let (text, lost) = generate(seed);
        std::fs::write(&source, text).unwrap();
        let compile = format!(
            "cc -O{} -pthread -I{}/tests/workloads {source}",
            seed % 3,
            env!("CARGO_MANIFEST_DIR")
        );
        sh(&format!("{compile} -o {program}")).ok();
        sh(&format!("{compile} -o {sanitized} -fsanitize=leak")).ok();
        // It blames some that are kept, such as those in shared memory.
        let mut expected = sanitizers_counts(&sanitized);
        expected.retain(|size, _| lost.contains_key(size));
        for allocator in ALLOCATORS {
            let found = our_counts(&program, allocator);
            for (size, count) in found
                .iter()
                .filter(|&(size, count)| lost.get(size).is_none_or(|lost| count > lost))
            {
                blamed.push(format!(
                    "seed {seed} {allocator}: {count} blocks of {size} bytes are blamed"
                ));
            }
            for (size, count) in expected
                .iter()
                .filter(|&(size, count)| found.get(size) < Some(count))
            {
                missed.push(format!(
                    "seed {seed} {allocator}: {:?} of {count} of {size} bytes",
                    found.get(size)
                ));
            }
            compared += expected.len();
        }
    }
    println!("of {compared} structures, these were not found whole: {missed:#?}");
    // The sanitizer brings an allocator of its own. A real one leaves addresses in the memory that
    // it hands out, and some of those cannot be told from the program's pointers.
    let is_rare = missed.len() * 25 < compared;
    assert!(
        blamed.is_empty() && is_rare && compared > 100,
        "of {compared}: {blamed:#?}"
    );
}
