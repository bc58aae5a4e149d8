//! Which allocators a process has, whether or not their heaps can be read.

use crate::allocators::{self, ALLOCATORS, Allocator};
use crate::analysis::mapped_elf;
use crate::image::ProcessImage;
use crate::objects::elf::{Image, section};
use foldhash::HashSet;
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use std::collections::BTreeSet;

const MOST_BYTES: u64 = 256 << 20;

/// The names of those that are worth a word.
pub fn present(process: &dyn ProcessImage, mappings: &[MemoryMap]) -> BTreeSet<&'static str> {
    let mut found = Vec::new();
    let mut seen = HashSet::default();
    let is_dynamic = mappings
        .iter()
        .any(|mapping| file_name(mapping).starts_with("ld-"));
    let program = process.program().map(MMapPath::Path);
    let code = mappings
        .iter()
        .filter(|it| it.inode != 0 && it.perms.contains(MMPermissions::EXECUTE));
    for mapping in code.filter(|mapping| seen.insert((mapping.dev, mapping.inode))) {
        let name = file_name(mapping);
        let image =
            mapped_elf(process, mapping).and_then(|file| Image::open(file, MOST_BYTES).ok());
        let by_symbols = image
            .as_ref()
            .and_then(|image| allocators::recognise(&image.symbols));
        let by_name = ALLOCATORS
            .iter()
            .copied()
            .find(|it| it.library().is_some_and(|start| name.starts_with(start)));
        found.extend(by_symbols.or(by_name));
        if let Some(image) = image.filter(|_| program.as_ref() == Some(&mapping.pathname)) {
            // Other programs have a C library's strings too, but it is linked only into static
            // ones.
            found.extend(
                by_strings(&image)
                    .into_iter()
                    .filter(|it| !(is_dynamic && it.family().is_c_library)),
            );
        }
    }
    found
        .into_iter()
        .filter(|it| it.is_named_if_present())
        .map(|it| it.name())
        .collect()
}

fn file_name(mapping: &MemoryMap) -> String {
    let MMapPath::Path(path) = &mapping.pathname else {
        return String::new();
    };
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

fn by_strings(image: &Image) -> Vec<&'static dyn Allocator> {
    let known: Vec<_> = ALLOCATORS
        .iter()
        .filter_map(|&it| Some((it.telltale_string()?, it)))
        .collect();
    let found = image.read(|elf| {
        let Some((_, constants)) = section(elf, ".rodata")? else {
            return Ok(Vec::new());
        };
        let searcher =
            aho_corasick::AhoCorasick::new(known.iter().map(|(string, _)| format!("{string}\0")))?;
        Ok(searcher
            .find_iter(&*constants)
            .map(|found| known[found.pattern().as_usize()].1)
            .collect())
    });
    found.unwrap_or_default()
}
