//! The allocators. A folder has all that is known of one: its names, how to read its heap, and its
//! advice.

mod dlmalloc;
mod glib_slices;
pub mod glibc;
mod google_tcmalloc;
pub mod heap;
mod interface;
mod jemalloc;
mod mimalloc;
mod musl;
mod rpmalloc;
mod rust;
mod slabs;
mod snmalloc;
mod tcmalloc;

pub use interface::{Allocator, Arenas, FindTables, Links};

use crate::objects::allocators::{Catalog, Function};
use crate::objects::elf::Symbols;
use heap::HeapReader;
use std::sync::LazyLock;

/// In the order in which they overrule one another, if a file has the symbols of several. The first
/// two come early because they offer parts of jemalloc's interface.
pub const ALLOCATORS: &[&dyn Allocator] = &[
    &google_tcmalloc::GoogleTcmalloc,
    &snmalloc::Snmalloc,
    &jemalloc::Jemalloc,
    &tcmalloc::Tcmalloc,
    &mimalloc::Mimalloc,
    &glibc::Glibc,
    &musl::Musl,
    &glib_slices::GlibSlices,
    &rust::RustGlobal,
    &dlmalloc::Dlmalloc,
    &rpmalloc::Rpmalloc,
];

static CATALOG: LazyLock<Catalog> = LazyLock::new(|| catalog(Vec::new()));

/// Every allocator's functions, and the user's own.
pub fn catalog(own: Vec<Function>) -> Catalog {
    Catalog::new(
        ALLOCATORS
            .iter()
            .map(|allocator| allocator.family())
            .collect(),
        own,
    )
}

pub fn named(name: &str) -> Option<&'static dyn Allocator> {
    ALLOCATORS
        .iter()
        .copied()
        .find(|allocator| allocator.name() == name)
}

/// The allocator in a file with these symbols.
pub fn recognise(symbols: &Symbols) -> Option<&'static dyn Allocator> {
    named(CATALOG.family(symbols)?.1)
}

/// Those that have a reader, in the order of their names.
pub fn heap_readers() -> Vec<(&'static str, &'static dyn HeapReader)> {
    let mut readers: Vec<_> = ALLOCATORS
        .iter()
        .filter_map(|it| Some((it.name(), it.heap_reader()?)))
        .collect();
    readers.sort_by_key(|&(name, _)| name);
    readers
}

/// Whether it is an `operator new`, by that name or by one that an allocator has for it.
pub fn is_operator_new(name: &str) -> bool {
    name.starts_with("operator new")
        || CATALOG
            .signature(name)
            .is_some_and(|signature| signature.may_throw)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_row_parses() {
        let catalog = super::catalog(Vec::new());
        assert!(catalog.signature("_ZnamSt11align_val_t").unwrap().may_throw);
        assert!(
            ["sdallocx", "tc_new", "mi_theap_zalloc"]
                .iter()
                .all(|name| catalog.signature(name).is_some())
        );
    }
}
