//! Holds the catalog to what the real libraries export.

use super::fetched;
use crate::common::*;
use object::{Object, ObjectSymbol, SymbolKind};
use regex::RegexSet;
use std::collections::BTreeMap;

/// Functions that neither hand out a block of the program's nor take one back.
const HARMLESS: &[&str] = &[
    // Settings, statistics, and questions about sizes
    "mallctl(bymib|nametomib)?|(tc_)?(malloc_stats(_print)?|mallinfo2?|mallopt|nallocx)|[ns]allocm",
    "(mi_)?(malloc_)?good_size|__malloc_end_pointer|mi_allocated_size|_malloc_(first_thread|prefork|postfork)",
    "tc_(version|(query|set)_new_mode)|Malloc(Extension|Hook)_.*|RunningOnValgrind|TCMallocGetenvSafe",
    "mi_(options?|stats|process|register|debug|profiler?|usdt|pprof|is)_.*|mi_(version|profile|check_owned|collect(_reduce)?)",
    "mi_(any_heap_contains|abandoned_visit_blocks|unsafe_heap_page_is_under_utilized)",
    // Address space, threads and heaps, which are the allocator's own. A heap that is deleted
    // leaves its blocks alive.
    "mmap(64)?|mremap|munmap|sbrk|mi_(arenas?|reserve|manage|thread)_.*",
    "mi_t?heap_(new|new_ex|new_in_arena|new_qsbr|delete|collect|main|of|theap|reload|unload|quiescent_abandon)",
    "mi_t?heap_(check_owned|contains|contains_block|profile(_.*)?|(get|set|guarded|stats|visit)_.*)",
    "mi_subproc_(new|delete|main|current|add_current_thread|profile(_.*)?|visit_heaps|(heap_)?stats_.*)",
    // The first is the end of mi_new's own path, and the second only fails on Linux.
    "mi_heap_try_new|mi_wdupenv_s",
    // The inner workings of a library that is written in C++. The global operators begin otherwise.
    "_Z[NSZ0-9].*",
];

/// The names of each exported function.
fn exports(library: &str) -> Vec<Vec<String>> {
    let bytes = std::fs::read(library).unwrap();
    let mut names: BTreeMap<u64, Vec<String>> = BTreeMap::new();
    for symbol in object::File::parse(&*bytes).unwrap().dynamic_symbols() {
        if symbol.kind() == SymbolKind::Text && !symbol.is_undefined() {
            names
                .entry(symbol.address())
                .or_default()
                .push(symbol.name().unwrap().into());
        }
    }
    names.into_values().collect()
}

#[test]
fn each_is_probed_or_known_to_be_harmless() {
    let harmless = RegexSet::new(HARMLESS.iter().map(|pattern| format!("^({pattern})$"))).unwrap();
    let system = |file| format!("/usr/lib/{}-linux-gnu/{file}", std::env::consts::ARCH);
    let mut libraries = vec![
        ("mimalloc", system("libmimalloc.so.2")),
        ("jemalloc", system("libjemalloc.so.2")),
        ("tcmalloc", system("libtcmalloc_minimal.so.4")),
        ("mimalloc", fetched("crates-mimalloc")),
        ("snmalloc", fetched("crates-snmalloc")),
    ];
    for suite in ["trixie", "sid"] {
        libraries.extend(
            ["mimalloc", "jemalloc", "tcmalloc"]
                .map(|name| (name, fetched(&format!("{suite}-{name}")))),
        );
    }
    let mut unknown = Vec::new();
    for (family, library) in libraries {
        let path = std::fs::canonicalize(&library)
            .unwrap()
            .display()
            .to_string();
        let mut target = Gated::start(&format!("@interfaces maps {path}"));
        target.advance();
        let outcome = sh(&format!(
            "mem-leak -v --probes --unreachable --check -p {}",
            target.pid()
        ))
        .ok();
        assert!(
            outcome.stdout.contains(&format!("{family} in {path}")),
            "{outcome:?}"
        );
        let is_covered = |name: &String| {
            ["entry", "passes"]
                .iter()
                .any(|what| outcome.stderr.contains(&format!("{path}: {name} {what}")))
        };
        let functions = exports(&path);
        assert!(functions.len() > 20, "{path}");
        for aliases in functions {
            if !aliases.iter().any(is_covered)
                && !aliases.iter().all(|name| harmless.is_match(name))
            {
                unknown.push(format!("{path}: {aliases:?}"));
            }
        }
    }
    assert!(unknown.is_empty(), "{unknown:#?}");
}
