//! Which allocators a process has, whether or not their heaps can be read.

use super::open_mapped;
use crate::objects::allocators::family;
use crate::objects::elf::{Image, section};
use foldhash::HashSet;
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use std::collections::BTreeSet;

const MOST_BYTES: u64 = 256 << 20;

/// How the names of their libraries begin. That is all there is to go by if the file cannot be opened.
const LIBRARIES: [(&str, &str); 5] = [
    ("libjemalloc", "jemalloc"),
    ("libtcmalloc", "tcmalloc"),
    ("libmimalloc", "mimalloc"),
    ("libsnmalloc", "snmalloc"),
    ("ld-musl", "musl"),
];

/// Strings that give each away in a stripped program. They count only with a NUL after them, so memtap's own do not.
const STRINGS: [(&str, &str); 4] = [
    ("<jemalloc>: %s: %.*s:%.*s\n", "jemalloc"),
    ("TCMALLOC_RELEASE_RATE", "tcmalloc"),
    ("mimalloc: warning: ", "mimalloc"),
    ("No error information", "musl"),
];

/// The families that are no heap of their own. glibc's is in nearly every process, and is known to be used by its arena.
const NOT_LISTED: [&str; 3] = ["glibc", "GLib slices", "a Rust global allocator"];

pub fn present(tid: i32, mappings: &[MemoryMap]) -> BTreeSet<&'static str> {
    let mut found = BTreeSet::new();
    let mut seen = HashSet::default();
    let is_dynamic = mappings.iter().any(|mapping| file_name(mapping).starts_with("ld-"));
    let program = std::fs::read_link(crate::target::proc_path(tid, "exe")).ok().map(MMapPath::Path);
    let code = mappings.iter().filter(|it| it.inode != 0 && it.perms.contains(MMPermissions::EXECUTE));
    for mapping in code.filter(|mapping| seen.insert((mapping.dev, mapping.inode))) {
        let name = file_name(mapping);
        let image = open_mapped(tid, mapping).and_then(|file| Image::open(file, MOST_BYTES).ok());
        let by_symbols = image.as_ref().and_then(|image| family(&image.symbols)).map(|(_, family)| family);
        let by_name = LIBRARIES.iter().find(|(start, _)| name.starts_with(start)).map(|&(_, family)| family);
        found.extend(by_symbols.or(by_name).filter(|family| !NOT_LISTED.contains(family)));
        if let Some(image) = image.filter(|_| program.as_ref() == Some(&mapping.pathname)) {
            // Other programs have musl's string too, but musl is linked only into static ones.
            found.extend(by_strings(&image).into_iter().filter(|&family| family != "musl" || !is_dynamic));
        }
    }
    found
}

fn file_name(mapping: &MemoryMap) -> String {
    let MMapPath::Path(path) = &mapping.pathname else { return String::new() };
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn by_strings(image: &Image) -> Vec<&'static str> {
    let found = image.read(|elf| {
        let Some((_, constants)) = section(elf, ".rodata")? else { return Ok(Vec::new()) };
        let searcher = aho_corasick::AhoCorasick::new(STRINGS.map(|(string, _)| format!("{string}\0")))?;
        Ok(searcher.find_iter(&*constants).map(|found| STRINGS[found.pattern().as_usize()].1).collect())
    });
    found.unwrap_or_default()
}
