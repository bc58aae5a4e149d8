//! Tables and names of real files, whole and corrupted.

use super::{Mark, Rules, Table};
use crate::arch::Rule;
use crate::objects::allocators::{Catalog, Method, Plan, Policy, Purpose};
use crate::objects::elf::Image;
use proptest::prelude::*;
use rangemap::RangeMap;
use std::sync::LazyLock;

const BUDGET: u64 = 8 << 20;

/// A small allocator with unwind rules and DWARF.
static LIBRARY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let out = tempfile::NamedTempFile::new().unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads/custom.c");
    let flags = [
        "-O2",
        "-g1",
        "-shared",
        "-fPIC",
        "-Wl,-z,noseparate-code",
        source,
        "-o",
    ];
    assert!(
        std::process::Command::new("cc")
            .args(flags)
            .arg(out.path())
            .status()
            .unwrap()
            .success()
    );
    std::fs::read(out.path()).unwrap()
});

#[test]
fn symbols_cover_their_functions_and_rules_start_at_the_return_address() {
    let image = Image::from_bytes(&LIBRARY, BUDGET).unwrap();
    let table = Table::new(&image, Rules::of(&image), &RangeMap::new(), &[]);
    let malloc = image
        .symbols
        .iter()
        .find(|symbol| symbol.name == b"valloc")
        .unwrap();
    assert_eq!(
        image
            .symbols
            .find(malloc.address + malloc.size - 1)
            .unwrap()
            .name,
        b"malloc"
    );
    assert!(
        image
            .symbols
            .find(malloc.address + malloc.size)
            .is_none_or(|next| next.name != b"malloc")
    );
    let rule = table
        .row_at(image.offset_of(malloc.address).unwrap() as u32)
        .rule;
    assert_eq!(rule, Rule::AT_ENTRY);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn marks_change_nothing_else_in_a_table(ranges in prop::collection::vec((0..3000u64, 1..80u64), 0..8)) {
        let image = Image::from_bytes(&LIBRARY, BUDGET).unwrap();
        let code = image.code[0].start..image.code[image.code.len() - 1].end;
        let marks = ranges.iter().map(|(start, length)| (code.start + start..code.start + start + length, Mark::Allocator)).collect();
        let [plain, marked] = [&RangeMap::new(), &marks].map(|marks| Table::new(&image, Rules::of(&image), marks, &[]));
        for address in code {
            let offset = image.offset_of(address).unwrap() as u32;
            let row = marked.row_at(offset);
            prop_assert_eq!((row.rule, row.mark), (plain.row_at(offset).rule, marks.get(&address).copied()));
        }
    }

    /// Whatever a file holds, reading it ends, and gives a table that BPF can search.
    #[test]
    fn a_corrupt_file_gives_an_error_or_a_sorted_table(
        damage in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![Just(0), Just(255), any::<u8>()], 1..9usize), 1..40),
        cut in prop::option::weighted(0.1, any::<prop::sample::Index>()),
    ) {
        let mut bytes = LIBRARY.clone();
        for (at, value, length) in damage {
            let at = at.index(bytes.len());
            bytes[at..].iter_mut().take(length).for_each(|byte| *byte = value);
        }
        bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
        let Ok(image) = Image::from_bytes(&bytes, BUDGET) else { return Ok(()) };
        let policy = Policy { catalog: Catalog::new(vec![], vec![]), purpose: Purpose::Pointers, method: Method::Stub, debug_dirs: vec![] };
        let rules = Rules::of(&image);
        let plan = Plan::new(&image, &rules, &policy).unwrap_or_default();
        let table = Table::new(&image, rules, &plan.marks, &plan.entries);
        prop_assert!(table.rows().is_sorted_by(|a, b| a.start < b.start));
        let addresses: Vec<u64> = image.symbols.addresses().collect();
        prop_assert!(addresses.iter().all(|&address| image.symbols.find(address).is_none_or(|it| it.address <= address)));
        let calls = crate::objects::symbols::calls_at(&image, None, &addresses, || false);
        prop_assert!(calls.is_err() || calls.is_ok_and(|calls| calls.len() == addresses.len()));
    }
}
