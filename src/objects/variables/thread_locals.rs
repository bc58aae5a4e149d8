//! Matches thread-local variables to their symbols by name. For arm64, compilers give them no
//! location.

use super::entries::{Address, Entries, Entry, Offset};
use super::index::Index;
use super::symbols::{Variable, source_name};
use foldhash::HashMap;
use std::ops::Range;
use std::sync::Arc;

/// Gives each variable's entry, and its symbol's size. A variable that was optimised away has no
/// location either, so compare that with the size of its type.
///
/// A name is left out if it has several symbols, or is declared on different lines.
pub fn place_by_name(
    entries: &Entries,
    index: &Index,
    symbols: &[Variable],
) -> HashMap<Address, (Offset, u64)> {
    let mut by_name = HashMap::<&str, (Vec<&Variable>, Vec<Entry>)>::default();
    for symbol in symbols {
        by_name.entry(&symbol.name).or_default().0.push(symbol);
    }
    let unplaced = index.unplaced.iter().filter(|_| !symbols.is_empty());
    for entry in unplaced.filter_map(|&offset| entries.at(offset)) {
        let name = name_of_symbol(entries, index, entry);
        if let Some((_, definitions)) = name.and_then(|name| by_name.get_mut(&*name)) {
            definitions.push(entry);
        }
    }
    let place = |(symbols, definitions): (Vec<&Variable>, Vec<Entry>)| {
        let first = definitions.first()?;
        // Each unit that uses an inline variable defines it.
        let is_one = symbols.len() == 1 && definitions.iter().all(|it| it.line == first.line);
        let Range { start, end } = symbols[0].range;
        is_one.then_some((Address::ThreadLocal(start), (first.offset, end - start)))
    };
    by_name.into_values().filter_map(place).collect()
}

fn name_of_symbol(entries: &Entries, index: &Index, entry: Entry) -> Option<Arc<str>> {
    let mut origins = entries.with_origins(entry);
    match origins.find_map(|it| entries.bytes(it.linkage_name?)) {
        Some(linkage_name) => Some(source_name(linkage_name)),
        None => index.qualified_name(entries, entry).map(Arc::from),
    }
}
